"""The multiscale model as an estimator: how it streams by solar days, and its loss."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from fluxnets import timeaxis
from fluxnets.datasets.corpus import Corpus
from fluxnets.features.spec import CLOCK, expand, memory_group, needs_other_steps
from fluxnets.models.energy import find_energy_share
from fluxnets.models.kernels.backend import accelerated
from fluxnets.models.network import TorchEstimator, group_places, masked_mse, split_into_days
from fluxnets.models.neural.modules import TIME_AXIS, LSTMState
from fluxnets.models.neural.multiscale.module import MultiscaleModule, StackedMultiscale
from fluxnets.models.neural.multiscale.training import MultiscaleSettings, SummaryBatches

_MIDNIGHT_MARGIN = 1e-3  # hours, so that a step centred on midnight starts the new day despite rounding
_DAY_AXIS = -4  # of (day, step, place, feature), after any axis of members


class MultiscaleState(NamedTuple):
    """The state of a group of places whose solar days begin at the same step. A block has a list of these.

    Attributes:
        places: Their index in the block.
        today: The scaled features `(step, place, feature)` of the present day so far.
        lstm: The daily LSTM's state after the last whole day.
    """

    places: Tensor | slice
    today: Tensor
    lstm: LSTMState


class Multiscale(TorchEstimator[MultiscaleSettings]):
    """An output sees its own step and, through the daily LSTM, all whole days before its own.

    The days are those of mean solar time, so they are the same at a tower and in a UTC grid.
    """

    settings_class = MultiscaleSettings
    retired_settings: ClassVar = {"windows": "fast"}
    search_space: ClassVar = {**TorchEstimator.search_space, "width": (16, 32, 64), "noise": (0, 0.1, 0.2)}
    memory = None
    block_places = 816
    block_rows = 2**17

    @classmethod
    def inputs(cls, settings: MultiscaleSettings, features: Sequence[str]) -> Sequence[str]:
        return [*features, CLOCK, *(memory_group(expand(features), settings.half_lives) if settings.half_lives else ())]

    def build(self) -> MultiscaleModule:
        settings, names = self.settings, self.spec.names
        present = [name for name in names if name != CLOCK and not needs_other_steps(name)]
        recent = memory_group(present, settings.half_lives) if settings.half_lives else []
        return MultiscaleModule(
            daily_columns=[names.index(name) for name in present],
            hourly_columns=[names.index(name) for name in present + recent if name in names],
            targets=len(self.targets),
            width=settings.width,
            hourly_width=settings.hourly_width,
            dropout=settings.dropout,
            energy=find_energy_share(self.spec, self.targets, self.scaling) if settings.energy_share else None,
        )

    @classmethod
    def stack_networks(cls, networks: Sequence[Any]) -> StackedMultiscale | None:
        """A member that saw constant sunlight has no energy share, and cannot be stacked with one that has."""
        return StackedMultiscale(networks) if len({bool(network.energy) for network in networks}) == 1 else None

    @property
    def values_per_step(self) -> int:
        return max(super().values_per_step, self.settings.hourly_width)

    def spin_up(self, x: Any, state: Any = None) -> Any:
        return self.in_blocks(partial(self.advance, predict=False), x, state, len(self.targets))[1]

    def advance(self, x: Tensor, state: Any, *, predict: bool = True) -> tuple[Tensor, list[MultiscaleState]]:
        """As `TorchEstimator.advance`. Unless it is to `predict`, only the daily LSTM runs."""
        steps, x = len(x), self.scaled(x)
        y, next_state = x.new_zeros(*x.shape[:-1], len(self.targets)), []
        for group in state or self._first_state(x):
            passed = group.today.shape[TIME_AXIS]
            days = split_into_days(group.today, x[..., group.places, :], self._steps_per_day)
            whole_days, steps_into_day = divmod(passed + steps, self._steps_per_day)
            yesterday, lstm = self._run_core(days.narrow(_DAY_AXIS, 0, whole_days), group.lstm)
            today = days.select(_DAY_AXIS, -1).narrow(TIME_AXIS, 0, steps_into_day)
            next_state.append(MultiscaleState(group.places, today.clone(), lstm))
            if predict:
                yesterday = yesterday.narrow(TIME_AXIS, 0, days.shape[_DAY_AXIS]).unsqueeze(TIME_AXIS)
                by_day = accelerated(self.network, self.device)(days, yesterday)
                by_step = rearrange(by_day, "... day step place target -> ... (day step) place target")
                y[..., group.places, :] = by_step.narrow(TIME_AXIS, passed, steps)
        return self.unscaled(y), next_state

    def _run_core(self, whole_days: Tensor, lstm: LSTMState) -> tuple[Tensor, LSTMState]:
        """The LSTM's output `(day, place, unit)` before the `whole_days` and after each of them, and its next state."""
        if not whole_days.numel():
            return lstm.hidden, lstm
        hidden, last = accelerated(self.network.core, self.device)(self.network.summarise(whole_days), lstm)
        return torch.cat([lstm.hidden, hidden], dim=TIME_AXIS), LSTMState(*last)

    def batches(self, train: Corpus, seed: int) -> SummaryBatches:
        network = self.build()

        def summarise(scaled: np.ndarray) -> tuple[np.ndarray, int]:
            x = torch.as_tensor(scaled)[:, None]
            today = self._first_state(x)[0].today
            return network.summarise(split_into_days(today, x, self._steps_per_day))[:, 0].numpy(), len(today)

        return SummaryBatches(train, self.scaling, summarise, self.settings, seed)

    def loss(self, network: Any, batch: Sequence[Any], carried: tuple[Tensor, ...] | None) -> tuple[Tensor, Any]:
        """A window keeps its random offset and the LSTM's state from one of its pieces to the next."""
        context, scored, yesterday, x, y, weights = batch
        core = accelerated(network.core, self.device)
        if context is None:
            assert carried
            offset, lstm = carried[0], LSTMState(*carried[1:])
        else:
            offset = self.settings.noise * torch.randn(scored[0].shape).to(scored.device)  # the same on any device
            with torch.no_grad():
                _, lstm = core(context + offset, None)
        hidden, lstm = core(scored + offset, lstm)
        windows = torch.arange(len(x), device=x.device)[:, None]
        return masked_mse(network(x, hidden[yesterday, windows]), y, weights), (offset, lstm)

    @property
    def _steps_per_day(self) -> int:
        return timeaxis.steps_per_day(self.spec.step)

    def _first_state(self, x: Tensor) -> list[MultiscaleState]:
        """The state before the scaled features `x`. Their first step stands in for the earlier ones of its day."""
        clock = self.spec.names.index(CLOCK)
        mean, spread = float(self.scaling.x_mean[clock]), 1 / float(self.scaling.x_gain[clock] or 1)
        first_step = x.narrow(TIME_AXIS, 0, 1)
        # `scaling` is that of the first of any stacked members.
        hours = first_step[..., clock].flatten(end_dim=-2)[0] * spread + mean + _MIDNIGHT_MARGIN
        steps_into_day = (hours * self._steps_per_day / 24).floor().long() % self._steps_per_day
        state = []
        for steps, places in group_places(steps_into_day).items():
            first = first_step[..., places, :]
            zeros = x.new_zeros(*first.shape[:-1], self.settings.width)
            today = first.expand(*self.member_axis, steps, -1, -1)
            state.append(MultiscaleState(places, today, LSTMState(zeros, zeros)))
        return state
