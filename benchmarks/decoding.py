"""The forcing that upscaling 21 years of the real 0.05° land would decode, over the forcing that it needs. A count.

What is needed is each stored chunk that has a node of some land cell, once. The stores have the real land cover, and
the grids and chunks of real ones, but no weather. Their job is planned with the default settings, and the real readers
go through its first weeks while each chunk that they decode is counted. The rest of the record repeats that pattern,
and its first year is decoded twice, since it is its own spin-up. tests/upscaling/test_sweeps.py counts a whole job.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import xarray as xr
import zarr

from benchmarks.harness import Bench, Result
from fluxnets import timeaxis
from fluxnets.features.backends.cpu import CPU, ArrayBackend
from fluxnets.grids.geometry import Grid
from fluxnets.grids.groups import STATIC_CHUNKS, ArrayGroup
from fluxnets.runtime import storage
from fluxnets.upscaling.drivers import DriverReader
from fluxnets.upscaling.job import UpscaleJob
from fluxnets.upscaling.settings import UpscaleSettings
from fluxnets.upscaling.sharing.sweeps import plan_sweeps

YEARS = 21
_CELL_STEPS_ON_AN_H100 = 21_000_000
_BLOCKS_REPLAYED = 5
# The weather's spacing and step, the spacing of the daily EVI, the device, the workers, and the target.
CASES = [
    (0.25, "1h", 0.05, "cpu", 2, 1.3),
    (0.25, "1h", 0.05, "cuda", 1, 1.3),
    (0.25, "1h", 0.05, "cpu", 16, None),
    (0.25, "1D", 0.05, "cpu", 2, None),
    (0.5, "1D", 0.5, "cpu", 2, None),
]


def run(bench: Bench) -> Iterator[Result]:
    for spacing, step, evi_spacing, device, workers, target in CASES:
        forcing = _store_without_weather(bench, spacing, step, evi_spacing)
        settings = UpscaleSettings(device=device, workers=workers)
        job = UpscaleJob.plan("pretrained:et-evi", forcing, bench.fresh("unwritten.zarr"), settings)
        # Torch's `meta` device stands for a card that does not tell its memory.
        sweeps = plan_sweeps(job.work, job.workload, job.tiles, workers, "cpu" if device == "cpu" else "meta")
        decoded, needed, bare = _count(job, sweeps, CPU if device == "cpu" else _CardSized())
        what = f"decoded over needed, {spacing}° {step} with {evi_spacing}° EVI, {workers} × {device}"
        detail = (
            f"{decoded / 1e12:.3f} of {needed / 1e12:.3f} TB, in which the land's own nodes are {bare / 1e12:.3f}; "
            f"{len(job.tiles)} tiles of {job.work.settings.tile} in {len(sweeps)} sweeps"
        )
        yield Result(what, decoded / needed, target, detail, is_limit=True)


class _CardSized(ArrayBackend):
    cell_steps_per_block = _CELL_STEPS_ON_AN_H100


def _count(job: UpscaleJob, sweeps: list[list[Any]], backend: ArrayBackend) -> tuple[float, float, float]:
    """The bytes of the whole record that are decoded, those of the chunks needed, and those of the nodes needed."""
    layers, specs = job.workload.series, [members[0].spec for members in job.workload.ensembles]
    is_used = {name: np.zeros(layer.array.shape[1:], bool) for name, layer in layers.items()}
    decodings: dict[str, Counter] = defaultdict(Counter)  # of each array, by the chunks' number in time

    def count(array: zarr.Array, numbers: tuple[int, ...]) -> np.ndarray:
        decodings[array.path][numbers[0]] += 1
        return np.broadcast_to(np.float32(1), array.chunks)

    blocks = job.work.time_blocks(job.workload.ensembles, backend)[:_BLOCKS_REPLAYED]
    with patch("fluxnets.grids.chunks.decode_chunk", count):
        for tiles in sweeps:
            forcing = job.work.forcing.buffered()
            readers = [DriverReader(forcing, specs, job.work.grid.cells(forcing, tile).places) for tile in tiles]
            for block in blocks:
                for reader in readers:
                    reader.read(*block.span)
            for reader in readers:
                for name, (_, nodes) in reader.layers.items():
                    is_used[name][np.ix_(nodes.rows, nodes.columns)] |= nodes.is_used

    decoded = needed = bare = 0.0
    for name, layer in layers.items():
        area_bytes = 4 * layer.array.shape[0] * math.prod(layer.array.chunks[1:])
        decoded += area_bytes * max(decodings[layer.array.path].values()) * (YEARS + 1) / YEARS
        rows, columns = (np.argwhere(is_used[name]) // layer.array.chunks[1:]).T
        needed += area_bytes * len(np.unique(rows * layer.array.cdata_shape[2] + columns))
        bare += 4 * layer.array.shape[0] * is_used[name].sum()
    return decoded, needed, bare


def _store_without_weather(bench: Bench, spacing: float, step: str, evi_spacing: float) -> Path:
    path = bench.fresh("without-weather.zarr")
    attrs = {**storage.stamp("forcing", simulated=True), "fingerprint": "none", "complete": 1}
    zarr.create_group(path, zarr_format=storage.ZARR_FORMAT, attributes=attrs)
    (cover,) = xr.open_dataset(bench.land_cover, mask_and_scale=False).data_vars.values()
    cover = cover.squeeze(drop=True).sortby("lat").astype(np.uint8).drop_attrs().drop_encoding()
    chunks = {"igbp": {"chunks": STATIC_CHUNKS[1:], "_FillValue": None}}
    cover.to_dataset(name="igbp").to_zarr(path, group="landcover", encoding=chunks, zarr_format=2, consolidated=False)

    nodes = Grid(np.arange(-90, 90.01, spacing), np.arange(-180, 180, spacing))
    cells = Grid(cover["lat"].values, cover["lon"].values)
    _add_empty(path, "met", ["TA", "VPD", "SW_IN", "P"], nodes, step)
    _add_empty(path, "EVI", ["EVI"], nodes if evi_spacing == spacing else cells, "1D")
    storage.consolidate(path)
    return path


def _add_empty(path: Path, folder: str, names: list[str], grid: Grid, step: str) -> None:
    first, stop = timeaxis.index_of(np.datetime64("2001") + np.array([0, YEARS]), step)
    axes = {"time": timeaxis.edges(first, stop - 1, step), "lat": grid.lat, "lon": grid.lon}
    xr.Dataset(coords=axes, attrs={"step": step}).to_zarr(path, group=folder, zarr_format=2, consolidated=False)
    chunks = ArrayGroup(name=folder, grid=grid, arrays={}, read=lambda *_: iter(()), step=step).chunks
    group, sizes = zarr.open_group(path / folder, mode="r+"), {axis: len(values) for axis, values in axes.items()}
    for name in names:
        storage.create_array(group, name, sizes, dict(zip(axes, chunks, strict=True)), {})
