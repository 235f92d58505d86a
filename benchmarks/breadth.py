"""Every command on a small SIMULATED world and on one with ten times the towers and cells, at settings other than the
defaults: as a command, and as a call in a process that has imported and compiled everything."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import Bench, Result, command, timed
from fluxnets.cli import app
from fluxnets.synthetic.world import World, write_world

SIZES = {"small": (3, (9, 11)), "large": (30, (30, 33))}
_SHORT = ["model.max_steps=40", "split.folds=3"]
_MODELS = {
    "lstm": ["model.width=40", "model.layers=2", "model.batch_size=20", "features=met,prec,EVI", *_SHORT],
    "tcn": ["model.width=22", "model.kernel=3", "model.blocks=4", "features=met,pft", "targets=LE,H", *_SHORT],
    "forest": ["model.trees=10", "model.depth=8", "features=met,prec,memory", "split.folds=3"],
}


def commands(world: World, out: Path) -> dict[str, list]:
    towers, forcing, product = (out / f"{name}.zarr" for name in ("towers", "forcing", "product"))
    train = {m: ["train", f"towers={towers}", f"run={out / m}", f"model.name={m}", *own] for m, own in _MODELS.items()}
    return {
        "ingest": ["ingest", world.towers, "--out", towers],
        **{f"train {model}": arguments for model, arguments in train.items()},
        "submit": ["submit", *train["lstm"], f"run={out / 'submitted'}", "--dry-run"],
        "evaluate": ["evaluate", out / "lstm"],
        "predict": ["predict", out / "tcn", "--towers", towers, "--out", out / "predicted.zarr"],
        "explain": ["explain", out / "forest", "--out", out / "explained", "--trajectories", 8],
        "forcing": ["forcing", world.grids, "--out", forcing],
        "upscale": ["upscale", out / "lstm", "--forcing", forcing, "--out", product, "--tile", 17, "--groups", "daily"],
        "summarise": ["summarise", product, "--out", out / "summary", "--reference", world.truth],
        "benchmark": ["benchmark", "--towers", towers, "--out", out / "benchmark", "--models", "1lin,3km27"],
        "gapfill": ["gapfill", "--towers", towers, "--out", out / "filled", "fluxes=LE"],
    }


def run(bench: Bench) -> Iterator[Result]:
    logging.getLogger("fluxnets").setLevel(logging.ERROR)
    worlds = {
        size: write_world(bench.fresh(f"world-{size}"), years=1, towers=towers, cells=cells, seed=3)
        for size, (towers, cells) in SIZES.items()
    }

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
    yield Result("demo, which has one size", command("demo", bench.fresh("demo"))[0], None, unit=" s")
