"""An iterator with lookahead that reads only the items that the caller requests."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class PeekableIterator(Generic[T]):
    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)
        self._buffer: deque[T] = deque()

    def __iter__(self) -> Iterator[T]:
        while self.peek() is not None:
            yield self._buffer.popleft()

    def peek(self, index: int = 0) -> T | None:
        while len(self._buffer) <= index:
            item = next(self._items, None)
            if item is None:
                return None
            self._buffer.append(item)
        return self._buffer[index]

    def peek_many(self, max_count: int) -> Iterator[T]:
        for index in range(max_count):
            if (item := self.peek(index)) is None:
                return
            yield item
