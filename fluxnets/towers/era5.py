"""ERA5 and ERA5-Land downloads for one point, as a site's `<NAME>_ERA` series in UTC."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from fluxnets import reanalysis, timeaxis, units
from fluxnets.errors import UserError, listing
from fluxnets.towers import ncfile
from fluxnets.towers.observations import reading_of, series_of
from fluxnets.towers.record import NotTowerData, Offer, Reading
from fluxnets.variables import REANALYSIS_SUFFIX, Flag

MOST_CELLS = 16  # a box drawn round a tower
# The time-series CSV declares no units.
_CSV_UNITS = {"TA": "K", "PA": "Pa", "WS": "m s-1", "SW_IN": "J m-2", "LW_IN": "J m-2", "P": "m"}
_LAND_SPACING = 0.1


def sources(data: xr.Dataset) -> dict[str, str]:
    """The file's ERA5 variables: its spelling of each usual name."""
    usual = {reanalysis.ALIASES.get(str(name), str(name)): str(name) for name in data.data_vars}
    return {source: spelt for source, spelt in usual.items() if source in reanalysis.NAMES}


def netcdf_offer(file: ncfile.NetCDF, data: xr.Dataset, time: xr.DataArray) -> Offer:
    """The offer of a file of at most `MOST_CELLS` cells: the cell at its centre."""
    variable, time_name = data[next(iter(sources(data).values()))], time.name
    cell = {dim: size // 2 for dim, size in variable.sizes.items() if dim not in (*time.dims, "expver")}

    def read() -> Reading:
        with file.open() as again:
            return _read(str(file), ncfile.stamps_of(again[time_name], str(file)), again.isel(cell))

    return _offer(str(file), data.isel(cell), read)


def csv_offer(path: Path) -> Offer:
    """The offer of a CSV from the CDS time-series service."""
    return _offer(path.name, _load_csv(path)[1], lambda: _read(path.name, *_load_csv(path)))


def _load_csv(path: Path) -> tuple[np.ndarray, xr.Dataset]:
    try:
        table = pd.read_csv(path, encoding="utf-8-sig").dropna(how="all").rename(columns=str.lower)
        times = pd.to_datetime(table["valid_time"], format="ISO8601").to_numpy("datetime64[m]")
        data = xr.Dataset(
            {
                source: ("time", table[source].to_numpy(np.float64), {"units": _CSV_UNITS[name]})
                for source, name in (reanalysis.INSTANTS | reanalysis.ACCUMULATIONS).items()
                if source in table
            },
            {axis: table[axis].astype(float).unique() for axis in ("latitude", "longitude") if axis in table},
        )
    except (ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:120]
        raise UserError(f"{path.name} is not as the CDS delivers it ({cause}). Give the unaltered file.") from error
    return ncfile.checked(times, path.name), data


def _offer(file: str, data: xr.Dataset, read: Callable[[], Reading]) -> Offer:
    facts = {fact: value for fact, value in ncfile.facts_of(data).items() if fact in ("lat", "lon")}
    if len(facts) < 2:
        raise UserError(f"{file} gives no single latitude and longitude. Download one point, with its coordinates.")
    if not reanalysis.recipes_for(sources(data)):
        raise NotTowerData(
            f"{file} gives no driver from {listing(sources(data))} alone. Download t2m with d2m, u10 with v10."
        )
    return Offer("", read, has_flux=False, facts=facts)


def _read(file: str, times: np.ndarray, data: xr.Dataset) -> Reading:
    reanalysis.require_hourly(timeaxis.to_hours(times), file)
    hours = timeaxis.index_of(times, "1h")
    first = int(hours[0]) - 1  # an accumulation at the first stamp covers the hour before it
    stamped, spacing = {}, 0.0
    for source, spelt in sources(data).items():
        variable = data[spelt]
        factor, offset = units.conversion(reanalysis.NAMES[source], ncfile.unit_of(variable), 1, f"{file}: {spelt}")
        spacing = float(variable.attrs.get("GRIB_iDirectionIncrementInDegrees", spacing))
        if "expver" in variable.dims:  # final values, then preliminary ones
            versions = variable.sortby("expver")
            variable = versions.isel(expver=0, drop=True).fillna(versions.isel(expver=-1, drop=True))
        stamped[source] = np.full(int(hours[-1]) - first + 1, np.nan)
        stamped[source][hours - first] = ncfile.values_of(variable) * factor + offset

    running = _running(stamped, first, spacing)
    running = _running(stamped, first, _LAND_SPACING) if running else running  # a dry month's rain follows the rest
    series, index = {}, np.arange(first, hours[-1])
    for name, recipe in reanalysis.recipes_for(stamped).items():
        inputs, undone = [stamped[source] for source in recipe.inputs], recipe.inputs[0] in running
        if undone:
            values = recipe.compute(reanalysis.hourly_amounts(inputs[0], first, name, file))
        else:
            values = reanalysis.between_stamps(recipe.compute(*inputs), instant=recipe.instant)
        conversion = "running total undone" if undone else "mean of two stamps" if recipe.instant else ""
        source = ", ".join(recipe.inputs)
        series[name + REANALYSIS_SUFFIX] = series_of("1h", index, values, Flag.REANALYSIS, source, "", conversion)
    return reading_of(file, series, [], utc=True)


def _running(stamped: dict[str, np.ndarray], first: int, spacing: float) -> set[str]:
    return {
        source
        for source, name in reanalysis.ACCUMULATIONS.items()
        if source in stamped and reanalysis.is_running_total([(first, stamped[source])], name, spacing)
    }
