"""The layout of the KV cache's flat buffers."""

from typing import NamedTuple


class CacheGrid(NamedTuple):
    """The axes that a flat buffer's rows are ordered by. A slot is a page that holds a whole sequence."""

    pages: int
    kv_heads: int
    page_size: int
