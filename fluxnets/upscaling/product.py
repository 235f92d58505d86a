"""The product store: its layout, each tile's writing, and the step from partial to complete."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from einops import rearrange

from fluxnets import settings, storage, timeaxis
from fluxnets.errors import UserError, listing
from fluxnets.tasklist import Task, TaskList
from fluxnets.upscaling.aggregation import OUTPUTS, Means
from fluxnets.upscaling.tiles import Tile
from fluxnets.variables import describe

# Until every tile is done the groups lie under this name, where no reader looks for them.
_PARTIAL = "incomplete"
_TIME_ENCODING = {"units": "hours since 1970-01-01", "calendar": "standard", "dtype": "float64", "_FillValue": None}


@dataclass(frozen=True)
class Layout:
    """What a product holds: `groups` over the period `start` to `end` on the grid `lat` × `lon`."""

    groups: tuple[str, ...]
    targets: tuple[str, ...]
    members: int
    start: np.datetime64
    end: np.datetime64
    lat: np.ndarray
    lon: np.ndarray
    tile: int

    def periods(self, group: str) -> tuple[int, int]:
        """The number of a group's first period, and of the one after its last."""
        first, last = timeaxis.index_of(
            np.array([self.start, self.end - np.timedelta64(1, "s")]), OUTPUTS[group].period
        )
        return int(first), int(last) + 1


