"""One variable of a forcing store, as it is or held at one year."""

from dataclasses import dataclass, field

import numpy as np
import zarr

from fluxnets import timeaxis
from fluxnets.grids.chunks import ChunkCache, as_slice


def _select(array: zarr.Array, rows: np.ndarray, columns: np.ndarray, *time: slice) -> np.ndarray:
    return np.asarray(array.oindex[(*time, as_slice(rows), as_slice(columns))])


@dataclass(frozen=True)
class Layer:
    """One variable on its own grid.

    Attributes:
        array: `(time, lat, lon)`, or `(lat, lon)` for a map.
        lat, lon: The ascending cell centres in degrees.
        step: The time step, or None for a map.
        first: The number of the first stored interval (see `fluxnets.timeaxis`).
        buffer: Keeps the chunks last read, if there is one.
    """

    array: zarr.Array
    lat: np.ndarray
    lon: np.ndarray
    step: timeaxis.Step | None
    first: int
    buffer: ChunkCache | None = field(default=None, kw_only=True)

    @property
    def stop(self) -> int:
        return self.first + self.array.shape[0]

    def read(self, first: int, stop: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """`(time, rows, columns)` for the intervals `first` to `stop - 1`, NaN beyond the record; one if constant."""
        if self.step is None:
            return _select(self.array, rows, columns)[None]
        if self.first <= first < stop <= self.stop:
            return np.asarray(self._stored(first - self.first, stop - self.first, rows, columns), np.float32)
        values = np.full((stop - first, len(rows), len(columns)), np.nan, np.float32)
        low, high = max(first, self.first), min(stop, self.stop)
        if low < high:
            values[low - first : high - first] = self._stored(low - self.first, high - self.first, rows, columns)
        return values

    def ever_known(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """`(rows, columns)`: whether a node has a value at any time. Reading stops as soon as all have had one."""
        known = np.zeros((len(rows), len(columns)), bool)
        steps, height, _ = self.array.chunks
        for top in range(0, len(rows), height):
            strip = slice(top, top + height)
            for first in range(0, self.array.shape[0], steps):
                values = self._stored(first, min(first + steps, self.array.shape[0]), rows[strip], columns)
                known[strip] |= ~np.isnan(values).all(axis=0)
                if known[strip].all():
                    break
        return known

    def _stored(self, first: int, stop: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if self.buffer:
            return self.buffer.read(first, stop, rows, columns)
        return _select(self.array, rows, columns, slice(first, stop))


@dataclass(frozen=True)
class HeldLayer(Layer):
    """The twelve months from the one numbered `month` stand for all later ones, and 28 February for the 29th."""

    month: int
    is_total: bool

    def read(self, first: int, stop: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        assert self.step
        edges = timeaxis.edges(first, stop, self.step)
        middle = edges[:-1] + np.diff(edges) // 2
        true_month = timeaxis.index_of(middle, "1MS")
        held_month = np.minimum(true_month, self.month + (true_month - self.month) % 12)
        moved = timeaxis.start_of(held_month, "1MS") + (middle - timeaxis.start_of(true_month, "1MS"))
        is_leap_day = timeaxis.index_of(moved, "1MS") > held_month
        moved[is_leap_day] -= np.timedelta64(1, "D")
        source = timeaxis.index_of(moved, self.step)
        runs = np.split(source, np.flatnonzero(np.diff(source) != 1) + 1)
        values = np.concatenate([Layer.read(self, run[0], run[-1] + 1, rows, columns) for run in runs])
        if self.is_total:  # a longer February gets more rain
            lengths = timeaxis.start_of(source + 1, self.step) - timeaxis.start_of(source, self.step)
            values *= (np.diff(edges) / lengths)[:, None, None]
        return values
