"""The hybrid model as an estimator: from its two networks to fluxes, in predicting and in training."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fluxnets import timeaxis
from fluxnets.datasets.corpus import Corpus
from fluxnets.features.spec import FeatureSpec, deficit_drivers, expand, is_stateful
from fluxnets.models import water
from fluxnets.models.ensemble import Ensemble
from fluxnets.models.estimator import AdaptSettings, Fit
from fluxnets.models.inference import predict_sites
from fluxnets.models.neural.balanced import BalancedEstimator
from fluxnets.models.neural.hybrid import training
from fluxnets.models.neural.hybrid.ensemble import HybridEnsemble
from fluxnets.models.neural.hybrid.inputs import DayInputs, HourInputs, by_name, share_of_light
from fluxnets.models.neural.hybrid.module import EVEN_SHARE, MOST_SHARE, DayNetwork, HourNetwork, Standardise
from fluxnets.models.neural.hybrid.training import HybridBatch, HybridBatches, HybridSettings
from fluxnets.models.water import Columns
from fluxnets.timeaxis import HOURS, Step

_STANDARDISED_EVERY = 10  # days, whose hours give the means and spreads of the hourly network's inputs
# In adapting: a tower has few distinct windows, so each gives more of its hours, and it is hardly disguised.
_BATCHES_TO_ADAPT = {"hourly_days": 32, "noise": 0.1}

Outputs = Sequence[Tensor]
"""A series for each of the daily network's outputs: the targets, then the supplies, then any steering."""


