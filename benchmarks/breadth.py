"""Every command on a small SIMULATED world and on one with ten times the towers and cells, at settings other than the
defaults: as a command, and as a call in a process that has imported and compiled everything."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import shapely
import xarray as xr

from benchmarks.harness import Bench, Result, command, timed
from fluxnets.cli import app
from fluxnets.synthetic.world import World, write_world

SIZES = {"small": (3, (9, 11)), "large": (30, (30, 33))}
_SHORT = ["model.max_steps=40", "split.folds=3"]
_MODELS = {
    "hybrid": ["model.width=30", "model.half_lives=[2d,9d]", "features=met,prec", *_SHORT],
    "lstm": ["model.width=40", "model.layers=2", "model.batch_size=20", "features=met,prec,EVI", *_SHORT],
    "tcn": ["model.width=22", "model.kernel=3", "model.blocks=4", "features=met,pft", "targets=LE,H", *_SHORT],
    "forest": ["model.trees=10", "model.depth=8", "features=met,prec,memory", "split.folds=3"],
}


def write_places(world: World) -> None:
    """Beside the world's truth: a place in every tenth land cell, and a round region about each."""
    land = xr.load_dataset(world.truth)["ET"][0].to_series().dropna().index.to_frame(index=False)
    places = pd.DataFrame(land[::10]).assign(name=lambda table: np.char.add("P", table.index.to_numpy(str)))
    places.to_csv(world.truth.with_name("places.csv"), index=False)
    circles = shapely.buffer(shapely.points(places["lon"], places["lat"]), 0.08)
    geopandas.GeoDataFrame(places[["name"]], geometry=circles, crs=4326).to_file(world.truth.with_name("regions.gpkg"))


def commands(world: World, out: Path) -> dict[str, list]:
    towers, forcing, product = (out / f"{name}.zarr" for name in ("towers", "forcing", "product"))
    train = {m: ["train", f"towers={towers}", f"run={out / m}", f"model.name={m}", *own] for m, own in _MODELS.items()}
    places, regions = world.truth.with_name("places.csv"), world.truth.with_name("regions.gpkg")
    pretrained = ["upscale", "pretrained:et-evi", "--forcing", forcing, "--out", out / "et.zarr", "--water-balance"]
    download = ["download", "pretrained:et-evi", "--region", 40, 50, 0, 10, "--period", 2015, 2020, "--dry-run"]
    return {
        "download --dry-run": [*download, "--out", out / "downloads"],
        "ingest": ["ingest", world.towers, "--out", towers],
        **{f"train {model}": arguments for model, arguments in train.items()},
        "train start_from": ["train", f"towers={towers}", f"run={out / 'adapted'}", "start_from=pretrained:et"],
        "submit": ["submit", *train["lstm"], f"run={out / 'submitted'}", "--dry-run"],
        "evaluate": ["evaluate", out / "lstm"],
        "predict": ["predict", out / "tcn", "--towers", towers, "--out", out / "predicted.zarr"],
        "explain": ["explain", out / "forest", "--out", out / "explained", "--trajectories", 8],
        "forcing": ["forcing", world.grids, "--out", forcing],
        "upscale": ["upscale", out / "lstm", "--forcing", forcing, "--out", product, "--tile", 17, "--groups", "daily"],
        "summarise": ["summarise", product, "--out", out / "summary", "--reference", world.truth],
        "ingest places": ["ingest", places, forcing, "--out", out / "places.zarr"],
        "predict places": ["predict", "pretrained:et", "--towers", out / "places.zarr", "--out", out / "there.zarr"],
        "upscale pretrained": pretrained,
        "upscale, all done": pretrained,
        "summarise --regions": ["summarise", out / "et.zarr", "--out", out / "regions", "--regions", regions],
        "summarise --towers": ["summarise", out / "et.zarr", "--out", out / "at-towers", "--towers", towers],
        "benchmark": ["benchmark", "--towers", towers, "--out", out / "benchmark", "--models", "1lin,3km27"],
        "gapfill": ["gapfill", "--towers", towers, "--out", out / "filled", "fluxes=LE"],
    }


def run(bench: Bench) -> Iterator[Result]:
    logging.getLogger("fluxnets").setLevel(logging.ERROR)
    worlds = {
        size: write_world(bench.fresh(f"world-{size}"), years=1, towers=towers, cells=cells, seed=3)
        for size, (towers, cells) in SIZES.items()
    }
    for world in worlds.values():
        write_places(world)

    def call(*arguments: object) -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            return timed(app, list(map(str, arguments)))

    def each(size: str, measure: Callable[..., float]) -> dict[str, float]:
        return {name: measure(*own) for name, own in commands(worlds[size], bench.fresh("breadth")).items()}

    each("small", call)
    calls, lines = ({size: each(size, how) for size in SIZES} for how in (call, lambda *own: command(*own)[0]))
    for name in calls["small"]:
        detail = "; ".join(
            f"{how} {t['small'][name]:.1f} s, {t['large'][name]:.1f} s"
            for how, t in (("command", lines), ("call", calls))
        )
        yield Result(
            f"{name}, ten times the input", calls["large"][name] / calls["small"][name], 10, detail, is_limit=True
        )


def demo(bench: Bench) -> Iterator[Result]:
    yield Result("the demo", command("demo", bench.fresh("demo"))[0], None, unit=" s")
