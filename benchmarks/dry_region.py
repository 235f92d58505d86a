"""In SIMULATED worlds whose driest quarter has no tower: is that region flagged, and how wrong is its total?

python -m benchmarks.dry_region FOLDER [SEED...]
"""

import sys
from pathlib import Path

import numpy as np
import xarray as xr

import fluxnets
from fluxnets.synthetic.geography import make_geography
from fluxnets.synthetic.world import write_world

CELLS, UNSAMPLED = (20, 30), 0.25
RECIPES = {"best": Path(__file__).parents[1] / "configs" / "best.yaml", "xgboost": "model.name=xgboost"}


def total(et: xr.DataArray, where: np.ndarray) -> float:
    days = et["time"].dt.days_in_month.values[:, None, None]
    return float((et.values * days * np.cos(np.radians(et["lat"].values))[:, None])[:, where].sum())


def compare(folder: Path, seed: int) -> None:
    world = write_world(folder / "world", seed=seed, years=2, cells=CELLS, unsampled=UNSAMPLED)
    geography = make_geography(np.random.default_rng(seed).spawn(1)[0], CELLS)
    dry = geography.land & (geography.wetness < np.quantile(geography.wetness[geography.land], UNSAMPLED))
    towers, forcing = folder / "towers.zarr", folder / "forcing.zarr"
    fluxnets.ingest(world.towers, towers)
    fluxnets.build_forcing(world.grids, forcing)
    truth = xr.load_dataset(world.truth)["ET"].sortby("lat")
    for name, recipe in RECIPES.items():
        run = fluxnets.train(recipe, towers=towers, run=folder / name, features=["met", "prec", "EVI"])
        product = fluxnets.open_product(fluxnets.upscale(run, forcing, folder / f"{name}.zarr", tile=15))
        errors = [total(product["ET"], where) / total(truth, where) - 1 for where in (dry, geography.land)]
        flagged = [(product["applicable"].values[where] == 0).mean() for where in (dry, geography.land & ~dry)]
        print(
            f"simulated world {seed}, {name}: total {errors[0]:+.1%} in the dry region, {errors[1]:+.1%} on all land; "
            f"flagged {flagged[0]:.0%} of the dry region, {flagged[1]:.0%} of the rest",
            flush=True,
        )


if __name__ == "__main__":
    for number in sys.argv[2:] or ["0"]:
        compare(Path(sys.argv[1], number), int(number))
