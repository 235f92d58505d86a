"""The grid cut into tiles, and tiles dealt to shards."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Tile(NamedTuple):
    """A square of the product's grid, `size` cells wide, which is also one storage chunk in space."""

    row: int
    column: int
    size: int
    land_cells: int  # of the forcing, which set its cost

    @property
    def name(self) -> str:
        return f"{self.row}_{self.column}"

    @property
    def where(self) -> tuple[slice, slice]:
        top, left = self.row * self.size, self.column * self.size
        return slice(top, top + self.size), slice(left, left + self.size)


def land_tiles(land: np.ndarray, size: int) -> list[Tile]:
    """The tiles that hold land, given its cells `(lat, lon)`; fullest first, so that no long task comes last."""
    strips = np.array([land[top : top + size].sum(axis=0) for top in range(0, len(land), size)])
    counts = np.add.reduceat(strips, np.arange(0, land.shape[1], size), axis=1)
    tiles = [Tile(int(row), int(column), size, int(counts[row, column])) for row, column in np.argwhere(counts)]
    return sorted(tiles, key=lambda tile: -tile.land_cells)


def deal(tiles: Sequence[Tile], shards: int) -> list[int]:
    """The shard of each tile, such that all shards get about as many land cells."""
    loads, owners = [(0, shard) for shard in range(min(shards, len(tiles)))], []
    for tile in tiles:
        load, shard = loads[0]
        heapq.heapreplace(loads, (load + tile.land_cells, shard))
        owners.append(shard)
    return owners
