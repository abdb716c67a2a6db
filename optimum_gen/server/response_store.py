"""The recent responses of `/v1/responses`, kept in memory so that a later request can refer to them.

Nothing is written to disk, and no route reads or deletes a response. A stream that fails or is abandoned is not stored,
and neither is a request of a batch file.
"""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from optimum_gen.server.settings import MAX_STORED_BYTES, MAX_STORED_RESPONSES

ITEM_OVERHEAD = 256  # bytes that Python needs to hold and to index an item, besides its text

Key = tuple[bytes, str]  # the digest of an API key, and an id


@dataclass(frozen=True)
class StoredResponse:
    """A response with the conversation that led to it. Each item is JSON, which the store does not read."""

    input: Sequence[bytes]
    output: Mapping[str, bytes]  # by item id

    @property
    def items(self) -> list[bytes]:
        return [*self.input, *self.output.values()]

    @property
    def size(self) -> int:
        """An upper bound in bytes, since the responses of one conversation share their earlier items."""
        return sum(len(item) + ITEM_OVERHEAD for item in self.items)


class ResponseStore:
    """Holds responses up to a count and a size, and drops the least recently used. Any thread may call it."""

    def __init__(self, max_responses: int = MAX_STORED_RESPONSES, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_responses = max_responses
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._responses = OrderedDict[Key, StoredResponse]()  # the least recently used comes first
        self._response_ids: dict[Key, str] = {}  # of each output item
        self._size = 0

    def add(self, owner: bytes, response_id: str, response: StoredResponse) -> None:
        size = response.size
        if size > self._max_bytes:  # it would push out all others, and then itself
            return
        with self._lock:
            self._responses[owner, response_id] = response
            self._response_ids |= {(owner, item_id): response_id for item_id in response.output}
            self._size += size
            while len(self._responses) > self._max_responses or self._size > self._max_bytes:
                self._drop_oldest()

    def response(self, owner: bytes, response_id: str) -> StoredResponse | None:
        with self._lock:
            return self._use((owner, response_id))

    def item(self, owner: bytes, item_id: str) -> bytes | None:
        with self._lock:
            response = self._use((owner, self._response_ids.get((owner, item_id), "")))
        return None if response is None else response.output[item_id]

    def _use(self, key: Key) -> StoredResponse | None:
        if key in self._responses:
            self._responses.move_to_end(key)
        return self._responses.get(key)

    def _drop_oldest(self) -> None:
        (owner, _), response = self._responses.popitem(last=False)
        self._size -= response.size
        for item_id in response.output:
            del self._response_ids[owner, item_id]


class LargeReferenceError(Exception):
    """A request refers to more than its thread should parse."""


class ClientResponses:
    """The part of a store that belongs to one API key, for one request. Only a digest of the key is kept."""

    def __init__(self, store: ResponseStore, api_key: bytes, max_read: float = math.inf) -> None:
        """To read more than `max_read` bytes in all raises LargeReferenceError."""
        self._store = store
        self._owner = hashlib.sha256(api_key).digest()
        self._unread = max_read

    def add(self, response_id: str, response: StoredResponse) -> None:
        self._store.add(self._owner, response_id, response)

    def response(self, response_id: str) -> StoredResponse | None:
        response = self._store.response(self._owner, response_id)
        self._count(sum(map(len, response.items)) if response else 0)
        return response

    def item(self, item_id: str) -> bytes | None:
        item = self._store.item(self._owner, item_id)
        self._count(len(item or b""))
        return item

    def _count(self, size: int) -> None:
        self._unread -= size
        if self._unread < 0:
            raise LargeReferenceError
