"""Writing one tile of a product: its chunks, and then the marker that says that they are all there."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from einops import rearrange
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype

from fluxnets import timeaxis
from fluxnets.domain.variables import WATER_TERMS
from fluxnets.errors import UserError
from fluxnets.evaluation.intervals import SIDES
from fluxnets.runtime import storage
from fluxnets.runtime.contents import Checksum, Contents, RecordingStore
from fluxnets.upscaling.aggregation import PRODUCT_GROUPS, GroupMeans
from fluxnets.upscaling.grid import Tile
from fluxnets.upscaling.layout import ProductLayout


class TileWriter:
    """Writes one group of one tile, a whole storage chunk at a time.

    Args:
        arrays: The group's arrays, from `ProductFolder.writable_arrays`.
        layout: The product's.
        group: The group's name.
        tile: Where to write.
        land: `(lat, lon)`: the cells of the tile that get values. The others are NaN.
    """

    def __init__(
        self, arrays: Mapping[str, zarr.Array], layout: ProductLayout, group: str, tile: Tile, land: np.ndarray
    ) -> None:
        self.arrays, self.layout, self.tile, self.land = arrays, layout, tile, land
        self.name, self.group = group, PRODUCT_GROUPS[group]
        self._waiting: dict[str, list[np.ndarray]] = defaultdict(list)  # periods that do not yet fill a chunk
        self._periods_written = 0

    def add(self, fluxes: GroupMeans, water: GroupMeans | None = None) -> None:
        """Take the next periods of the `fluxes`, and of the `WATER_TERMS` as one member if the product has them."""
        if not len(fluxes.coverage):
            return
        for name, values in self._array_values(fluxes, water).items():
            if name in self.arrays:
                self._waiting[name].append(values)
        first, stop = self.layout.periods(self.name)
        ready = fluxes.first + len(fluxes.coverage) - first
        if ready < stop - first:
            ready -= ready % self.group.chunk
        if ready > self._periods_written:
            for name, parts in self._waiting.items():
                values, rest = np.split(np.concatenate(parts), [ready - self._periods_written])
                self._write(name, self._on_grid(values), slice(self._periods_written, ready))
                self._waiting[name] = [rest.copy()]
            self._periods_written = ready

    def keep_earlier(self, product: Path, files: Mapping[str, Checksum], until: np.datetime64) -> None:
        """Begin with the periods before `until` of a shorter `product`, in which the tile has these `files`."""
        kept = int(timeaxis.index_of(until, self.group.period)) - self.layout.periods(self.name)[0]
        whole_chunks, rest = divmod(kept, self.group.chunk)
        self._periods_written = kept - rest
        earlier = storage.open_store(product, "product")
        for name in self.layout.series_attrs(self.name):
            for number in range(whole_chunks):
                key = self._chunk_key(name, number)
                _share_file(product / self.name / key, self._store.root / key)
                self._store.written[key] = files[f"{self.name}/{key}"]
            if rest:
                field = self._read(earlier[f"{self.name}/{name}"], name, slice(self._periods_written, kept))
                self._waiting[name].append(field[..., self.land])

    def write_maps(self, maps: Mapping[str, np.ndarray]) -> None:
        """Write the arrays that have no time axis, given by name as `(cell,)`."""
        for name, values in maps.items():
            self.arrays[name][self.tile.where] = self._on_grid(values)

    def chunks_written(self) -> dict[str, Checksum]:
        """The size and checksum of each file written so far, by its path in the finished product."""
        return {f"{self.name}/{key}": entry for key, entry in sorted(self._store.written.items())}

    @property
    def _store(self) -> "TileStore":
        store = next(iter(self.arrays.values())).store
        assert isinstance(store, TileStore)
        return store

    def _chunk_key(self, name: str, number: int) -> str:
        """The path within the group of the tile's chunk of the array `name` that has this `number` in time."""
        position = {"member": 0, "time": number, "hour": 0, "lat": self.tile.row, "lon": self.tile.column}
        dims: Any = self.arrays[name].attrs["_ARRAY_DIMENSIONS"]
        return "/".join([name, *(str(position[dim]) for dim in dims)])

    def _array_values(self, fluxes: GroupMeans, water: GroupMeans | None) -> dict[str, np.ndarray]:
        """In the group's units: `(period, slot, cell)`, or `(period, slot, member, cell)` for the members."""
        values = {"coverage": fluxes.coverage}
        for number, target in enumerate(self.layout.targets):
            factor = np.float32(self.group.units_of(target).factor)
            members = fluxes.members[..., number] * factor
            values[target] = members.mean(axis=2)
            values[f"{target}_mad"] = _median_member(np.abs(members - _median_member(members)[:, :, None]))
            values[f"{target}_members"] = members
            if self.name == "monthly" and target in self.layout.intervals:
                bounds = self.layout.intervals[target].bounds(values[target] / factor)
                values |= {f"{target}_{side}": bound * factor for side, bound in zip(SIDES, bounds, strict=True)}
        if water:
            for number, term in enumerate(WATER_TERMS):
                values[term] = water.members[:, :, 0, :, number] * np.float32(self.group.units_of(term).factor)
        return values

    def _on_grid(self, values: np.ndarray) -> np.ndarray:
        """From `(..., cell)` to `(..., lat, lon)`."""
        field = np.full((*values.shape[:-1], *self.land.shape), np.nan, np.float32)
        field[..., self.land] = values
        return field

    def _write(self, name: str, field: np.ndarray, time: slice) -> None:
        rows, columns = self.tile.where
        if name.endswith("_members"):
            self.arrays[name][:, time, rows, columns] = rearrange(field, "time 1 member lat lon -> member time lat lon")
        elif self.group.slots == 1:
            self.arrays[name][time, rows, columns] = rearrange(field, "time 1 lat lon -> time lat lon")
        else:
            self.arrays[name][time, :, rows, columns] = field

    def _read(self, array: Any, name: str, time: slice) -> np.ndarray:
        """The field that `_write` was given for the Zarr `array` called `name`."""
        rows, columns = self.tile.where
        if name.endswith("_members"):
            return rearrange(array[:, time, rows, columns], "member time lat lon -> time 1 member lat lon")
        if self.group.slots == 1:
            return rearrange(array[time, rows, columns], "time lat lon -> time 1 lat lon")
        return array[time, :, rows, columns]


