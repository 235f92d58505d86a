"""The product's grid: a region of the forcing's cells, perhaps pooled into coarser ones, and cut into tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from fluxnets.errors import UserError
from fluxnets.features.resampling import Places
from fluxnets.grids.geometry import Extent, Grid
from fluxnets.grids.store import ForcingStore

_EVEN_SHARDS = 1.01  # the heaviest over the lightest
_LEAST_LAND_FRACTION = 1e-6  # a cell that the land-cover map calls land keeps some weight, whatever its land fraction


class Tile(NamedTuple):
    """A square of the product's grid, `size` cells wide. It is one task, and one storage chunk in space."""

    row: int
    column: int
    size: int
    land_cells: int  # of the forcing, which set its cost

    @property
    def name(self) -> str:
        return f"{self.row}_{self.column}"

    @property
    def where(self) -> tuple[slice, slice]:
        """Its rows and columns in the product."""
        top, left = self.row * self.size, self.column * self.size
        return slice(top, top + self.size), slice(left, left + self.size)


def land_tiles(land: np.ndarray, size: int) -> list[Tile]:
    """The tiles, `size` wide, that hold some of `land` `(lat, lon)`; fullest first, so that no long task comes last."""
    strips = np.array([land[top : top + size].sum(axis=0) for top in range(0, len(land), size)])
    counts = np.add.reduceat(strips, np.arange(0, land.shape[1], size), axis=1)
    tiles = [Tile(int(row), int(column), size, int(counts[row, column])) for row, column in np.argwhere(counts)]
    return sorted(tiles, key=lambda tile: -tile.land_cells)


