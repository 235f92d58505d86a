"""The arrays of a product, with their coordinates and attributes. docs/formats.md describes them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from fluxnets import timeaxis
from fluxnets.domain.variables import WATER_TERMS, describe
from fluxnets.evaluation.intervals import LEVEL, SIDES, Interval
from fluxnets.runtime import storage
from fluxnets.upscaling.aggregation import PRODUCT_GROUPS

_TIME_ENCODING = {"units": "hours since 1970-01-01", "calendar": "standard", "dtype": "float64", "_FillValue": None}
_SHARE_MAPS = {
    "land_fraction": "share of the cell that is land and has a value",
    "extrapolated": "share of the cell's land that is barren or urban, and was given another class's PFT",
    "dissimilarity": "distance in climate from the towers, as a share of the limit of applicability",
    "applicable": "share of the cell's land that lies in the area of applicability",
    "drivers_filled": "share of the forcing's days on which the cloudiest satellite driver is its mean seasonal cycle",
}


@dataclass(frozen=True)
class ProductLayout:
    """What a product holds.

    Attributes:
        groups: Keys of `PRODUCT_GROUPS`, with `monthly` first.
        targets: The fluxes.
        members: The size of the ensemble.
        start: The first moment, in UTC.
        end: The moment after the last.
        lat: The cells' centres, in degrees north.
        lon: And in degrees east.
        spacing: The cells' width, in degrees.
        tile: A tile's width, in cells.
        intervals: The prediction intervals of monthly means, by target.
        water_years: The whole years over which ET is set against rain; 0 if it cannot be.
        pet_years: Likewise for the mean of potential evaporation.
        inputs: The features that can put a cell outside the area of applicability.
        water_terms: Whether each group has the `WATER_TERMS`.
    """

    groups: tuple[str, ...]
    targets: tuple[str, ...]
    members: int
    start: np.datetime64
    end: np.datetime64
    lat: np.ndarray
    lon: np.ndarray
    spacing: float
    tile: int
    intervals: Mapping[str, Interval]
    water_years: int
    pet_years: int = 0
    inputs: tuple[str, ...] = ()
    water_terms: bool = False

    def periods(self, group: str) -> tuple[int, int]:
        """The number of the first period of `group`, and of the one after its last."""
        ends = np.array([self.start, self.end - np.timedelta64(1, "s")])
        first, last = timeaxis.index_of(ends, PRODUCT_GROUPS[group].period)
        return int(first), int(last) + 1

    def end_of_years(self, years: int) -> np.datetime64:
        """The end of so many `years` from the start, or the product's own end if that comes sooner."""
        month = self.start.astype("datetime64[M]")
        return min(month + np.timedelta64(years, "Y") + (self.start - month), self.end)

    def values_per_cell(self, group: str) -> int:
        """How many numbers the time series of `group` store for each cell."""
        first, stop = self.periods(group)
        series = sum(self.members if name.endswith("_members") else 1 for name in self.series_attrs(group))
        return (stop - first) * PRODUCT_GROUPS[group].slots * series

    def create_group(self, path: Path, group: str, attrs: Mapping[str, Any]) -> None:
        """Write the coordinates and the empty arrays of `group` at `path`, with `attrs` as its attributes."""
        bounds = timeaxis.edges(*self.periods(group), PRODUCT_GROUPS[group].period)
        time_attrs = {"standard_name": "time", "long_name": "start, UTC", "bounds": "time_bnds"}
        coords: dict[str, Any] = {"time": ("time", bounds[:-1], time_attrs)}
        if PRODUCT_GROUPS[group].slots > 1:
            coords["hour"] = ("hour", np.arange(24), {"long_name": "start of the hour, UTC"})
        coords["lat"] = ("lat", self.lat, {"standard_name": "latitude", "units": "degrees_north"})
        coords["lon"] = ("lon", self.lon, {"standard_name": "longitude", "units": "degrees_east"})
        sizes = {dim: len(values) for dim, (_, values, _) in coords.items()}
        coords["time_bnds"] = (("time", "bnds"), np.column_stack([bounds[:-1], bounds[1:]]))
        if group == "monthly":
            coords["member"] = np.arange(self.members)
        dataset = xr.Dataset(coords=coords, attrs={**attrs, "resolution": self.spacing})
        encoding = {"time": _TIME_ENCODING, "time_bnds": _TIME_ENCODING}
        dataset.to_zarr(path, encoding=encoding, zarr_format=storage.ZARR_FORMAT, consolidated=False)

        parent = zarr.open_group(path, mode="r+")
        chunks = {"time": PRODUCT_GROUPS[group].chunk, "lat": self.tile, "lon": self.tile}
        for name, array_attrs in self.series_attrs(group).items():
            dims = {"member": self.members, **sizes} if name.endswith("_members") else sizes
            storage.create_array(parent, name, dims, chunks, array_attrs)
        if group == "monthly":
            for name, array_attrs in self._map_attrs().items():
                storage.create_array(parent, name, {"lat": len(self.lat), "lon": len(self.lon)}, chunks, array_attrs)

    def series_attrs(self, group: str) -> dict[str, dict[str, Any]]:
        """The attributes of each array of a group that has a time axis."""
        arrays, units_of = {}, PRODUCT_GROUPS[group].units_of
        for target in self.targets:
            flux, units = describe(target).long_name, units_of(target).units
            if units.startswith("g m-2"):
                flux += ", as carbon"
            arrays[target] = _attrs(f"{flux}, ensemble mean", units)
            arrays[f"{target}_mad"] = _attrs(f"{flux}, median absolute deviation of the members", units)
            if group == "monthly":
                arrays[f"{target}_members"] = _attrs(flux, units)
            if group == "monthly" and target in self.intervals:
                for side in SIDES:
                    long_name = f"{flux}, {side} end of the {LEVEL:.0%} prediction interval"
                    arrays[f"{target}_{side}"] = _attrs(long_name, units)
        if group != "hourly":
            arrays["coverage"] = _attrs("share of the period that has drivers", "1")
        if self.water_terms:
            for term, variable in WATER_TERMS.items():
                arrays[term] = _attrs(f"{variable.long_name}, ensemble mean", units_of(term).units)
        return arrays

    def _map_attrs(self) -> dict[str, dict[str, Any]]:
        """The attributes of each array that has no time axis. These lie in the monthly group."""
        maps = {name: _attrs(long_name, "1") for name, long_name in _SHARE_MAPS.items()}
        if self.water_years:
            maps["P_mean"] = _attrs("precipitation, mean over the whole years", "mm day-1")
            maps["ET_excess"] = _attrs("evapotranspiration minus precipitation, mean over the whole years", "mm day-1")
        if self.pet_years:
            maps["PET_mean"] = _attrs("Makkink's potential evaporation, mean over the whole years", "mm day-1")
        meanings = ["none", *(re.sub(r"[^A-Za-z0-9_.+@-]", "_", name) for name in self.inputs)]  # CF's characters
        maps["limiting_input"] = {
            "long_name": "input that puts the cell outside the area of applicability",
            "flag_values": [float(number) for number in range(len(meanings))],
            "flag_meanings": " ".join(meanings),
        }
        return maps


def _attrs(long_name: str, units: str) -> dict[str, Any]:
    return {"long_name": long_name, "units": units}
