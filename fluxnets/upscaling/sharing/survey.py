"""What a tile needs of the whole forcing beside its predictions, gathered without decoding any chunk again."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from fluxnets.upscaling.drivers import CellClimate
from fluxnets.upscaling.extending.checkpoint import TileCheckpoints
from fluxnets.upscaling.sharing.background import BackgroundWork


class Survey:
    """Takes a tile's climate and checksums through the `record` of the forcing, in step with the models' reading.

    Args:
        readers: Each has a `read_until`.
        record: The first step of each block of the whole forcing.
        background: Where they read.
    """

    def __init__(
        self, readers: Sequence[CellClimate | TileCheckpoints], record: range, background: BackgroundWork
    ) -> None:
        self._readers, self._background = readers, background
        self._reached, self._length = record.start, record.step
        self._ordered: Callable[[], None] | None = None

    def order(self, stop: int) -> None:
        """Have the steps before `stop` read in the background."""
        self.wait()
        if stop > self._reached:
            self._reached, self._ordered = stop, self._background.order(partial(self._read_until, stop))

    def wait(self) -> None:
        """Return once what was ordered has been read."""
        ordered, self._ordered = self._ordered, None
        if ordered:
            ordered()

    def catch_up(self, stop: int) -> Iterator[None]:
        """Read on to step `stop` through time that no model runs in, and pause after each block."""
        while self._reached < stop:
            self.order(min(self._reached + self._length, stop))
            yield
        self.wait()

    def _read_until(self, stop: int) -> None:
        for reader in self._readers:
            reader.read_until(stop)
