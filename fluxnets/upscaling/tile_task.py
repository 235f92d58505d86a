"""One task of a product: a tile streamed, aggregated and written."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fluxnets import storage, tasks
from fluxnets.grids.store import ForcingStore
from fluxnets.models.estimator import Estimator
from fluxnets.runs.folder import Run
from fluxnets.upscaling import streaming
from fluxnets.upscaling.aggregation import OUTPUTS, Aggregator
from fluxnets.upscaling.engine import Engine
from fluxnets.upscaling.grid import ProductGrid
from fluxnets.upscaling.layout import Layout, TileWriter
from fluxnets.upscaling.product import Product
from fluxnets.upscaling.tiles import Tile
from fluxnets.variables import BORROWED_PFTS, IGBP


@dataclass(frozen=True)
class Delivery:
    """One run's product. `identity` is what its values depend on, and `facts` are its attributes."""

    run: Path
    product: Product
    layout: Layout
    identity: dict[str, Any]
    facts: dict[str, Any]

    def members(self, device: str) -> list[Estimator]:
        return _ensemble(self.run, self.identity["run"], device)


@dataclass(frozen=True)
class Pass:
    """What all tiles share: one pass over a forcing store's `period`, for one or several runs."""

    forcing: ForcingStore
    grid: ProductGrid
    period: tuple[int, int]
    cold_start: bool
    deliveries: list[Delivery]

    def stretches(self, ensembles: list[list[Estimator]], cells: int, engine: Engine) -> list[streaming.Stretch]:
        step = ensembles[0][0].spec.step
        memory = 0 if self.cold_start else streaming.longest_memory([members[0] for members in ensembles])
        length = streaming.block_length(self.forcing, step, cells, engine)
        return streaming.schedule(self.forcing, step, self.period, memory, length)

    def fill(self, tile: Tile, devices: list[str]) -> None:
        """Write a tile of each product that lacks it. A marker follows only once all its data is written."""
        deliveries = [delivery for delivery in self.deliveries if not delivery.product.marker(tile).exists()]
        device = tasks.own_share(devices)
        ensembles = [delivery.members(device) for delivery in deliveries]
        engine, cells = choose_engine(ensembles, device), self.grid.cells(self.forcing, tile)
        borrows = np.isin(cells.places.igbp, [IGBP.index(name) for name in BORROWED_PFTS])
        outlets, missing = [], [0] * len(deliveries)
        for delivery, (member, *_) in zip(deliveries, ensembles, strict=True):
            layout = delivery.layout
            writers = [TileWriter(delivery.product.arrays(g), layout, g, tile, cells.land) for g in layout.groups]
            extrapolated = cells.pool(borrows * float(member.spec.uses_pft), axis=0)
            writers[0].write_static(land_fraction=cells.land_fraction, extrapolated=extrapolated)
            aggregators = [Aggregator(OUTPUTS[group], member.spec.step, cells, engine) for group in layout.groups]
            outlets.append(list(zip(aggregators, writers, strict=True)))
        stretches = self.stretches(ensembles, len(cells.places.lat), engine)
        with ThreadPoolExecutor(1) as background:
            writing: list[Future] = []
            for which, first, y, valid in streaming.stream(self.forcing, ensembles, cells.places, stretches, engine):
                missing[which] += int((~valid).sum())
                is_last = first + len(valid) == self.period[1]
                ready = [(writer, means.add(y, valid, first, is_last=is_last)) for means, writer in outlets[which]]
                for earlier in writing:  # one block's results at most wait to be written
                    earlier.result()
                writing = [background.submit(writer.add, means) for writer, means in ready]
            for last in writing:
                last.result()
        for delivery, count in zip(deliveries, missing, strict=True):
            storage.write_json(delivery.product.marker(tile), {"missing_steps": count})


def choose_engine(ensembles: list[list[Estimator]], device: str) -> Engine:
    if device == "cpu" or not all(members[0].uses_gpu for members in ensembles):
        return Engine()
    from fluxnets.upscaling.gpu import TorchEngine

    return TorchEngine(device)


@lru_cache(maxsize=32)
def _ensemble(run: Path, fingerprint: str, device: str) -> list[Estimator]:
    """Loaded once in each worker; the fingerprint keeps a retrained run from being served stale."""
    return [bundle.estimator for bundle in Run(run).members(device)]
