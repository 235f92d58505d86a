"""One task of a product: a tile streamed, aggregated and written."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from fluxnets import storage, tasks
from fluxnets.grids.store import ForcingStore
from fluxnets.models.estimator import Estimator
from fluxnets.runs.folder import Run
from fluxnets.runs.trust import Trust
from fluxnets.upscaling import streaming
from fluxnets.upscaling.aggregation import OUTPUTS, Aggregator
from fluxnets.upscaling.diagnostics import Diagnostics
from fluxnets.upscaling.engine import Engine
from fluxnets.upscaling.grid import ProductGrid
from fluxnets.upscaling.layout import Layout, TileWriter
from fluxnets.upscaling.product import Product
from fluxnets.upscaling.tiles import Tile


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
        outlets, diagnostics = [], []
        for delivery, (member, *_) in zip(deliveries, ensembles, strict=True):
            layout = delivery.layout
            writers = [TileWriter(delivery.product.arrays(g), layout, g, tile, cells.land) for g in layout.groups]
            aggregators = [Aggregator(OUTPUTS[group], member.spec.step, cells, engine) for group in layout.groups]
            outlets.append(list(zip(aggregators, writers, strict=True)))
            diagnostics.append(Diagnostics(member.spec, layout, cells, engine))
        stretches = self.stretches(ensembles, len(cells.places.lat), engine)
        with ThreadPoolExecutor(1) as background:
            writing: list[Future] = []
            for which, first, x, y, valid in streaming.stream(self.forcing, ensembles, cells.places, stretches, engine):
                diagnostics[which].add(x, y, valid, first)
                is_last = first + len(valid) == self.period[1]
                ready = [(writer, means.add(y, valid, first, is_last=is_last)) for means, writer in outlets[which]]
                for earlier in writing:  # one block's results at most wait to be written
                    earlier.result()
                writing = [background.submit(writer.add, means) for writer, means in ready]
            for last in writing:
                last.result()
        for delivery, found, ((_, monthly), *_) in zip(deliveries, diagnostics, outlets, strict=True):
            fields, totals = found.finish(_trust(delivery.run, delivery.identity["run"]), self.forcing)
            monthly.write_static(**fields)
            storage.write_json(delivery.product.marker(tile), totals)


def choose_engine(ensembles: list[list[Estimator]], device: str) -> Engine:
    if device == "cpu" or not all(members[0].uses_gpu for members in ensembles):
        return Engine()
    from fluxnets.upscaling.gpu import TorchEngine

    return TorchEngine(device)


@lru_cache(maxsize=32)
def _ensemble(run: Path, fingerprint: str, device: str) -> list[Estimator]:
    """Loaded once in each worker; the fingerprint keeps a retrained run from being served stale."""
    return [bundle.estimator for bundle in Run(run).members(device)]


@lru_cache(maxsize=32)
def _trust(run: Path, fingerprint: str) -> Trust:
    return Trust.load(Run(run))
