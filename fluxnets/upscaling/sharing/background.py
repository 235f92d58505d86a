"""The threads that read ahead of a model and write behind it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

ResultT = TypeVar("ResultT")
_READS_AHEAD_PER_THREAD = 4  # a read is one driver of one tile for one block


class BackgroundWork:
    """Reads on some `threads`, in the order in which they were ordered, and writes on one more.

    Only a few reads are done before their results are taken, and only one write waits, which bounds the memory.
    """

    def __init__(self, threads: int) -> None:
        self._readers, self._writer = ThreadPoolExecutor(threads), ThreadPoolExecutor(1)
        self._room = threads * _READS_AHEAD_PER_THREAD
        self._waiting: list[Callable] = []
        self._started: dict[Callable, Future] = {}
        self._last_write: list[Future] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def order(self, read: Callable[[], ResultT]) -> Callable[[], ResultT]:
        """Have `read` called soon. Returns a function that waits for its result, and that is to be called once."""
        self._waiting.append(read)
        self._start_more()
        return lambda: self._take(read)

    def write(self, write: Callable[[], None]) -> Future:
        """Start `write` once the one before is over. If it fails, its future raises the error."""
        wait(self._last_write)
        self._last_write = [self._writer.submit(write)]
        return self._last_write[0]

    def _take(self, read: Callable[[], ResultT]) -> ResultT:
        if read in self._waiting:
            self._waiting.remove(read)
            return read()
        future = self._started.pop(read)
        self._start_more()
        return future.result()

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < self._room:
            read = self._waiting.pop(0)
            self._started[read] = self._readers.submit(read)
