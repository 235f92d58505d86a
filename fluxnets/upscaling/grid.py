"""The product's grid: a region of the forcing's cells, as they are or pooled into coarser ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fluxnets.errors import UserError
from fluxnets.features.prepare import Places
from fluxnets.grids.extent import Extent
from fluxnets.grids.geometry import Grid
from fluxnets.grids.store import ForcingStore
from fluxnets.upscaling.tiles import Tile


@dataclass(frozen=True)
class Cells:
    """A tile's land cells, ordered by the product cell that each lies in.

    `land` `(lat, lon)` marks the product cells that have any. `starts` gives each one's first place, `weights` each
    place's share of its product cell's land, and `land_fraction` the share of each product cell that this land covers.
    """

    places: Places
    land: np.ndarray
    starts: np.ndarray
    weights: np.ndarray
    land_fraction: np.ndarray
    area: np.ndarray  # of each place's land, relative to a whole cell at the equator
    computed: np.ndarray | None = None  # the numbers of the places that ever have weather; None for all

    @property
    def computed_places(self) -> Places:
        """The places at which the models are run."""
        if self.computed is None:
            return self.places
        return Places(self.places.lat[self.computed], self.places.lon[self.computed], self.places.igbp[self.computed])

    def on_all_places(self, sums: np.ndarray, axis: int) -> np.ndarray:
        """Sums or counts at the `computed_places`, with zero put in for the others."""
        if self.computed is None:
            return sums
        widened = np.zeros((*sums.shape[:axis], len(self.weights), *sums.shape[axis + 1 :]), sums.dtype)
        widened.swapaxes(0, axis)[self.computed] = sums.swapaxes(0, axis)
        return widened

    def pool(self, values: np.ndarray, axis: int) -> np.ndarray:
        """The area-weighted mean over the places of each product cell."""
        if len(self.starts) == len(self.weights):
            return values
        weights = self.weights.reshape(-1, *[1] * (values.ndim - 1 - axis))
        return np.add.reduceat(values * weights, self.starts, axis=axis)


@dataclass(frozen=True)
class Axis:
    """The forcing's cells at `source`, centred at `fine`, each in the cell `pooled` of the product's `centres`."""

    source: np.ndarray
    fine: np.ndarray
    pooled: np.ndarray
    centres: np.ndarray

    @classmethod
    def of(cls, source: np.ndarray, fine: np.ndarray, origin: float, resolution: float | None) -> "Axis":
        if resolution is None:
            return cls(source, fine, np.arange(len(fine)), fine)
        numbers = np.floor((fine - origin) / resolution).astype(int)
        centres = origin + (np.arange(numbers[0], numbers[-1] + 1) + 0.5) * resolution
        return cls(source, fine, numbers - numbers[0], centres.round(9))

    def within(self, cells: slice) -> slice:
        return slice(*np.searchsorted(self.pooled, [cells.start, cells.stop]))


@dataclass(frozen=True)
class ProductGrid:
    """`factor` of the forcing's cells, each `spacing` degrees wide, span one of the product's.

    A cell at which none of the variables `weather` ever has a value can have no prediction.
    """

    lat: Axis
    lon: Axis
    spacing: float
    factor: int
    weather: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, forcing: ForcingStore, extent: Extent, resolution: float | None, weather: Sequence[str] = ()
    ) -> "ProductGrid":
        whole = Grid(forcing.lat, forcing.lon)
        grid = extent.cells(whole, Grid.inside, str(forcing.path))
        factor = _factor(whole, resolution) if resolution is not None else 1
        rows, columns = grid.positions(whole.lat, whole.lon)
        coarse = resolution if factor > 1 else None
        lat, lon = Axis.of(rows, grid.lat, -90, coarse), Axis.of(columns, grid.lon, -180, coarse)
        return cls(lat, lon, whole.spacing, factor, tuple(weather))

    def land_counts(self, forcing: ForcingStore) -> np.ndarray:
        """The number of land cells in each of the product's cells, `(lat, lon)`."""
        counts = forcing.land(self.lat.source, self.lon.source, self.weather)[0]
        for dimension, axis in enumerate((self.lat, self.lon) if self.factor > 1 else ()):
            starts = np.searchsorted(axis.pooled, np.arange(len(axis.centres)))
            counts = np.add.reduceat(counts, starts, axis=dimension, dtype=np.int32)
        return counts

    def cells(self, forcing: ForcingStore, tile: Tile) -> Cells:
        north, east = tile.where
        rows, columns = self.lat.within(north), self.lon.within(east)
        is_land, codes = forcing.land(self.lat.source[rows], self.lon.source[columns], self.weather)
        row, column = np.nonzero(is_land)
        land = np.zeros((len(self.lat.centres[north]), len(self.lon.centres[east])), bool)
        owner = (
            (self.lat.pooled[rows][row] - north.start) * land.shape[1] + self.lon.pooled[columns][column] - east.start
        )
        order = np.argsort(owner, kind="stable")
        row, column = row[order], column[order]
        places = Places(self.lat.fine[rows][row], self.lon.fine[columns][column], codes[row, column])
        owners, starts, pooled = np.unique(owner[order], return_index=True, return_inverse=True)
        land.flat[owners] = True
        # A cell that the land-cover map calls land keeps a trace of weight, even where the land fraction disagrees.
        area = np.cos(np.radians(places.lat)) * np.maximum(forcing.land_fraction(places.lat, places.lon), 1e-6)
        total, centres = np.add.reduceat(area, starts), self.lat.centres[north][owners // land.shape[1]]
        curvature = np.sinc(self.spacing / 360) / np.sinc(self.factor * self.spacing / 360)
        fraction = curvature * total / np.cos(np.radians(centres)) / self.factor**2
        return Cells(
            places=places,
            land=land,
            starts=starts,
            weights=area / total[pooled],
            land_fraction=np.minimum(fraction, 1),
            area=area,
            computed=self._computed(forcing, places),
        )

    def _computed(self, forcing: ForcingStore, places: Places) -> np.ndarray | None:
        if not forcing.has_land_mask:  # the land is then the cells that have weather
            return None
        has_weather = forcing.has_weather(self.weather, places.lat, places.lon)
        if has_weather.all():
            return None
        # A tile without any weather runs one cell, so that it is written and counted like the others.
        return np.flatnonzero(has_weather) if has_weather.any() else np.array([0])


def _factor(grid: Grid, resolution: float) -> int:
    factor = resolution / grid.spacing if grid.spacing else 0.0
    if not 0.999 < factor < 1e6 or abs(factor - round(factor)) > 1e-3:
        raise UserError(
            f"The resolution must be a whole multiple of the forcing's {grid.spacing:g}°, not {resolution}."
        )
    edges = np.concatenate([grid.lat + 90, grid.lon + 180]) / grid.spacing - 0.5
    if round(factor) > 1 and np.abs(edges - edges.round()).max() > 0.05:
        raise UserError(
            "The forcing's cells do not nest in a coarser grid. Add a land-cover map, or keep their resolution."
        )
    return round(factor)
