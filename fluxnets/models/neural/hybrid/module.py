"""The hybrid model's two networks as plain torch modules: one for the day, and one that spreads it over its hours.

They are what is trained and saved. Predictions come from their weights, in `stacked`.
"""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn

MOST_SHARE = 3.0  # an hour may have up to this many times its share of the day's light in evaporation
EVEN_SHARE = -math.log(MOST_SHARE - 1)  # the logit at which it has just that share


class Standardise(nn.Module):
    """Each column less its mean over the training data, over its standard deviation. A constant one gives zero."""

    mean: Tensor
    gain: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("gain", torch.ones(columns))

    def fit(self, samples: Sequence[Tensor]) -> None:
        """Take the means and standard deviations of `samples`, each `(..., column)`."""
        rows = torch.cat([rearrange(sample, "... column -> (...) column") for sample in samples])
        spread, self.mean = torch.std_mean(rows, dim=0, correction=0)
        self.gain = torch.where(spread > 1e-6 * self.mean.abs(), 1 / spread, 0)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.gain


class DayNetwork(nn.Module):
    """From a day's inputs to its `outputs`, and to the `steering` scales and shifts of the hourly network."""

    def __init__(self, standardise: Standardise, width: int, outputs: int, steering: int) -> None:
        super().__init__()
        self.standardise = standardise
        self.first = nn.Linear(len(standardise.mean), width)
        self.second = nn.Linear(width, width)
        self.head = nn.Linear(width, outputs + steering)

    def forward(self, inputs: Tensor, offset: Tensor | float = 0, dropout_mask: Tensor | float = 1) -> Tensor:
        """`(day, place, outputs + steering)` from `inputs` `(day, place, input)`.

        In training, `offset` `(place, input)` disguises each site, and `dropout_mask` is `(place, unit)`.
        """
        hidden = self.first(self.standardise(inputs) + offset).relu_()
        return self.head(self.second(hidden).relu_() * dropout_mask)


class HourNetwork(nn.Module):
    """From an hour's inputs and its day's steering to how the hour departs from its day, for each target."""

    def __init__(self, standardise: Standardise, width: int, targets: int) -> None:
        super().__init__()
        self.standardise = standardise
        self.first = nn.Linear(len(standardise.mean), width)
        self.second = nn.Linear(width, width)
        self.head = nn.Linear(width, targets)
        with torch.no_grad():  # at first, the hours hardly depart from their day
            self.head.weight.mul_(0.1)
            self.head.bias.zero_()

    def forward(self, inputs: Tensor, steering: Tensor) -> Tensor:
        """`(day, step, place, target)` from `(day, step, place, input)` and `(day, place, scales then shifts)`."""
        scale, shift = rearrange(steering, "day place (part unit) -> part day 1 place unit", part=2)
        hidden = torch.addcmul(shift, self.first(self.standardise(inputs)), 1 + scale).relu_()
        return self.head(self.second(hidden).relu_())
