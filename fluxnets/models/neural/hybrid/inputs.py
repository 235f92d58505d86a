"""What the hybrid model's two networks see: each day with the weather that led up to it, and each hour of a day."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from fluxnets import timeaxis
from fluxnets.domain import physics
from fluxnets.domain.variables import REANALYSIS_SUFFIX, VARIABLES
from fluxnets.features.backends.transfers import constant
from fluxnets.features.definitions import measured_or_reanalysis, parse_moving_average
from fluxnets.features.pipeline import add_stateful_features
from fluxnets.features.resampling import MIDNIGHT_MARGIN
from fluxnets.features.spec import CLOCK, DAY_SUFFIX, DEFICITS, FeatureSpec, deficit_drivers, is_stateful
from fluxnets.models.water import Columns

_SKEWED = ("P", "VPD")  # the networks get the square roots of these, and of their averages
_DIM_LIGHT = 20.0  # W/m², added to both sides of a ratio of light so that it stays finite in the dark


def by_name(x: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
    """The columns of `x` `(..., feature)` under their `names`, each contiguous."""
    return dict(zip(names, rearrange(x, "... feature -> feature ...").contiguous(), strict=True))


def pick_day_means(columns: Columns, names: Iterable[str]) -> dict[str, Tensor]:
    """The features `names` as means over the solar day. Every step of `columns` carries those of its own day."""
    return {name: columns.get(name + DAY_SUFFIX, columns[name]) for name in names}


def share_of_light(hours: Columns) -> Tensor:
    """Each hour's sunlight over its day's mean: a first guess at its share of the day's evaporation."""
    varying = [name for name in hours if name + DAY_SUFFIX in hours]
    light = measured_or_reanalysis("SW_IN", varying) or "SW_IN_POT"
    if light not in varying:
        return torch.ones_like(hours[CLOCK])
    return (hours[light].clamp(min=0) + _DIM_LIGHT) / (hours[light + DAY_SUFFIX].clamp(min=0) + _DIM_LIGHT)


class DayInputs:
    """The daily network's inputs: the day's own values, their moving averages, and the water deficits.

    Args:
        spec: The model's features at a step of a day or longer.
        half_lives: Those of the moving averages, such as `5d`.

    Attributes:
        features: The names of the model's features.
        today: The names of the day's own values.
        sources: Those of `today` that are averaged.
        deficits: The names of the deficits, if the features can drive them.
        spec: All inputs, in order.
        skewed: `(input,)`, true where the network gets the square root.
    """

    def __init__(self, spec: FeatureSpec, half_lives: Sequence[str]) -> None:
        self.features = spec.names
        self._instantaneous = [name for name in spec.names if not is_stateful(name)]
        self.today = list(self.todays_values(dict.fromkeys(spec.names, torch.zeros(0))))
        # The past of potential radiation follows from its present, so only observed variables and ratios are averaged.
        observed = [name for name in spec.names if name.removesuffix(REANALYSIS_SUFFIX) in VARIABLES]
        self.sources = observed + [name for name in self.today if name not in spec.names]
        self.half_lives = np.array([int(days.removesuffix("d")) for days in half_lives])
        self.deficits = list(DEFICITS) if deficit_drivers(spec.names) else []
        averages = [f"{source}_mean{days}d" for days in self.half_lives for source in self.sources]
        self.spec = FeatureSpec((*self.today, *averages, *self.deficits), spec.step)
        self.skewed = np.array([_is_skewed(name) for name in self.spec.names])

    def todays_values(self, days: Columns) -> dict[str, Tensor]:
        """The features and their ratios. Any moving averages of a blend are left out, as they depend on its step."""
        return _with_ratios({name: days[name] for name in self._instantaneous})

    def __call__(self, days: Columns, history: Any = None) -> tuple[Tensor, Any]:
        """The inputs `(day, place, input)` and the next `history`, from features that are each `(day, place)`."""
        today = torch.stack(list(self.todays_values(days).values()), dim=-1)
        inputs = torch.nn.functional.pad(today, (0, len(self.spec.names) - len(self.today)))
        history = add_stateful_features(self.spec, inputs.numpy() if inputs.is_cpu else inputs, history)
        skewed = constant(np.flatnonzero(self.skewed), inputs.device)
        return inputs.index_copy_(-1, skewed, inputs.index_select(-1, skewed).clamp_(min=0).sqrt_()), history


class HourInputs:
    """The hourly network's `count` inputs: what varies within a day, how far it is from the day's mean, and the time.

    Args:
        spec: The model's features at a step of hours, with their daily means.
    """

    def __init__(self, spec: FeatureSpec) -> None:
        self.steps_per_day = timeaxis.steps_per_day(spec.step)
        self.varying = [name for name in spec.names if name + DAY_SUFFIX in spec.names]
        self.drivers = [name for name in self.varying if name in spec.drivers]
        self.count = self(dict.fromkeys(spec.names, torch.zeros(0))).shape[-1]

    def __call__(self, hours: Columns, axis: int = -1) -> Tensor:
        """The inputs, stacked along a new `axis`, from features that all have one shape."""
        now = _unskewed(_with_ratios({name: hours[name] for name in self.varying}))
        means = _unskewed(pick_day_means(hours, self.drivers))
        departures = [now[name] - means[name] for name in self.drivers]
        angle = hours[CLOCK] * (math.pi / 12)
        return torch.stack([*now.values(), *departures, angle.cos(), angle.sin()], dim=axis)

    def steps_into_day(self, solar_hour: Tensor) -> Tensor:
        """How many steps of its solar day lie before a step at this solar hour."""
        return ((solar_hour.double() + MIDNIGHT_MARGIN) * (self.steps_per_day / 24)).floor().long() % self.steps_per_day


def _with_ratios(columns: Columns) -> dict[str, Tensor]:
    """The features and, where they allow it, the sky's clearness and the relative humidity."""
    celsius, vpd, light = (measured_or_reanalysis(name, columns) for name in ("TA", "VPD", "SW_IN"))
    extended: dict[str, Any] = dict(columns)
    if light and "SW_IN_POT" in columns:
        extended["clearness"] = columns[light] / (columns["SW_IN_POT"] + _DIM_LIGHT)
    if celsius and vpd:
        extended["humidity"] = physics.relative_humidity(columns[celsius], columns[vpd])  # type: ignore[arg-type]
    return extended


@cache
def _is_skewed(name: str) -> bool:
    average = parse_moving_average(name)
    source = average.source if average else name
    return source.removesuffix(REANALYSIS_SUFFIX) in _SKEWED


def _unskewed(columns: Columns) -> dict[str, Tensor]:
    return {name: values.clamp(min=0).sqrt_() if _is_skewed(name) else values for name, values in columns.items()}
