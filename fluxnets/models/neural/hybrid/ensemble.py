"""How the hybrid model predicts: all members at once, sharing whatever follows from the weather alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from fluxnets.domain.variables import REANALYSIS_SUFFIX, WATER_TERMS
from fluxnets.features.backends.cpu import BackendArray
from fluxnets.features.backends.transfers import memory_of
from fluxnets.models import water
from fluxnets.models.devices import exact_arithmetic, torch_threads
from fluxnets.models.ensemble import Ensemble, EnsembleOutputs
from fluxnets.models.kernels.backend import accelerated
from fluxnets.models.neural.hybrid.inputs import DayInputs, by_name, pick_day_means, share_of_light
from fluxnets.models.neural.hybrid.solar_days import OpenDays, SolarDays, find_solar_days
from fluxnets.models.neural.hybrid.stacked import StackedDayNetwork, StackedHourNetwork
from fluxnets.models.water import Columns
from fluxnets.timeaxis import HOURS

_CPU_BLOCK_PLACES = 192
_CPU_BLOCK_ROWS = 2**17  # places times steps: few enough for the cache, and enough to make Python's part small
_GPU_BYTES_PER_ROW = 2000  # for each member. Stock torch needs a quarter, which leaves the rest of the card to others.

Block = tuple[slice, slice]
"""Some steps at some places."""


class HybridState(NamedTuple):
    """What a block of places has reached. Only the stores are the members' own.

    Attributes:
        history: The moving averages and deficits of the days that are over.
        open_days: With a step of hours, the days that are not.
        stores: For each evaporation target, the mm of soil water and of snow `(2, member × place)`.
    """

    history: Any = None
    open_days: OpenDays | None = None
    stores: Sequence[Tensor] = ()


class HybridEnsemble(Ensemble):
    """Fitted `Hybrid` models, with their weights as they are now. Its state has a `HybridState` for each block."""

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__(members)
        self.model = model = members[0]
        self.y_mean = torch.stack([member.device_scaling.y_mean for member in members])
        self.y_spread = torch.stack([member.device_scaling.y_spread for member in members])
        scales = slice(model.output_count, model.output_count + model.settings.hourly_width)
        self.days = StackedDayNetwork([member.network.days for member in members], scales)
        if model.has_hours:
            evaporates = [target in model.evaporation_units for target in range(len(model.targets))]
            self.hours = StackedHourNetwork([member.network.hours for member in members], evaporates, self.y_spread)

    def stream_unlimited(self, x: BackendArray, state: Any = None, *, water_terms: bool = False) -> EnsembleOutputs:
        model, (steps, places) = self.model, x.shape[:2]
        y = torch.empty(len(self.members), steps, places, len(model.targets), device=model.device)
        terms = y.new_empty(steps, places, len(WATER_TERMS) if water_terms else 0)

        def predict(columns: Columns, state: HybridState, block: Block) -> HybridState:
            outputs, state = self._run_networks(columns, state, model.output_count)
            budgets = self._meet_demands(outputs, columns, state.stores, with_terms=water_terms)
            for target in range(len(model.targets)):
                values = budgets[target].evaporation if target in budgets else outputs[target]
                torch.mul(values, model.evaporation_units.get(target, 1), out=y[(..., *block, target)])
            if water_terms:
                terms[block] = torch.stack(list(next(iter(budgets.values())).terms), dim=-1)
            return state._replace(stores=[budget.stores for budget in budgets.values()])

        state = self._in_blocks(predict, x, state)
        if not isinstance(x, Tensor):
            return EnsembleOutputs(y.cpu().numpy(), terms.cpu().numpy() if water_terms else None, state)
        return EnsembleOutputs(y, terms if water_terms else None, state)

    def spin_up(self, x: BackendArray, state: Any = None) -> Any:
        """The stores need the demand, but not the supply. Without stores, the networks do not run at all."""
        count = len(self.model.targets) if self.model.conserves_water else 0

        def move_on(columns: Columns, state: HybridState, _: Block) -> HybridState:
            outputs, state = self._run_networks(columns, state, count)
            budgets = self._meet_demands(outputs, columns, state.stores, with_terms=False)
            return state._replace(stores=[budget.stores for budget in budgets.values()])

        return self._in_blocks(move_on, x, state)

    def _in_blocks(self, advance: Callable[..., HybridState], x: BackendArray, state: Any) -> list[HybridState]:
        """Call `advance` with the columns and the state of each block of `x`, in sizes that suit the device."""
        device, (steps, places) = self.model.device, x.shape[:2]
        width = min(places, _CPU_BLOCK_PLACES) if device == "cpu" else places
        rows = _CPU_BLOCK_ROWS if device == "cpu" else memory_of(device) // (_GPU_BYTES_PER_ROW * len(self.members))
        length = max(1, rows // width)
        states = list(state or [HybridState()] * math.ceil(places / width))
        with torch.inference_mode(), exact_arithmetic(device), torch_threads(1):
            features = torch.as_tensor(x, device=device)
            for number, left in enumerate(range(0, places, width)):
                for start in range(0, steps, length):
                    block = (slice(start, start + length), slice(left, left + width))
                    columns = accelerated(by_name, device)(features[block], self.model.spec.names)
                    states[number] = advance(columns, states[number], block)
        return states

    def _run_networks(self, columns: Columns, state: HybridState, count: int) -> tuple[Sequence[Tensor], HybridState]:
        """The first `count` outputs in their units, each `(member, time, place)`, and the state after them."""
        model, device = self.model, self.model.device
        if not model.has_hours:
            inputs, history = self._day_inputs(columns, state.history)
            outputs = self._in_units(accelerated(self.days, device)(inputs, count), columns) if count else ()
            return outputs, state._replace(history=history)
        days, open_days = find_solar_days(columns, model.day_spec.names, model.hour_inputs, state.open_days)
        inputs, history = self._solar_day_inputs(days, state.history)
        state = state._replace(history=history, open_days=open_days)
        if not count:
            return (), state
        daily = accelerated(self.days, device)(inputs, self.days.head.bias.shape[1])
        daily[:, :count] = torch.stack(list(self._in_units(daily[:, :count], days.means)), dim=1)
        hour_inputs, light = model.hour_inputs(columns, axis=0), share_of_light(columns)
        return accelerated(self.hours, device)(hour_inputs, light, daily, count, days).unbind(), state

    def _day_inputs(self, days: Columns, history: Any) -> tuple[Tensor, Any]:
        """The daily networks' inputs `(input, day, place)`, and the history after them."""
        inputs, history = accelerated(DayInputs.__call__, self.model.device)(self.model.day_inputs, days, history)
        return rearrange(inputs, "day place input -> input day place"), history

    def _solar_day_inputs(self, days: SolarDays, history: Any) -> tuple[Tensor, Any]:
        """As `_day_inputs`, but the history ends with the finished days. The next block has the others again."""
        finished = {name: values[: days.finished] for name, values in days.means.items()}
        still_open = {name: values[days.finished :] for name, values in days.means.items()}
        if not days.finished:
            return self._day_inputs(still_open, history)[0], history
        inputs, history = self._day_inputs(finished, history)
        return torch.cat([inputs, self._day_inputs(still_open, history)[0]], dim=1), history

    def _in_units(self, raw: Tensor, days: Columns) -> Sequence[Tensor]:
        """The daily networks' `raw` outputs `(member, output, day, place)` in their units."""
        means, spreads = (rearrange(x, "member target -> target member 1 1") for x in (self.y_mean, self.y_spread))
        return self.model.in_units(raw.unbind(1), days, means, spreads)

    def _meet_demands(
        self, outputs: Sequence[Tensor], columns: Columns, stores: Sequence[Tensor], *, with_terms: bool
    ) -> dict[int, water.WaterBudget]:
        """The budget of each target that has stores, by its position. Only the first has any terms."""
        model, budgets = self.model, {}
        if not model.conserves_water:
            return {}
        # Snow falls and melts by the day's temperature, as it does with daily drivers.
        columns = {**columns, **pick_day_means(columns, columns.keys() & {"TA", "TA" + REANALYSIS_SUFFIX})}
        (members, _, places), supplied = outputs[0].shape, outputs[len(model.targets) :]
        for number, target in enumerate(model.evaporation_units):
            budgets[target] = accelerated(water.meet_demands, model.device)(
                outputs[target],
                supplied[number] if supplied else None,
                columns,
                HOURS[model.spec.step],
                stores[number] if stores else outputs[0].new_zeros(2, members * places, dtype=torch.float64),
                irrigated=model.is_irrigated,
                with_terms=with_terms and number == 0,
                draw=accelerated(water.draw_from_stores, model.device),
            )
        return budgets
