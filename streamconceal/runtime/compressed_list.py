"""A sequence for per-frame records, which as Python objects would take gigabytes in a long recording."""

import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar, overload

T = TypeVar("T")
PAGE_SIZE = 256


@lru_cache(maxsize=8)
def _load_page(page: bytes) -> list[Any]:
    return pickle.loads(zlib.decompress(page))


class CompressedList(Sequence[T]):
    """An append-only list that stores its items as compressed pages of pickles.

    The last PAGE_SIZE appended items may still be modified, until `compress` is called. Reading returns
    copies, which must not be modified.
    """

    __slots__ = ("_compressed_count", "_pages", "_tail")

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._pages: list[bytes] = []
        self._tail: list[T] = []
        self._compressed_count = 0
        for item in items:
            self.append(item)
        self.compress()

    def append(self, item: T) -> None:
        if self._compressed_count % PAGE_SIZE:
            self._tail = list(_load_page(self._pages.pop()))
            self._compressed_count -= len(self._tail)
        self._tail.append(item)
        if len(self._tail) == 2 * PAGE_SIZE:
            self._compress_page()

    def compress(self) -> None:
        while self._tail:
            self._compress_page()

    def _compress_page(self) -> None:
        items, self._tail = self._tail[:PAGE_SIZE], self._tail[PAGE_SIZE:]
        self._pages.append(zlib.compress(pickle.dumps(items), 1))
        self._compressed_count += len(items)

    def __len__(self) -> int:
        return self._compressed_count + len(self._tail)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[item_index] for item_index in range(len(self))[index]]
        index = range(len(self))[index]
        if index >= self._compressed_count:
            return self._tail[index - self._compressed_count]
        return _load_page(self._pages[index // PAGE_SIZE])[index % PAGE_SIZE]

    def __iter__(self) -> Iterator[T]:
        for page in self._pages:
            yield from _load_page(page)
        yield from self._tail
