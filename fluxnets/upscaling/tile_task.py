"""One task of a product: a tile streamed, aggregated and written."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from fluxnets import storage, tasks
from fluxnets.features.prepare import Places
from fluxnets.grids.store import ForcingStore
from fluxnets.models.estimator import Estimator
from fluxnets.runs.folder import Run
from fluxnets.upscaling.aggregation import OUTPUTS, Aggregator
from fluxnets.upscaling.product import Layout, Product, TileWriter
from fluxnets.upscaling.streaming import stream
from fluxnets.upscaling.tiles import Tile
from fluxnets.variables import BORROWED_PFTS, IGBP


@dataclass(frozen=True)
class TileTask:
    run: Path
    run_fingerprint: str
    forcing: ForcingStore
    product: Product
    layout: Layout
    tile: Tile
    devices: list[str]
    cold_start: bool

    def __call__(self) -> None:
        storage.write_json(self.product.marker(self.tile), {"missing_steps": self._compute()})

    def _compute(self) -> int:
        members = _ensemble(self.run, self.run_fingerprint, tasks.own_share(self.devices))
        spec, (rows, columns) = members[0].spec, self.tile.where
        land, codes = self.forcing.land(rows, columns)
        row, column = np.nonzero(land)
        places = Places(self.forcing.lat[rows][row], self.forcing.lon[columns][column], codes[land])
        writers = {name: TileWriter(self.product, self.layout, name, self.tile, land) for name in self.layout.groups}
        aggregators = {name: Aggregator(OUTPUTS[name], spec.step) for name in writers}
        borrows = np.isin(codes, [IGBP.index(name) for name in BORROWED_PFTS]) & spec.uses_pft
        writers["monthly"].flag_extrapolated(np.where(land, borrows, np.nan))
        stop, missing = self.forcing.period(spec.step)[1], 0
        for first, y, valid in stream(self.forcing, members, places, cold_start=self.cold_start):
            missing += valid.size - int(valid.sum())
            for name, writer in writers.items():
                writer.add(aggregators[name].add(y, valid, first, is_last=first + len(valid) == stop))
        return missing


@lru_cache(maxsize=4)
def _ensemble(run: Path, fingerprint: str, device: str) -> list[Estimator]:
    """Loaded once in each worker; the fingerprint keeps a retrained run from being served stale."""
    return [bundle.estimator for bundle in Run(run).members(device)]
