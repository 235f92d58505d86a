"""The task that fills the long gaps of a satellite record, in a new store or in one that grows or is mended."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fluxnets.grids import seasons
from fluxnets.grids.draft import Draft
from fluxnets.grids.groups import Group, cuts
from fluxnets.grids.store import FILLED_SUFFIX, OBSERVED_SUFFIX
from fluxnets.grids.writing import Chunks, Outcome, Task


class Filling(Task):
    """The long gaps in one chunk's height of rows, over the whole record. It needs every window written.

    It starts from the observed values alone, so it can be repeated, and writes only the chunks that change.
    """

    @property
    def effort(self) -> float:
        return self.group.size * len(self.group.arrays) * (self.part.stop - self.part.start) / self.group.grid.shape[0]

    @property
    def _windows(self) -> list[slice]:
        return cuts(len(self.group.intervals), self.group.chunks[0])

    def work(self) -> Outcome:
        chunks = Chunks(self.draft, self.group)
        counts: Counter[str] = Counter()
        for name in self.group.arrays:
            for columns in cuts(self.group.grid.shape[1], self.group.chunks[2]):
                tile = (self.part, columns)
                if self.group.adds_data or self._is_being_mended(chunks, name, tile):
                    filled = self._fill(chunks, name, tile)
                    counts.update({name: -filled, name + FILLED_SUFFIX: filled})
        return Outcome(dict(chunks.written), dict(counts))

    def _is_being_mended(self, chunks: Chunks, name: str, tile: tuple[slice, slice]) -> bool:
        has_values = any(chunks.is_drafted(name, "", (steps, *tile)) for steps in self._windows)
        return has_values or chunks.is_drafted(name, FILLED_SUFFIX, tile)

    def _fill(self, chunks: Chunks, name: str, tile: tuple[slice, slice]) -> int:
        length = len(self.group.intervals)
        values = np.empty((length, *self.group.grid[tile].shape), np.float32)
        for steps in self._windows:
            observed = self._read(chunks, name, OBSERVED_SUFFIX, (steps, *tile))
            values[steps] = np.where(observed, self._read(chunks, name, "", (steps, *tile)), np.nan)
        filled = seasons.fill_long_gaps(values.reshape(length, -1), self.group.intervals.start)
        for steps in self._windows:
            chunk = (steps, *tile)
            # A chunk in the draft may be from an attempt that was killed before it could note the entry.
            is_drafted = chunks.is_drafted(name, "", chunk)
            if is_drafted or not np.array_equal(values[steps], self._read(chunks, name, "", chunk), equal_nan=True):
                chunks.array(name, even_if_empty=True)[chunk] = values[steps]
        chunks.array(name, FILLED_SUFFIX)[tile] = filled.reshape(values.shape[1:]) / length
        return int(filled.sum())

    def _read(self, chunks: Chunks, name: str, suffix: str, chunk: tuple[slice, ...]) -> np.ndarray:
        """A chunk from the draft, or from its base if that has it and no task has written it anew."""
        is_in_base = chunk[0].start < self.group.kept(name) and not chunks.is_drafted(name, suffix, chunk)
        array = chunks.base_array(name, suffix) if is_in_base else chunks.array(name, suffix)
        return np.asarray(array[chunk])


def list_fillings(draft: Draft, groups: Sequence[Group]) -> list[Filling]:
    """The filling that follows the windows, in an order that depends on `groups` alone."""
    gappy = [group for group in groups if group.gappy]
    return [Filling(draft, group, rows) for group in gappy for rows in cuts(group.grid.shape[0], group.chunks[1])]
