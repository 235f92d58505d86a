"""A year of hourly `met`, `prec` and `EVI` for Bavaria and the Alps, on the 0.05° land mask.

Temperature and sunlight are ERA5's for 2022. The rest is GENERATED from real monthly means at 0.5°, and so is smoother
than real drivers: VPD from the mean vapour pressure, rain by giving a month's total to its dull days, and EVI by
straight lines between the months of 2006.
"""

from pathlib import Path

import numpy as np
import xarray as xr

import fluxnets
from benchmarks.harness import Bench
from fluxnets.domain.physics import saturation_vapour_pressure


def forcing(bench: Bench) -> Path:
    era5, generated = bench.data / "grids" / "era5" / "bavaria_year", bench.folder / "bavaria-generated"
    if not (generated / "evi.nc").exists():
        generated.mkdir(exist_ok=True)
        real = fluxnets.build_forcing(era5, bench.fresh("bavaria-real.zarr"))
        _generate(xr.open_zarr(real, group="met", chunks=None).load(), bench.data / "world" / "drivers", generated)
    return fluxnets.build_forcing([era5, generated, bench.land_cover], bench.folder / "bavaria-all.zarr")


def _generate(met: xr.Dataset, drivers: Path, out: Path) -> None:
    nearby = {"lat": slice(45, 51), "lon": slice(8, 16)}
    climate = xr.load_dataset(drivers / "climate_monthly.nc").sortby("lat").sel(nearby)
    climate = climate.interp(lat=met["lat"], lon=met["lon"])
    month = met["time"].dt.month.values - 1

    vpd = (saturation_vapour_pressure(met["TA"]) - climate["vp"].values[month]).clip(min=0)
    light = met["SW_IN"].resample(time="1D").mean().reindex(time=met["time"], method="ffill")
    dullness = (light.groupby("time.month").mean().values[month] - light).clip(min=0)
    rain = climate["pr"].values[month] / 24 * dullness / dullness.groupby("time.month").mean().values[month]
    vpd.attrs, rain.attrs = {"units": "hPa"}, {"units": "mm"}
    xr.Dataset({"VPD": vpd, "P": rain}).astype(np.float32).drop_encoding().to_netcdf(out / "weather.nc")

    evi = xr.load_dataset(drivers / "evi_2006_monthly.nc")["EVI"].sortby("lat").sel(nearby).fillna(0).clip(min=0)
    days = np.unique(met["time"].dt.floor("D"))
    mid_months = days[0] + (np.arange(12) + 0.5) * np.timedelta64(730, "h")
    evi = xr.DataArray(evi.values, {"time": mid_months, "lat": evi["lat"], "lon": evi["lon"]}, name="EVI")
    evi = evi.interp(time=days.clip(mid_months[0], mid_months[-1])).assign_coords(time=days)
    evi.astype(np.float32).assign_attrs(units="1").to_netcdf(out / "evi.nc")
