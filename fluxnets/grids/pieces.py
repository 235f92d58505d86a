"""One variable in one file, whatever its format, read as `(time, lat, lon)`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fluxnets.errors import UserError
from fluxnets.grids.geometry import Grid


@dataclass(frozen=True, eq=False)
class Piece:
    """What a variable is, and its coordinates in the file's own order."""

    file: str
    name: str
    units: str
    lat: np.ndarray
    lon: np.ndarray
    times: np.ndarray | None
    load: Callable[[np.ndarray, slice, np.ndarray], np.ndarray]
    """Gives float32 `(time, lat, lon)` for positions in time, a span of the file's rows and ascending columns."""
    starts: np.ndarray | None = None  # of the intervals, where the file gives time bounds
    precision: float = 0.0  # the step between packed values
    grain: int = 1  # the number of steps that are compressed together
    from_grib: bool = False
    product: str = ""  # of a MODIS granule
    simulated: bool = False

    def __str__(self) -> str:
        return f"'{self.name}' in {self.file}"

    def read(self, steps: np.ndarray, grid: Grid) -> np.ndarray:
        """The values at these positions in time on part of the piece's grid: float32 `(time, lat, lon)`."""
        rows, columns = grid.positions(self.lat, self.lon)
        stored, order = np.unique(columns, return_inverse=True)
        return pick(pick(self.load(steps, span(rows), stored), rows - rows.min(), 1), order, 2)


def span(index: np.ndarray) -> slice:
    return slice(int(index.min()), int(index.max()) + 1)


def pick(values: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    """`values.take(index, axis)`, without a copy where that keeps or reverses the order."""
    whole = np.arange(values.shape[axis])
    if np.array_equal(index, whole):
        return values
    return np.flip(values, axis) if np.array_equal(index, whole[::-1]) else values.take(index, axis)


def common_grid(pieces: Sequence[Piece]) -> Grid:
    """The grid that all of `pieces` share."""
    first = pieces[0]
    grid = Grid.of(first.lat, first.lon)
    for piece in pieces[1:]:
        if np.array_equal(piece.lat, first.lat) and np.array_equal(piece.lon, first.lon):
            continue
        if not grid.matches(other := Grid.of(piece.lat, piece.lon)):
            raise UserError(
                f"{piece} ({other}) is not on the grid of {first} ({grid}). "
                "Give files of one area and resolution, and build a store for each area."
            )
    return grid
