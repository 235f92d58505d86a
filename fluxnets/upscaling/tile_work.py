"""The work on one tile, from the forcing to the product. `TileWork.compute` is the whole way:

1. `grid` finds the tile's land cells.
2. `streaming` reads the drivers, makes the features and runs the members, a block of time at a time.
3. `aggregation` turns the blocks into period means, and `writer` writes these.
4. `diagnostics` says where to doubt the result, and a marker says that the tile is done.

Neighbouring tiles take turns at their blocks, and share what is read (`sharing.sweeps`). Near its end the tile saves
its state. In a longer product it goes on from there, if `extending.checkpoint` allows.
"""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fluxnets import timeaxis
from fluxnets.features.backends.cpu import CPU, ArrayBackend
from fluxnets.features.resampling import Places
from fluxnets.grids.store import ForcingStore
from fluxnets.runs.folder import Run
from fluxnets.runs.trust import Trust
from fluxnets.runtime.contents import Checksum, measure
from fluxnets.timeaxis import Step
from fluxnets.upscaling.aggregation import PRODUCT_GROUPS, Aggregator, aggregate
from fluxnets.upscaling.diagnostics import TileDiagnostics
from fluxnets.upscaling.drivers import CellClimate, block_length
from fluxnets.upscaling.extending.checkpoint import CannotGoOn, Checkpoint, TileCheckpoints
from fluxnets.upscaling.extending.longer import ProductExtension
from fluxnets.upscaling.folder import ProductFolder, state_file
from fluxnets.upscaling.grid import ProductGrid, Tile, TileCells
from fluxnets.upscaling.layout import ProductLayout
from fluxnets.upscaling.settings import UpscaleSettings
from fluxnets.upscaling.sharing.background import BackgroundWork
from fluxnets.upscaling.sharing.survey import Survey
from fluxnets.upscaling.streaming import Members, PredictedBlock, TileStream, TimeBlock, longest_memory, schedule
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
        fullest: The most land cells in any tile.
    """

    forcing: ForcingStore
    grid: ProductGrid
    period: tuple[int, int]
    settings: UpscaleSettings
    fullest: int
    products: list[PlannedProduct]

    def block_length(self, backend: ArrayBackend) -> int:
        """The most steps in a block on `backend`. It is the same in all tiles, so that neighbours keep in step."""
        return block_length(self.forcing, self.products[0].step, self.fullest, backend)

    def time_blocks(
        self,
        ensembles: Sequence[Members],
        backend: ArrayBackend,
        checkpoint: Checkpoint | None = None,
        cuts: Collection[int] = (),
    ) -> list[TimeBlock]:
        """The spin-up that `ensembles` need and then the period, in blocks that suit `backend`.

        With a `checkpoint`, the period is what follows it. Each of the steps `cuts` begins a block.
        """
        first, stop = self.period
        needs_spin_up = not self.settings.cold_start
        if checkpoint:
            first, needs_spin_up = checkpoint.first, checkpoint.state is None
        memory = longest_memory([members[0] for members in ensembles]) if needs_spin_up else 0
        return schedule(self.forcing, self.products[0].step, (first, stop), memory, self.block_length(backend), cuts)

    def climate(self, forcing: ForcingStore, places: Places) -> CellClimate:
        """The climate that `forcing` has at `places`, ready to gather what the products' diagnostics will ask for."""
        climate = CellClimate(forcing, places, self.products[0].step)
        for product in self.products:
            climate.expect(product.load_trust().climate_features, product.layout)
        return climate

    def compute(self, tile: Tile, device: str, background: BackgroundWork, sweep_cells: int) -> Iterator[None]:
        """Write `tile` of each product that lacks it, on `device`, and pause after each block of time.

        The other tiles of its sweep, which has `sweep_cells` land cells in all, take their turns in those pauses.
        """
        products = [product for product in self.products if not product.folder.marker(tile).exists()]
        ensembles = [product.load_members(device) for product in products]
        backend, cells = choose_backend(ensembles, device), self.grid.cells(self.forcing, tile)
        outputs = []
        for product, members in zip(products, ensembles, strict=True):
            checkpoints = TileCheckpoints(
                self.forcing, product.layout, members, cells, backend, cold_start=self.settings.cold_start
            )
            outputs.append(_TileOutput(product, tile, checkpoints))
        climate = self.climate(self.forcing, cells.places)
        record = range(*self.forcing.period(self.products[0].step), self.block_length(backend))
        survey = Survey([climate, *(output.checkpoints for output in outputs)], record, background)

        predict = partial(self._predict, survey=survey, background=background, share=tile.land_cells / sweep_cells)
        yield from survey.catch_up(max(output.open_earlier_work() or record.start for output in outputs))
        from_start = []
        for output in outputs:
            if checkpoint := output.take_earlier_work():
                yield from predict([output], checkpoint)
            else:
                from_start.append(output)
        if from_start:
            yield from predict(from_start, None)
        yield from survey.catch_up(record.stop)

        for output in outputs:
            totals, files = output.finish(climate)
            TileMarker(totals, files, sorted(self.forcing.absent_files)).save(output.folder.marker(tile))

    def _predict(
        self,
        outputs: Sequence["_TileOutput"],
        checkpoint: Checkpoint | None,
        survey: Survey,
        background: BackgroundWork,
        share: float,
    ) -> Iterator[None]:
        """Run the ensembles of `outputs` to the period's end, in one pass: from its start, or from a `checkpoint`."""
        places, backend = outputs[0].checkpoints.places, outputs[0].checkpoints.backend
        ensembles = [output.checkpoints.members for output in outputs]
        blocks = self.time_blocks(ensembles, backend, checkpoint, [output.checkpoints.due for output in outputs])
        yield from survey.catch_up(blocks[0].first)
        stream = TileStream(
            self.forcing,
            ensembles,
            places,
            blocks,
            backend,
            background,
            water_terms=self.settings.water_balance,
            states=[checkpoint.state] if checkpoint else (),
            share=share,
        )

        def take_turn(block: TimeBlock) -> None:  # a function, so that the block's arrays are freed before the pause
            if not block.is_spin_up:
                for output, state in zip(outputs, stream.states, strict=True):
                    output.checkpoints.keep(block.first, state, output.diagnostics.sums)
            for predicted in stream.advance():
                outputs[predicted.ensemble].add(predicted, background, is_last=block.stop == self.period[1])

        survey.order(blocks[0].stop)
        yield  # so that the whole sweep reads the first block before any tile reads the second
        for block, next_block in zip(blocks, [*blocks[1:], blocks[-1]], strict=True):
            survey.order(max(block.stop, next_block.stop))  # as far as the stream reads ahead
            take_turn(block)
            yield
        survey.wait()


