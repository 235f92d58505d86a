"""The training loop, under Lightning. It steps one fit, or all those that share a card in lockstep.

A small network's step is hundreds of tiny operations, and launching one takes a card longer than doing it. So the fits
of a `Cohort` share each operation of the loss, and all fits share those of AdamW and of the averaging.
"""

import logging
import signal
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fluxnets.models.neural.cohorts import Cohort
from fluxnets.models.neural.feeding import CohortBatch, lockstep_batches
from fluxnets.models.neural.network_fit import NetworkFit
from fluxnets.models.neural.steps import clip_gradients, gpu_numbers, repeatable


def train_until_one_ends(fits: Sequence[NetworkFit]) -> None:
    """Train `fits`, which are on one device, until one of them `has_ended`. Call it again to go on with the others."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    first = fits[0]
    with warnings.catch_warnings(), repeatable(first.fit.seed, first.settings.threads, first.device):
        warnings.filterwarnings("ignore", module="lightning")  # advice on loaders and loggers that does not apply
        trainer = lightning.Trainer(
            accelerator=torch.device(first.device).type,
            devices=gpu_numbers(first.device) or 1,
            max_epochs=-1,
            barebones=True,
            default_root_dir=first.fit.folder,
            # Left to detect Slurm, Lightning would take over its signals and treat array tasks as ranks.
            plugins=[LightningEnvironment()],
        )
        try:
            trainer.fit(TrainingModule(fits))
        except SIGTERMException as stop:  # which would exit with the status of success
            raise SystemExit(128 + signal.SIGTERM) from stop


class TrainingModule(lightning.LightningModule):
    """Each step is one optimiser step of every fit. An epoch lasts until any of them is due for validation.

    An error is kept with the fits that it struck, and ends the training without harm to the others.
    """

    def __init__(self, fits: Sequence[NetworkFit]) -> None:
        super().__init__()
        self.automatic_optimization = False  # each fit's gradients are clipped on their own
        self.fits = fits
        self.cohort = cache(Cohort)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """AdamW treats each weight on its own, and counts its steps, so one can serve all fits."""
        alike: dict[tuple[float, float], list[torch.nn.Parameter]] = defaultdict(list)
        for fit in self.fits:
            alike[fit.settings.learning_rate, fit.settings.weight_decay] += fit.weights
        groups = [{"params": weights, "lr": rate, "weight_decay": decay} for (rate, decay), weights in alike.items()]
        optimiser = torch.optim.AdamW(groups, fused=True)
        for fit in self.fits:
            optimiser.state.update(zip(fit.weights, fit.moments, strict=True))
        return optimiser

    def train_dataloader(self) -> "_EpochBatches":
        return _EpochBatches(self.fits)

    def transfer_batch_to_device(self, batch: list[CohortBatch], *_: Any) -> list[CohortBatch]:
        return [of_cohort.uploaded() for of_cohort in batch]

    def training_step(self, batch: list[CohortBatch]) -> None:
        optimiser: Any = self.optimizers()
        optimiser.zero_grad()
        stepped: list[NetworkFit] = []
        for fits, parts in batch:
            try:
                self.manual_backward(self.cohort(fits).loss(parts))
                clip_gradients([fit.weights for fit in fits])
                stepped += fits
            except Exception as error:
                for fit in fits:
                    fit.error = error
                self.trainer.should_stop = True
        optimiser.step()
        for fit in stepped:
            fit.step += 1
        _move_averages(stepped)

    def on_train_epoch_end(self) -> None:
        due = [fit for fit in self.fits if fit.steps_to_validation == 0]
        train_losses = torch.stack([torch.stack(fit.losses).mean() for fit in due]).cpu().tolist() if due else []
        for fit, train_loss in zip(due, train_losses, strict=True):
            try:
                fit.end_epoch(train_loss)
            except Exception as error:
                fit.error = error
        self.trainer.should_stop = any(fit.has_ended for fit in self.fits)


class _EpochBatches:
    """The batches up to the next validation. Lightning iterates over it anew in each epoch."""

    def __init__(self, fits: Sequence[NetworkFit]) -> None:
        self.fits = fits

    def __iter__(self) -> Iterator[list[CohortBatch]]:
        yield from lockstep_batches(self.fits, steps=min(fit.steps_to_validation for fit in self.fits))


@torch.no_grad()
def _move_averages(fits: Sequence[NetworkFit]) -> None:
    """Move each fit's averaged weights towards its latest. Buffers are copied."""
    averaged, latest, shares = [], [], []
    for fit in fits:
        averaged += fit.averaged_weights
        latest += fit.weights
        # Early on the average is shorter, so that the random start does not linger in it.
        shares += [1 / min(fit.settings.average_steps, 1 + fit.step / 4)] * len(fit.weights)
    buffers = [buffer for fit in fits for buffer in fit.average.buffers()]
    if averaged:
        torch._foreach_lerp_(averaged, latest, shares)
    if buffers:
        torch._foreach_copy_(buffers, [buffer for fit in fits for buffer in fit.network.buffers()])
