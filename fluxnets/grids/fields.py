"""Variables in files, whatever their layout, read as `(time, lat, lon)` and joined across files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

from fluxnets import timeaxis
from fluxnets.errors import UserError, listing
from fluxnets.grids import units
from fluxnets.grids.files import open_grid
from fluxnets.grids.geometry import Grid

_AXES = {"lat": ("lat", "latitude"), "lon": ("lon", "longitude"), "time": ("valid_time", "time")}


@dataclass(frozen=True, eq=False)
class Piece:
    """One variable in one file: what it is, and its coordinates in the file's own order."""

    path: Path
    name: str
    units: str
    lat: np.ndarray
    lon: np.ndarray
    times: np.ndarray | None
    starts: np.ndarray | None  # of the intervals, where the file gives time bounds
    precision: float  # the step between packed values
    from_grib: bool
    simulated: bool

    def __str__(self) -> str:
        return f"'{self.name}' in {self.path}"

    def read(self, steps: np.ndarray, grid: Grid) -> np.ndarray:
        """The values at these positions in time on part of the piece's grid: float32 `(time, lat, lon)`."""
        rows, columns = grid.positions(self.lat, self.lon)
        # NetCDF reads slices quickly and lists slowly. A region across the file's seam is two slices.
        stored, order = np.unique(columns, return_inverse=True)
        runs = np.split(stored, np.flatnonzero(np.diff(stored) > 1) + 1)
        with open_grid(self.path) as dataset:
            array = _name_axes(dataset, self.path)[self.name]
            array = array.isel(time=_span(steps), lat=_span(rows), missing_dims="ignore")
            parts = [_load(array.isel(lon=_span(run), missing_dims="ignore"), str(self)) for run in runs]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
        for axis, index in enumerate((steps - steps.min(), rows - rows.min(), order)):
            if not np.array_equal(index, np.arange(values.shape[axis])):
                values = values.take(index, axis)
        return values


class Field:
    """One variable across all its files, in the unit of the store's variable `name`, by numbered interval."""

    def __init__(self, pieces: Sequence[Piece], name: str, step: str) -> None:
        self.pieces, self.name, self.step = pieces, name, step
        self.grid = common_grid(pieces)
        self._indices = [_number(piece, step) for piece in pieces]
        self.indices = np.unique(np.concatenate(self._indices))
        for piece in pieces:
            units.conversion(piece.units, name, timeaxis.HOURS[step], str(piece))

    def __str__(self) -> str:
        return f"'{self.pieces[0].name}' in {listing((piece.path for piece in self.pieces), 3)}"

    def require(self, first: int, stop: int) -> None:
        """Refuse the field unless its files have every interval from `first` to `stop - 1`."""
        fenced = np.concatenate([[first - 1], self.indices[(self.indices >= first) & (self.indices < stop)], [stop]])
        lengths = np.diff(fenced) - 1
        if lengths.any():
            gap = np.flatnonzero(lengths)[0]
            start, end = timeaxis.start_of(fenced[gap : gap + 2] + np.array([1, -1]), self.step).astype("M8[m]")
            what = "hours" if self.step == "1h" else f"{self.step} steps"
            raise UserError(
                f"{self} has missing {what}: {lengths.sum()} in all, the first from {start} to {end}. "
                "Add them, or give every variable for the same unbroken period."
            )

    def read(self, first: int, stop: int, grid: Grid) -> np.ndarray:
        """Intervals `first` to `stop - 1` as float32 `(time, lat, lon)`, NaN where no file has them."""
        out = np.full((stop - first, *grid.shape), np.nan, np.float32)
        hours = np.diff(timeaxis.to_hours(timeaxis.edges(first, stop, self.step)))
        holders: dict[int, Piece] = {}
        for piece, indices in zip(self.pieces, self._indices, strict=True):
            steps = np.flatnonzero((indices >= first) & (indices < stop))
            if not steps.size:
                continue
            for place, values in zip(indices[steps] - first, piece.read(steps, grid), strict=True):
                scale, offset = units.conversion(piece.units, self.name, float(hours[place]), str(piece))
                values = values * scale + offset
                holder = holders.setdefault(place, piece)
                if holder is not piece:
                    noise = (piece.precision + holder.precision) * scale + 0.01
                    if (np.abs(values - out[place]) > noise + 1e-4 * np.abs(values)).any():
                        when = timeaxis.start_of(first + place, self.step)
                        raise UserError(f"{piece} and {holder} disagree at {when}. Leave one of the files out.")
                    values = np.where(np.isnan(values), out[place], values)
                out[place] = values
        return out


