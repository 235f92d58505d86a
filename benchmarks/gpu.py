"""Agreement of CPU and GPU, and every GPU timing, on SIMULATED data: `python -m benchmarks.gpu FOLDER`.

With `--device cpu --cells 12`, it checks itself on a machine without a GPU.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr

import fluxnets
from benchmarks import upscaling
from benchmarks.baselines import plain_upscaling
from benchmarks.harness import Bench, Result, timed
from fluxnets.synthetic.world import write_world


def run(bench: Bench, device: str, cells: int) -> Iterator[Result]:
    is_trial, towers, forcing = device == "cpu", bench.fresh("towers.zarr"), bench.fresh("forcing.zarr")
    world = write_world(bench.fresh("world"), years=1, towers=8 if is_trial else 24, cells=(cells, cells))
    fluxnets.ingest(world.towers, towers)
    fluxnets.build_forcing(world.grids, forcing)

    def train(model: dict, **settings: object) -> tuple[float, Path]:
        folder, given = (
            bench.fresh(f"run-{model['name']}"),
            {"model": model, "features": upscaling.FEATURES, **settings},
        )
        return timed(fluxnets.train, given, towers=towers, run=folder, device=device, stage="folds"), folder

    def upscale(folder: Path, **options: object) -> tuple[float, np.ndarray]:
        fluxnets.train(folder / "config.yaml")
        seconds = timed(fluxnets.upscale, folder, forcing, out := bench.fresh("product.zarr"), **options)
        return seconds, fluxnets.open_product(out)["ET_members"].values

    south, west = (float(xr.open_zarr(forcing, group="landcover", chunks=None)[axis][0]) for axis in ("lat", "lon"))
    corner = (south, south + 0.3, west, west + 0.3)
    for name in ("fcn", "lstm", "tcn", "multiscale"):
        folder = train({"name": name, "width": 16, "max_steps": 12}, split={"folds": 3}, workers=1)[1]
        here, there = (upscale(folder, device=where, region=corner)[1] for where in ("cpu", device))
        yield Result(
            f"{name}, {device} against cpu", np.nanmax(np.abs(here - there)), 1e-3, unit=" mm/day", is_limit=True
        )

    model = (
        {"name": "lstm", "width": 8, "max_steps": 2} if is_trial else {"name": "lstm", "width": 128, "max_steps": 960}
    )
    (in_turn, _), (together, folder) = train(model, workers=1), train(model)
    yield Result(
        "eight folds together, against in turn", in_turn / together, 4, f"{together:.0f} s against {in_turn:.0f} s"
    )

    ours, members = min((upscale(folder, device=device, tile=cells) for _ in range(2)), key=lambda pair: pair[0])
    shapes = [(256, 24)] if is_trial else list(itertools.product((2048, 8192, cells**2), (24, 120)))
    shape = upscaling.best_shape(folder, shapes, device)
    theirs = timed(plain_upscaling.upscale, folder, forcing, bench.fresh("plain.zarr"), *shape, bench.region, device)
    yield Result("upscaling, against stock modules", theirs / ours, 2, f"{ours:.1f} s against {theirs:.1f} s")
    hours = 2 * 8760 * np.isfinite(members[:, 0]).sum()
    yield Result("member-cell-hours, spin-up included", hours / ours, 1e9, unit=" a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--cells", type=int, default=140, help="the width of the world")
    given = parser.parse_args()
    for result in run(Bench(given.folder, given.folder.absolute()), given.device, given.cells):
        print(result, flush=True)
