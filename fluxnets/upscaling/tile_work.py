"""The work on one tile, from the forcing to the product. `TileWork.compute` is the whole way:

1. `grid` finds the tile's land cells.
2. `streaming` reads the drivers, makes the features and runs the members, a block of time at a time.
3. `aggregation` turns the blocks into period means, and `writer` writes these.
4. `diagnostics` says where to doubt the result, and a marker says that the tile is done.

Near its end the tile saves its state. In a longer product it goes on from there, if `extending.checkpoint` allows.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fluxnets import timeaxis
from fluxnets.features.backends.cpu import CPU, ArrayBackend
from fluxnets.grids.store import ForcingStore
from fluxnets.runs.folder import Run
from fluxnets.runs.trust import Trust
from fluxnets.runtime.contents import CheckedStore, Checksum, measure
from fluxnets.runtime.workers import device_of_worker
from fluxnets.timeaxis import Step
from fluxnets.upscaling.aggregation import PRODUCT_GROUPS, Aggregator, GroupMeans
from fluxnets.upscaling.diagnostics import TileDiagnostics
from fluxnets.upscaling.drivers import CellClimate, block_length
from fluxnets.upscaling.extending.checkpoint import CannotGoOn, Checkpoint, TileCheckpoints
from fluxnets.upscaling.extending.longer import ProductExtension
from fluxnets.upscaling.folder import ProductFolder, state_file
from fluxnets.upscaling.grid import ProductGrid, Tile, TileCells
from fluxnets.upscaling.layout import ProductLayout
from fluxnets.upscaling.settings import UpscaleSettings
from fluxnets.upscaling.streaming import (
    EnsembleState,
    Members,
    PredictedBlock,
    TimeBlock,
    longest_memory,
    schedule,
    stream,
)
from fluxnets.upscaling.writer import TileMarker, TileWriter


@dataclass(frozen=True)
class PlannedProduct:
    """One run's product, as it is to be made.

    Attributes:
        run: The run's folder.
        step: The step at which its members are run: their own, or a day for their daily form.
        destination: Where the product goes.
        layout: Its arrays.
        made_from: All that its values depend on.
        attrs: Its other attributes.
        extension: How it replaces a shorter product, if one lies there.
    """

    run: Path
    step: Step
    destination: ProductFolder
    layout: ProductLayout
    made_from: dict[str, Any]
    attrs: dict[str, Any]
    extension: ProductExtension | None = None

    @property
    def folder(self) -> ProductFolder:
        """Where its tiles lie now."""
        return self.extension.longer if self.extension and not self.extension.is_done else self.destination

    def claim(self, tiles: Sequence[Tile], shards: int) -> None:
        """Lay it out with these `tiles`, or mend its layout, for an attempt in this number of `shards`."""
        with self.extension.beginning() if self.extension else nullcontext():
            if not (self.extension and self.extension.is_done):
                self.folder.claim(self.layout, tiles, self.made_from, self.attrs, shards)

    def finish(self, tiles: Sequence[Tile]) -> bool:
        """Publish it at its destination if all `tiles` are there, and return whether they are."""
        return (self.extension or self.destination).finish(self.layout.groups, tiles)

    def load_members(self, device: str) -> Members:
        """The run's members, on `device`."""
        return _load_members(self.run, self.made_from["run"], device, self.step)

    def load_trust(self) -> Trust:
        """The run's intervals and area of applicability."""
        return _load_trust(self.run, self.made_from["run"])


