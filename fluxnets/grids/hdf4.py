"""MODIS granules on the climate modelling grid (CMG), which come as HDF4."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fluxnets.errors import UserError, import_extra, listing
from fluxnets.grids.files import File
from fluxnets.grids.pieces import Piece, pick, span

BANDS = {number: f"Nadir_Reflectance_Band{number}" for number in (1, 2, 3, 6, 7)}
_TEMPERATURE = ("LST_Day_CMG", "QC_Day", "LST_Night_CMG", "QC_Night")
_LAYERS = {
    "MCD43C4": (*BANDS.values(), "BRDF_Quality", "Albedo_Quality", "Percent_Snow"),
    "MOD11C1": _TEMPERATURE,
    "MYD11C1": _TEMPERATURE,
    "MCD12C1": ("Majority_Land_Cover_Type_1",),
}
_NAME = re.compile(r"(M[OYC]D\w+)\.A(\d{4})(\d{3})\.", re.IGNORECASE)


def scan(file: File) -> list[Piece]:
    """The layers of a granule that fluxnets uses. Its product and day are those in its name."""
    with _open(file) as granule:
        shapes = {name: tuple(info[1]) for name, info in granule.datasets().items()}
        sinusoidal = "GCTP_SNSOID" in granule.attributes().get("StructMetadata.0", "")
    remedy = f"Download the 0.05° product: {listing(_LAYERS)}."
    if sinusoidal:
        raise UserError(f"{file} is a MODIS tile on the sinusoidal grid, not on latitude and longitude. {remedy}")
    if not (match := _NAME.search(Path(file.label).name)):
        raise UserError(f"{file} is HDF4 with no product and date in its name. Keep names like MOD11C1.A2015182.….hdf.")
    product, day = match[1].upper(), np.datetime64(match[2], "D") + int(match[3]) - 1
    if not (names := [name for name in _LAYERS.get(product, ()) if name in shapes]):
        raise UserError(f"{file} ({product}) holds no layer that fluxnets reads. {remedy}")
    rows = shapes[names[0]][0]
    if any(shapes[name] != (rows, 2 * rows) for name in names):
        raise UserError(f"{file} does not cover the globe. Give whole granules, and cut them with `region`.")
    times = np.array([day], "datetime64[s]")
    return [
        Piece(str(file), name, "", *_centres(rows), times, partial(_load, file, name), product=product)
        for name in names
    ]


@cache  # thousands of granules share one pair of arrays
def _centres(rows: int) -> tuple[np.ndarray, np.ndarray]:
    offsets = (np.arange(2 * rows) + 0.5) * 180 / rows
    return np.round(90 - offsets[:rows], 9), np.round(offsets - 180, 9)


def _load(file: File, name: str, steps: np.ndarray, rows: slice, columns: np.ndarray) -> np.ndarray:
    with _open(file) as granule:
        layer = granule.select(name)
        stored, attrs = pick(layer[rows, span(columns)], columns - columns[0], 1), layer.attributes()
    values = stored.astype(np.float32)
    if not name.startswith("QC_"):  # these declare a fill value of 0, which is also their best quality
        low, high = attrs.get("valid_range", (-np.inf, np.inf))
        values[(stored == attrs.get("_FillValue", np.nan)) | (stored < low) | (stored > high)] = np.nan
        values -= attrs.get("add_offset", 0)  # HDF4 subtracts before it scales, unlike CF
        values *= attrs.get("scale_factor", 1)
    return values[None]


@contextmanager
def _open(file: File) -> Iterator[Any]:
    library = import_extra("pyhdf.SD")
    try:
        granule = library.SD(str(file.path))
        try:
            yield granule
        finally:
            granule.end()
    except (library.HDF4Error, ValueError) as error:
        raise UserError(f"{file} is HDF4 that is cut short or damaged ({error}). Download it again.") from error