def _share_file(source: Path, target: Path) -> None:
    """Give a file a second name, which takes no room; or copy it, on a file system without hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _median_member(values: np.ndarray) -> np.ndarray:
    """Over the third axis, whose values are all NaN or none. For so few, sorting is far quicker than `np.median`."""
    ordered, count = np.sort(values, axis=2), values.shape[2]
    return (ordered[:, :, (count - 1) // 2] + ordered[:, :, count // 2]) / 2


class TileStore(RecordingStore):
    """A group's folder, as Zarr sees it while a tile is written."""

    #: If set, the finished product's record, from which no chunk may differ.
    record: Contents | None = None

    async def set(self, key: str, value: Buffer) -> None:
        name = f"{self.root.name}/{key}"
        if self.record is not None and self.record.get(name) != Checksum.from_bytes(value.to_bytes()):
            raise cannot_restore(self.record.root, name)
        await super().set(key, value)

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        # A tile writes whole chunks. Zarr would still read some of them first, and fail on a damaged one.
        is_chunk = key.rpartition("/")[2].isdigit()
        if is_chunk and key not in self.written:
            return None
        return await super().get(key, prototype, byte_range)


def cannot_restore(product: Path, name: str) -> UserError:
    """The error for a repair of `product` that would give its file `name` other bytes than it had."""
    return UserError(
        f"{product} cannot be repaired: its forcing has been extended, and now gives other values for {name}. "
        "Restore the product from a copy, or run the command without --period to extend it to the whole forcing."
    )


@dataclass(frozen=True)
class TileMarker:
    """The file that a tile leaves once it is done.

    Attributes:
        totals: The tile's sums, for `diagnostics.closing_attributes`.
        chunks: The files that it wrote, by their paths in the finished product.
        absent: The chunks that its sweep looked for in vain, in a forcing store that has no record. Such a store cannot
            tell a lost chunk from one that never had data.
    """

    totals: dict[str, float]
    chunks: dict[str, Checksum]
    absent: list[str]

    def save(self, path: Path) -> None:
        """Write it to `path`, with a checksum."""
        content = asdict(self)
        storage.write_text(path, json.dumps({**content, "checksum": storage.fingerprint(content)}))

    @classmethod
    def load(cls, path: Path) -> "TileMarker | None":
        """The marker at `path`; None if it is missing or damaged."""
        try:
            content = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(content, dict):
            return None
        if "area" in content:  # in a product without a record, a marker holds only the totals
            return cls(content, {}, [])
        if content.pop("checksum", None) != storage.fingerprint(content):
            return None
        chunks = {name: Checksum(*entry) for name, entry in content["chunks"].items()}
        return cls(content["totals"], chunks, content["absent"])
