"""One variable of a forcing store, as it is or held at one year."""

from dataclasses import dataclass

import numpy as np
import zarr

from fluxnets import timeaxis


@dataclass(frozen=True)
class Layer:
    """One variable on its own grid. Without a `step` it is constant in time."""

    array: zarr.Array
    lat: np.ndarray
    lon: np.ndarray
    step: timeaxis.Step | None
    first: int

    @property
    def stop(self) -> int:
        return self.first + self.array.shape[0]

    def read(self, first: int, stop: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """`(time, rows, columns)` for the intervals `first` to `stop - 1`, NaN beyond the record; one if constant."""
        where = tuple(slice(a[0], a[-1] + 1) if (np.diff(a) == 1).all() else a for a in (rows, columns))
        if self.step is None:
            return np.asarray(self.array.oindex[where])[None]
        field = np.full((stop - first, len(rows), len(columns)), np.nan, np.float32)
        low, high = max(first, self.first), min(stop, self.stop)
        if low < high:
            field[low - first : high - first] = self.array.oindex[(slice(low - self.first, high - self.first), *where)]
        return field


@dataclass(frozen=True)
class HeldLayer(Layer):
    """The twelve months from the one numbered `month` stand for all later ones, and 28 February for the 29th."""

    month: int
    is_total: bool

    def read(self, first: int, stop: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        assert self.step
        edges = timeaxis.edges(first, stop, self.step)
        middle = edges[:-1] + np.diff(edges) // 2
        own = timeaxis.index_of(middle, "1MS")
        month = np.minimum(own, self.month + (own - self.month) % 12)
        moved = timeaxis.start_of(month, "1MS") + (middle - timeaxis.start_of(own, "1MS"))
        moved -= (timeaxis.index_of(moved, "1MS") > month) * np.timedelta64(1, "D")
        source = timeaxis.index_of(moved, self.step)
        runs = np.split(source, np.flatnonzero(np.diff(source) != 1) + 1)
        field = np.concatenate([Layer.read(self, run[0], run[-1] + 1, rows, columns) for run in runs])
        if self.is_total:  # a longer February gets more rain
            lengths = timeaxis.start_of(source + 1, self.step) - timeaxis.start_of(source, self.step)
            field *= (np.diff(edges) / lengths)[:, None, None]
        return field
