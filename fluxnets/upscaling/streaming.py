"""Ensembles run through time on the land cells of one tile, block by block. All share one reading of the forcing."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fluxnets import timeaxis
from fluxnets.features.backends.cpu import ArrayBackend, BackendArray
from fluxnets.features.pipeline import FeatureBlock, FeaturePipeline, FeatureState, spin_up_spans
from fluxnets.features.resampling import Places
from fluxnets.grids.store import ForcingStore
from fluxnets.models.estimator import Estimator, combined_memory
from fluxnets.upscaling.drivers import DriverReader, NodeSeries, instantaneous_blocks
from fluxnets.upscaling.sharing.background import BackgroundWork

Members = Sequence[Estimator]
_KEPT_VALUES = 2**26  # of features, between a spin-up and the same steps of the period


class TimeBlock(NamedTuple):
    """The model's steps `first` to `stop - 1`."""

    first: int
    stop: int
    spin_up_left: int = -1  # the steps of spin-up that follow it; negative in the period itself

    @property
    def span(self) -> tuple[int, int]:
        return self.first, self.stop

    @property
    def steps(self) -> int:
        return self.stop - self.first

    @property
    def is_spin_up(self) -> bool:
        return self.spin_up_left >= 0


class PredictedBlock(NamedTuple):
    """One ensemble's predictions for a block of the period, in the stores' units."""

    ensemble: int  # its position among the ensembles
    first: int  # the number of the first step
    x: BackendArray  # (time, place, feature)
    y: BackendArray  # (member, time, place, target)
    valid: BackendArray  # (time, place): false where a driver is missing
    water: BackendArray | None = None  # (time, place, term): the members' mean of the `WATER_TERMS`


class EnsembleState(NamedTuple):
    """All that an ensemble carries from one block to the next."""

    features: FeatureState | None
    members: Any


def longest_memory(members: Sequence[Estimator]) -> int | None:
    """How many earlier steps can affect any of `members`, through the model or its features; None for no limit."""
    return combined_memory([None if member.spec.needs_spin_up else member.memory for member in members])


def spin_up_before(forcing: ForcingStore, step: timeaxis.Step, first: int, memory: int | None) -> list[tuple[int, int]]:
    """The spans of steps to play before step `first`, each as its first step and the one after its last.

    They are the year before, or as much of it as `memory` needs. Where the forcing begins too late for that, its own
    first year is played beforehand, just as if the whole record were computed.
    """
    record_first, record_stop = forcing.period(step)
    year = timeaxis.steps_per_year(step)
    wanted_first = first - (year if memory is None else min(memory, year))
    spans = []
    if wanted_first < record_first:
        replayed = spin_up_spans(record_stop - record_first, step, memory)
        spans = [(record_first + low, record_first + high) for low, high in replayed]
    return [*spans, (max(record_first, wanted_first), first)]


def schedule(
    forcing: ForcingStore,
    step: timeaxis.Step,
    period: tuple[int, int],
    memory: int | None,
    length: int,
    cuts: Collection[int] = (),
) -> list[TimeBlock]:
    """The blocks to compute: the spin-up, and then the period.

    Args:
        forcing: Sets which steps there are.
        step: The models' time step.
        period: The number of the first step to predict, and of the one after the last.
        memory: As `longest_memory` gives it. A short one shortens the spin-up.
        length: The most steps in a block.
        cuts: Steps that must begin a block.
    """

    def split(low: int, high: int) -> Iterator[tuple[int, int]]:
        return pairwise(sorted({*range(low, high, length), *(cut for cut in cuts if low < cut < high), high}))

    spans = spin_up_before(forcing, step, period[0], memory)
    blocks, spin_up_left = [], sum(high - low for low, high in spans)
    for span in spans:
        for first, stop in split(*span):
            spin_up_left -= stop - first
            blocks.append(TimeBlock(first, stop, spin_up_left))
    return blocks + [TimeBlock(first, stop) for first, stop in split(*period)]


