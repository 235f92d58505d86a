"""Which compiled kernel stands in for which plain torch code, on each kind of device.

The networks know nothing of kernels. An estimator asks `accelerated` for what it is about to call, in training and in
predicting alike. `FLUXNETS_KERNELS=off` in the environment leaves everything to plain torch.
"""

import operator
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn

from fluxnets.models.kernels.cpu import feedforward, hybrid, recurrent, stores
from fluxnets.models.neural.hybrid.inputs import DayInputs, by_name
from fluxnets.models.neural.hybrid.stacked import StackedDayNetwork, StackedHourNetwork
from fluxnets.models.neural.modules import FCNModule, LSTMCore, LSTMModule, TCNModule
from fluxnets.models.neural.multiscale.module import MultiscaleModule
from fluxnets.models.neural.stacked import StackedLSTM, StackedLSTMCore
from fluxnets.models.water import WaterBudget, draw_from_stores, meet_demands
from fluxnets.runtime.kernel_check import CheckedKernel, kernels_are_on

_GPU = "fluxnets.models.kernels.gpu"
_FP16_TOLERANCE = 3e-3  # fp16 rounds by up to 5e-4, and a trained LSTM's results typically differ by about as much
# In stock torch the stores take some twenty launches for every step, however few the places.
_CHECKED_STEPS = 1024  # a tower's whole record of hours would take millions
_MOST_PLACES_ON_HOST = 4096  # the host does a step of so many in less time than those launches take


def _lstm_kernel(name: str) -> CheckedKernel:
    def sizes(module: StackedLSTM | StackedLSTMCore, *_: Any) -> Hashable:
        if isinstance(module, StackedLSTM):
            return sizes(module.core), module.head.bias.shape[1]
        return module.cores[0].input_size, module.cores[0].hidden_size, module.cores[0].num_layers

    return CheckedKernel(operator.call, f"{_GPU}.lstm:{name}", tolerance=_FP16_TOLERANCE, variant=sizes)


def _first_steps(demand: Tensor, rain: Tensor, celsius: Tensor, *others: Any) -> tuple[Any, ...]:
    return demand[:_CHECKED_STEPS], rain[:_CHECKED_STEPS], celsius[:_CHECKED_STEPS], *others


def _draw_without_triton(
    demand: Tensor, rain: Tensor, celsius: Tensor, hours: float, before: Tensor, with_terms: bool
) -> WaterBudget:
    """As `draw_from_stores` on a card. Few places, as in training and at towers, go to the host's kernel and back."""
    if demand.shape[1] > _MOST_PLACES_ON_HOST:
        return draw_from_stores(demand, rain, celsius, hours, before, with_terms)
    drawn = stores.draw_from_stores(demand.cpu(), rain.cpu(), celsius.cpu(), hours, before.cpu(), with_terms)
    evaporation, after, *terms = (part.to(demand.device) for part in (drawn.evaporation, drawn.stores, *drawn.terms))
    return WaterBudget(evaporation, after, terms)


BACKENDS: dict[str, dict[Any, Any]] = {
    "cpu": {
        FCNModule: feedforward.run_fcn,
        TCNModule: feedforward.run_tcn,
        MultiscaleModule: feedforward.run_multiscale,
        LSTMModule: recurrent.run_lstm,
        LSTMCore: recurrent.run_lstm_core,
        by_name: hybrid.by_name,
        DayInputs.__call__: hybrid.day_inputs,
        StackedDayNetwork: hybrid.run_days,
        StackedHourNetwork: hybrid.run_hours,
        meet_demands: stores.meet_demands,
        draw_from_stores: stores.draw_from_stores,
    },
    "cuda": {
        StackedLSTM: _lstm_kernel("run_lstm"),
        StackedLSTMCore: _lstm_kernel("run_lstm_core"),
        StackedHourNetwork: CheckedKernel(
            operator.call, f"{_GPU}.hybrid:run_hours", variant=lambda hours, *_: hours.sizes
        ),
        draw_from_stores: CheckedKernel(
            draw_from_stores, f"{_GPU}.stores:draw_from_stores", sample=_first_steps, fallback=_draw_without_triton
        ),
    },
}
"""For each kind of device, the kernel of a module's class or of a function. Those under `cuda` check themselves.

A kernel takes the arguments of what it stands in for, a module's kernel the module first, and gives the same results up
to rounding. Its state may differ. Where it does not pay, as with gradients, it calls the module itself.
"""
only_kernels: ContextVar[dict[Any, Any] | None] = ContextVar("only_kernels", default=None)
"""While it is set, these stand in for functions, and all else runs as written. A cohort needs that under vmap."""


def accelerated(plain: Callable, device: str) -> Callable:
    """What to call in the place of `plain`, a module or a function, on `device`: its kernel, or else `plain` itself.

    A subclass of a module has no kernel, since its `forward` may differ.
    """
    if (chosen := only_kernels.get()) is not None:
        return chosen.get(plain, plain)
    kernels = BACKENDS.get(device.partition(":")[0], {}) if kernels_are_on() else {}
    if isinstance(plain, nn.Module):
        return partial(kernels[type(plain)], plain) if type(plain) in kernels else plain
    return kernels.get(plain, plain)
