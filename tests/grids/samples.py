"""Small gridded files whose values tell where and when they are."""

import numpy as np
import pandas as pd
import xarray as xr

UNITS = {"t2m": "K", "d2m": "K", "ssrd": "J m**-2", "tp": "m"}


def temperature(lat, lon, hour=0):
    """In °C; the same for every way of numbering a meridian."""
    return 10 + lat / 10 + 5 * np.sin(np.radians(lon)) + np.cos(np.radians(lon)) + hour / 100


def era5(hours=49, start="2020-01-01", lat=(50.25, 50.0), lon=(10.0, 10.25, 10.5), names=tuple(UNITS)):
    time = pd.date_range(start, periods=hours, freq="h")
    data = xr.Dataset(coords={"time": time, "latitude": list(lat), "longitude": list(lon)})
    hour = (data.time - np.datetime64("2020-01-01")) / np.timedelta64(1, "h")
    kelvin = (temperature(data.latitude, data.longitude, hour) + 273.15).transpose("time", ...)
    zero = xr.zeros_like(kelvin)
    values = {"t2m": kelvin, "d2m": kelvin - 5, "ssrd": zero + hour % 5 * 360e3, "tp": zero + hour % 3 * 1e-3}
    return data.assign({name: values[name].assign_attrs(units=UNITS[name]) for name in names})


def layer(name, values, lat, lon, time=None, **attrs):
    coords = {**({} if time is None else {"time": time}), "lat": lat, "lon": lon}
    shape = [len(axis) for axis in coords.values()]
    return xr.Dataset({name: (list(coords), np.broadcast_to(values, shape), attrs)}, coords)


def save(folder, *datasets, **options):
    folder.mkdir(exist_ok=True)
    for dataset in datasets:
        dataset.to_netcdf(folder / f"part{len(list(folder.iterdir()))}.nc", **options)
    return folder


def load(store, group="met"):
    return xr.open_zarr(store, group=group, chunks=None).load()