class _TileOutput:
    """All that one product gets from one tile: its groups, its diagnostics and the state that `checkpoints` save."""

    def __init__(self, product: PlannedProduct, tile: Tile, checkpoints: TileCheckpoints) -> None:
        self.product, self.folder, self.tile, self.checkpoints = product, product.folder, tile, checkpoints
        cells, backend = checkpoints.cells, checkpoints.backend
        self.groups = {name: _GroupOutput(product, name, tile, cells, backend) for name in product.layout.groups}
        self.diagnostics = TileDiagnostics(checkpoints.spec, product.layout, cells, backend)
        self._writing: Future | None = None
        self._earlier_files: dict[str, Checksum] = {}

    def open_earlier_work(self) -> int | None:
        """The step before which a shorter product has saved the tile's state, if there is one."""
        extension, name = self.product.extension, state_file(self.tile)
        if extension is None:
            return None
        try:
            files = extension.earlier_files(self.tile)
            first = self.checkpoints.open(extension.earlier.path / name if name in files else None)
        except CannotGoOn as reason:
            extension.note_fresh_start(self.tile, reason)
            return None
        self._earlier_files = files
        return first

    def take_earlier_work(self) -> Checkpoint | None:
        """Take over what was opened, and return its checkpoint; None to begin at the start."""
        extension, files = self.product.extension, self._earlier_files
        if extension is None or not files:
            return None
        try:
            checkpoint = self.checkpoints.load()
        except CannotGoOn as reason:
            extension.note_fresh_start(self.tile, reason)
            return None
        until = np.datetime64(timeaxis.start_of(checkpoint.first, self.product.step).item(), "D")
        for group in self.groups.values():
            group.writer.keep_earlier(extension.earlier.path, files, until)
        self.diagnostics.go_on_from(checkpoint.sums, checkpoint.first)
        extension.note(self.tile, f"went on from their saved state of {until}")
        return checkpoint

    def add(self, block: PredictedBlock, background: BackgroundWork, *, is_last: bool) -> None:
        """Take in the next `block` of predictions, and have the periods that it completes written."""
        self.diagnostics.add(block.y, block.valid, block.first)
        series = {group.fluxes: block.y for group in self.groups.values()}
        if block.water is not None:
            series |= {group.water: block.water[None] for group in self.groups.values()}
        means = aggregate(series, block.valid, block.first, is_last=is_last)

        def write() -> None:
            for group in self.groups.values():
                group.writer.add(means[group.fluxes], means.get(group.water))

        self._wait_for_writing()
        self._writing = background.write(write)

    def _wait_for_writing(self) -> None:
        if self._writing:
            self._writing.result()  # this raises the error of a write that failed

    def finish(self, climate: CellClimate) -> tuple[dict[str, float], dict[str, Checksum]]:
        """Write the maps and the state. Returns the tile's totals, and all its files."""
        self._wait_for_writing()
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


def can_use_gpu(members: Members) -> bool:
    """Whether all parts of the model of these `members` can compute on a GPU."""
    return members[0].kind_for_device(members[0].settings).uses_gpu


def choose_backend(ensembles: Sequence[Members], device: str) -> ArrayBackend:
    """Torch on `device` if that is a GPU and all `ensembles` compute there; else the CPU's backend."""
    if device == "cpu" or not all(map(can_use_gpu, ensembles)):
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
