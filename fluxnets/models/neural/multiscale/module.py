"""The multiscale network as a plain torch module, and the networks of all members as one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from fluxnets.models.energy import EnergyShare
from fluxnets.models.neural.modules import TIME_AXIS, LSTMCore
from fluxnets.models.neural.stacked import StackedLinear, StackedLSTMCore

_LONGEST_INITIAL_TIME_SCALE = 60  # days
_STATISTICS = 3  # the mean, the maximum and the minimum


class MultiscaleModule(nn.Module):
    """The LSTM `core` takes a summary of each whole day. `forward` is the hourly network, which that LSTM modulates.

    Args:
        daily_columns: The positions of the features that are summarised for the LSTM.
        hourly_columns: The positions of the features that the hourly network takes.
        targets: The number of targets.
        width, hourly_width: The units in the LSTM, and in each of the hourly network's two hidden layers.
        dropout: The share of the LSTM's output dropped in training.
        energy: If given, evaporation is learnt as a share of the energy at hand.
    """

    daily_index: Tensor
    hourly_index: Tensor
    energy_terms: Tensor

    def __init__(
        self,
        daily_columns: Sequence[int],
        hourly_columns: Sequence[int],
        targets: int,
        width: int,
        hourly_width: int,
        dropout: float,
        energy: EnergyShare | None,
    ) -> None:
        super().__init__()
        self.daily_columns, self.hourly_columns, self.energy = daily_columns, hourly_columns, energy
        # As buffers these move to a GPU once, with the weights. A list would be sent again on every call.
        self.register_buffer("daily_index", torch.tensor(daily_columns, dtype=torch.long), persistent=False)
        self.register_buffer("hourly_index", torch.tensor(hourly_columns, dtype=torch.long), persistent=False)
        if energy:
            terms = np.stack([energy.slope, energy.offset, energy.zero])
            self.register_buffer("energy_terms", torch.from_numpy(terms), persistent=False)
        self.core = LSTMCore(_STATISTICS * len(daily_columns), width, 1, _LONGEST_INITIAL_TIME_SCALE)
        self.dropout = nn.Dropout(dropout)
        self.modulation = nn.Linear(width, 2 * hourly_width)
        self.first = nn.Linear(len(hourly_columns), hourly_width)
        self.second = nn.Linear(hourly_width, hourly_width)
        self.head = nn.Linear(hourly_width, targets)

    def summarise(self, days: Tensor) -> Tensor:
        """The LSTM's inputs `(day, place, summary)` from scaled features `(day, step, place, feature)`."""
        parts = days.mean(dim=TIME_AXIS), days.amax(dim=TIME_AXIS), days.amin(dim=TIME_AXIS)
        return torch.cat([part[..., self.daily_index] for part in parts], dim=-1)

    def forward(self, x: Tensor, yesterday: Tensor) -> Tensor:
        """Scaled targets `(..., target)` of single steps.

        Args:
            x: Their scaled features `(..., feature)`.
            yesterday: The LSTM's output `(..., unit)` after the day before each step's own. It is broadcast.
        """
        scale, shift = self.modulation(self.dropout(yesterday)).chunk(2, dim=-1)
        hidden = torch.addcmul(shift, self.first(x[..., self.hourly_index]), 1 + scale).relu_()
        return self.apply_energy(self.head(self.second(hidden).relu_()), x)

    def apply_energy(self, outputs: Tensor, x: Tensor) -> Tensor:
        """The head's `outputs` as scaled targets: evaporation grows with the sunlight among the scaled features `x`."""
        if not self.energy:
            return outputs
        energy = EnergyShare(self.energy.column, *self.energy_terms)
        return torch.addcmul(energy.zero, outputs, energy.gain(x[..., energy.column, None]))


class StackedMultiscale(nn.Module):
    """The `members`' networks, as in `stacked`. `forward` takes features `(member, day, step, place, feature)`."""

    summarise: Any = MultiscaleModule.summarise
    forward: Any = MultiscaleModule.forward
    apply_energy: Any = MultiscaleModule.apply_energy

    def __init__(self, members: Sequence[MultiscaleModule]) -> None:
        super().__init__()
        self.daily_index, self.hourly_index = members[0].daily_index, members[0].hourly_index
        self.energy = members[0].energy  # only for its column
        if self.energy:
            terms = torch.stack([member.energy_terms for member in members])
            self.energy_terms = rearrange(terms, "member term target -> term member 1 1 1 target")
        self.core = StackedLSTMCore([member.core for member in members])
        self.dropout = nn.Identity()
        self.modulation = StackedLinear([member.modulation for member in members])
        self.first = StackedLinear([member.first for member in members])
        self.second = StackedLinear([member.second for member in members])
        self.head = StackedLinear([member.head for member in members])
