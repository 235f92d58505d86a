"""The one way from drivers to model inputs, for a tower's whole record or for blocks of grid cells.

1. `instantaneous`: the drivers at the model's step, formulae of them, the sun and the calendar.
2. `fill_gaps`: values for the long gaps that are left, so that no state turns NaN.
3. `add_past`: the climate normals, and the stateful features.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fluxnets import timeaxis
from fluxnets.features.backends.cpu import CPU, ArrayBackend, BackendArray
from fluxnets.features.instantaneous import Drivers, instantaneous_features
from fluxnets.features.resampling import Places
from fluxnets.features.spec import FeatureSpec, normal_source, stateful_families
from fluxnets.runtime.jit import compiled
from fluxnets.timeaxis import Step

FeatureState = dict[str, Any]  # the state of each family of stateful features, by the name of its class


class FeatureBlock(NamedTuple):
    x: BackendArray  # (time, place, feature), float32, without gaps
    valid: BackendArray  # (time, place): false where a long gap in some driver was filled


@dataclass(frozen=True)
class FeaturePipeline:
    """A model's features at some places. For each block of time, call the three stages in turn.

    Attributes:
        spec: The model's features.
        places: The towers or cells.
        backend: Where the arrays lie.
        fill_values: `(feature,)`: what long gaps are filled with. Without them each place takes its own climatology,
            for which the block must be its whole record, on the CPU.
        normals: The value `(place,)` of each climate normal, by its column. `with_climate` sets them.
    """

    spec: FeatureSpec
    places: Places
    backend: ArrayBackend = CPU
    fill_values: np.ndarray | None = None
    normals: dict[int, np.ndarray] = field(default_factory=dict)

    def instantaneous(self, drivers: Drivers, first: int, stop: int) -> BackendArray:
        """Features `(time, place, feature)` from `drivers` for the steps `first` to `stop - 1`, NaN in long gaps."""
        return instantaneous_features(self.spec, drivers, self.places, first, stop, self.backend)

    def fill_gaps(self, x: BackendArray, first: int) -> FeatureBlock:
        """Fill the gaps of `x` `(time, place, feature)`, which begins at step `first`, in place."""
        if self.fill_values is not None:
            return FeatureBlock(x, self.backend.fill_missing(x, self.fill_values))
        valid = ~np.isnan(x).any(axis=2)
        for place in range(x.shape[1]):
            fill_with_climatology(x[:, place], first, self.spec.step)
        return FeatureBlock(x, valid)

    def add_past(self, x: BackendArray, state: FeatureState | None = None) -> FeatureState:
        """Write the normals and stateful features into `x`, which has no gaps, and return the state after `state`."""
        for column, name in enumerate(self.spec.names):
            if normal_source(name):
                x[:, :, column] = self.backend.constant(self.normals[column])
        return add_stateful_features(self.spec, x, state)

    def with_climate(self, monthly_means: np.ndarray) -> "FeaturePipeline":
        """This pipeline with its normals, from the features' `monthly_means` `(month, place, feature)`, NaN if unseen.

        `TA_normal` is the mean of the months of `TA`, and `TA_range` is the highest month less the lowest.
        """
        months, normals = np.ma.masked_invalid(monthly_means), {}
        for column, name in enumerate(self.spec.names):
            if source := normal_source(name):
                cycle = months[..., self.spec.names.index(source)]
                normal = cycle.mean(axis=0) if name.endswith("_normal") else cycle.max(axis=0) - cycle.min(axis=0)
                normals[column] = normal.filled(0).astype(np.float32)
        return replace(self, normals=normals)


def add_stateful_features(spec: FeatureSpec, x: BackendArray, state: FeatureState | None = None) -> FeatureState:
    """Compute the stateful features of a block from its other features, in place.

    Args:
        spec: Names the columns of `x`, and gives its time step.
        x: Float32 `(time, place, feature)`, without gaps: an array, or a tensor on any device.
        state: What the call for the block before returned; None at the start of a record. It is not modified.

    Returns:
        The state for the next block.
    """
    next_state = {}
    for family in stateful_families():
        features = family(spec.names, timeaxis.HOURS[spec.step])
        if not features.columns:
            continue
        before = state[family.__name__] if state else None
        if isinstance(x, np.ndarray):
            next_state[family.__name__] = features.advance(x, before if state else features.initial_state(x))
        else:
            next_state[family.__name__] = features.advance_on_device(x, before)
    return next_state


def spin_up_spans(steps: int, step: Step, receptive_steps: int | None) -> list[tuple[int, int]]:
    """The parts of a record to play before it, when nothing is known of the time before.

    They are its first year, or its whole days over again if it is shorter, so that the spin-up ends at the time of
    day and year at which the record begins.

    Args:
        steps: The length of the record.
        step: Its time step.
        receptive_steps: How many earlier steps can affect the model's output; None for no limit.

    Returns:
        The first step of each part and the one after its last, counted from the record's start, in playing order.
    """
    year, per_day = timeaxis.steps_per_year(step), timeaxis.steps_per_day(step)
    whole_days = steps // per_day * per_day
    cycle = min(year, whole_days or steps)
    repeats, rest = divmod(year if receptive_steps is None else min(receptive_steps, year), cycle)
    spans = [(0, cycle)] * repeats
    return [(cycle - rest, cycle), *spans] if rest else spans


def fill_with_climatology(x: np.ndarray, first: int, step: str) -> None:
    """Fill the gaps of one place's features in place, with its mean for that month and time of day.

    A month without data takes the whole record's mean for the time of day, or failing that its plain mean.

    Args:
        x: `(time, feature)`.
        first: The number of its first step.
        step: Its time step.
    """
    index = np.arange(first, first + len(x))
    per_day = timeaxis.steps_per_day(step)
    days = timeaxis.start_of(index[::per_day], step)
    month = np.repeat(timeaxis.index_of(days, "1MS") % 12, per_day)[: len(x)]
    _fill_with_means(x, month, index % per_day, per_day)


@compiled
def _fill_with_means(x: np.ndarray, month: np.ndarray, time_of_day: np.ndarray, per_day: int) -> None:
    for feature in range(x.shape[1]):
        sums, counts = np.zeros((12, per_day)), np.zeros((12, per_day))
        for t in range(len(x)):
            if not np.isnan(x[t, feature]):
                sums[month[t], time_of_day[t]] += x[t, feature]
                counts[month[t], time_of_day[t]] += 1
        for slot in range(per_day):
            count = counts[:, slot].sum()
            fallback = sums[:, slot].sum() / count if count else sums.sum() / max(counts.sum(), 1)
            for t in range((slot - time_of_day[0]) % per_day, len(x), per_day):
                if np.isnan(x[t, feature]):
                    seen = counts[month[t], slot]
                    x[t, feature] = sums[month[t], slot] / seen if seen else fallback
