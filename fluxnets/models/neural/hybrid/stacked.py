"""The two networks of all members of a hybrid ensemble as batched products, for predicting.

Members share their inputs, so each one's standardisation is folded into its first layer. A unit has a row, and a
place on a day or at a step has a column. Kernels stand in for both classes: see `kernels.backend`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from fluxnets.models.neural.hybrid.module import EVEN_SHARE, MOST_SHARE, DayNetwork, HourNetwork
from fluxnets.models.neural.hybrid.solar_days import SolarDays
from fluxnets.models.neural.stacked import StackedLinear


class StackedHybridLayers(nn.Module):
    """The layers `first`, `second` and `head` of the members' `networks`. The first takes unstandardised inputs."""

    def __init__(self, networks: Sequence[DayNetwork | HourNetwork]) -> None:
        super().__init__()
        self.first = StackedLinear([network.first for network in networks])
        self.second = StackedLinear([network.second for network in networks])
        self.head = StackedLinear([network.head for network in networks])
        self.first.weight *= torch.stack([network.standardise.gain for network in networks])[:, None]
        means = torch.stack([network.standardise.mean for network in networks])[:, None]
        self.first.bias -= (self.first.weight * means).sum(dim=-1)


class StackedDayNetwork(StackedHybridLayers):
    """The members' daily `networks`. The outputs at `scales` gain 1, so that they are the hourly networks' factors."""

    def __init__(self, networks: Sequence[DayNetwork], scales: slice) -> None:
        super().__init__(networks)
        self.head.bias[:, scales] += 1

    def forward(self, inputs: Tensor, count: int) -> Tensor:
        """The first `count` outputs `(member, output, day, place)`, from `inputs` `(input, day, place)`."""
        hidden = _apply(self.second, _apply(self.first, inputs.flatten(1)).relu_()).relu_()
        return _apply(self.head, hidden, count).unflatten(-1, inputs.shape[1:])


class StackedHourNetwork(StackedHybridLayers):
    """The members' hourly networks, which spread each day's values over its steps.

    Args:
        networks: Those of the members.
        evaporates: For each target, whether it is evaporation. The head then gives the logit of a step's share of the
            day's, and otherwise the step's departure from the day, in the target's units.
        spreads: `(member, target)`, the targets' standard deviations in training.
    """

    def __init__(self, networks: Sequence[HourNetwork], evaporates: Sequence[bool], spreads: Tensor) -> None:
        super().__init__(networks)
        self.evaporates = tuple(evaporates)
        self.sizes = (*self.first.weight.shape[1:], self.evaporates)  # all that a kernel is compiled for
        for target, is_evaporation in enumerate(evaporates):
            if is_evaporation:
                self.head.bias[:, target] += EVEN_SHARE
            else:
                self.head.weight[:, target] *= spreads[:, target, None]
                self.head.bias[:, target] *= spreads[:, target]

    def forward(self, inputs: Tensor, light: Tensor, daily: Tensor, count: int, days: SolarDays) -> Tensor:
        """The first `count` outputs `(output, member, time, place)`. Those after the targets stay as for their day.

        Args:
            inputs: `(input, time, place)`.
            light: `(time, place)`, each step's share of its day's light.
            daily: `(member, output, day, place)`, in their units, and last of all the scales and then the shifts.
            count: At least the number of targets.
            days: Say which day each step belongs to.
        """
        day_of_step = (torch.arange(len(light), device=light.device)[:, None] + days.passed) // days.steps_per_day

        def at_steps(values: Tensor) -> Tensor:
            return values.gather(2, day_of_step.expand(*values.shape[:2], -1, -1))

        steering = daily[:, -2 * self.first.bias.shape[1] :]
        scale, shift = at_steps(steering).flatten(2).chunk(2, dim=1)
        hidden = torch.addcmul(shift, _apply(self.first, inputs.flatten(1)), scale).relu_()
        departures = _apply(self.head, _apply(self.second, hidden).relu_()).unflatten(-1, light.shape)
        outputs = at_steps(daily[:, :count])
        for target, is_evaporation in enumerate(self.evaporates):
            if is_evaporation:
                outputs[:, target] *= departures[:, target].sigmoid() * (MOST_SHARE * light)
            else:
                outputs[:, target] += departures[:, target]
        return rearrange(outputs, "member output time place -> output member time place")


def _apply(layer: Any, x: Tensor, count: int | None = None) -> Tensor:
    """A layer's first `count` outputs `(member, output, column)`, from `x` `(input, column)` or one for each member."""
    return torch.baddbmm(layer.bias[:, :count, None], layer.weight[:, :count], x.expand(len(layer.weight), -1, -1))
