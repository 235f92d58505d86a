"""Member-cell-hours a second on one core: `upscale`, disk to disk, against a bare 128-wide `nn.LSTM`.

    python benchmarks/multiscale.py RUN FORCING.zarr OUT.zarr

Only the product's hours count for `upscale`, although it also plays a year of spin-up.
"""

import os
import sys
import time

import torch

import fluxnets
from fluxnets import tasks
from fluxnets.runs.folder import Run


def bare_lstm(features: int) -> float:
    """At its best batch size and length, with its input already in memory."""
    network, best = torch.nn.LSTM(features, 128), 0.0
    with torch.inference_mode():
        for shape in ((steps, cells, features) for steps in (24, 96) for cells in (64, 256, 1024)):
            x = torch.randn(shape)
            for _ in range(4):
                started = time.perf_counter()
                network(x)
                best = max(best, shape[0] * shape[1] / (time.perf_counter() - started))
    return best


def main(run: str, forcing: str, out: str) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    tasks.keep_freed_memory()
    size = fluxnets.estimate_upscaling(run, forcing, out, device="cpu")  # which also compiles
    started = time.perf_counter()
    fluxnets.upscale(run, forcing, out, device="cpu", workers=1)
    seconds = time.perf_counter() - started
    ours = size.cells * size.hours * size.members / seconds
    theirs = bare_lstm(len(Run.finished(run).manifest["config"]["features"]))
    print(size)
    print(f"upscale: {seconds:.0f} s, {ours:.3g} a second; nn.LSTM: {theirs:.3g} a second; ratio {ours / theirs:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