class Hybrid(BalancedEstimator[HybridSettings]):
    """A daily network gives each target's daily value, or for evaporation its demand and its supply.

    With a step of hours, a second network spreads that over the day. The water stores then meet the demand, step by
    step. docs/water.md describes the model.
    """

    settings_class = HybridSettings
    search_space: ClassVar = {**BalancedEstimator.search_space, "width": (16, 32, 64), "noise": (0.1, 0.2, 0.3)}
    has_daily_form = True
    stops_early = False
    memory = None

    @classmethod
    def inputs(cls, settings: HybridSettings, features: Sequence[str]) -> Sequence[str]:
        """It makes its own moving averages and deficits, from days."""
        return [name for name in expand(features) if not is_stateful(name)]

    @property
    def conserves_water(self) -> bool:
        return bool(self.evaporation_units and deficit_drivers(self.spec.names))

    @property
    def is_irrigated(self) -> bool:
        return self.settings.irrigated

    @property
    def has_hours(self) -> bool:
        """Whether its step is shorter than a day, so that it has an hourly network."""
        return timeaxis.is_subdaily(self.spec.step)

    @cached_property
    def day_spec(self) -> FeatureSpec:
        """The features at the daily network's step."""
        return self.spec.daily if self.has_hours else self.spec

    @cached_property
    def day_inputs(self) -> DayInputs:
        return DayInputs(self.day_spec, self.settings.half_lives)

    @cached_property
    def hour_inputs(self) -> HourInputs:
        return HourInputs(self.spec)

    def daily(self) -> "Hybrid":
        columns = [self.spec.names.index(name) for name in self.day_spec.names]
        scaling = replace(self.scaling, x_mean=self.scaling.x_mean[columns], x_gain=self.scaling.x_gain[columns])
        daily = Hybrid(self.settings, self.day_spec, self.targets, scaling, self.device)
        daily.network = self.network
        return daily

    def at_step(self, step: Step) -> "Hybrid":
        """For days, the hourly network and its steering are left behind."""
        weights = copy.deepcopy(self.network.state_dict())
        if timeaxis.is_subdaily(step):
            resolutions = {
                name: step if HOURS[learnt] < 24 else learnt for name, learnt in self.spec.resolutions.items()
            }
            spec, scaling = replace(self.spec, step=step, resolutions=resolutions), self.scaling
            if "dSW_IN_POT" in self.hour_inputs.varying:  # the one input that grows with the length of a step
                column, growth = self.hour_inputs.varying.index("dSW_IN_POT"), HOURS[step] / HOURS[self.spec.step]
                weights["hours.standardise.mean"][column] *= growth
                weights["hours.standardise.gain"][column] /= growth
        else:
            spec, scaling = self.day_spec, self.daily().scaling
            weights = {name: values for name, values in weights.items() if name.startswith("days.")}
            for name in ("days.head.weight", "days.head.bias"):
                weights[name] = weights[name][: self.output_count]
        moved = Hybrid(self.settings, spec, self.targets, scaling, self.device)
        moved.network.load_state_dict(weights)
        return moved

    def build(self) -> nn.Module:
        """The networks `days` and, with a step of hours, `hours`."""
        width, hourly_width = self.settings.width, self.settings.hourly_width
        if not self.has_hours:
            return nn.ModuleDict({"days": DayNetwork(self._standardise_days, width, self.output_count, steering=0)})
        hours = HourNetwork(self._standardise_hours, hourly_width, len(self.targets))
        days = DayNetwork(self._standardise_days, width, self.output_count, steering=2 * hourly_width)
        return nn.ModuleDict({"days": days, "hours": hours})

    @cached_property
    def _standardise_days(self) -> Standardise:
        """Like that of the hours, it is fitted by `batches` and shared by every module that is built."""
        return Standardise(len(self.day_inputs.spec.names))

    @cached_property
    def _standardise_hours(self) -> Standardise:
        return Standardise(self.hour_inputs.count)

    @classmethod
    def ensemble(cls, members: Sequence[Any]) -> Ensemble:
        """Members of which adapting has made only some `irrigated` run in turn."""
        are_alike = len({member.is_irrigated for member in members}) == 1
        return HybridEnsemble(members) if are_alike else Ensemble(members)

    def stream(self, x: Any, state: Any = None) -> tuple[Any, Any]:
        return self.advance(x, state)

    def stream_water(self, x: Any, state: Any = None) -> tuple[Any, Any]:
        return self.advance(x, state, with_terms=True)

    def spin_up(self, x: Any, state: Any = None) -> Any:
        return HybridEnsemble([self]).spin_up(x, state)

    def advance(self, x: Any, state: Any, *, with_terms: bool = False) -> tuple[Any, Any]:
        """It predicts as an ensemble of one. That is made anew each time, since training changes the weights."""
        y, terms, state = HybridEnsemble([self]).stream_unlimited(x, state, water_terms=with_terms)
        if terms is None:
            return y[0], state
        join: Any = torch.cat if isinstance(x, Tensor) else np.concatenate
        return join([y[0], terms], -1), state

    def in_units(self, outputs: Outputs, days: Columns, means: Tensor, spreads: Tensor) -> Outputs:
        """The daily network's raw outputs in their units, given the targets' `means` and `spreads` `(target, ...)`.

        That is each target's value, but for evaporation its demand in mm/h; then the share of each such demand that
        may be supplied; then any steering.
        """
        greatest, values = water.greatest_demand(days), []
        for target, output in enumerate(outputs[: len(self.targets)]):
            mean, spread = means[target], spreads[target]
            if target not in self.evaporation_units:
                values.append(output * spread + mean)
            elif greatest is None:
                values.append(nn.functional.softplus(output) * (spread / self.evaporation_units[target]))
            else:
                values.append(water.as_share(output) * greatest)
        supplied = [water.as_share(output) for output in outputs[len(self.targets) : self.output_count]]
        return [*values, *supplied, *outputs[self.output_count :]]

    def _spread_over_hours(self, network: Any, daily: Outputs, steering: Tensor, hours: Columns) -> list[Tensor]:
        """The `daily` outputs `(day, place)` over their steps. These, and the features, are `(day, step, place)`.

        Evaporation is the day's times a share, and any other target the day's plus a departure.
        """
        inputs = self.hour_inputs(hours)
        departures = network.hours(inputs, steering)
        values = [output[:, None].expand(inputs.shape[:3]) for output in daily]
        for target, departure in enumerate(departures.unbind(-1)):
            if target in self.evaporation_units:
                share = MOST_SHARE * (departure + EVEN_SHARE).sigmoid() * share_of_light(hours)
                values[target] = values[target] * share
            else:
                values[target] = values[target] + departure * self.device_scaling.y_spread[target]
        return values

    def _to_targets(
        self, outputs: Outputs, columns: Columns, step: str, stores: Sequence[Tensor], with_terms: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """As `balance`. Without rain among the features there are no stores, and evaporation is its demand."""
        if self.conserves_water:
            return self.balance(outputs, columns, step, stores, with_terms)
        y = [output * self.evaporation_units.get(target, 1) for target, output in enumerate(outputs)]
        return torch.stack(y, dim=-1), ()

    def batches(self, train: Corpus, seed: int) -> HybridBatches:
        """It also fits the standardisation of both networks' inputs."""
        sites = self._read_site_days(train, seed)
        self._standardise_days.fit([torch.from_numpy(site.inputs) for site in sites])
        if self.has_hours:
            samples = [torch.from_numpy(site.hours.features[::_STANDARDISED_EVERY]) for site in sites if site.hours]
            self._standardise_hours.fit([self.hour_inputs(by_name(sample, self.spec.names)) for sample in samples])
        return HybridBatches(sites, self.day_spec.step, self.settings, seed)

    def adapt(self, train: Corpus, settings: AdaptSettings, fit: Fit) -> None:
        """A model without greenness has no supply. It gains one if a tower evaporates far more than its rain."""
        if self.conserves_water and not water.greenness_feature(self.spec.names):
            multiples = [self.evaporation_over_rain(*pair) for pair in predict_sites(self, train)]
            if any(multiple > water.MOST_FROM_RAIN for multiple in multiples):
                self.settings = self.settings.model_copy(update={"irrigated": True})
        super().adapt(train, settings, fit)

    def batches_to_adapt(self, train: Corpus, seed: int) -> HybridBatches:
        settings = self.settings.model_copy(update=_BATCHES_TO_ADAPT)
        return HybridBatches(self._read_site_days(train, seed), self.day_spec.step, settings, seed)

    def _read_site_days(self, train: Corpus, seed: int) -> list[training.SiteDays]:
        hour_inputs, rng = self.hour_inputs if self.has_hours else None, np.random.default_rng(seed)
        return training.read_site_days(train, self.day_inputs, hour_inputs, self.settings.max_rows, rng)

    def loss(self, network: Any, batch: Sequence[Any], carried: tuple[Tensor, ...] | None) -> tuple[Tensor, None]:
        return self._loss(network, HybridBatch(*batch), training.window_loss), None

    def loss_to_adapt(
        self, network: Any, batch: Sequence[Any], carried: tuple[Tensor, ...] | None
    ) -> tuple[Tensor, None]:
        return self._loss(network, HybridBatch(*batch), training.plain_loss), None

    def _loss(self, network: Any, windows: HybridBatch, loss_of_rows: training.RowLoss) -> Tensor:
        count = self.output_count
        year, daily_windows = len(windows.inputs) // 2, windows.targets.shape[1]
        by_days, by_hours = slice(daily_windows), slice(daily_windows, None)
        days = by_name(windows.features, self.day_spec.names)
        with torch.no_grad():
            spin_up = network.days(windows.inputs[:year], windows.offset, windows.dropout_mask)
        scored = network.days(windows.inputs[year:], windows.offset, windows.dropout_mask)
        raw = torch.cat([spin_up[..., :count], scored[..., :count]]).unbind(-1)
        outputs = self.in_units(raw, days, self.device_scaling.y_mean, self.device_scaling.y_spread)
        y = self._to_targets(outputs, days, self.day_spec.step, stores=(), with_terms=False)[0][year:]
        loss = y.new_zeros(())
        if daily_windows:
            errors = (y[:, by_days] - windows.targets) / windows.spreads[by_days]
            loss = loss + loss_of_rows(errors, windows.weights[by_days])
        if len(windows.hour_days):
            # The stores hardly change within a day, so its hours share out its evaporation as they do its demand.
            chosen = (windows.hour_days, torch.arange(daily_windows, y.shape[1], device=y.device))
            steering, hours = scored[chosen][..., count:], by_name(windows.hour_features, self.spec.names)
            hourly = torch.stack(self._spread_over_hours(network, y[chosen].unbind(-1), steering, hours), dim=-1)
            errors = (hourly - windows.hour_targets) / windows.spreads[by_hours]
            mismatch = (hourly.mean(dim=1) - y[chosen]) / windows.spreads[by_hours]
            loss = loss + training.hourly_loss(errors, mismatch, windows.weights[by_hours], loss_of_rows)
        return loss
