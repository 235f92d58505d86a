"""Agreement of CPU and GPU, and every GPU timing, on SIMULATED data: `python -m benchmarks.gpu FOLDER`.

It exits with an error if the two devices disagree. With `--device cpu`, it tries itself out at a tiny size.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xarray as xr

import fluxnets
from benchmarks import upscaling
from benchmarks.baselines import plain_upscaling
from benchmarks.globe import write_weather
from benchmarks.harness import GLOBE_CELLS, Bench, Result, timed
from fluxnets.runtime import kernel_check, storage
from fluxnets.synthetic.world import write_world

_HOURS = 8760
_MEMBERS = 8
_AGREEMENT = 0.01  # mm/day, in any member's monthly mean at any cell
_MODELS = {
    "fcn": {"name": "fcn"},
    "lstm": {"name": "lstm"},
    "lstm of two layers with a water balance": {"name": "lstm", "width": 24, "layers": 2, "water_balance": True},
    "tcn": {"name": "tcn"},
    "multiscale": {"name": "multiscale"},
    "hybrid": {"name": "hybrid"},
}


@dataclass
class Card:
    """A `device`, and the inputs that it is timed on. The forcing is a year of a square that is `cells` wide."""

    bench: Bench
    device: str
    cells: int

    @property
    def is_trial(self) -> bool:
        return self.device == "cpu"

    @cached_property
    def towers(self) -> Path:
        world = write_world(self.bench.fresh("world"), years=1, towers=8 if self.is_trial else 24, cells=(12, 12))
        fluxnets.ingest(world.towers, store := self.bench.fresh("towers.zarr"))
        return store

    @cached_property
    def forcing(self) -> Path:
        """Hourly weather at 0.25° and daily EVI at 0.05°, over grassland to the north-east of 30°N 0°E."""
        files, degrees = self.bench.fresh("grids"), self.cells * 0.05
        files.mkdir()
        nodes, centres = np.arange(0, degrees + 0.25, 0.25), (np.arange(self.cells) + 0.5) * 0.05
        write_weather(files / "weather.nc", 30 + nodes[::-1], nodes, _HOURS)
        grid, attrs = {"lat": 30 + centres, "lon": centres}, {"simulated": 1, "title": storage.SIMULATED_NOTICE}
        cover = xr.DataArray(np.full((self.cells, self.cells), 10, np.uint8), grid, name="igbp")
        cover.to_dataset().assign_attrs(attrs).to_netcdf(files / "cover.nc")
        days = xr.date_range("2020-07-01", periods=365)
        season = xr.DataArray(0.3 + 0.15 * np.cos(np.arange(365) / 58), {"time": days})
        evi = season * cover.copy(data=np.random.default_rng(0).uniform(0.5, 1.5, cover.shape))
        evi.astype(np.float32).assign_attrs(units="1").to_dataset(name="EVI").to_netcdf(files / "evi.nc")
        return fluxnets.build_forcing(files, self.bench.fresh("forcing.zarr"))

    def square(self, cells: int) -> tuple[float, ...]:
        """The region of the forcing's first rows and columns."""
        return 30, 30 + 0.05 * cells, 0, 0.05 * cells

    def train(self, model: dict, **settings: object) -> tuple[float, Path]:
        """The seconds that the folds take, and the finished run."""
        run, given = self.bench.fresh(f"run-{model['name']}"), {"model": model, "features": upscaling.FEATURES}
        seconds = timed(
            fluxnets.train, given | settings, towers=self.towers, run=run, device=self.device, stage="folds"
        )
        return seconds, fluxnets.train(run / "config.yaml")

    def upscale(self, run: str | Path, **options: object) -> tuple[float, xr.DataArray]:
        """The seconds of a second call, when every kernel is compiled and checked; and the members' monthly means."""
        for _ in range(1 if options["device"] == "cpu" else 2):
            seconds = timed(fluxnets.upscale, run, self.forcing, out := self.bench.fresh("product.zarr"), **options)
        return seconds, fluxnets.open_product(out)["ET_members"].load()