@dataclass(frozen=True)
class Product:
    path: Path

    @property
    def is_complete(self) -> bool:
        return bool(storage.read_json(self.path / ".zattrs")["complete"])

    def marker(self, tile: Tile) -> Path:
        return self.path / "tasks" / "done" / tile.name

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuse a path that holds anything but a product of this `identity`."""
        storage.check_replaceable(self.path, "product")
        before = identity if storage.is_vacant(self.path) else storage.read_json(self.path / ".zattrs")["made_from"]
        if changed := settings.differences(before, identity):
            raise UserError(
                f"{self.path} holds a product made otherwise: {listing(changed)}. "
                "Choose another output, or delete this one."
            )

    def claim(self, layout: Layout, tiles: Sequence[Tile], identity: Mapping[str, Any], *, simulated: bool) -> None:
        """Lay out an empty product, or check that the one already here has the same `identity`."""
        with storage.lock(self.path):
            self.check(identity)
            if not storage.is_vacant(self.path):
                return
            stamp = {**storage.stamp("product", simulated=simulated), "Conventions": "CF-1.10"}
            with storage.atomic(self.path) as draft:
                attrs = {**stamp, "made_from": identity, "complete": 0}
                zarr.create_group(draft, zarr_format=storage.ZARR_FORMAT, attributes=attrs)
                for group in layout.groups:
                    _create_group(draft / _PARTIAL / group, group, layout, stamp)
                markers = [str(self.marker(tile).relative_to(self.path)) for tile in tiles]
                listed = [Task("upscale", f"tile {t.name}", [marker]) for t, marker in zip(tiles, markers, strict=True)]
                TaskList(draft).write(listed)

    def finish(self, layout: Layout, tiles: Sequence[Tile]) -> bool:
        """Publish the groups if every tile is done, and say whether the product is complete."""
        with storage.lock(self.path):
            if not self.is_complete:
                if not all(self.marker(tile).exists() for tile in tiles):
                    return False
                missing = sum(storage.read_json(self.marker(tile))["missing_steps"] for tile in tiles)
                for group in layout.groups:
                    if (self.path / _PARTIAL / group).exists():
                        (self.path / _PARTIAL / group).rename(self.path / group)
                root = zarr.open_group(self.path, mode="r+", use_consolidated=False)
                root.update_attributes({"complete": 1, "missing_cell_steps": missing})
            if (self.path / _PARTIAL).exists():
                storage.consolidate(self.path)
                shutil.rmtree(self.path / _PARTIAL, ignore_errors=True)
        return True


class TileWriter:
    """Writes one group of one tile, a whole storage chunk at a time."""

    def __init__(self, product: Product, layout: Layout, group: str, tile: Tile, land: np.ndarray) -> None:
        self.output, self.targets, self.tile, self.land = OUTPUTS[group], layout.targets, tile, land
        self.arrays = dict(zarr.open_group(product.path / _PARTIAL / group, mode="r+").arrays())
        self.first, self.stop = layout.periods(group)
        self._held: dict[str, list[np.ndarray]] = {}
        self._written = 0

    def add(self, means: Means) -> None:
        fields = {"coverage": means.coverage}
        for number, target in enumerate(self.targets):
            members = means.members[..., number] * np.float32(self.output.convert(target)[0])
            spread = np.abs(members - np.median(members, axis=2, keepdims=True))
            fields |= {target: members.mean(axis=2), f"{target}_mad": np.median(spread, axis=2)}
            fields[f"{target}_members"] = members
        for name in fields.keys() & self.arrays.keys():
            self._held.setdefault(name, []).append(fields[name])
        reached = means.first + len(means.coverage) - self.first
        upto = reached if reached == self.stop - self.first else reached // self.output.chunk * self.output.chunk
        if upto > self._written:
            for name, parts in self._held.items():
                ready, rest = np.split(np.concatenate(parts), [upto - self._written])
                self._write(name, ready, slice(self._written, upto))
                parts[:] = [rest]
            self._written = upto

    def flag_extrapolated(self, flags: np.ndarray) -> None:
        self.arrays["extrapolated"][self.tile.where] = flags

    def _write(self, name: str, values: np.ndarray, time: slice) -> None:
        field = np.full((*values.shape[:-1], *self.land.shape), np.nan, np.float32)
        field[..., self.land] = values
        if field.ndim == 5:
            field = rearrange(field, "time 1 member lat lon -> member time lat lon")
            self.arrays[name][(slice(None), time, *self.tile.where)] = field
        else:
            self.arrays[name][(time, ..., *self.tile.where)] = field if self.output.slots > 1 else field[:, 0]


def _create_group(path: Path, name: str, layout: Layout, attrs: Mapping[str, Any]) -> None:
    output = OUTPUTS[name]
    bounds = timeaxis.edges(*layout.periods(name), output.period)
    coords: dict[str, Any] = {
        "time": ("time", bounds[:-1], {"standard_name": "time", "long_name": "start, UTC", "bounds": "time_bnds"}),
        **({"hour": ("hour", np.arange(24), {"long_name": "start of the hour, UTC"})} if output.slots > 1 else {}),
        "lat": ("lat", layout.lat, {"standard_name": "latitude", "units": "degrees_north"}),
        "lon": ("lon", layout.lon, {"standard_name": "longitude", "units": "degrees_east"}),
    }
    sizes = {dim: len(values) for dim, (_, values, _) in coords.items()}
    coords["time_bnds"] = (("time", "bnds"), np.column_stack([bounds[:-1], bounds[1:]]))
    if name == "monthly":
        coords["member"] = np.arange(layout.members)
    encoding = {"time": _TIME_ENCODING, "time_bnds": _TIME_ENCODING}
    xr.Dataset(coords=coords, attrs=attrs).to_zarr(
        path, encoding=encoding, zarr_format=storage.ZARR_FORMAT, consolidated=False
    )
    group = zarr.open_group(path, mode="r+")
    chunks = {"time": output.chunk, "lat": layout.tile, "lon": layout.tile}

    def create(array: str, long_name: str, units: str, leading: Mapping[str, int] = {}) -> None:
        storage.create_array(group, array, {**leading, **sizes}, chunks, {"long_name": long_name, "units": units})

    for target in layout.targets:
        what, units = describe(target).long_name, output.convert(target)[1]
        what += ", as carbon" if units.startswith("g m-2") else ""
        create(target, f"{what}, ensemble mean", units)
        create(f"{target}_mad", f"{what}, median absolute deviation of the members", units)
        if name == "monthly":
            create(f"{target}_members", what, units, {"member": layout.members})
    if name != "hourly":
        create("coverage", "share of the period that has drivers", "1")
    if name == "monthly":
        described = {"long_name": "1 where barren or urban land was given another class's PFT", "units": "1"}
        storage.create_array(group, "extrapolated", {dim: sizes[dim] for dim in ("lat", "lon")}, chunks, described)
