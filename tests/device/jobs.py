"""A small job of upscaling for each kind of network."""

import numpy as np

import fluxnets
from tests.support import MODELS, NETWORKS, quick, write_forcing
from tests.upscaling.made import write_days

SHORT_FIT = {"max_steps": 4, "validate_every": 2, "batch_size": 2}
_LAT, _LON = [36, 66], [-30, 0, 30]  # solar days begin at three different hours
_PARTS = [{"name": name, **MODELS[name], **SHORT_FIT} for name in ("lstm", "fcn")]
_RUNS_ON_DAYS = {
    "balanced-lstm": quick("lstm", water_balance=True, **SHORT_FIT),
    "blend-of-networks": quick("blend", parts=_PARTS),
}
JOBS = [*NETWORKS, "hybrid-on-days", *_RUNS_ON_DAYS]


def make_job(name, trained, daily_towers, once):
    """The run and the forcing of one of the `JOBS`, and its options. The forcing is too short for a spin-up."""
    if name in _RUNS_ON_DAYS:
        run = once(name, lambda folder: fluxnets.train(_RUNS_ON_DAYS[name], towers=daily_towers, run=folder / "run"))
    else:
        run = trained(name.removesuffix("-on-days"))
    write = write_gappy_hours if name in NETWORKS else write_gappy_days
    forcing = once(write.__name__, lambda folder: write(folder / "forcing.zarr"))
    return run, forcing, {"cold_start": True, "water_balance": name.startswith(("hybrid", "balanced"))}


def write_gappy_hours(path):
    weather, evi = _gappy_drivers(24 * 59, 59)
    return write_forcing(path, "2017-01-01", _LAT, _LON, weather, np.full((2, 3), 10), {"EVI": evi})


def write_gappy_days(path, days=151):
    """A longer forcing begins with the shorter one."""
    weather, evi = _gappy_drivers(days, days)
    return write_days(path, _LAT, _LON, {**weather, "EVI": evi}, igbp=np.full((2, 3), 10))


def _gappy_drivers(steps, days):
    def noise(highest, length):
        return np.random.default_rng(int(10 * highest)).uniform(0, highest, (length, 2, 3))

    weather = {name: noise(highest, steps) for name, highest in {"TA": 30, "VPD": 20, "SW_IN": 500, "P": 0.5}.items()}
    evi = noise(0.6, days)
    weather["TA"][5::50, 0, 0] = weather["VPD"][70:80, 1, 1] = evi[3::7] = np.nan
    return weather, evi
