"""Writing a forcing store as idempotent tasks, each of which owns whole chunks and leaves a marker when done."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import xarray as xr
import zarr

from fluxnets import storage, timeaxis
from fluxnets.grids.groups import Group

BLOCK_VALUES = 24_000_000  # of one variable in one task: 20 days of a band of 32 rows around ERA5's globe
_COMPRESSOR = numcodecs.Blosc("lz4", clevel=5, shuffle=numcodecs.Blosc.SHUFFLE)
_MARKERS = ".done"


@dataclass(frozen=True)
class Task:
    """One block of one group of the store at `path`."""

    path: Path
    group: Group
    steps: slice
    rows: slice
    columns: slice

    @property
    def marker(self) -> Path:
        corners = (f"{part.start}-{part.stop}" for part in (self.steps, self.rows, self.columns))
        return self.path / _MARKERS / "_".join((self.group.name, *corners))

    @property
    def is_first(self) -> bool:
        return self.steps.start == self.rows.start == self.columns.start == 0

    def run(self) -> None:
        """Write the block, then a marker that counts its missing values."""
        group, missing = self.group, {}
        intervals = group.intervals[self.steps]
        for name, values in group.read(intervals.start, intervals.stop, group.grid[self.rows, self.columns]):
            array = zarr.open_array(self.path / group.name / name, mode="r+", zarr_format=storage.ZARR_FORMAT)
            if group.step:
                array[self.steps, self.rows, self.columns] = values
            else:
                array.with_config({"write_empty_chunks": True})[self.rows, self.columns] = values[0]
            missing[name] = int(np.isnan(values).sum())
        storage.write_json(self.marker, missing)


def list_tasks(path: Path, groups: Sequence[Group]) -> list[Task]:
    """The blocks that make up the store, in an order that depends on `groups` alone.

    Each group's first block leads, so that a fault in any source shows at once.
    """
    tasks = []
    for group in groups:
        steps, rows, columns = group.chunks
        height, width = group.grid.shape
        # Files keep rows together, so a block grows along the rows first.
        chunks = max(1, BLOCK_VALUES // (group.depth * min(rows, height) * min(columns, width)))
        across = min(chunks, -(-width // columns))
        sizes = ((len(group.intervals), steps), (height, rows * (chunks // across)), (width, columns * across))
        cuts = ([slice(start, min(start + size, total)) for start in range(0, total, size)] for total, size in sizes)
        tasks += [Task(path, group, *block) for block in product(*cuts)]
    return sorted(tasks, key=lambda task: not task.is_first)


def create(path: Path, groups: Sequence[Group], attrs: Mapping[str, Any]) -> None:
    """Put an incomplete store at `path`, with its coordinates and empty arrays."""
    with storage.atomic(path) as draft:
        root = zarr.create_group(draft, zarr_format=storage.ZARR_FORMAT, attributes={**attrs, "complete": 0})
        for group in groups:
            frame = _coordinates(group).assign_attrs(storage.stamp("forcing", simulated=attrs["simulated"]))
            frame.to_zarr(draft, group=group.name, mode="a", zarr_format=storage.ZARR_FORMAT, consolidated=False)
            dims = [dim for dim in ("time", "lat", "lon") if dim in frame.dims]
            shape = [frame.sizes[dim] for dim in dims]
            for name, described in group.arrays.items():
                root.create_array(
                    f"{group.name}/{name}",
                    shape=shape,
                    chunks=tuple(map(min, group.chunks[-len(dims) :], shape)),
                    dtype=group.dtype,
                    fill_value=np.nan if group.dtype == "float32" else None,  # xarray would mask a class code
                    compressors=_COMPRESSOR,
                    chunk_key_encoding={"name": "v2", "separator": "/"},  # a global array has 500,000 chunks
                    attributes={**described, "_ARRAY_DIMENSIONS": dims},
                )
        storage.consolidate(draft)


def finish(path: Path, tasks: Sequence[Task]) -> Counter[str]:
    """Mark the store complete, which takes every task's marker. Returns each array's number of missing values."""
    missing: Counter[str] = Counter()
    for task in tasks:
        missing.update(storage.read_json(task.marker))
    zarr.open_group(path, mode="r+", use_consolidated=False).attrs["complete"] = 1
    storage.consolidate(path)
    shutil.rmtree(path / _MARKERS)
    return missing


def _coordinates(group: Group) -> xr.Dataset:
    frame = xr.Dataset(
        coords={
            "lat": ("lat", group.grid.lat, {"standard_name": "latitude", "units": "degrees_north"}),
            "lon": ("lon", group.grid.lon, {"standard_name": "longitude", "units": "degrees_east"}),
        }
    )
    if group.step is None:
        return frame
    starts = timeaxis.start_of(np.asarray(group.intervals), group.step)
    time = ("time", starts, {"standard_name": "time", "long_name": "start of the interval, UTC"})
    return frame.assign_coords(time=time).assign_attrs(step=group.step)