class TileStream:
    """Ensembles on their way through time. Between two blocks it holds little but their states.

    Args:
        forcing: Gives the drivers.
        ensembles: The members of each run. All have one time step.
        places: The cells.
        blocks: From `schedule`.
        backend: Where the features and predictions lie.
        background: Reads the next block while one is computed.
        climate_period: The steps from which normals are taken; by default the whole forcing.
        water_terms: Whether to give the terms of the water balance too.
        states: Each ensemble's state before the first block, if it has one.
        share: The share of the room for features that is this tile's. A block that is played again, as a first year is
            after serving as its own spin-up, is kept if it fits there.
    """

    def __init__(
        self,
        forcing: ForcingStore,
        ensembles: Sequence[Members],
        places: Places,
        blocks: Sequence[TimeBlock],
        backend: ArrayBackend,
        background: BackgroundWork,
        *,
        climate_period: tuple[int, int] | None = None,
        water_terms: bool = False,
        states: Sequence[EnsembleState | None] = (),
        share: float = 1,
    ) -> None:
        self._background, self._water_terms = background, water_terms
        self._pipelines = [_pipeline_for(members, forcing, places, backend, climate_period) for members in ensembles]
        self._running = list(map(_RunningEnsemble, ensembles, self._pipelines))
        for ensemble, state in zip(self._running, states, strict=False):
            if state:
                ensemble.feature_state, ensemble.state = state
        self._reader = DriverReader(forcing, [pipeline.spec for pipeline in self._pipelines], places, backend)
        values_per_step = sum(len(places.lat) * len(pipeline.spec.names) for pipeline in self._pipelines)
        self._to_keep = _spans_to_keep([block.span for block in blocks], share * _KEPT_VALUES / values_per_step)
        self._kept: dict[tuple[int, int], list[FeatureBlock]] = {}
        self._ordered: dict[str, Callable[[], NodeSeries]] = {}
        self._blocks = deque(blocks)
        self._order_next()

    @property
    def states(self) -> list[EnsembleState]:
        """Each ensemble's state before the next block."""
        return [EnsembleState(ensemble.feature_state, ensemble.state) for ensemble in self._running]

    def advance(self) -> Iterator[PredictedBlock]:
        """Compute the next block, and yield the predictions of each ensemble in turn; none during the spin-up."""
        block = self._blocks.popleft()
        for number, (x, valid) in enumerate(self._features(block)):
            if block.is_spin_up:
                self._running[number].spin_up(x, block.spin_up_left)
            else:
                y, water = self._running[number].predict(x, water_terms=self._water_terms)
                yield PredictedBlock(ensemble=number, first=block.first, x=x, y=y, valid=valid, water=water)

    def _features(self, block: TimeBlock) -> list[FeatureBlock]:
        """The first two stages of every pipeline."""
        if block.span in self._kept:
            self._order_next()
            return self._kept[block.span]
        nodes = {name: take() for name, take in self._ordered.items()}
        if block.span in self._to_keep:
            self._kept[block.span] = []  # so that it is not ordered again, should it also be the next
        self._order_next()
        drivers = self._reader.interpolate(nodes)
        features = [each.fill_gaps(each.instantaneous(drivers, *block.span), block.first) for each in self._pipelines]
        if block.span in self._to_keep:
            self._kept[block.span] = features
        return features

    def _order_next(self) -> None:
        self._ordered = {}
        if self._blocks and (span := self._blocks[0].span) not in self._kept:
            for name in self._reader.layers:
                self._ordered[name] = self._background.order(partial(self._reader.read_driver, name, *span))


def stream(
    forcing: ForcingStore,
    ensembles: Sequence[Members],
    places: Places,
    blocks: Sequence[TimeBlock],
    backend: ArrayBackend,
    **options: Any,
) -> Iterator[PredictedBlock]:
    """All the predictions of a `TileStream` with these arguments that goes through time alone."""
    with BackgroundWork(1) as background:
        tile = TileStream(forcing, ensembles, places, blocks, backend, background, **options)
        for _ in blocks:
            yield from tile.advance()


class _RunningEnsemble:
    """An ensemble, with the states that its features and its members have reached."""

    def __init__(self, members: Members, pipeline: FeaturePipeline) -> None:
        self.ensemble, self.pipeline, self.memory = members[0].ensemble(members), pipeline, longest_memory(members)
        self.feature_state: FeatureState | None = None
        self.state: Any = None

    def spin_up(self, x: BackendArray, spin_up_left: int) -> None:
        """Move the states on by a block, unless it lies too long before the period to matter."""
        if self.memory is None or spin_up_left < self.memory:
            self.feature_state = self.pipeline.add_past(x, self.feature_state)
            self.state = self.ensemble.spin_up(x, self.state)

    def predict(self, x: BackendArray, *, water_terms: bool) -> tuple[BackendArray, BackendArray | None]:
        """Move the states on by a block, and return its `y` and `water`, as in `PredictedBlock`."""
        self.feature_state = self.pipeline.add_past(x, self.feature_state)
        y, water, self.state = self.ensemble.stream(x, self.state, water_terms=water_terms)
        return y, water


def _pipeline_for(
    members: Members, forcing: ForcingStore, places: Places, backend: ArrayBackend, period: tuple[int, int] | None
) -> FeaturePipeline:
    """An ensemble's features at `places`. Its normals, if it has any, take a reading of their own over `period`."""
    spec = members[0].spec
    # Through a long gap the models see the average conditions of their training.
    pipeline = FeaturePipeline(spec, places, backend, np.mean([member.scaling.x_mean for member in members], axis=0))
    if not spec.has_normals:
        return pipeline
    sums: BackendArray = 0
    counts: BackendArray = 0
    for edges, x in instantaneous_blocks(forcing, spec, places, period or forcing.period(spec.step), backend):
        valid = backend.fill_missing(x, np.zeros(len(spec.names), np.float32))
        block_sums, block_counts = backend.sum_by_bin(x[None], valid, timeaxis.index_of(edges[:-1], "1MS") % 12, 12)
        sums, counts = sums + block_sums[:, 0], counts + block_counts[..., None]
    sums, counts = backend.download([sums, counts])
    return pipeline.with_climate(sums / np.where(counts, counts, np.nan))


def _spans_to_keep(spans: Sequence[tuple[int, int]], room: float) -> set[tuple[int, int]]:
    """As many of the spans that occur more than once as fit in a `room` of so many steps."""
    chosen = set()
    for (first, stop), times in Counter(spans).items():
        if times > 1 and stop - first <= room:
            chosen.add((first, stop))
            room -= stop - first
    return chosen
