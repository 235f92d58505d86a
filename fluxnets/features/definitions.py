"""Stateful features, which follow the past of other features: moving averages, water deficits and window means.

To add one, subclass `StatefulFeature` in a file of its own, and name it in `spec.STATEFUL_FEATURES`.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fluxnets.domain import physics
from fluxnets.domain.variables import REANALYSIS_SUFFIX
from fluxnets.features.backends.cpu import BackendArray
from fluxnets.runtime.jit import compiled

if TYPE_CHECKING:  # torch takes seconds to import, so only the methods for a device do that
    from torch import Tensor

DEFICITS = {"DEFICIT_50": 50.0, "DEFICIT_300": 300.0}  # mm that each bucket holds: topsoil, and a deep root zone
_DEFICIT_DRIVERS = ("TA", "SW_IN", "P")


class StatefulFeature(ABC):
    """A family of features whose values depend on earlier steps, through a state that goes from block to block.

    Attributes:
        names: All of a model's features, in the order of the last axis of `x`.
        step_hours: The length of a time step.
        columns: The positions among `names` of the features that this family computes.
    """

    def __init__(self, names: Sequence[str], step_hours: float) -> None:
        self.names, self.step_hours = names, step_hours
        self.columns = [column for column, name in enumerate(names) if self.computes(name)]

    @staticmethod
    @abstractmethod
    def computes(name: str) -> bool:
        """Whether the feature called `name` is of this family."""

    @staticmethod
    @abstractmethod
    def drivers(name: str, available: Container[str]) -> Sequence[str]:
        """The features from which `name` is computed. Any that are not `available` are added to the model's."""

    @abstractmethod
    def initial_state(self, x: np.ndarray) -> Any:
        """The state before the first step of a record whose first block is `x` `(time, place, feature)`."""

    @abstractmethod
    def advance(self, x: np.ndarray, state: Any) -> Any:
        """Write this family's `columns` of one block. How time is cut into blocks must not change the values.

        Args:
            x: Float32 features `(time, place, feature)` without gaps, in the stores' units, with rain in mm/h.
            state: The state before the block. It must not be modified, since it may be used again.

        Returns:
            The state after the block.
        """

    def advance_on_device(self, x: "Tensor", state: Any) -> Any:
        """As `advance` for a tensor, with None for the `state` at the start of a record.

        Unless a family overrides this, each block goes to the host and back, which holds up a GPU.
        """
        on_host = x.cpu()
        state = self.advance(on_host.numpy(), self.initial_state(on_host.numpy()) if state is None else state)
        x.copy_(on_host)
        return state


def measured_or_reanalysis(name: str, available: Container[str]) -> str | None:
    """`name` if it is `available`, else its reanalysis, such as `TA_ERA` for `TA`; None if neither is."""
    for candidate in (name, name + REANALYSIS_SUFFIX):
        if candidate in available:
            return candidate
    return None


class AverageName(NamedTuple):
    source: str
    half_life_hours: int


def parse_moving_average(name: str) -> AverageName | None:
    """What a name such as `TA_mean30d` or `VPD_mean3h` says; None for any other name."""
    match = re.fullmatch(r"(.+)_mean([1-9]\d*)([dh])", name)
    if not match:
        return None
    source, number, unit = match.groups()
    return AverageName(source, int(number) * 24 if unit == "d" else int(number))


