"""Writes `format-1.tar.xz`: tiny SIMULATED stores, runs and products, and the values that their own version reads.

It was run with the source of commit 3280af4 first on the path: `PYTHONPATH=OLD_SOURCE python tests/released/make.py`.
A later format gets an archive of its own, and this one stays as it is.
"""

import contextlib
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import fluxnets
from fluxnets.models.estimator import BUILT_IN
from fluxnets.runs.folder import Run
from fluxnets.synthetic.world import write_world

NETWORK = {"width": 4, "batch_size": 2, "max_steps": 4}
TREES = {"max_rounds": 3, "depth": 2}
SETTINGS = {
    "xgboost": TREES,
    "fcn": NETWORK,
    "lstm": NETWORK,
    "tcn": {**NETWORK, "kernel": 2, "blocks": 2},
    "multiscale": {**NETWORK, "hourly_width": 4},
    "blend": {"parts": [{"name": "multiscale", **NETWORK}, {"name": "xgboost", **TREES}], "features": ["memory"]},
    "forest": {"trees": 2, "depth": 3},
    "tree": {"depth": 3},
    "flaml": {"max_trials": 2, "learners": ["lgbm"]},
    "6km729": {"clusters": 4},
    "6km729lag": {"clusters": 4},
}


def write_stores():
    """Four towers for eight summer days, and two of those days on a grid."""
    world, rng = write_world(Path("world"), years=1, towers=4, cells=(5, 5)), np.random.default_rng(0)
    for file in world.towers.glob("*.parquet"):
        table = pd.read_parquet(file)[24 * 181 : 24 * 189]
        wind, pressure = rng.gamma(3, 1, len(table)).round(1), rng.normal(97, 0.5, len(table)).round(1)
        table.assign(WS_F=wind, PA_F=pressure, LW_IN_F=280 + 4 * table["TA_F"]).to_parquet(file)
    fluxnets.ingest(world.towers, "towers.zarr")
    fluxnets.build_forcing(world.grids, "forcing.zarr", period=("2017-07-02", "2017-07-03"))


def write_runs():
    for name in BUILT_IN:
        model, folder = {"name": name, **SETTINGS.get(name, {})}, f"runs/{name}"
        given = {"features": ["met", "prec", "EVI"], "targets": ["LE"], "split": {"folds": 3}, "workers": 1}
        if name in ("lstm", "linear"):
            given["targets"] = ["ET", "NEE"]
        fluxnets.train(given, towers="towers.zarr", run=folder, model=model, device="cpu")
        out = fluxnets.predict(folder, "towers.zarr", "predictions.zarr", device="cpu")
        target = Run(Path(folder)).manifest["config"]["targets"][0]
        yield f"predicted {name}", xr.open_zarr(out, chunks=None)[target].values[..., ::8]


def write_product():
    groups = ["daily", "diurnal", "hourly"]
    fluxnets.upscale("runs/lstm", "forcing.zarr", "product.zarr", groups=groups, cold_start=True, tile=3, workers=1)
    fluxnets.summarise("product.zarr", "summary", netcdf=False)
    yield "monthly totals", pd.read_csv("summary/monthly_totals.csv")["total"].to_numpy()


def stored_values():
    groups = {
        "towers.zarr": [""],
        "forcing.zarr": ["met", "landcover", "EVI"],
        "product.zarr": ["monthly", "daily", "diurnal", "hourly"],
        "predictions.zarr": ["", "intervals"],
    }
    for store, names in groups.items():
        for group in names:
            for name, array in xr.open_zarr(store, group=group or None, chunks=None).variables.items():
                if array.dtype.kind in "fiu":
                    yield f"{store}|{group}|{name}", array.values


def anonymous(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return None if entry.name.endswith(".lock") else entry


if __name__ == "__main__":
    archive = Path(__file__).with_name("format-1.tar.xz").absolute()
    with tempfile.TemporaryDirectory(prefix="released-") as folder, contextlib.chdir(folder):
        write_stores()
        np.savez("expected.npz", **dict(write_runs()), **dict(write_product()), **dict(stored_values()))
        with tarfile.open(archive, "w:xz") as file:
            for name in ("towers.zarr", "forcing.zarr", "runs", "predictions.zarr", "product.zarr", "expected.npz"):
                file.add(name, filter=anonymous)
