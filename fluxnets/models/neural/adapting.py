"""Adapting a fitted network to further towers: a few optimiser steps, with a pull back towards where it started."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fluxnets.datasets.batches import Batches
from fluxnets.errors import Diverged
from fluxnets.features.backends.transfers import upload
from fluxnets.models.estimator import AdaptSettings, Fit
from fluxnets.models.neural.steps import Parts, as_tensors, clip_gradients, detached_tensors

_STEPS_BETWEEN_RECORDS = 20


def adapt_network(
    network: nn.Module, batches: Batches, loss: Callable[..., tuple[Tensor, Any]], settings: AdaptSettings, fit: Fit
) -> None:
    """Move the weights of `network` in place. It takes seconds, so it keeps no checkpoint and needs no Lightning.

    The pull is weight decay towards the start, in the place of zero (Li, Grandvalet and Davoine 2018). It holds the
    weights on which the new towers have little to say.

    Args:
        network: A fitted module. It is left in evaluation mode.
        batches: The arrays for each optimiser step.
        loss: As `TorchEstimator.loss`.
        settings: The number of steps, their size, and the pull.
        fit: Its log takes the training loss.
    """
    weights: list[Tensor] = list(network.parameters())
    at_start = [weight.detach().clone() for weight in weights]
    optimiser = torch.optim.Adam(weights, settings.learning_rate, fused=True)
    carried, losses = None, []
    network.train()
    for step in range(settings.steps):
        rate = settings.learning_rate * (1 - step / settings.steps)  # falling to zero, so that the weights settle
        optimiser.param_groups[0]["lr"] = rate
        error, state = loss(network, _on_device(batches[step], weights[0].device), carried)
        carried = detached_tensors(state) or None
        optimiser.zero_grad()
        error.backward()
        clip_gradients([weights])
        optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_(weights, at_start, min(1, rate * settings.pull))
        losses.append(error.detach())
        if len(losses) == _STEPS_BETWEEN_RECORDS or step == settings.steps - 1:
            mean_loss = sum(torch.stack(losses).cpu().tolist()) / len(losses)  # seldom, since it waits for a card
            if not math.isfinite(mean_loss):
                raise Diverged("Adapting diverged: the loss is not finite. Lower adapt.learning_rate.")
            fit.record(step + 1, mean_loss, math.nan)
            losses.clear()
    network.eval()


def _on_device(batch: tuple, device: torch.device) -> Parts:
    """The arrays of one optimiser step as tensors, uploaded without a wait."""
    parts = as_tensors(batch)
    if device.type == "cpu":
        return parts
    sent = iter(upload([part.numpy(force=True) for part in parts if part is not None], device))
    return [part if part is None else next(sent) for part in parts]
