"""Finding gridded files, telling their format from their first bytes, and opening them."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xarray as xr

from fluxnets.errors import UserError, listing

log = logging.getLogger(__name__)
_CLASSIC, _HDF5 = b"CDF", b"\x89HDF"
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive, whatever its name. Unzip it and give the NetCDF files inside",
    b"GRIB": "GRIB, which fluxnets does not read. Download it as NetCDF, or convert it with grib_to_netcdf",
    b"\x0e\x03\x13\x01": "HDF4, which fluxnets does not read. Convert it to NetCDF on a latitude-longitude grid",
}
_ZARR_MARKS = {".zgroup", "zarr.json"}


def find_files(paths: Iterable[Path]) -> list[Path]:
    """The gridded files among `paths` and in the folders below them, each once, passing over fluxnets' own stores."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
        files = list(_walk(path)) if path.is_dir() else [path]
        grids = [file for file in files if _is_grid(file, expected=file == path or file.suffix in (".nc", ".nc4"))]
        if not grids:
            raise UserError(f"{path} holds no NetCDF file. Check the path.")
        if others := sorted(set(files) - set(grids)):
            log.info("Skipped, since they are not NetCDF: %s", listing(others))
        found |= {file.resolve(): file for file in grids}
    return [found[key] for key in sorted(found)]


@contextmanager
def open_grid(path: Path) -> Iterator[xr.Dataset]:
    """A file's content, read lazily and unpacked with its own scale factors."""
    try:
        with xr.open_dataset(path, engine="netcdf4", cache=False, decode_timedelta=False) as dataset:
            # The NetCDF library reads the lost end of a classic file as zeros, which unpack to plausible values.
            stored = sum(v.size * v.encoding["dtype"].itemsize for v in dataset.variables.values() if v.ndim > 1)
            if stored > path.stat().st_size and _head(path).startswith(_CLASSIC):
                raise UserError(f"{path} is cut short. Download it again.")
            yield dataset
    except (OSError, RuntimeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} cannot be read as NetCDF ({error}). Download or write it again.") from error


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        if ".zattrs" in names and b"fluxnets_kind" in Path(parent, ".zattrs").read_bytes():
            folders.clear()
            continue
        if _ZARR_MARKS.intersection(names):
            raise UserError(f"{parent} is a Zarr store, which is not read as an input. Give NetCDF files instead.")
        folders[:] = [name for name in folders if name[0] != "."]
        yield from (Path(parent, name) for name in names if name[0] != ".")


def _is_grid(path: Path, *, expected: bool) -> bool:
    head = _head(path)
    for signature, problem in _UNSUPPORTED.items():
        if head.startswith(signature):
            raise UserError(f"{path} is {problem}.")
    is_netcdf = head.startswith((_CLASSIC, _HDF5))
    if expected and not is_netcdf:
        raise UserError(f"{path} is {'not NetCDF' if head else 'empty'}. Check the path, or download it again.")
    return is_netcdf


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.") from error
