"""The recommended model on a year of the globe, against a bare 128-wide LSTM on one core.

Ours is the whole command, from the forcing on disk to the product on disk. Only the product's hours count for it,
though a year of spin-up is played too. The LSTM has its inputs in memory, and its best shape.
"""

import itertools
import resource
import time
from collections.abc import Iterator

import torch

import fluxnets
from benchmarks import world
from benchmarks.harness import Bench, Result, command
from fluxnets.models.devices import torch_threads
from fluxnets.runs.folder import Run
from fluxnets.runtime.workers import keep_freed_memory

WORLDS = {"the 0.5° daily year": ("1D", 1, 150), "the 2° hourly year": ("1h", 4, 25)}  # step, coarsening, target
_LSTM_FEATURES = 7  # met, prec and EVI
_LSTM_SHAPES = list(itertools.product((24, 96), (32, 64, 128, 256, 1024)))  # steps and cells in a call
_TRIES = 3  # of each shape


def run(bench: Bench) -> Iterator[Result]:
    ensemble = world.ensemble(bench)
    members = len(Run(ensemble).members())
    for name, (step, coarsen, target) in WORLDS.items():
        forcing, product = world.forcing(bench, step, coarsen), bench.fresh("recommended.zarr")
        options = ("--out", product, "--device", "cpu", "--region", *bench.region)
        seconds = core_seconds("upscale", ensemble, "--forcing", forcing, *options)
        monthly = fluxnets.open_product(product)["ET"]
        cell_hours = 24 * int((monthly.count(("lat", "lon")) * monthly["time"].dt.days_in_month).sum())
        ours, bare = members * cell_hours / seconds, bare_lstm_rate()
        detail = f"{seconds:.1f} core-seconds; {ours:.3g} member-cell-hours a core-second against {bare:.3g}"
        yield Result(f"the recommended model on {name}, against a bare 128-wide LSTM", ours / bare, target, detail)


def core_seconds(*arguments: object) -> float:
    """The processor time of a command, with that of its workers, which it waits for."""

    def of_children() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = of_children()
    command(*arguments)
    return of_children() - before


def bare_lstm_rate() -> float:
    """Cell-hours a core-second."""
    keep_freed_memory()  # as our command does
    lstm, rates = torch.nn.LSTM(_LSTM_FEATURES, 128), []
    with torch.inference_mode(), torch_threads(1):
        for steps, cells in _LSTM_SHAPES * _TRIES:
            x, started = torch.randn(steps, cells, _LSTM_FEATURES), time.process_time()
            lstm(x)
            rates.append(steps * cells / (time.process_time() - started))
    return max(rates)