def agreement(card: Card) -> Iterator[Result]:
    """Each network is trained briefly on the card, and upscaled on both devices. So is the pretrained ensemble."""

    def compare(name: str, run: str | Path) -> Result:
        here, there = (card.upscale(run, device=device, region=card.square(5))[1] for device in ("cpu", card.device))
        difference = float(abs(here - there).max(skipna=False))
        return Result(f"{name}, {card.device} against cpu", difference, _AGREEMENT, unit=" mm/day", is_limit=True)

    for name, model in _MODELS.items():
        yield compare(name, card.train(model | {"max_steps": 2 if card.is_trial else 24}, split={"folds": 3})[1])
    yield compare("pretrained:et-evi", "pretrained:et-evi")


def recommended_model(card: Card) -> Iterator[Result]:
    model = {"name": "hybrid", "max_steps": 2 if card.is_trial else 300}
    yield _folds_together(card, model)[0]
    # A year of a long product costs as much as this one, which has no spin-up. The globe's own is a 22nd year.
    seconds, _ = card.upscale("pretrained:et-evi", device=card.device, cold_start=True)
    minutes, detail = 22 * seconds * GLOBE_CELLS / card.cells**2 / 60, f"{card.cells**2:,} cells in {seconds:.1f} s"
    yield Result("hybrid, 21 years of the hourly globe, extrapolated", minutes, 30, detail, " minutes", is_limit=True)


def wide_lstm(card: Card) -> Iterator[Result]:
    width, steps = (8, 2) if card.is_trial else (128, 192)
    result, run = _folds_together(card, {"name": "lstm", "width": width, "max_steps": steps})
    yield result
    seconds, _ = card.upscale(run, device=card.device, cold_start=True)
    rate, detail = _MEMBERS * card.cells**2 * _HOURS / seconds, f"{card.cells**2:,} cells in {seconds:.1f} s"
    yield Result(f"lstm of width {width}, member-cell-hours", rate, 1e9, detail, " a second")

    cells = min(card.cells, 100)  # the baseline would take minutes for all
    ours, members = card.upscale(run, device=card.device, region=card.square(cells))
    shapes = [(256, 24)] if card.is_trial else list(itertools.product((2048, cells**2), (24, 120)))
    shape, out = upscaling.best_shape(run, shapes, card.device), card.bench.fresh("plain.zarr")
    theirs = timed(plain_upscaling.upscale, run, card.forcing, out, *shape, card.square(cells), card.device)
    apart = float(abs(xr.open_zarr(out, chunks=None)["ET_members"] - members).max())
    detail = f"{ours:.1f} s against {theirs:.1f} s; the products are within {apart:.1g} mm/day"
    yield Result(f"lstm of width {width}, against xarray and cuDNN", theirs / ours, 2, detail)


def _folds_together(card: Card, model: dict) -> tuple[Result, Path]:
    card.train(model | {"max_steps": 2})  # so that neither timing has a kernel to compile
    (in_turn, _), (together, run) = card.train(model, workers=1), card.train(model)
    detail = f"{together:.0f} s against {in_turn:.0f} s"
    return Result(f"{model['name']}, eight folds together against in turn", in_turn / together, 4, detail), run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--cells", type=int, help="the width of the forcing; by default 400, and 5 on a CPU")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    cells = given.cells or (5 if given.device == "cpu" else 400)
    card, agrees = Card(Bench(given.folder, given.folder.absolute()), given.device, cells), True
    for result in agreement(card):
        print(result, flush=True)
        agrees &= result.is_met
    for result in itertools.chain(recommended_model(card), wide_lstm(card)):
        print(result, flush=True)
    for verdict in kernel_check.verdicts():
        print(f"{verdict.kernel}, on {verdict.size:,} values: {verdict.outcome}; {verdict.finding}")
    if not agrees:
        sys.exit(f"{given.device} and the CPU disagree.")


if __name__ == "__main__":
    main()
