"""The sizes of a pool of pages, which are the same on every device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from optimum_gen.cache.pages import PageTable
from optimum_gen.engine.shapes.base import CAPACITY_UNIT, BackendName, Shapes
from optimum_gen.engine.shapes.shape import Shape, ladder
from optimum_gen.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PagedShapes(Shapes):
    """The abstract part that the shapes for pages share: how large the pool is. It pads no step."""

    has_slots = False
    prefill_goes_first = False

    most_pages: int | None = None
    is_fixed: bool = False  # the pool has `most_pages` from the start

    def capacity(self, length: int) -> int:
        return self.pages_for(self.max_length or ladder(length, CAPACITY_UNIT)) * self.page_size

    def pool_pages(self, capacity: int) -> int:
        wanted = self.max_rows * self.pages_for(capacity)
        if self.most_pages is None:
            return wanted
        return self.most_pages if self.is_fixed else min(wanted, self.most_pages)

    def allocation(self, capacity: int) -> tuple[int, int]:
        return self.pool_pages(capacity) + 1, self.page_size

    def most_listed(self, capacity: int) -> int:
        # A shared page is gathered once for each row that attends to it, so a list can be longer than the pool.
        per_sequence = self.pages_for(capacity)
        longest_list = max(2 * self.pool_pages(capacity), self.beams * per_sequence)
        return min(self.max_rows * per_sequence, longest_list)

    def gathered_positions(self, capacity: int) -> int:
        return self.most_listed(capacity) * self.page_size

    def require_room(self, length: int, prompt_length: int, num_beams: int) -> None:
        shared = prompt_length // self.page_size
        needed = shared + num_beams * (self.pages_for(length - 1) - shared)  # the last token is never written
        if self.most_pages is not None and needed > self.most_pages:
            raise InputError(
                f"This request can take {needed * self.page_size} tokens of cache, and the pool holds "
                f"{self.most_pages * self.page_size}. Shorten it, or raise cache_tokens."
            )

    def decode_rows(self, tables: Sequence[PageTable]) -> Iterable[int]:
        return range(len(tables))

    def attention_backend(self, shape: Shape) -> BackendName:
        return "page_list" if shape.decodes else "page_table"
