"""Writing a forcing store as idempotent tasks, each of which owns whole chunks and leaves a marker when done."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from fluxnets import storage, timeaxis
from fluxnets.grids import rechunking, seasons
from fluxnets.grids.groups import BLOCK_VALUES, Group, cuts
from fluxnets.grids.store import FILLED_SUFFIX


@dataclass(frozen=True)
class Draft:
    """An unfinished store. `locks` is a folder outside it."""

    path: Path
    fingerprint: str
    locks: Path

    @property
    def notes(self) -> Path:
        """The folder of markers and scratch data, which goes when the store is complete or begun anew."""
        return self.path / f".writing-{self.fingerprint}"

    def array(self, group: Group, name: str, suffix: str = "") -> zarr.Array:
        path = self.path / group.folder(name) / (name + suffix)
        return zarr.open_array(path, mode="r+", zarr_format=storage.ZARR_FORMAT)


@dataclass(frozen=True)
class Task:
    """One chunk's length of one group, over its whole grid."""

    draft: Draft
    group: Group
    part: slice

    @property
    def marker(self) -> Path:
        return self.draft.notes / f"{type(self).__name__}_{self.group.name}_{self.part.start}-{self.part.stop}"

    @property
    def is_due(self) -> bool:
        return not self.marker.exists() and self.draft.notes.exists()

    @property
    def effort(self) -> float:
        """About how many values the task handles."""
        group = self.group
        return (
            group.size / len(group.intervals) * len(group.intervals[self.part]) * group.source_steps * len(group.arrays)
        )

    def run(self) -> None:
        """Do the work unless another process has, then leave a marker that holds its counts."""
        with storage.lock(self.draft.locks / self.marker.name):
            if self.is_due:
                storage.write_json(self.marker, self.work())

    def work(self) -> Counter[str]:
        targets = {name: self.draft.array(self.group, name) for name in self.group.arrays}
        return rechunking.copy_window(self.group, self.part, targets, Path(f"{self.marker}.scratch"))


class Filling(Task):
    """The long gaps in one chunk's height of rows, over the whole record. It needs every window written."""

    @property
    def effort(self) -> float:
        return self.group.size * len(self.group.arrays) * (self.part.stop - self.part.start) / self.group.grid.shape[0]

    def work(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        _, height, width = self.group.chunks
        width *= max(1, BLOCK_VALUES // (len(self.group.intervals) * height * width))
        for name in self.group.arrays:
            for columns in cuts(self.group.grid.shape[1], width):
                filled = self._fill(name, columns)
                counts.update({name: -filled, name + FILLED_SUFFIX: filled})
        return counts

    def _fill(self, name: str, columns: slice) -> int:
        array, shares = self.draft.array(self.group, name), self.draft.array(self.group, name, FILLED_SUFFIX)
        steps, share = array.shape[0], np.asarray(shares[self.part, columns])
        # The tile's gaps are noted first, lest a second attempt take the first one's fills for observations.
        note = Path(f"{self.marker}.{name}.{columns.start}.gaps")
        if np.isnan(share).any():
            values = np.ascontiguousarray(array[:, self.part, columns])
            if note.exists():
                np.putmask(values, np.unpackbits(np.fromfile(note, np.uint8), count=values.size).view(bool), np.nan)
            gaps = np.packbits(np.isnan(values))
            filled = seasons.fill_long_gaps(values.reshape(steps, -1), self.group.intervals.start)
            if filled.any():
                with storage.atomic(note) as draft:
                    gaps.tofile(draft)
                array[:, self.part, columns] = values
            shares[self.part, columns] = share = filled.reshape(share.shape) / steps
        note.unlink(missing_ok=True)
        return int(np.rint(share * steps).sum(dtype=np.int64))


def list_tasks(draft: Draft, groups: Sequence[Group]) -> tuple[list[Task], list[Task]]:
    """The windows that make up the store, and the filling that follows, in an order that depends on `groups` alone.

    Each group's first window leads, so that a fault in any source shows early.
    """
    windows = [Task(draft, group, part) for group in groups for part in cuts(len(group.intervals), group.chunks[0])]
    gappy = [group for group in groups if group.gappy]
    fillings: list[Task] = [Filling(draft, g, rows) for g in gappy for rows in cuts(g.grid.shape[0], g.chunks[1])]
    return sorted(windows, key=lambda task: task.part.start > 0), fillings


def create(draft: Draft, groups: Sequence[Group], attrs: Mapping[str, Any]) -> None:
    """Put an incomplete store in place, with its coordinates and empty arrays."""
    with storage.atomic(draft.path) as path:
        zarr.create_group(path, zarr_format=storage.ZARR_FORMAT, attributes={**attrs, "complete": 0})
        for group in groups:
            frame = _coordinates(group).assign_attrs(storage.stamp("forcing", simulated=attrs["simulated"]))
            sizes = {dim: frame.sizes[dim] for dim in ("time", "lat", "lon") if dim in frame.dims}
            chunks = dict(zip(("time", "lat", "lon"), group.chunks, strict=True))
            empty = np.nan if group.dtype == "float32" else None  # xarray would mask a class code
            for name, described in group.arrays.items():
                if not (folder := path / group.folder(name)).exists():
                    frame.to_zarr(folder, zarr_format=storage.ZARR_FORMAT, consolidated=False)
                parent = zarr.open_group(folder, mode="r+")
                storage.create_array(parent, name, sizes, chunks, described, group.dtype, empty)
                if group.gappy:
                    share = {"long_name": f"share of days on which {name} is its seasonal cycle", "units": "1"}
                    flat = {dim: sizes[dim] for dim in ("lat", "lon")}
                    storage.create_array(parent, name + FILLED_SUFFIX, flat, chunks, share)
        storage.consolidate(path)
        (path / draft.notes.name).mkdir()


def finish(draft: Draft, tasks: Sequence[Task]) -> Counter[str]:
    """Mark the store complete, which takes every task's marker. Returns the numbers of missing and filled values."""
    counts: Counter[str] = Counter()
    for task in tasks:
        counts.update(storage.read_json(task.marker))
    zarr.open_group(draft.path, mode="r+", use_consolidated=False).attrs["complete"] = 1
    storage.consolidate(draft.path)
    shutil.rmtree(draft.notes.rename(draft.path / ".written"))  # in one step, so that no task ever seems undone
    return counts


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
