"""Upscaling with `xarray.interp`, stock torch modules, `resample` and `to_zarr`.

    python -m benchmarks.baselines.plain_upscaling RUN FORCING OUT CELLS STEPS SOUTH NORTH WEST EAST

A call of a module takes `CELLS` by `STEPS`. Only potential radiation and the spin-up's span are from fluxnets.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from safetensors.torch import load_file

from benchmarks.baselines.networks import FCN, LSTM, TCN
from fluxnets.domain.physics import potential_radiation
from fluxnets.features.pipeline import spin_up_spans

_STRIP_CELLS = 1024


class Member:
    def __init__(self, folder: Path, device: str = "cpu") -> None:
        bundle = json.loads((folder / "bundle.json").read_text())
        own, self.features = bundle["settings"], bundle["features"]["names"]
        self.resolutions = bundle["features"]["resolutions"]  # the time step at which each driver was learnt
        kind, keys = {"lstm": (LSTM, ["layers"]), "tcn": (TCN, ["kernel", "blocks"]), "fcn": (FCN, ["layers"])}[
            bundle["model"]
        ]
        self.network = kind(len(self.features), own["width"], *(own[key] for key in keys)).to(device)
        weights = load_file(folder / "weights.safetensors")
        self.network.load_state_dict(
            {k.replace("head.1", "head"): v.squeeze(-1) if v.ndim == 4 else v for k, v in weights.items()}
        )
        if kind is LSTM:
            self.network.core.batch_first = False  # spares it a copy
        self.reach = (bundle["receptive_field"] or 1) - 1
        self.scaling = {name: torch.tensor(values, device=device) for name, values in bundle["scaling"].items()}

    @torch.inference_mode()
    def __call__(self, x: torch.Tensor, cells: int, steps: int, spin_up: bool = True) -> torch.Tensor:
        """`(time, cell)` from `(time, cell, feature)`. The year is its own spin-up."""
        x = (x - self.scaling["x_mean"]) * self.scaling["x_gain"]
        y = torch.cat([self._through_time(part, steps, spin_up) for part in x.split(cells, dim=1)], dim=1)
        return (y[..., 0] * self.scaling["y_spread"] + self.scaling["y_mean"]).clamp_(min=0)

    def _through_time(self, x: torch.Tensor, steps: int, spin_up: bool) -> torch.Tensor:
        network, parts, state = self.network, [], None
        if isinstance(network, FCN):
            return torch.cat([network(part) for part in x.split(steps)])
        if isinstance(network, TCN):
            x = torch.cat([x[-self.reach :], x]).transpose(0, 1)
            pieces = (x[:, start : start + steps + self.reach] for start in range(0, x.shape[1] - self.reach, steps))
            return torch.cat([network(piece)[:, self.reach :] for piece in pieces], dim=1).transpose(0, 1)
        # The very spin-up that fluxnets plays, since a trained LSTM may never forget a difference.
        for low, high in spin_up_spans(len(x), "1h", None) if spin_up else ():
            for part in x[low:high].split(steps):
                state = network.core(part, state)[1]
        for part in x.split(steps):
            hidden, state = network.core(part, state)
            parts.append(network.head(hidden))
        return torch.cat(parts)


def by_solar_day(driver: xr.DataArray, strip: xr.DataArray, times: np.ndarray) -> np.ndarray:
    """`(time, land cell)`: each hour has the mean of its solar day. The means are taken on the driver's own grid."""
    leads = np.round(np.broadcast_to(strip["lon"], strip.shape)[strip.values] / 15).astype(int)  # hours ahead of UTC
    values = np.empty((len(times), len(leads)), np.float32)
    for lead in np.unique(leads):
        shift = np.timedelta64(lead, "h")
        daily = driver
        if len(driver) == len(times):
            daily = driver.assign_coords(time=times + shift).resample(time="1D").mean()
        day = daily.indexes["time"].get_indexer(times + shift, method="ffill").clip(min=0)
        values[:, leads == lead] = at_cells(daily, strip)[:, leads == lead][day]
    return values


def at_cells(driver: xr.DataArray, strip: xr.DataArray) -> np.ndarray:
    """`(time, land cell)`."""
    return driver.interp(lat=strip["lat"], lon=strip["lon"]).values[:, strip.values]


def upscale(run: Path, forcing: Path, out: Path, cells: int, steps: int, region: tuple, device: str = "cpu") -> None:
    members = [Member(folder, device) for folder in sorted((run / "members").iterdir()) if folder.name.isdigit()]
    groups, resolutions = xr.open_groups(forcing, engine="zarr", chunks=None), members[0].resolutions
    # The sunlight of one midnight is missing.
    drivers = {name: group[name].fillna(0) for group in groups.values() for name in group if name in resolutions}
    land = ~groups["/landcover"]["igbp"].sel(lat=slice(*region[:2]), lon=slice(*region[2:])).isin([0, 15, 255])
    times = groups["/met"]["time"].values
    hours = (times[0] - np.datetime64("1970")) / np.timedelta64(1, "h") + np.arange(-1, len(times) + 1)
    rows, strips = max(1, max(cells, _STRIP_CELLS) // land.sizes["lon"]), []
    for top in range(0, land.sizes["lat"], rows):
        strip = land[top : top + rows]
        places = strip.stack(cell=["lat", "lon"]).isel(cell=strip.values.ravel())
        sun = potential_radiation(hours, places["lat"].values, places["lon"].values)
        columns = {"SW_IN_POT": sun[1:], "dSW_IN_POT": np.diff(sun, axis=0)}
        for name, driver in drivers.items():
            columns[name] = by_solar_day(driver, strip, times) if resolutions[name] == "1D" else at_cells(driver, strip)
        x = torch.from_numpy(np.stack([columns[name] for name in members[0].features], axis=-1, dtype=np.float32))
        x = x.to(device)
        y = torch.stack([member(x, cells, steps) for member in members]).cpu().numpy()
        hourly = xr.DataArray(y, places.coords, ["member", "time", "cell"]).assign_coords(time=times)
        strips.append((24 * hourly.resample(time="MS").mean(skipna=False)).unstack("cell").reindex_like(strip))
    monthly = xr.concat(strips, "lat")
    spread = abs(monthly - monthly.median("member")).median("member")
    xr.Dataset({"ET_members": monthly, "ET": monthly.mean("member"), "ET_mad": spread}).to_zarr(out, zarr_format=2)


if __name__ == "__main__":
    upscale(*map(Path, sys.argv[1:4]), int(sys.argv[4]), int(sys.argv[5]), tuple(map(float, sys.argv[6:])))
