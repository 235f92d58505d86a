"""A cohort is fits whose networks and batches have the same shapes, so that one pass gives the losses of them all.

`torch.vmap` runs the estimator's own `loss` over a first axis of fits. Three things cannot run under it, and step out:
dropout, which each fit draws for itself; the LSTM, of which cuDNN takes one at a time; and the water stores' kernel.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from fluxnets.datasets.scaling import Scaling
from fluxnets.models import water
from fluxnets.models.estimator import name_of
from fluxnets.models.kernels.backend import accelerated, only_kernels
from fluxnets.models.neural.network_fit import NetworkFit
from fluxnets.models.neural.steps import Parts, detached_tensors

_RUN_UNDER_VMAP = ("hybrid", "lstm", "tcn", "fcn")
_FREE_TO_DIFFER = {
    *("learning_rate", "weight_decay", "average_steps"),
    *("max_steps", "validate_every", "patience"),
    *("dropout", "noise", "max_rows"),
}
"""The settings that the shared pass does not read: they act on each fit's optimiser, stopping, or random draws."""


def likeness(fit: NetworkFit) -> Hashable:
    """What fits must have in common to form a cohort, beside their batches' shapes. A user's own model stays alone."""
    estimator, name = fit.estimator, name_of(type(fit.estimator))
    if name not in _RUN_UNDER_VMAP:
        return fit
    return name, repr(estimator.spec), estimator.targets, fit.settings.model_dump_json(exclude=_FREE_TO_DIFFER)


class Cohort:
    """One fit, or several of the same `likeness`."""

    def __init__(self, fits: tuple[NetworkFit, ...]) -> None:
        self.fits = fits
        self._stacked_loss = _StackedLoss(fits) if len(fits) > 1 else None

    def loss(self, parts: Parts) -> Tensor:
        """The sum of the fits' losses on a batch whose `parts` are `(fit, ...)`. Each notes its own, and its state."""
        if self._stacked_loss is None:
            (fit,) = self.fits
            batch = [part if part is None else part[0] for part in parts]
            with fit.own_random_draws():
                loss, state = fit.estimator.loss(fit.network, batch, fit.carried or None)
            fit.carried = detached_tensors(state)
            fit.losses.append(loss.detach())
            return loss
        carried = tuple(map(torch.stack, zip(*(fit.carried for fit in self.fits), strict=True)))
        losses, carried = self._stacked_loss.of_all_fits(parts, carried)
        for row, (fit, loss) in enumerate(zip(self.fits, losses.detach(), strict=True)):
            fit.carried = tuple(part[row] for part in carried)
            fit.losses.append(loss)
        return losses.sum()