def neighbourhoods(tiles: Sequence[Tile], count: int) -> list[list[Tile]]:
    """The `tiles` in `count` compact parts of about equal land; in fewer, if the tiles are too few or too unequal."""
    if count <= 1 or len(tiles) <= 1:
        return [list(tiles)]
    cuts = []
    for axis in (0, 1):  # a tile begins with its row and its column
        ordered = sorted(tiles, key=itemgetter(axis, 1 - axis))
        land = np.cumsum([tile.land_cells for tile in ordered])
        cut = int(np.abs(land[:-1] - land[-1] * (count // 2) / count).argmin()) + 1
        length = sum(tile[axis] == ordered[cut][axis] for tile in tiles)
        cuts.append((length, ordered[:cut], ordered[cut:]))
    _, one_side, other_side = min(cuts, key=itemgetter(0))  # tiles along the cut share chunks of the forcing
    return neighbourhoods(one_side, count // 2) + neighbourhoods(other_side, count - count // 2)


def assign_shards(tiles: Sequence[Tile], shards: int) -> list[int]:
    """The shard of each of `tiles`, from 0 to `shards - 1`. All get about as many land cells, mostly as neighbours."""
    shards = min(shards, len(tiles))
    parts = sorted(neighbourhoods(tiles, shards), key=lambda part: -max((tile.land_cells for tile in part), default=0))
    part_of = {tile: number for number, part in enumerate(parts) for tile in part}
    assigned, cells = np.array([part_of[tile] for tile in tiles], int), np.array([tile.land_cells for tile in tiles])
    while len(tiles) and _even_out(assigned, cells, shards):
        pass
    return assigned.tolist()


def _even_out(assigned: np.ndarray, cells: np.ndarray, shards: int) -> bool:
    """Give the lightest shard the tile that does most to even them, perhaps for one of its own. False if none does."""
    loads = np.bincount(assigned, cells, shards)
    lightest = loads.argmin()
    is_even = loads.max() < _EVEN_SHARDS * loads.min()  # exchanges would then part neighbours for little gain
    own = np.flatnonzero((assigned == lightest) & ~is_even)
    moved = cells[:, None] - np.append(cells[own], 0)  # (tile taken, tile given back or none)
    gains = moved * (loads[assigned, None] - loads.min() - moved)
    if gains.max() <= 0:
        return False
    taken, given = np.unravel_index(gains.argmax(), gains.shape)
    if given < len(own):
        assigned[own[given]] = assigned[taken]
    assigned[taken] = lightest
    return True


@dataclass(frozen=True)
class TileCells:
    """A tile's land. A place is a land cell of the forcing; a cell of the product holds one or more places.

    Attributes:
        places: Ordered by the product cell that each lies in.
        land: `(lat, lon)`: the product cells that hold a place.
        starts: `(cell,)`: the first place of each of these.
        weights: `(place,)`: each place's share of its product cell's land.
        land_fraction: `(cell,)`: the share of each product cell that is land.
        area: `(place,)`: the area of each place's land, relative to a whole cell at the equator.
        computed: The positions of the places that ever have weather; None if all do.
    """

    places: Places
    land: np.ndarray
    starts: np.ndarray
    weights: np.ndarray
    land_fraction: np.ndarray
    area: np.ndarray
    computed: np.ndarray | None = None

    @property
    def computed_places(self) -> Places:
        """The places at which the models are run."""
        if self.computed is None:
            return self.places
        return Places(self.places.lat[self.computed], self.places.lon[self.computed], self.places.igbp[self.computed])

    def on_all_places(self, sums: np.ndarray, axis: int) -> np.ndarray:
        """`sums` that have the `computed_places` along `axis`, with zero put in for the other places."""
        if self.computed is None:
            return sums
        widened = np.zeros((*sums.shape[:axis], len(self.weights), *sums.shape[axis + 1 :]), sums.dtype)
        widened.swapaxes(0, axis)[self.computed] = sums.swapaxes(0, axis)
        return widened

    def pool(self, values: np.ndarray, axis: int) -> np.ndarray:
        """The area-weighted mean for each product cell of `values`, which have the places along `axis`."""
        if len(self.starts) == len(self.weights):
            return values
        weights = np.expand_dims(self.weights, tuple(range(1, values.ndim - axis)))
        return np.add.reduceat(values * weights, self.starts, axis=axis)


@dataclass(frozen=True)
class ProductAxis:
    """Latitude or longitude: the forcing's cells in the region, and the product's cells that they lie in."""

    forcing_index: np.ndarray  # (forcing cell,): its position in the forcing store
    forcing_centres: np.ndarray  # (forcing cell,), degrees
    product_index: np.ndarray  # (forcing cell,): the product cell that holds it
    centres: np.ndarray  # (product cell,), degrees

    @classmethod
    def pooled(cls, index: np.ndarray, centres: np.ndarray, origin: float, resolution: float | None) -> "ProductAxis":
        """The forcing's cells at `index` and `centres`, in cells of `resolution` degrees from `origin`, if given."""
        if resolution is None:
            return cls(index, centres, np.arange(len(centres)), centres)
        numbers = np.floor((centres - origin) / resolution).astype(int)
        coarse_centres = origin + (np.arange(numbers[0], numbers[-1] + 1) + 0.5) * resolution
        return cls(index, centres, numbers - numbers[0], coarse_centres.round(9))

    def part(self, cells: slice) -> "ProductAxis":
        """The axis of the product's `cells` alone."""
        inside = slice(*np.searchsorted(self.product_index, [cells.start, cells.stop]))
        product_index = self.product_index[inside] - cells.start
        return ProductAxis(self.forcing_index[inside], self.forcing_centres[inside], product_index, self.centres[cells])


@dataclass(frozen=True)
class ProductGrid:
    """The cells of a product.

    Attributes:
        spacing: The width of the forcing's cells, in degrees.
        factor: How many of them span one of the product's.
        weather: A cell at which none of these variables ever has a value can have no prediction.
    """

    lat: ProductAxis
    lon: ProductAxis
    spacing: float
    factor: int
    weather: tuple[str, ...] = ()

    @classmethod
    def from_forcing(
        cls, forcing: ForcingStore, extent: Extent, resolution: float | None, weather: Sequence[str] = ()
    ) -> "ProductGrid":
        """The cells of `forcing` inside `extent`, pooled to `resolution` degrees if that is given."""
        whole = Grid(forcing.lat, forcing.lon)
        region = extent.cells(whole, Grid.inside, str(forcing.path))
        factor = _pooling_factor(whole, resolution) if resolution is not None else 1
        rows, columns = region.positions(whole.lat, whole.lon)
        coarse = resolution if factor > 1 else None
        lat = ProductAxis.pooled(rows, region.lat, -90, coarse)
        lon = ProductAxis.pooled(columns, region.lon, -180, coarse)
        return cls(lat, lon, whole.spacing, factor, tuple(weather))

    def land_counts(self, forcing: ForcingStore) -> np.ndarray:
        """The number of land cells of `forcing` in each of the product's cells, `(lat, lon)`."""
        counts, _ = forcing.land(self.lat.forcing_index, self.lon.forcing_index, self.weather)
        if self.factor > 1:
            for dimension, axis in enumerate((self.lat, self.lon)):
                starts = np.searchsorted(axis.product_index, np.arange(len(axis.centres)))
                counts = np.add.reduceat(counts, starts, axis=dimension, dtype=np.int32)
        return counts

    def cells(self, forcing: ForcingStore, tile: Tile) -> TileCells:
        """The land that `forcing` has in `tile`."""
        lat, lon = self.lat.part(tile.where[0]), self.lon.part(tile.where[1])
        is_land, igbp = forcing.land(lat.forcing_index, lon.forcing_index, self.weather)
        rows, columns = np.nonzero(is_land)
        product_cell = lat.product_index[rows] * len(lon.centres) + lon.product_index[columns]
        order = np.argsort(product_cell, kind="stable")
        rows, columns = rows[order], columns[order]
        places = Places(lat.forcing_centres[rows], lon.forcing_centres[columns], igbp[rows, columns])
        land_cells, starts, cell_of_place = np.unique(product_cell[order], return_index=True, return_inverse=True)
        land = np.zeros((len(lat.centres), len(lon.centres)), bool)
        land.flat[land_cells] = True

        fraction = np.maximum(forcing.land_fraction(places.lat, places.lon), _LEAST_LAND_FRACTION)
        area = np.cos(np.radians(places.lat)) * fraction
        land_area = np.add.reduceat(area, starts)
        weights = area / land_area[cell_of_place]
        # The cosine at a cell's centre overstates its area, and the more so the wider it is.
        curvature = np.sinc(self.spacing / 360) / np.sinc(self.factor * self.spacing / 360)
        cell_lat = lat.centres[land_cells // len(lon.centres)]
        land_fraction = np.minimum(curvature * land_area / np.cos(np.radians(cell_lat)) / self.factor**2, 1)
        return TileCells(places, land, starts, weights, land_fraction, area, self._places_with_weather(forcing, places))

    def _places_with_weather(self, forcing: ForcingStore, places: Places) -> np.ndarray | None:
        if not forcing.has_land_mask:  # the land is then the cells that have weather
            return None
        has_weather = forcing.has_weather(self.weather, places.lat, places.lon)
        if has_weather.all():
            return None
        # A tile without any weather runs one cell, so that it is written and counted like the others.
        return np.flatnonzero(has_weather) if has_weather.any() else np.array([0])


def _pooling_factor(grid: Grid, resolution: float) -> int:
    factor = resolution / grid.spacing if grid.spacing else 0.0
    if not 0.999 < factor < 1e6 or abs(factor - round(factor)) > 1e-3:
        raise UserError(
            f"The resolution must be a whole multiple of the forcing's {grid.spacing:g}°, not {resolution}."
        )
    edges = np.concatenate([grid.lat + 90, grid.lon + 180]) / grid.spacing - 0.5  # in cells, from the south-west
    if round(factor) > 1 and np.abs(edges - edges.round()).max() > 0.05:
        raise UserError(
            "The forcing's cells do not nest in a coarser grid. Add a land-cover map, or keep their resolution."
        )
    return round(factor)