class MovingAverages(StatefulFeature):
    """Exponential moving averages, such as `TA_mean30d` for a half-life of 30 days.

    Each is the weighted mean of the steps seen so far, so no made-up starting value lingers in it. The state is the
    means `(place, average)` and their total weights `(average,)`.
    """

    @staticmethod
    def computes(name: str) -> bool:
        return parse_moving_average(name) is not None

    @staticmethod
    def drivers(name: str, available: Container[str]) -> Sequence[str]:
        return [name.rpartition("_mean")[0]]

    def initial_state(self, x: BackendArray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((x.shape[1], len(self.columns))), np.zeros(len(self.columns))

    def advance(self, x: np.ndarray, state: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        sources, halvings = self._sources_and_halvings()
        means, weights = (part.copy() for part in state)
        _average(x, sources, np.array(self.columns), 1 - 0.5**halvings, means, weights)
        return means, weights

    def advance_on_device(self, x: "Tensor", state: Any) -> Any:
        from fluxnets.features.backends import recurrences, transfers

        sources, halvings = self._sources_and_halvings()
        columns, *constants = (transfers.constant(values, x.device) for values in (self.columns, sources, halvings))
        state = transfers.on_device(state or self.initial_state(x), x.device)
        for piece in x.split(max(1, int(recurrences.MOST_HALVINGS / halvings.max()))):
            averages, *state = recurrences.fastest_moving_averages(piece, *constants, *state)
            piece.index_copy_(2, columns, averages)
        return tuple(state)

    def _sources_and_halvings(self) -> tuple[np.ndarray, np.ndarray]:
        """For each average, the column that it follows and the length of a step in half-lives."""
        averages = list(filter(None, map(parse_moving_average, self.names)))
        sources = np.array([self.names.index(average.source) for average in averages])
        return sources, self.step_hours / np.array([average.half_life_hours for average in averages])


@compiled
def _average(
    x: np.ndarray, sources: np.ndarray, columns: np.ndarray, rates: np.ndarray, means: np.ndarray, weights: np.ndarray
) -> None:
    for t in range(len(x)):
        weights += rates * (1 - weights)
        shares = rates / weights
        for i in range(x.shape[1]):
            row, mean = x[t, i], means[i]
            for k in range(len(rates)):
                mean[k] += shares[k] * (row[sources[k]] - mean[k])
                row[columns[k]] = mean[k]


def deficit_drivers(available: Container[str]) -> list[str]:
    """The names of temperature, sunlight and rain among the `available` features; empty if one is lacking."""
    names = [measured_or_reanalysis(name, available) for name in _DEFICIT_DRIVERS]
    return [] if None in names else list(filter(None, names))


class WaterDeficits(StatefulFeature):
    """The mm missing from a bucket that rain fills, and that evaporates at Makkink's rate times its fullness.

    The state is the deficits `(place, bucket)`. The buckets start half full.
    """

    @staticmethod
    def computes(name: str) -> bool:
        return name in DEFICITS

    @staticmethod
    def drivers(name: str, available: Container[str]) -> Sequence[str]:
        return deficit_drivers(available) or _DEFICIT_DRIVERS

    def initial_state(self, x: BackendArray) -> np.ndarray:
        return np.tile(self._capacities() / 2, (x.shape[1], 1))

    def advance(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        (potential, rain), deficits = self._potential_and_rain(x), state.copy()
        _drain(x, potential, rain, np.array(self.columns), self._capacities(), float(self.step_hours), deficits)
        return deficits

    def advance_on_device(self, x: "Tensor", state: Any) -> "Tensor":
        from fluxnets.features.backends import recurrences, transfers

        columns, capacities = (transfers.constant(values, x.device) for values in (self.columns, self._capacities()))
        (deficits,) = transfers.on_device([self.initial_state(x) if state is None else state], x.device)
        potential, rain = self._potential_and_rain(x)
        series, deficits = recurrences.fastest_water_deficits(potential, rain, capacities, self.step_hours, deficits)
        x.index_copy_(2, columns, series)
        return deficits

    def _potential_and_rain(self, x: BackendArray) -> tuple[BackendArray, BackendArray]:
        celsius, light, rain = (x[..., self.names.index(name)] for name in deficit_drivers(self.names))
        return physics.makkink(celsius, light), rain

    def _capacities(self) -> np.ndarray:
        return np.array([DEFICITS[self.names[column]] for column in self.columns])


@compiled
def _drain(
    x: np.ndarray,
    potential: np.ndarray,
    rain: np.ndarray,
    columns: np.ndarray,
    capacities: np.ndarray,
    hours: float,
    deficits: np.ndarray,
) -> None:
    for t in range(len(x)):
        for i in range(x.shape[1]):
            for k in range(len(capacities)):
                evaporated = (capacities[k] - deficits[i, k]) * min(potential[t, i] * hours / capacities[k], 1)
                deficits[i, k] = max(deficits[i, k] + evaporated - max(rain[t, i], 0) * hours, 0)
                x[t, i, columns[k]] = deficits[i, k]


class WindowMeans(StatefulFeature):
    """Plain means over days gone by, such as `P_mean8to30d`. Day 1 is the last 24 hours.

    The state maps the column of each source to its latest steps `(time, place)`. A record's first step stands in
    for all the steps before it.
    """

    @staticmethod
    def computes(name: str) -> bool:
        match = re.fullmatch(r".+_mean([1-9]\d*)to([1-9]\d*)d", name)
        return match is not None and int(match[1]) <= int(match[2]) <= 365

    drivers = staticmethod(MovingAverages.drivers)

    def initial_state(self, x: BackendArray) -> dict[int, BackendArray]:
        lengths: dict[int, int] = {}
        for source, _, far in map(self._window, self.columns):
            lengths[source] = max(far, lengths.get(source, 0))
        return {source: _library_of(x).tile(x[:1, :, source], (length, 1)) for source, length in lengths.items()}

    def advance(self, x: BackendArray, state: dict[int, BackendArray]) -> dict[int, BackendArray]:
        library = _library_of(x)
        series = {source: library.concatenate([earlier, x[..., source]]) for source, earlier in state.items()}
        sums = {source: values.cumsum(0, dtype=library.float64) for source, values in series.items()}
        for column in self.columns:
            source, near, far = self._window(column)
            now = len(state[source])  # where the block begins in the series
            total = sums[source][now - near :][: len(x)] - sums[source][now - far :][: len(x)]
            x[..., column] = total / (far - near)
        return {source: values[len(x) :] for source, values in series.items()}

    def advance_on_device(self, x: "Tensor", state: Any) -> dict[int, "Tensor"]:
        from fluxnets.features.backends import transfers

        state = state or self.initial_state(x)
        return self.advance(x, dict(zip(state, transfers.on_device(list(state.values()), x.device), strict=True)))

    def _window(self, column: int) -> tuple[int, int, int]:
        """The column of a mean's source, and how many steps ago its window ends and begins."""
        source, _, days = self.names[column].rpartition("_mean")
        first_day, last_day = map(int, days.removesuffix("d").split("to"))
        near, far = round((first_day - 1) * 24 / self.step_hours), round(last_day * 24 / self.step_hours)
        return self.names.index(source), near, max(far, near + 1)


def _library_of(x: BackendArray) -> Any:
    """numpy or torch, for the functions that both have."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]