class _StackedLoss(nn.Module):
    """An estimator's loss, with a spare `network` in which the stacked weights of `fits` take the place of its own."""

    def __init__(self, fits: Sequence[NetworkFit]) -> None:
        super().__init__()
        self.estimator = copy.copy(fits[0].estimator)
        self.network = self.estimator.build()
        for name, module in list(self.network.named_modules()):
            if isinstance(module, nn.Dropout):
                self.network.set_submodule(name, _DropoutOfEachFit(fits, name))
            elif isinstance(module, nn.LSTM):
                self.network.set_submodule(name, _LSTMOfEachFit(fits, name))
        names = [name for name, _ in chain(self.network.named_parameters(), self.network.named_buffers())]
        states = [fit.network.state_dict(keep_vars=True) for fit in fits]
        self.tensors = {f"network.{name}": [state[name] for state in states] for name in names}
        scalings = [vars(fit.estimator.device_scaling) for fit in fits]
        self.scalings = {name: torch.stack([scaling[name] for scaling in scalings]) for name in scalings[0]}
        draw = accelerated(water.draw_from_stores, fits[0].device)
        self.kernels = {water.draw_from_stores: partial(_draw_from_stores_of_all_fits, draw)}

    def of_all_fits(self, parts: Parts, carried: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The losses `(fit,)` and the next `carried` tensors. Like the `parts`, these are `(fit, ...)`."""
        stacked = {name: torch.stack(tensors) for name, tensors in self.tensors.items()}
        for tensor in stacked.values():
            if tensor.requires_grad:  # one copy for all, or else each fit would copy its own slice of the gradient
                tensor.register_hook(torch.Tensor.contiguous)
        axes_of_parts = [part if part is None else 0 for part in parts]
        over_fits = torch.vmap(partial(torch.func.functional_call, self), in_dims=(0, (0, axes_of_parts, 0)))
        before = only_kernels.set(self.kernels)
        try:
            return over_fits(stacked, (self.scalings, list(parts), carried))
        finally:
            only_kernels.reset(before)

    def forward(self, scaling: dict[str, Any], batch: Parts, carried: tuple[Tensor, ...]) -> tuple[Tensor, tuple]:
        self.estimator.scaling = self.estimator.device_scaling = Scaling(**scaling)
        loss, state = self.estimator.loss(self.network, batch, carried or None)
        return loss, detached_tensors(state)


class _OutsideVmap(torch.autograd.Function):
    """Under vmap, `apply(work, *tensors)` calls `work` once, on `(fit, ...)` tensors. It must return such tensors."""

    @staticmethod
    def setup_context(*_: Any) -> None:
        """Nothing is kept: autograd follows the operations of `work` itself."""

    @staticmethod
    def forward(work: Callable, *tensors: Tensor) -> Any:
        raise RuntimeError("This is only for use under vmap.")

    @staticmethod
    def vmap(info: Any, axes: tuple, work: Callable, *tensors: Tensor) -> tuple[Any, int]:
        whole = [
            tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes[1:], strict=True)
        ]
        return work(*whole), 0


class _DropoutOfEachFit(nn.Module):
    """Stands for the dropout module `name`. Each fit drops the very units that it would drop alone."""

    def __init__(self, fits: Sequence[NetworkFit], name: str) -> None:
        super().__init__()
        self.dropouts: dict[NetworkFit, Any] = {fit: fit.network.get_submodule(name) for fit in fits}

    def forward(self, x: Tensor) -> Tensor:
        drops_any = any(dropout.p for dropout in self.dropouts.values())
        return _OutsideVmap.apply(self._drop, x) if drops_any else x

    def _drop(self, x: Tensor) -> Tensor:
        ones, masks = x.new_ones(x.shape[1:]), []
        for fit, dropout in self.dropouts.items():
            with fit.own_random_draws():
                masks.append(dropout(ones))
        return x * torch.stack(masks)


class _LSTMOfEachFit(nn.Module):
    """Stands for the LSTM `name`. One LSTM fills a fraction of a card, so there each runs on a stream of its own."""

    def __init__(self, fits: Sequence[NetworkFit], name: str) -> None:
        super().__init__()
        self.cores = [fit.network.get_submodule(name) for fit in fits]
        self.streams = [torch.cuda.Stream(fit.device) if fit.device.startswith("cuda") else None for fit in fits]

    def forward(self, x: Tensor, state: Sequence[Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        outputs, hidden, cell = _OutsideVmap.apply(self._run, x, *state or ())
        return outputs, (hidden, cell)

    def _run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = []
        for core, stream, x, *state in zip(self.cores, self.streams, *inputs, strict=True):
            if stream is not None:
                stream.wait_stream(torch.cuda.current_stream())
                for tensor in (x, *state):
                    tensor.record_stream(stream)  # the backward pass reads it there too, so it must not be reused
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                outputs, (hidden, cell) = core(x, tuple(state) or None)
            results.append((outputs, hidden, cell))
        for stream in filter(None, self.streams):
            torch.cuda.current_stream().wait_stream(stream)
        return tuple(map(torch.stack, zip(*results, strict=True)))


def _draw_from_stores_of_all_fits(
    draw: Callable, demand: Tensor, rain: Tensor, celsius: Tensor, hours: float, stores: Tensor, with_terms: bool
) -> water.WaterBudget:
    """As `water.draw_from_stores` under vmap, without terms. For the kernel `draw`, the fits are just more places."""

    def side_by_side(*tensors: Tensor) -> tuple[Tensor, ...]:
        *series, before = (rearrange(tensor, "fit row place -> row (fit place)") for tensor in tensors)
        budget, fits = draw(*series, hours, before, with_terms), len(tensors[0])
        drawn = budget.evaporation, budget.stores
        return tuple(rearrange(tensor, "row (fit place) -> fit row place", fit=fits) for tensor in drawn)

    evaporation, after = _OutsideVmap.apply(side_by_side, demand, rain, celsius, stores)
    return water.WaterBudget(evaporation, after, terms=())
