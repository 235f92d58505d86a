"""Ensembles run through time on the land cells of one tile, sharing one pass over the forcing."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from fluxnets import timeaxis
from fluxnets.features import normals
from fluxnets.features.kernels import Array
from fluxnets.features.prepare import Places, Series, prepare, span_needed, spin_up
from fluxnets.features.spec import FeatureSpec
from fluxnets.grids.interpolation import Bilinear
from fluxnets.grids.layer import Layer
from fluxnets.grids.store import ForcingStore
from fluxnets.models.estimator import Estimator, longest
from fluxnets.upscaling.engine import Engine

Ensemble = Sequence[Estimator]
_BLOCK_STEPS = (24, 2**10)


class Block(NamedTuple):
    ensemble: int
    first: int  # the number of the first step
    x: Array  # (time, cell, feature)
    y: Array  # (member, time, cell, target)
    valid: Array  # (time, cell): false where a driver is missing


class Stretch(NamedTuple):
    """The steps `first` to `stop - 1`, and how many steps of spin-up are still to come after them; -1 if they count."""

    first: int
    stop: int
    ahead: int


def longest_memory(members: Sequence[Estimator]) -> int | None:
    return longest([None if member.spec.remembers else member.memory for member in members])


def schedule(
    forcing: ForcingStore, step: timeaxis.Step, period: tuple[int, int], memory: int | None, length: int
) -> list[Stretch]:
    """The spin-up and then the `period`, in stretches of at most `length` steps.

    The spin-up is the year before the period. Where the forcing begins too late for that, its own first year is played
    beforehand, just as if the whole record were computed.
    """
    (begins, ends), (first, stop), year = forcing.period(step), period, timeaxis.steps_per_year(step)
    needed = year if memory is None else min(memory, year)
    spans = [(max(begins, first - needed), first)]
    if first - needed < begins:
        spans[:0] = [(begins + low, begins + high) for low, high in spin_up(ends - begins, step, memory)]
    ahead, stretches = sum(high - low for low, high in spans), []
    for low, high in spans:
        for start in range(low, high, length):
            ahead -= min(length, high - start)
            stretches.append(Stretch(start, min(start + length, high), ahead))
    return stretches + [Stretch(start, min(start + length, stop), -1) for start in range(first, stop, length)]


def block_length(forcing: ForcingStore, step: timeaxis.Step, cells: int, engine: Engine) -> int:
    finer = max(1, timeaxis.HOURS[step] / timeaxis.HOURS[forcing.met.step or step])
    return max(1, int(np.clip(engine.block_rows // cells, *_BLOCK_STEPS) / finer))


def stream(
    forcing: ForcingStore,
    ensembles: Sequence[Ensemble],
    places: Places,
    stretches: Sequence[Stretch],
    engine: Engine,
    climate: tuple[int, int] | None = None,
) -> Iterator[Block]:
    """Each ensemble's predictions for the stretches that count. The next stretch is read while one is computed.

    Normals come from the steps of `climate`, by default the whole forcing.
    """
    source = _Source(forcing, [members[0].spec for members in ensembles], places, engine)
    memories = [longest_memory(members) for members in ensembles]
    # Through a long gap the models see average conditions, which keeps their state finite.
    typical = [np.mean([member.scaling.x_mean for member in members], axis=0) for members in ensembles]
    states: list[list[Any]] = [[None] * len(members) for members in ensembles]
    remembered: list[Any] = [None] * len(ensembles)
    constants = [_normals(forcing, members[0].spec, places, engine, climate) for members in ensembles]
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(source.read, stretches[0])
        for number, (first, stop, ahead) in enumerate(stretches):
            drivers = source.at_cells(coming.result())
            if number + 1 < len(stretches):
                coming = reader.submit(source.read, stretches[number + 1])
            for which, (members, memory) in enumerate(zip(ensembles, memories, strict=True)):
                if memory is not None and ahead >= memory:
                    continue  # too long before the period for this model to remember
                x = prepare(members[0].spec, drivers, places, first, stop, engine)
                valid = engine.fill_missing(x, typical[which])
                for column, values in constants[which].items():
                    x[:, :, column] = engine.put(values)
                if members[0].spec.remembers:
                    remembered[which] = engine.remember(members[0].spec, x, remembered[which])
                if ahead >= 0:
                    states[which] = [one.spin_up(x, state) for one, state in zip(members, states[which], strict=True)]
                    continue
                y = engine.empty((len(members), *valid.shape, len(members[0].targets)))
                for member, estimator in enumerate(members):
                    y[member], states[which][member] = estimator.stream(x, states[which][member])
                yield Block(which, first, x, y, valid)


def _normals(
    forcing: ForcingStore, spec: FeatureSpec, places: Places, engine: Engine, period: tuple[int, int] | None
) -> dict[int, np.ndarray]:
    """The columns that describe each cell's climate, from a pass of their own over the forcing."""
    if not spec.has_normals:
        return {}
    source, length = _Source(forcing, [spec], places, engine), block_length(forcing, spec.step, len(places.lat), engine)
    totals: list[Array] = [0, 0]
    for stretch in schedule(forcing, spec.step, period or forcing.period(spec.step), 0, length):
        x = prepare(spec, source.at_cells(source.read(stretch)), places, *stretch[:2], engine)
        valid = engine.fill_missing(x, np.zeros(len(spec.names), np.float32))
        months = timeaxis.index_of(timeaxis.edges(stretch.first, stretch.stop - 1, spec.step), "1MS") % 12
        totals = [held + new for held, new in zip(totals, engine.add_up(x[None], valid, months, 12), strict=True)]
    sums, counts = map(engine.get, totals)
    return normals.of_months(spec, sums[:, 0] / np.where(counts, counts, np.nan)[..., None])


class _Source:
    """The drivers of several models at some cells, each read and interpolated once."""

    def __init__(self, forcing: ForcingStore, specs: Sequence[FeatureSpec], places: Places, engine: Engine) -> None:
        self.specs, self.engine = specs, engine
        self.layers: dict[str, tuple[Layer, Bilinear]] = {}
        for name in dict.fromkeys(name for spec in specs for name in spec.drivers):
            layer = forcing.layer(name)
            assert layer
            self.layers[name] = layer, Bilinear(layer.lat, layer.lon, places.lat, places.lon)

    def read(self, stretch: Stretch) -> dict[str, tuple[int, np.ndarray]]:
        """Each driver's first interval, and its field on the nodes around the cells."""
        fields = {}
        for name, (layer, bilinear) in self.layers.items():
            users = [spec for spec in self.specs if name in spec.drivers]
            spans = [span_needed(spec, name, layer.step, *stretch[:2]) for spec in users] if layer.step else [(0, 1)]
            low, high = min(span[0] for span in spans), max(span[1] for span in spans)
            fields[name] = low, layer.read(low, high, bilinear.rows, bilinear.columns)
        return fields

    def at_cells(self, fields: dict[str, tuple[int, np.ndarray]]) -> dict[str, Series | Array]:
        drivers = {}
        for name, (layer, bilinear) in self.layers.items():
            low, field = fields[name]
            values = self.engine.to_cells(bilinear, field)
            drivers[name] = Series(values, low, layer.step) if layer.step else values[0]
        return drivers
