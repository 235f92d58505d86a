"""NetCDF files and Zarr stores that follow the CF conventions, with any names and order of axes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import xarray as xr

from fluxnets.errors import UserError
from fluxnets.grids.files import File
from fluxnets.grids.pieces import Piece, pick, span

_AXES = {"lat": ("lat", "latitude"), "lon": ("lon", "longitude"), "time": ("valid_time", "time")}
_MARKS = {"lat": ("units", "degrees_north"), "lon": ("units", "degrees_east"), "time": ("axis", "T")}


def scan(file: File) -> list[Piece]:
    """The numeric variables of a file that lie on its latitude-longitude grid."""
    with _open(file) as dataset:
        lat, lon = (_degrees(dataset[axis].values) for axis in ("lat", "lon"))
        if not (lat.size and lon.size and np.abs(lat).max() <= 90 and np.abs(lon).max() <= 720):
            raise UserError(f"{file} has latitudes or longitudes that are not degrees. Regrid it to degrees.")
        times = starts = None
        if "time" in dataset.variables:
            times = _dates(dataset["time"].values, file)
            if (bounds := dataset["time"].attrs.get("bounds")) in dataset.variables:
                starts = _dates(dataset[bounds].values[..., 0], file)
        horizontal = {*dataset["lat"].dims, *dataset["lon"].dims}
        return [
            Piece(
                str(file),
                str(name),
                str(array.attrs.get("units", array.attrs.get("unit", ""))).strip(),
                lat,
                lon,
                times if "time" in array.dims or "time" not in dataset.dims else None,
                partial(_load, file, str(name)),
                starts if "time" in array.dims else None,
                precision=abs(float(array.encoding.get("scale_factor", 0))),
                grain=_grain(array),
                from_grib="GRIB_stepType" in array.attrs or "grib_to_netcdf" in str(dataset.attrs.get("history")),
                simulated=str(dataset.attrs.get("simulated")) in ("1", "1.0"),
            )
            for name, array in dataset.data_vars.items()
            if horizontal <= set(array.dims) and array.ndim and array.dtype.kind in "iuf"
        ]


@contextmanager
def _open(file: File) -> Iterator[xr.Dataset]:
    """A file's content, read lazily and unpacked with its own scale factors."""
    # The consolidated metadata of a partly copied store would list variables that it does not hold.
    form, options = ("Zarr", {"consolidated": False}) if file.kind == "zarr" else ("NetCDF", {})
    engine = "zarr" if file.kind == "zarr" else "netcdf4"
    try:
        with xr.open_dataset(
            file.path, engine=engine, cache=False, decode_timedelta=False, backend_kwargs=options
        ) as dataset:
            if file.kind == "classic":  # the library reads a lost end as zeros, which unpack to plausible values
                stored = sum(v.size * v.encoding["dtype"].itemsize for v in dataset.variables.values() if v.ndim > 1)
                if stored > file.path.stat().st_size:
                    raise UserError(f"{file} is cut short. Download it again.")
            yield _valid_period(_name_axes(dataset, file), file)
    except (OSError, RuntimeError, ValueError, OverflowError, KeyError) as error:
        raise UserError(f"{file} cannot be read as {form} ({error}). Download or write it again.") from error


def _valid_period(dataset: xr.Dataset, file: File) -> xr.Dataset:
    """ARCO-ERA5's time axis runs beyond its data at both ends. Its attributes name the first and last day."""
    start, stop = (dataset.attrs.get(f"valid_time_{end}") for end in ("start", "stop"))
    if "time" in dataset.dims and (start or stop):
        dataset = dataset.sel(time=slice(start, stop))
    if dataset.sizes.get("time") == 0:
        raise UserError(f"{file} holds no time step. Download or write it again.")
    return dataset


def _name_axes(dataset: xr.Dataset, file: File) -> xr.Dataset:
    """The dataset with its axes called `time`, `lat` and `lon`."""
    spelt = {str(name).lower(): name for name in dataset.variables}
    for axis, names in _AXES.items():
        found = [spelt[name] for name in names if name in spelt]
        found += [name for name, v in dataset.variables.items() if v.attrs.get("standard_name") == names[-1]]
        found += [name for name, v in dataset.variables.items() if v.attrs.get(_MARKS[axis][0]) == _MARKS[axis][1]]
        if not found and axis == "time":
            continue
        if not found or dataset[found[0]].ndim > 1 or set(dataset[found[0]].dims) & (_AXES.keys() - {axis}):
            raise UserError(f"{file} has no {names[-1]} axis. Give it on a regular grid of latitude and longitude.")
        coordinate = dataset[found[0]].variable
        dataset = dataset.drop_vars([found[0], axis], errors="ignore")
        dataset = dataset.rename_dims({dim: axis for dim in coordinate.dims if dim != axis})
        dataset = dataset.assign_coords({axis: ((axis,) * coordinate.ndim, coordinate.values, coordinate.attrs)})
    return dataset


def _degrees(values: np.ndarray) -> np.ndarray:
    # By way of text, a single-precision 116.1 becomes 116.1 and not 116.09999847.
    return np.round(np.atleast_1d(values).astype(str).astype(np.float64), 9)


def _dates(stamps: np.ndarray, file: File) -> np.ndarray:
    stamps = np.atleast_1d(stamps)
    if stamps.dtype == object:  # a model calendar
        stamps = np.array([stamp.isoformat() for stamp in stamps], "datetime64[s]")
    if stamps.dtype.kind != "M" or np.isnat(stamps).any():
        raise UserError(f"{file} has times that are not dates. Give `time` units such as 'days since 2000-01-01'.")
    return (stamps + np.timedelta64(500, "ms")).astype("datetime64[s]")


def _grain(array: xr.DataArray) -> int:
    chunks = array.encoding.get("chunks") or array.encoding.get("chunksizes") or ()
    return int(dict(zip(array.dims, chunks, strict=False)).get("time", 1))


def _load(file: File, name: str, steps: np.ndarray, rows: slice, columns: np.ndarray) -> np.ndarray:
    # Slices are read quickly and lists slowly. A region across the file's seam is two slices.
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    with _open(file) as dataset:
        array = dataset[name].isel(time=span(steps), lat=rows, missing_dims="ignore")
        parts = [_values(array.isel(lon=span(run), missing_dims="ignore"), f"'{name}' in {file}") for run in runs]
    return pick(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2), steps - steps.min(), 0)


def _values(array: xr.DataArray, source: str) -> np.ndarray:
    if "expver" in array.dims:  # final data (1) first, then preliminary (5); they may overlap, so never a sum
        values, *later = (_values(array.sel(expver=version), source) for version in np.sort(array["expver"].values))
        for preliminary in later:
            values = np.where(np.isnan(values), preliminary, values)
        return values
    extra = [dim for dim in array.dims if dim not in _AXES]
    for dim in extra:
        if array.sizes[dim] > 1:
            raise UserError(f"{source} has {array.sizes[dim]} values along '{dim}'. Select one of them.")
    variable = array.variable.squeeze(extra).load().astype(np.float32, copy=False)
    values = variable.set_dims(("time", "lat", "lon")).values
    valid = np.asarray(array.attrs.get("valid_range", np.nan))
    if valid.dtype.kind in "iu" and valid[0] < valid[1] and "scale_factor" in array.encoding:
        # Packed satellite products keep codes for water and cloud beyond this range, which xarray does not mask.
        low, high = np.sort(
            (valid + np.array([-0.5, 0.5])) * array.encoding["scale_factor"] + array.encoding.get("add_offset", 0)
        )
        return np.where((values < low) | (values > high), np.nan, values)
    return values