def scan(path: Path) -> list[Piece]:
    """The numeric variables of a file that lie on its latitude-longitude grid."""
    with open_grid(path) as opened:
        dataset = _name_axes(opened, path)
        lat, lon = (_degrees(dataset[axis].values) for axis in ("lat", "lon"))
        if not (lat.size and lon.size and np.abs(lat).max() <= 90 and np.abs(lon).max() <= 720):
            raise UserError(f"{path} has latitudes or longitudes that are not degrees. Regrid it to degrees.")
        times = starts = None
        if "time" in dataset.variables:
            times = _dates(dataset["time"].values, path)
            if (bounds := dataset["time"].attrs.get("bounds")) in dataset.variables:
                starts = _dates(dataset[bounds].values[..., 0], path)
        horizontal = {*dataset["lat"].dims, *dataset["lon"].dims}
        return [
            Piece(
                path,
                str(name),
                str(array.attrs.get("units", array.attrs.get("unit", ""))).strip(),
                lat,
                lon,
                times if "time" in array.dims or "time" not in dataset.dims else None,
                starts if "time" in array.dims else None,
                precision=abs(float(array.encoding.get("scale_factor", 0))),
                from_grib="GRIB_stepType" in array.attrs or "grib_to_netcdf" in str(dataset.attrs.get("history")),
                simulated=str(dataset.attrs.get("simulated")) in ("1", "1.0"),
            )
            for name, array in dataset.data_vars.items()
            if horizontal <= set(array.dims) and array.ndim and array.dtype.kind in "iuf"
        ]


def common_grid(pieces: Sequence[Piece]) -> Grid:
    """The grid that all of `pieces` share."""
    grid = Grid.of(pieces[0].lat, pieces[0].lon)
    for piece in pieces[1:]:
        if not grid.matches(other := Grid.of(piece.lat, piece.lon)):
            raise UserError(
                f"{piece} ({other}) is not on the grid of {pieces[0]} ({grid}). "
                "Give files of one area and resolution, and build a store for each area."
            )
    return grid


def _name_axes(dataset: xr.Dataset, path: Path) -> xr.Dataset:
    """The dataset with its axes called `time`, `lat` and `lon`."""
    spelt = {str(name).lower(): name for name in dataset.variables}
    for axis, names in _AXES.items():
        found = [spelt[name] for name in names if name in spelt]
        found += [name for name, v in dataset.variables.items() if v.attrs.get("standard_name") == names[-1]]
        if not found and axis == "time":
            continue
        if not found or dataset[found[0]].ndim > 1 or set(dataset[found[0]].dims) & (_AXES.keys() - {axis}):
            raise UserError(f"{path} has no {names[-1]} axis. Give it on a regular grid of latitude and longitude.")
        coordinate = dataset[found[0]].variable
        dataset = dataset.drop_vars([found[0], axis], errors="ignore")
        dataset = dataset.rename_dims({dim: axis for dim in coordinate.dims if dim != axis})
        dataset = dataset.assign_coords({axis: ((axis,) * coordinate.ndim, coordinate.values, coordinate.attrs)})
    if dataset.sizes.get("time") == 0:
        raise UserError(f"{path} holds no time step. Download or write it again.")
    return dataset


def _degrees(values: np.ndarray) -> np.ndarray:
    # By way of text, a single-precision 116.1 becomes 116.1 and not 116.09999847.
    return np.round(np.atleast_1d(values).astype(str).astype(np.float64), 9)


def _dates(stamps: np.ndarray, path: Path) -> np.ndarray:
    stamps = np.atleast_1d(stamps)
    if stamps.dtype == object:  # a model calendar
        stamps = np.array([stamp.isoformat() for stamp in stamps], "datetime64[s]")
    if stamps.dtype.kind != "M" or np.isnat(stamps).any():
        raise UserError(f"{path} has times that are not dates. Give `time` units such as 'days since 2000-01-01'.")
    return (stamps + np.timedelta64(500, "ms")).astype("datetime64[s]")


def _number(piece: Piece, step: str) -> np.ndarray:
    if piece.times is None:
        raise UserError(f"{piece} has no time axis. Add one, or leave the file out.")
    indices = timeaxis.index_of(piece.times, step)
    numbers, counts = np.unique(indices, return_counts=True)
    if counts.max() > 1:
        when = timeaxis.start_of(numbers[counts.argmax()], step)
        raise UserError(f"{piece} has {counts.max()} stamps in the {step} step from {when}. Keep one for each step.")
    return indices


def _span(index: np.ndarray) -> slice:
    return slice(int(index.min()), int(index.max()) + 1)


def _load(array: xr.DataArray, source: str) -> np.ndarray:
    if "expver" in array.dims:  # final data (1) first, then preliminary (5); they may overlap, so never a sum
        values, *later = (_load(array.sel(expver=version), source) for version in np.sort(array["expver"].values))
        for preliminary in later:
            values = np.where(np.isnan(values), preliminary, values)
        return values
    extra = [dim for dim in array.dims if dim not in _AXES]
    for dim in extra:
        if array.sizes[dim] > 1:
            raise UserError(f"{source} has {array.sizes[dim]} values along '{dim}'. Select one of them.")
    variable = array.variable.squeeze(extra).load().astype(np.float32, copy=False)
    return variable.set_dims(("time", "lat", "lon")).values
