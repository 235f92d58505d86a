"""Bilinear interpolation from a source's grid to scattered cells."""

import numpy as np
from einops import rearrange

from fluxnets.runtime.jit import compiled

_ON_NODE = 1e-3  # of the spacing: coordinates are often stored as float32


class Bilinear:
    """Interpolates fields from the grid of a source to scattered cells.

    Missing nodes, such as ERA5-Land's sea, are left out and the others weighted up. A cell more than half a spacing
    outside the source is NaN. A source that circles the globe is joined where its longitudes end.

    Args:
        source_lat, source_lon: The source's ascending axes, in degrees.
        lat, lon: `(cell,)`, in degrees.

    Attributes:
        rows, columns: The source's nodes that are needed.
        corners: `(cell, 4)`, positions among those nodes when they are flattened.
        weights: `(cell, 4)`.
        is_used: `(row, column)`: whether a node is the corner of some cell.
    """

    def __init__(self, source_lat: np.ndarray, source_lon: np.ndarray, lat: np.ndarray, lon: np.ndarray) -> None:
        count = len(source_lon)
        spacing = (source_lon[-1] - source_lon[0]) / max(count - 1, 1)
        if count * spacing > 360 - spacing / 2:
            source_lon = np.append(source_lon, source_lon[0] + 360)
        middle = (source_lon[0] + source_lon[-1]) / 2
        lon_near_source = (lon - middle + 180) % 360 - 180 + middle
        rows, row_weights = _bracket(source_lat, lat)
        columns, column_weights = _bracket(source_lon, lon_near_source)
        self.rows, row_of = np.unique(rows, return_inverse=True)
        self.columns, column_of = np.unique(columns % count, return_inverse=True)
        corners = row_of.reshape(-1, 2, 1) * len(self.columns) + column_of.reshape(-1, 1, 2)
        weights = row_weights[:, :, None] * column_weights[:, None, :]
        self.corners = rearrange(corners, "cell y x -> cell (y x)").astype(np.uint32)
        self.weights = rearrange(weights, "cell y x -> cell (y x)").astype(np.float32)
        self.is_used = np.zeros((len(self.rows), len(self.columns)), bool)
        self.is_used.flat[self.corners] = True
        self._is_on_nodes = bool((self.weights[:, 0] == 1).all())
        # Where each run of cells with the same corners begins, and where the last ends.
        changes = np.flatnonzero((self.corners[1:] != self.corners[:-1]).any(axis=1)) + 1
        self._runs = np.unique(np.concatenate([[0], changes, [len(lat)]])).astype(np.uint64)

    def __call__(self, field: np.ndarray) -> np.ndarray:
        """`(time, rows, columns)` to float32 `(time, cell)`."""
        nodes = np.ascontiguousarray(field, dtype=np.float32).reshape(len(field), len(self.rows) * len(self.columns))
        if self._is_on_nodes:
            return nodes.take(self.corners[:, 0], axis=1)
        return _interpolate(nodes, self.corners, self.weights, self._runs)


def _bracket(axis: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes on either side of each cell along one axis, and their weights: both `(cell, 2)`."""
    position = np.interp(points, axis, np.arange(len(axis)))
    position = np.where(np.abs(position - position.round()) < _ON_NODE, position.round(), position)
    margin = np.diff(axis).mean() / 2 if len(axis) > 1 else np.inf
    inside = (points >= axis[0] - margin) & (points <= axis[-1] + margin)
    nodes = np.column_stack([np.floor(position), np.ceil(position)]).astype(np.int64)
    above = position - nodes[:, 0]
    return nodes, np.column_stack([1 - above, above]) * np.where(inside, 1, np.nan)[:, None]


@compiled(error_model="numpy", fastmath={"contract"})
def _interpolate(nodes: np.ndarray, corners: np.ndarray, weights: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """A run's cells share their four nodes, which are fetched and checked once for all of them."""
    out = np.empty((len(nodes), len(corners)), np.float32)
    for t in range(len(nodes)):
        field, cells = nodes[t], out[t]
        for run in range(len(runs) - 1):
            first, stop = runs[run], runs[run + 1]
            a, b = field[corners[first, 0]], field[corners[first, 1]]
            c, d = field[corners[first, 2]], field[corners[first, 3]]
            if not np.isnan(a + b + c + d):
                for i in range(first, stop):
                    cells[i] = weights[i, 0] * a + weights[i, 1] * b + weights[i, 2] * c + weights[i, 3] * d
                continue
            for i in range(first, stop):
                total = weight = np.float32(0)
                for corner in range(4):
                    value = field[corners[i, corner]]
                    if not np.isnan(value):
                        total += weights[i, corner] * value
                        weight += weights[i, corner]
                cells[i] = total / weight
    return out
