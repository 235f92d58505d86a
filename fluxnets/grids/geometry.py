"""Latitude-longitude grids: one orientation and one longitude convention, and cutting one grid to another."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_NEAR = 1e-4  # degrees; single-precision coordinates are no better than this


@dataclass(frozen=True, eq=False)
class Grid:
    """Ascending cell centres. `lon` starts in [−180, 180) and passes 180 only across the date line."""

    lat: np.ndarray
    lon: np.ndarray

    @classmethod
    def of(cls, lat: np.ndarray, lon: np.ndarray) -> "Grid":
        """The grid that has these coordinates, given in any order and convention."""
        nodes = np.unique(_east_of(-180, lon))
        gaps = np.diff(nodes, prepend=nodes[-1] - 360)
        west = -180 if _circles_globe(nodes) else nodes[gaps.argmax()]
        return cls(np.unique(lat), np.sort(_east_of(west, nodes)))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lat), len(self.lon)

    @property
    def spacing(self) -> float:
        """The usual distance between nodes in degrees; 0 for a single cell."""
        gaps = np.concatenate([np.diff(self.lat), np.diff(self.lon)])
        return float(np.median(gaps)) if gaps.size else 0.0

    def __str__(self) -> str:
        extent = f"{self.lat[0]:g} to {self.lat[-1]:g}°N, {self.lon[0]:g} to {self.lon[-1]:g}°E"
        return f"{len(self.lat)}×{len(self.lon)} cells, {extent}"

    def __getitem__(self, window: tuple[slice, slice]) -> "Grid":
        return Grid(self.lat[window[0]], self.lon[window[1]])

    def matches(self, other: "Grid") -> bool:
        pairs = ((self.lat, other.lat), (self.lon, other.lon))
        return self.shape == other.shape and all(np.allclose(*pair, rtol=0, atol=_NEAR) for pair in pairs)

    def inside(self, region: "Grid") -> "Grid":
        """The cells whose centres lie between the outer nodes of `region`; failing those, the nearest on that axis."""
        return self._cut(region, _inside)

    def around(self, region: "Grid") -> "Grid":
        """The fewest cells from which every node of `region` can be interpolated."""
        return self._cut(region, _around)

    def positions(self, lat: np.ndarray, lon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where this grid's rows and columns are among a file's own coordinates."""
        return _find(self.lat, lat), _find(self.lon, _east_of(self.lon[0], lon))

    def _cut(self, region: "Grid", choose: Callable[[np.ndarray, float, float, float], np.ndarray]) -> "Grid":
        height, width = (np.diff(axis).max(initial=self.spacing) + _NEAR for axis in (self.lat, self.lon))
        lat = choose(self.lat, region.lat[0], region.lat[-1], height)
        if _circles_globe(region.lon):
            return Grid(lat, self.lon)
        west, east = region.lon[0], region.lon[-1]
        return Grid(lat, choose(np.sort(_east_of((west + east) / 2 - 180, self.lon)), west, east, width))


def _east_of(west: float, lon: np.ndarray) -> np.ndarray:
    """The same meridians, numbered from `west` to `west + 360`."""
    return np.round(lon - 360 * np.floor((lon - west + _NEAR) / 360), 9)


def _circles_globe(lon: np.ndarray) -> bool:
    gaps = np.diff(lon, append=lon[0] + 360)
    return len(lon) > 2 and bool(gaps.max() < 1.5 * np.median(gaps))


def _inside(nodes: np.ndarray, low: float, high: float, cell: float) -> np.ndarray:
    inside = nodes[(nodes >= low - _NEAR) & (nodes <= high + _NEAR)]
    distance = np.abs(nodes - (low + high) / 2)
    return inside if inside.size or distance.min() > cell / 2 + _NEAR else nodes[[distance.argmin()]]


def _around(nodes: np.ndarray, low: float, high: float, cell: float) -> np.ndarray:
    if not _inside(nodes, low, high, cell).size:
        return nodes[:0]
    nodes = nodes[(nodes > low - cell) & (nodes < high + cell)]
    first = max(int(np.searchsorted(nodes, low + _NEAR)) - 1, 0)
    return nodes[first : np.searchsorted(nodes, high - _NEAR) + 1]


def _find(wanted: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    order = np.argsort(nodes, kind="stable")
    return order[np.searchsorted(nodes[order], wanted - 2 * _NEAR)]
