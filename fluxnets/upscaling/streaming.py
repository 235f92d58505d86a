"""An ensemble run through time on the land cells of one tile."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluxnets import timeaxis
from fluxnets.features.prepare import Places, Series, prepare, span_needed, spin_up
from fluxnets.features.spec import FeatureSpec
from fluxnets.grids.interpolation import Bilinear
from fluxnets.grids.store import ForcingStore
from fluxnets.models.estimator import Estimator

_BLOCK_ROWS = 2**20  # cells × steps held at once
_BLOCK_STEPS = (24, 2**13)


class Block(NamedTuple):
    first: int  # the number of the first step
    y: np.ndarray  # (member, time, cell, target)
    valid: np.ndarray  # (time, cell): false where a driver is missing


class CellFeatures:
    """The features of some cells, interpolated from the forcing as they are asked for."""

    def __init__(self, forcing: ForcingStore, spec: FeatureSpec, places: Places) -> None:
        self.spec, self.places = spec, places
        self.sources = {}
        for name in spec.drivers:
            layer = forcing.layer(name)
            assert layer
            self.sources[name] = (layer, Bilinear(layer.lat, layer.lon, places.lat, places.lon))

    def read(self, first: int, stop: int) -> np.ndarray:
        """`(time, cell, feature)`, NaN in long gaps."""
        drivers: dict[str, Series | np.ndarray] = {}
        for name, (layer, to_cells) in self.sources.items():
            low, high = span_needed(self.spec, name, layer.step, first, stop) if layer.step else (0, 1)
            values = to_cells(layer.read(low, high, to_cells.rows, to_cells.columns))
            drivers[name] = Series(values, low, layer.step) if layer.step else values[0]
        return prepare(self.spec, drivers, self.places, first, stop)


def stream(
    forcing: ForcingStore, members: Sequence[Estimator], places: Places, *, cold_start: bool = False
) -> Iterator[Block]:
    """Every member's predictions over the forcing's period, block by block, after the spin-up."""
    spec = members[0].spec
    features = CellFeatures(forcing, spec, places)
    first, stop = forcing.period(spec.step)
    # Through a long gap the models see average conditions, which keeps their state finite.
    typical = np.mean([member.scaling.x_mean for member in members], axis=0)
    finer = max(1, timeaxis.HOURS[spec.step] / timeaxis.HOURS[forcing.met.step or spec.step])
    length = max(1, int(np.clip(_BLOCK_ROWS // len(places.lat), *_BLOCK_STEPS) / finer))
    states: list[Any] = [None] * len(members)
    warm_up = [] if cold_start else spin_up(stop - first, spec.step, longest_memory(members))
    for stretch, (low, high) in enumerate([*warm_up, (0, stop - first)]):
        for start in range(first + low, first + high, length):
            x = features.read(start, min(start + length, first + high))
            valid = np.ones(x.shape[:2], bool)
            if (missing := np.isnan(x)).any():
                valid = ~missing.any(axis=2)
                np.copyto(x, typical, where=missing)
            y = np.empty((len(members), *valid.shape, len(members[0].targets)), np.float32)
            for number, member in enumerate(members):
                y[number], states[number] = member.stream(x, states[number])
            if stretch == len(warm_up):
                yield Block(start, y, valid)


def longest_memory(members: Sequence[Estimator]) -> int | None:
    memories = [member.memory for member in members]
    return None if None in memories else max(memory or 0 for memory in memories)
