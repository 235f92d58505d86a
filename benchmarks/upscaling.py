"""The Bavarian year with eight fully trained members of default size, from the forcing on disk to the product on disk.

Both sides are whole commands, start-up included, with all cores. `bavaria.py` says which drivers are real.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from threadpoolctl import threadpool_limits

import fluxnets
from benchmarks import bavaria, world
from benchmarks.baselines.plain_upscaling import Member
from benchmarks.harness import Bench, Result, command, timed
from fluxnets.features.backends.cpu import ArrayBackend
from fluxnets.features.resampling import Places
from fluxnets.grids.store import ForcingStore
from fluxnets.runs.folder import Run
from fluxnets.runtime.workers import cpu_count
from fluxnets.upscaling import streaming

FEATURES = ["met", "prec", "EVI"]
TARGETS = {"lstm": 3, "tcn": 3, "fcn": 3}
SMALL_REGION = (46, 48.25, 9, 11)  # 1,571 cells, unless `--region` asks for others; 46 50 9 15 has all 7,766
SHAPES = {  # cells and steps in a call, of which the baseline gets its best
    "lstm": list(itertools.product((64, 128, 256, 512, 1024), (24, 120))),
    "tcn": list(itertools.product((2, 4, 8, 32), (2190, 8760))),
    "fcn": list(itertools.product((256, 1024), (4, 8, 16, 64))),
}
_AGREEMENT = 0.02  # mm/day; the two sides treat the record's first and last hours differently


def ensemble(bench: Bench, model: str, **settings: object) -> Path:
    """From the eight towers that have both EVI and nights. A model that knows no nights cannot be upscaled."""
    config = {"model": {"name": model, **settings}, "features": FEATURES, "device": "cpu"}
    return fluxnets.train(config, towers=world.all_hours_with_evi(bench).path, run=bench.folder / f"run-{model}")


def region(bench: Bench) -> tuple[float, ...]:
    return SMALL_REGION if bench.region == Bench.region else bench.region


def matrix_rate() -> float:
    """Operations a second of the best float32 product that numpy or torch gives, on one core times their number."""
    with threadpool_limits(1):
        squares = [
            make(np.ones((n, n), np.float32)) for n in (384, 512, 768, 1024) for make in (np.asarray, torch.tensor)
        ]
        return cpu_count() * max(2 * len(a) ** 3 / timed(a.__matmul__, a) for a in squares for _ in range(8))


def best_shape(run: Path, shapes: list[tuple[int, int]], device: str = "cpu") -> tuple[int, int]:
    member = Member(run / "members" / "0", device)

    def pace(cells: int, steps: int) -> float:
        x = torch.randn(steps * -(-(2**16) // (cells * steps)), cells, len(member.features), device=device)
        return min(timed(lambda: member(x, cells, steps, spin_up=False).cpu()) for _ in range(3)) / x[..., 0].numel()

    return min(shapes, key=lambda shape: pace(*shape))


def upscale(bench: Bench, run: Path) -> tuple[float, xr.DataArray]:
    out, common = bench.fresh("product.zarr"), ["upscale", run, "--forcing", bavaria.forcing(bench), "--device", "cpu"]
    few_cells = ["--region", 47, 47.1, 10, 12, "--period", "2022-01", "2022-01"]
    command(*common, "--out", bench.fresh("warm.zarr"), *few_cells)  # compiles
    seconds, _ = command(*common, "--out", out, "--region", *region(bench))
    return seconds, fluxnets.open_product(out)["ET_members"].load()


def network(bench: Bench, model: str) -> Iterator[Result]:
    run, out = ensemble(bench, model), bench.fresh("plain.zarr")
    ours, members = upscale(bench, run)
    cells = int(members[0, 0].count())
    weights = sum(part.numel() for part in Run(run).members()[0].estimator.network.parameters() if part.ndim > 1)  # type: ignore[attr-defined]
    rate, limit = 2 * weights * len(members) * cells * 8760 * (1 + (model == "lstm")) / ours, matrix_rate()
    detail = f"{rate / 1e9:.0f} of {limit / 1e9:.0f} GFLOP/s"
    yield Result(f"upscaling {model}, share of the matrix rate", 100 * rate / limit, None, detail, "%")
    shape, baseline = best_shape(run, SHAPES[model]), "benchmarks.baselines.plain_upscaling"
    theirs, _ = command(run, bavaria.forcing(bench), out, *shape, *region(bench), module=baseline)
    np.testing.assert_allclose(xr.open_zarr(out, chunks=None)["ET_members"], members, atol=_AGREEMENT)
    detail = f"{cells} cells; {ours:.1f} s against {theirs:.1f} s at {shape[0]} cells by {shape[1]} steps"
    yield Result(f"upscaling {model}", theirs / ours, TARGETS[model], detail)


def trees(bench: Bench) -> Iterator[Result]:
    """The bare predictions are timed on every eighth day of the same cells, since their cost depends on the rows."""
    run, store = ensemble(bench, "xgboost", max_rows=200_000), ForcingStore(bavaria.forcing(bench))
    ours, members = upscale(bench, run)
    lat, lon = (axis.values[members[0, 0].notnull()] for axis in xr.broadcast(members["lat"], members["lon"]))
    estimators, (first, stop) = [bundle.estimator for bundle in Run(run).members()], store.period("1h")
    days = [streaming.TimeBlock(start, start + 24, -1) for start in range(first, stop, 24 * 8)]
    blocks = streaming.stream(store, [estimators[:1]], Places(lat, lon, np.ones(len(lat), int)), days, ArrayBackend())
    rows = np.concatenate([block.x.reshape(-1, block.x.shape[-1]) for block in blocks])
    boosters = [estimator.boosters[0] for estimator in estimators]  # type: ignore[attr-defined]
    bare = sum(timed(booster.inplace_predict, rows) for booster in boosters) * 365 / len(days)
    detail = f"{len(lat)} cells; {ours:.1f} s against {bare:.1f} s"
    yield Result("upscaling xgboost, beyond inplace_predict", 100 * (ours / bare - 1), 15, detail, "%", is_limit=True)
