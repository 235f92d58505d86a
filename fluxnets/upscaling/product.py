"""A product's life: laid out, filled tile by tile, proved whole, and published."""

import itertools
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xarray as xr
import zarr

from fluxnets import settings, storage
from fluxnets.errors import UserError, listing
from fluxnets.tasklist import Task, TaskList
from fluxnets.upscaling.diagnostics import summarise_tiles
from fluxnets.upscaling.layout import Layout
from fluxnets.upscaling.tiles import Tile, deal

# Until every tile is done the groups lie under this name, where no reader looks for them.
_PARTIAL = "incomplete"
# Raised whenever the same run, forcing and options come to give other values or arrays. The first had no number.
_REVISION = 2


def open_product(path: str | Path, group: str = "monthly") -> xr.Dataset:
    """A group of a product, opened lazily once every tile is proved to be there; else an error naming what to rerun."""
    product = Product(storage.as_path(path))
    root = storage.open_store(product.path, "product")
    tiles = [Tile(**task.keys) for task in TaskList(product.path).tasks]
    shards = storage.read_json(product.shards_file) if product.shards_file.exists() else 1
    if missing := [
        (tile, shard) for tile, shard in zip(tiles, deal(tiles, shards), strict=True) if not product.has(tile)
    ]:
        raise UserError(
            f"{path} is incomplete: {len(missing)} of its {len(tiles)} tiles are missing "
            f"({listing((tile.name for tile, _ in missing), 4)}). Run its `fluxnets upscale` command again with "
            f"{listing((f'--shard {shard}/{shards}' for shard in sorted({shard for _, shard in missing})), 12)}."
        )
    if not product.is_complete:
        raise UserError(f"{path} is incomplete: its last shard was cut short. Run `fluxnets upscale` again.")
    if group not in root.attrs["made_from"]["groups"]:  # type: ignore[index,operator,call-overload]
        raise UserError(f"{path} has no group '{group}'. Upscale with --groups {group}.")
    return storage.open_dataset(path, group=group)


def tile_tasks(root: Path, products: Iterable["Product"], tiles: Sequence[Tile]) -> list[Task]:
    """The task list, kept at `root`, that fills `products`."""
    markers = [[str(product.marker(tile).relative_to(root)) for tile in tiles] for product in products]
    return [
        Task("upscale", f"tile {tile.name}", own, tile._asdict()) for tile, *own in zip(tiles, *markers, strict=True)
    ]


@dataclass(frozen=True)
class Product:
    path: Path

    @property
    def attrs(self) -> dict[str, Any]:
        return storage.read_json(self.path / ".zattrs")

    @property
    def is_complete(self) -> bool:
        return bool(self.attrs["complete"])

    @property
    def is_outdated(self) -> bool:
        """Whether it was begun by a version of fluxnets that computed its values otherwise."""
        return not storage.is_vacant(self.path) and self.attrs.get("revision", 1) != _REVISION

    @property
    def shards_file(self) -> Path:
        """Holds the number of shards of the latest attempt."""
        return self.path / "tasks" / "shards.json"

    def marker(self, tile: Tile) -> Path:
        return self.path / "tasks" / "done" / tile.name

    def has(self, tile: Tile) -> bool:
        """Whether a tile is marked done and its monthly chunks exist. Zarr would read a lost one as NaN."""
        chunks = (Path("monthly", stem, str(tile.row), str(tile.column)) for stem in self._chunk_stems)
        places = (self.path / _PARTIAL, self.path)  # in this order, since publishing may move them meanwhile
        return self.marker(tile).exists() and all(any((at / chunk).exists() for at in places) for chunk in chunks)

    def arrays(self, group: str) -> dict[str, zarr.Array]:
        """A group's arrays, for writing. Every chunk is stored, even one of NaN alone, so that `has` can miss it."""
        folder = self.path / group if (self.path / group).exists() else self.path / _PARTIAL / group
        found = zarr.open_group(folder, mode="r+", use_consolidated=False).arrays()
        return {name: array.with_config({"write_empty_chunks": True}) for name, array in found}

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuse a path that holds anything but a product of this `identity`."""
        if storage.is_vacant(self.path):
            return
        storage.check_replaceable(self.path, "product")
        if changed := settings.differences(self.attrs["made_from"], identity):
            raise UserError(
                f"{self.path} holds a product made otherwise: {listing(changed)}. "
                "Choose another output, or delete this one."
            )

    def check_resumable(self, tiles: Sequence[Tile]) -> None:
        """Refuse to add `tiles` to those of another version. A whole product needs none, and is left as it is."""
        if self.is_outdated and not (self.is_complete and all(map(self.has, tiles))):
            raise UserError(
                f"{self.path} was begun by another version of fluxnets, whose values must not be mixed with this "
                "one's. Finish it with that version, choose another output, or delete it."
            )

    def claim(
        self, layout: Layout, tiles: Sequence[Tile], identity: Mapping[str, Any], facts: Mapping[str, Any], shards: int
    ) -> None:
        """Lay out an empty product, or check that the one already here has the same `identity`."""
        with storage.lock(self.path):
            self.check(identity)
            if storage.is_vacant(self.path):
                with storage.atomic(self.path) as draft:
                    # A group is often saved as NetCDF, whose attributes cannot hold a table.
                    plain_facts = {name: fact for name, fact in facts.items() if not isinstance(fact, list)}
                    for group in layout.groups:
                        layout.create_group(draft / _PARTIAL / group, group, plain_facts)
                    arrays = Product(draft).arrays("monthly")
                    stems = [
                        "/".join([name, *map(str, index)])
                        for name, array in sorted(arrays.items())
                        if array.attrs["_ARRAY_DIMENSIONS"][-2:] == ["lat", "lon"]  # type: ignore[index]
                        for index in itertools.product(*map(range, array.cdata_shape[:-2]))
                    ]
                    storage.write_json(draft / "tasks" / "chunks.json", stems)
                    TaskList(draft).write(tile_tasks(self.path, [self], tiles))
                    attrs = {**facts, "made_from": identity, "revision": _REVISION, "complete": 0}
                    zarr.create_group(draft, zarr_format=storage.ZARR_FORMAT, attributes=attrs)
            storage.write_json(self.shards_file, shards)

    def finish(self, groups: Sequence[str], tiles: Sequence[Tile]) -> bool:
        """Publish the groups if every tile is there, and say whether the product is complete."""
        with storage.lock(self.path):
            if not all(self.marker(tile).exists() for tile in tiles):
                return False
            if (self.path / _PARTIAL).exists():
                if not all(map(self.has, tiles)):
                    return False
                totals = summarise_tiles(storage.read_json(self.marker(tile)) for tile in tiles)
                for group in groups:
                    if (self.path / _PARTIAL / group).exists():
                        (self.path / _PARTIAL / group).rename(self.path / group)
                storage.write_json(self.path / ".zattrs", {**self.attrs, "complete": 1, **totals})
                storage.consolidate(self.path)
                shutil.rmtree(self.path / _PARTIAL)
        return True

    @cached_property
    def _chunk_stems(self) -> list[str]:
        """The folders that hold a chunk of every land tile."""
        file = self.path / "tasks" / "chunks.json"
        return storage.read_json(file) if file.exists() else []
