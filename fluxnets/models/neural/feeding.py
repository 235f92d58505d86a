"""The batches of fits that step in lockstep: made ahead in threads, stacked by cohort, and uploaded without a wait."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from fluxnets.features.backends.transfers import can_pin
from fluxnets.models.neural.cohorts import likeness
from fluxnets.models.neural.network_fit import NetworkFit
from fluxnets.models.neural.steps import Parts, as_tensors


class CohortBatch(NamedTuple):
    """The `parts` of one optimiser step's batch, each `(fit, ...)` or None, for `fits` that take it together."""

    fits: tuple[NetworkFit, ...]
    parts: Parts

    def uploaded(self) -> "CohortBatch":
        """The same on the fits' device. Torch reuses no pinned memory before its upload is through."""
        device = self.fits[0].device
        return self._replace(
            parts=[part if part is None else part.to(device, non_blocking=True) for part in self.parts]
        )


def lockstep_batches(fits: Sequence[NetworkFit], steps: int) -> Iterator[list[CohortBatch]]:
    """For each of the next `steps` optimiser steps, the batches of all `fits`, still on the host.

    They end early if a fit cannot make its batch. That fit is given the error.
    """
    if len(fits) == 1 and fits[0].device == "cpu":  # it has one core, so nothing is gained by working ahead
        return _batches_in_turn(fits[0], steps)
    return _batches_made_ahead(fits, steps)


def _batches_in_turn(fit: NetworkFit, steps: int) -> Iterator[list[CohortBatch]]:
    try:
        for step in range(fit.step, fit.step + steps):
            yield [CohortBatch((fit,), [part if part is None else part[None] for part in _make_batch(fit, step)])]
    except Exception as error:
        fit.error = error


def _batches_made_ahead(fits: Sequence[NetworkFit], steps: int) -> Iterator[list[CohortBatch]]:
    """Each fit has one thread, which makes a batch and copies it into its cohort's before it makes the next."""
    first_steps, likenesses = {fit: fit.step for fit in fits}, {fit: likeness(fit) for fit in fits}
    with ExitStack() as stack:
        threads = {fit: stack.enter_context(ThreadPoolExecutor(1)) for fit in fits}

        def begin(ahead: int) -> dict[NetworkFit, Future]:
            return {fit: threads[fit].submit(_make_batch, fit, first_steps[fit] + ahead) for fit in fits}

        making = begin(0)
        last_batches: list[CohortBatch] = []
        last_copies: list[Future] = []
        for ahead in range(steps):
            cohorts: dict[tuple, dict[NetworkFit, Parts]] = defaultdict(dict)
            for fit, made in making.items():
                try:
                    parts = made.result()
                except Exception as error:
                    fit.error = error
                    return
                shapes = tuple(part if part is None else part.shape for part in parts)
                carries_state = first_steps[fit] + ahead > 0
                cohorts[likenesses[fit], shapes, carries_state][fit] = parts
            batches, copies = [], []
            for by_fit in cohorts.values():
                batches.append(_empty_batch(by_fit))
                for row, (fit, parts) in enumerate(by_fit.items()):
                    copies.append(threads[fit].submit(_copy_into, batches[-1].parts, row, parts))
            if ahead + 1 < steps:
                making = begin(ahead + 1)
            if last_batches:
                yield _once_copied(last_batches, last_copies)
            last_batches, last_copies = batches, copies
        yield _once_copied(last_batches, last_copies)


def _make_batch(fit: NetworkFit, step: int) -> Parts:
    return as_tensors(fit.batches[step])


def _empty_batch(by_fit: dict[NetworkFit, Parts]) -> CohortBatch:
    """Room for these batches, which are alike. A thread other than the main one would pin it through the first card."""
    first, parts = next(iter(by_fit.items()))

    def room_for(part: Tensor) -> Tensor:
        return torch.empty(len(by_fit), *part.shape, dtype=part.dtype, pin_memory=can_pin(first.device))

    return CohortBatch(tuple(by_fit), [part if part is None else room_for(part) for part in parts])


def _copy_into(stacked: Parts, row: int, parts: Parts) -> None:
    for whole, part in zip(stacked, parts, strict=True):
        if whole is not None and part is not None:
            whole[row] = part


def _once_copied(batches: list[CohortBatch], copies: list[Future]) -> list[CohortBatch]:
    for copy in copies:
        copy.result()
    return batches
