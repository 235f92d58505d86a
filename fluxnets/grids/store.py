"""Reading a forcing store. docs/formats.md describes the layout."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from fluxnets import timeaxis
from fluxnets.domain.variables import IGBP, NOT_LAND, REANALYSIS_SUFFIX, UNCLASSIFIED, describe
from fluxnets.errors import UserError
from fluxnets.grids.chunks import ChunkCache
from fluxnets.grids.existing import open_arrays, read_history
from fluxnets.grids.geometry import Grid
from fluxnets.grids.groups import OBSERVED_SUFFIX
from fluxnets.grids.interpolation import Bilinear
from fluxnets.grids.layer import HeldLayer, Layer
from fluxnets.runtime import storage
from fluxnets.runtime.contents import CheckedStore


class ForcingStore:
    """The complete forcing store at `path`. Methods take cells as `lat` and `lon` of shape `(cell,)`, in degrees.

    Attributes:
        layers: Each variable but the land cover, by its name.
        met: One layer of the meteorology, all of which share their grid and period.
        lat, lon: The axes of a product made from the store: those of the land cover, or else of the meteorology.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = storage.as_path(path)
        root = storage.open_store(self.path, "forcing")
        if not root.attrs["complete"]:
            raise UserError(f"{path} is incomplete. Run its `fluxnets forcing` command again to finish it.")
        self.simulated, self.fingerprint = bool(root.attrs["simulated"]), str(root.attrs["fingerprint"])
        self.layers: dict[str, Layer] = {}
        self._weather: set[str] = set()
        self._bilinears: dict[tuple[bytes, ...], Bilinear] | None = None
        for name, array in open_arrays(self.path, root).items():
            is_flag = name.endswith(OBSERVED_SUFFIX) and array.values.dtype == np.uint8
            if not is_flag:
                self.layers[name] = Layer(array.values, array.grid.lat, array.grid.lon, array.step, array.intervals[0])
            if array.folder == "met":
                self.met = self.layers[name]
                self._weather.add(name)
        self._land_cover = self.layers.pop("igbp", None)
        grid = self._land_cover or self.met
        self.lat, self.lon = grid.lat, grid.lon

    @property
    def has_land_cover(self) -> bool:
        return self._land_cover is not None

    @property
    def has_land_mask(self) -> bool:
        """Whether a map tells land from sea."""
        return self.has_land_cover or "land_fraction" in self.layers

    @property
    def absent_files(self) -> set[str]:
        """In a store without a record, the files that were looked for in vain since this set was last cleared."""
        files = self.met.array.store
        assert isinstance(files, CheckedStore)
        return files.absent

    def grew_from(self, fingerprint: str) -> bool:
        """Whether this is the store that once had another `fingerprint`, and has been extended since."""
        # An extension hashes the store's fingerprint with its command's, so try each tail of the history.
        commands = read_history(self.path).commands
        tails = [commands[first:] for first in range(len(commands))]
        return any(reduce(storage.fingerprint, tail, fingerprint) == self.fingerprint for tail in tails)

    def buffered(self) -> "ForcingStore":
        """The same store for some tiles that go through time together. It keeps what it has last read for them."""
        store = copy(self)
        store.layers = {name: replace(layer, buffer=ChunkCache(layer.array)) for name, layer in self.layers.items()}
        store._bilinears = {}
        return store

    def bilinear(self, layer: Layer, lat: np.ndarray, lon: np.ndarray) -> Bilinear:
        """The interpolation from a layer to some cells. In a `buffered` store, layers on one grid share it."""
        if self._bilinears is None:
            return Bilinear(layer.lat, layer.lon, lat, lon)
        key = tuple(axis.tobytes() for axis in (layer.lat, layer.lon, lat, lon))
        if key not in self._bilinears:
            self._bilinears[key] = Bilinear(layer.lat, layer.lon, lat, lon)
        return self._bilinears[key]

    def is_weather(self, name: str) -> bool:
        """Whether a model's input `name` comes from the meteorology."""
        return name in self._weather or name.removesuffix(REANALYSIS_SUFFIX) in self._weather

    def has_weather(self, names: Sequence[str], lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
        """`(cell,)`: whether any of the meteorology's variables `names` ever has a value there; with none, true."""
        has_value = np.full(len(lat), not names)
        for layer in filter(None, map(self.layer, names)):
            to_cells = self.bilinear(layer, lat, lon)
            first_field = layer.read(layer.first, layer.first + 1, to_cells.rows, to_cells.columns)
            has_value |= ~np.isnan(to_cells(first_field)[0])
            if not has_value.all():  # finding out may take the whole record
                known = layer.ever_known(to_cells.rows, to_cells.columns)
                has_value |= ~np.isnan(to_cells(np.where(known, 1, np.nan)[None])[0])
        return has_value

    def layer(self, name: str) -> Layer | None:
        """The layer for a model's input `name`. A model that learnt from reanalysis at towers takes the grid's own."""
        return self.layers.get(name) or self.layers.get(name.removesuffix(REANALYSIS_SUFFIX))

    def static(self, name: str, lat: np.ndarray, lon: np.ndarray, default: float) -> np.ndarray:
        """`(cell,)`: the map `name` at some cells, with `default` where it, or its value, is absent."""
        layer = self.layer(name)
        if layer is None:
            return np.full(len(lat), default)
        to_cells = self.bilinear(layer, lat, lon)
        return np.nan_to_num(to_cells(layer.read(0, 1, to_cells.rows, to_cells.columns))[0], nan=default)

    def hold(self, name: str, start: np.datetime64) -> None:
        """From now on, repeat the first twelve whole months from `start` of the driver `name`."""
        layer = self.layer(name)
        if not layer or not layer.step:
            raise UserError(f"{name} does not vary with time in {self.path}, so it cannot be held.")
        month = int(timeaxis.index_of(start - np.timedelta64(1, "s"), "1MS")) + 1
        year_start, year_end = timeaxis.start_of(np.array([month, month + 12]), "1MS")
        begins, ends = timeaxis.start_of(np.array([layer.first, layer.stop]), layer.step)
        if begins > year_start or ends < year_end:
            problem = f"{name} in {self.path} lacks part of the year from {year_start}"
            raise UserError(f"{problem}. Choose another --period.")
        key = name if name in self.layers else name.removesuffix(REANALYSIS_SUFFIX)
        is_total = describe(name).kind == "total"
        self.layers[key] = HeldLayer(layer.array, layer.lat, layer.lon, layer.step, layer.first, month, is_total)

    def period(self, step: timeaxis.Step) -> tuple[int, int]:
        """The first interval of `step` that the meteorology covers whole, and the one after the last."""
        assert self.met.step
        start, end = timeaxis.start_of(np.array([self.met.first, self.met.stop]), self.met.step)
        first, stop = timeaxis.index_of(np.array([start - np.timedelta64(1, "s"), end]), step)
        return int(first) + 1, int(stop)

    def land_fraction(self, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
        """`(cell,)`: the share of each of these land cells that is land.

        A fraction coarser than the land cover is not used: it stands for sea cells which that map already leaves out.
        """
        fraction, cover = self.layer("land_fraction"), self._land_cover
        if fraction and cover and Grid(fraction.lat, fraction.lon).spacing > 1.5 * Grid(cover.lat, cover.lon).spacing:
            return np.ones(len(lat))
        return self.static("land_fraction", lat, lon, 1)

    def land(self, rows: np.ndarray, columns: np.ndarray, weather: Sequence[str] = ()) -> tuple[np.ndarray, np.ndarray]:
        """Which cells in these `rows` and `columns` of the grid are land, and their IGBP codes: both `(rows, columns)`.

        Without land cover, land is where the land fraction is above zero. Without either, it is where one of the
        variables `weather` ever has a value.
        """
        if self._land_cover is None:
            codes = np.full((len(rows), len(columns)), UNCLASSIFIED, np.uint8)
            lat, lon = (axis.ravel() for axis in np.meshgrid(self.lat[rows], self.lon[columns], indexing="ij"))
            if self.has_land_mask:
                return self.static("land_fraction", lat, lon, 1).reshape(codes.shape) > 0, codes
            return self.has_weather(weather, lat, lon).reshape(codes.shape), codes
        codes = self._land_cover.read(0, 1, rows, columns)[0]
        is_land = np.zeros(256, bool)
        is_land[: len(IGBP)] = [name not in NOT_LAND for name in IGBP]
        return is_land[codes], codes