@dataclass(frozen=True)
class TileWork:
    """What a worker process needs to compute any tile of one or several products.

    Attributes:
        period: The number of the models' first step, and of the one after the last.
    """

    forcing: ForcingStore
    grid: ProductGrid
    period: tuple[int, int]
    settings: UpscaleSettings
    products: list[PlannedProduct]

    def time_blocks(
        self,
        ensembles: Sequence[Members],
        cells: int,
        backend: ArrayBackend,
        checkpoint: Checkpoint | None = None,
        cuts: Collection[int] = (),
    ) -> list[TimeBlock]:
        """The spin-up that `ensembles` need and then the period, in blocks that suit `cells` cells on `backend`.

        With a `checkpoint`, the period is what follows it. Each of the steps `cuts` begins a block.
        """
        step, (first, stop) = self.products[0].step, self.period
        needs_spin_up = not self.settings.cold_start
        if checkpoint:
            first, needs_spin_up = checkpoint.first, checkpoint.state is None
        memory = longest_memory([members[0] for members in ensembles]) if needs_spin_up else 0
        length = block_length(self.forcing, step, cells, backend)
        return schedule(self.forcing, step, (first, stop), memory, length, cuts)

    def compute(self, tile: Tile, devices: list[str]) -> None:
        """Write `tile` of each product that lacks it, on this worker's one of the `devices`."""
        products = [product for product in self.products if not product.folder.marker(tile).exists()]
        device = device_of_worker(devices)
        ensembles = [product.load_members(device) for product in products]
        backend, forcing = choose_backend(ensembles, device), self.forcing.buffered()
        forcing_files = forcing.met.array.store
        assert isinstance(forcing_files, CheckedStore)
        forcing_files.absent.clear()  # from here on it lists the chunks that this tile does not find

        cells = self.grid.cells(forcing, tile)
        outputs = []
        for product, members in zip(products, ensembles, strict=True):
            checkpoints = TileCheckpoints(
                forcing, product.layout, members, cells, backend, cold_start=self.settings.cold_start
            )
            outputs.append(_TileOutput(product, tile, checkpoints))
        from_start = []
        for output in outputs:
            if checkpoint := output.take_earlier_work():
                self._predict([output], forcing, cells, backend, checkpoint)
            else:
                from_start.append(output)
        if from_start:
            self._predict(from_start, forcing, cells, backend)

        climate = CellClimate(forcing, cells.places, self.products[0].step)
        for output in outputs:
            totals, files = output.finish(climate)
            TileMarker(totals, files, sorted(forcing_files.absent)).save(output.folder.marker(tile))

    def _predict(
        self,
        outputs: Sequence["_TileOutput"],
        forcing: ForcingStore,
        cells: TileCells,
        backend: ArrayBackend,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Run the ensembles of `outputs` to the period's end, in one pass: from its start, or from a `checkpoint`."""

        def keep_state(number: int, first: int, state: EnsembleState) -> None:
            outputs[number].checkpoints.keep(first, state, outputs[number].diagnostics.sums)

        places, ensembles = cells.computed_places, [output.checkpoints.members for output in outputs]
        cuts = [output.checkpoints.due for output in outputs]
        predictions = stream(
            forcing,
            ensembles,
            places,
            self.time_blocks(ensembles, len(places.lat), backend, checkpoint, cuts),
            backend,
            water_terms=self.settings.water_balance,
            states=[checkpoint.state] if checkpoint else (),
            before_block=keep_state,
        )
        with ThreadPoolExecutor(1) as background:
            writing: list[Future] = []
            for block in predictions:
                output = outputs[block.ensemble]
                output.diagnostics.add(block.y, block.valid, block.first)
                is_last = block.first + len(block.valid) == self.period[1]
                means = {group: group.aggregate(block, is_last) for group in output.groups.values()}
                _wait_for(writing)  # so that the means of one block at most wait in memory
                writing = [background.submit(group.writer.add, *means[group]) for group in means]
            _wait_for(writing)


class _TileOutput:
    """All that one product gets from one tile: its groups, its diagnostics and the state that `checkpoints` save."""

    def __init__(self, product: PlannedProduct, tile: Tile, checkpoints: TileCheckpoints) -> None:
        self.product, self.folder, self.tile, self.checkpoints = product, product.folder, tile, checkpoints
        cells, backend = checkpoints.cells, checkpoints.backend
        self.groups = {name: _GroupOutput(product, name, tile, cells, backend) for name in product.layout.groups}
        self.diagnostics = TileDiagnostics(checkpoints.spec, product.layout, cells, backend)

    def take_earlier_work(self) -> Checkpoint | None:
        """Take over what a shorter product has before its checkpoint, and return that; None to begin at the start."""
        extension, name = self.product.extension, state_file(self.tile)
        if extension is None:
            return None
        try:
            files = extension.earlier_files(self.tile)
            checkpoint = self.checkpoints.load(extension.earlier.path / name if name in files else None)
        except CannotGoOn as reason:
            extension.note(self.tile, f"were computed from the start, since {reason}")
            return None
        until = np.datetime64(timeaxis.start_of(checkpoint.first, self.product.step).item(), "D")
        for group in self.groups.values():
            group.writer.keep_earlier(extension.earlier.path, files, until)
        self.diagnostics.go_on_from(checkpoint.sums, checkpoint.first)
        extension.note(self.tile, f"went on from their saved state of {until}")
        return checkpoint

    def finish(self, climate: CellClimate) -> tuple[dict[str, float], dict[str, Checksum]]:
        """Write the maps and the state. Returns the tile's totals, and all its files."""
        findings = self.diagnostics.finish(self.product.load_trust(), climate)
        self.groups["monthly"].writer.write_maps(findings.maps)
        files: dict[str, Checksum] = {}
        for group in self.groups.values():
            files |= group.writer.chunks_written()
        if self.checkpoints.save(self.folder.path / state_file(self.tile)):
            files |= measure(self.folder.path, [state_file(self.tile)])
        return findings.totals, files


class _GroupOutput:
    """The aggregators and the writer of one group of one product, on one tile."""

    def __init__(
        self, product: PlannedProduct, group: str, tile: Tile, cells: TileCells, backend: ArrayBackend
    ) -> None:
        self.fluxes = Aggregator(PRODUCT_GROUPS[group], product.step, cells, backend)
        self.water = Aggregator(PRODUCT_GROUPS[group], product.step, cells, backend)
        self.writer = TileWriter(product.folder.writable_arrays(group), product.layout, group, tile, cells.land)

    def aggregate(self, block: PredictedBlock, is_last: bool) -> tuple[GroupMeans, GroupMeans | None]:
        """The means of the fluxes, and of any water terms, for the periods that a block completes."""
        fluxes = self.fluxes.add(block.y, block.valid, block.first, is_last=is_last)
        if block.water is None:
            return fluxes, None
        return fluxes, self.water.add(block.water[None], block.valid, block.first, is_last=is_last)


def _wait_for(writing: Sequence[Future]) -> None:
    for write in writing:
        write.result()  # this raises the error of a write that failed


def choose_backend(ensembles: Sequence[Members], device: str) -> ArrayBackend:
    """Torch on `device` if that is a GPU and all `ensembles` compute there; else the CPU's backend."""
    if device == "cpu" or not all(members[0].uses_gpu for members in ensembles):
        return CPU
    from fluxnets.features.backends.gpu import TorchBackend  # torch takes seconds to import

    return TorchBackend(device)


# Each worker loads a run once. The fingerprint in the key keeps a retrained run from being served stale.
@lru_cache(maxsize=32)
def _load_members(run: Path, fingerprint: str, device: str, step: Step) -> Members:
    members = [bundle.estimator for bundle in Run(run).members(device)]
    return [member if member.spec.step == step else member.daily() for member in members]


@lru_cache(maxsize=32)
def _load_trust(run: Path, fingerprint: str) -> Trust:
    return Trust.load(Run(run))
