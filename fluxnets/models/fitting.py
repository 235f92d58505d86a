"""Fitting any network under Lightning: masked loss, carried state, averaged weights, early stopping and resuming."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from fluxnets import storage, timeaxis
from fluxnets.errors import Diverged
from fluxnets.models.batches import Batch, Rows, Windows
from fluxnets.models.corpus import Corpus
from fluxnets.models.estimator import Fit
from fluxnets.models.inference import validation_loss
from fluxnets.models.network import NetworkEstimator, torch_threads

log = logging.getLogger(__name__)
CHECKPOINT = "checkpoint.ckpt"


def fit_network(estimator: NetworkEstimator, train: Corpus, valid: Corpus, fit: Fit) -> None:
    """Leave in `estimator.network` the averaged weights with the best validation loss."""
    settings = estimator.settings
    checkpoint = fit.folder / CHECKPOINT
    device = torch.device(estimator.device)
    gpus = [device.index or 0] if device.type == "cuda" else []
    with _repeatable(fit.seed, settings.threads, gpus):
        learner = Learner(estimator, _batches(estimator, train, fit.seed), valid, fit)
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=gpus or 1,
            max_epochs=math.ceil(settings.max_steps / settings.validate_every),
            gradient_clip_val=1.0,
            barebones=True,
            default_root_dir=fit.folder,
            # Left to detect Slurm, Lightning would take over its signals and treat array tasks as ranks.
            plugins=[LightningEnvironment(), _AtomicCheckpoints()],
        )
        trainer.fit(learner, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    if not learner.best_weights:
        raise Diverged("Training diverged: the validation loss was never finite. Lower model.learning_rate.")
    estimator.network.load_state_dict(learner.best_weights)
    estimator.network.to(device).eval()


def masked_mse(predicted: Tensor, observed: Tensor) -> Tensor:
    """The mean over targets (the last axis) of the squared error where `observed` is not NaN."""
    known = ~observed.isnan()
    squares = torch.where(known, predicted - observed.nan_to_num(), 0).square().flatten(end_dim=-2).sum(dim=0)
    return (squares / known.flatten(end_dim=-2).sum(dim=0).clamp(min=1)).mean()


@contextmanager
def _repeatable(seed: int, threads: int, gpus: list[int]) -> Iterator[None]:
    """Fix what would make two fits differ, and leave the caller's random state and threads as they were."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    cudnn = torch.backends.cudnn.flags(enabled=True, deterministic=True)
    with torch.random.fork_rng(gpus), cudnn, torch_threads(threads), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # advice on loaders and loggers that does not apply
        torch.manual_seed(seed)
        yield


def _batches(estimator: NetworkEstimator, train: Corpus, seed: int) -> Windows | Rows:
    settings, memory = estimator.settings, estimator.memory
    year = timeaxis.steps_per_year(estimator.spec.step)
    piece = min(settings.piece_steps, year)
    if settings.windows == "paper":
        shape = {"context": year, "scored": year, "piece": None}
    elif memory is None:
        shape = {"context": year, "scored": year, "piece": math.ceil(year / round(year / piece))}
    elif memory:
        shape = {"context": min(memory, year), "scored": piece, "piece": None}
    else:
        size = settings.batch_size * settings.piece_steps
        return Rows(train, estimator.scaling, size=size, most=settings.max_rows, seed=seed)
    return Windows(train, estimator.scaling, size=settings.batch_size, seed=seed, **shape)  # type: ignore[arg-type]


class Learner(lightning.LightningModule):
    """Trains a copy of an estimator's network. An epoch is the optimiser steps between two validations.

    The estimator's own network holds the moving average of the weights, so it is validated through `stream`, the
    path that every later prediction takes.
    """

    _PROGRESS = ("carried", "history", "best_weights")

    def __init__(self, estimator: NetworkEstimator, batches: Windows | Rows, valid: Corpus, fit: Fit) -> None:
        super().__init__()
        self.estimator, self.batches, self.valid, self.job = estimator, batches, valid, fit
        self.settings = estimator.settings
        self.network = estimator.build()
        estimator.network.load_state_dict(self.network.state_dict())
        self.carried: tuple[Tensor, ...] | None = None
        self.history: list[tuple[int, float, float]] = []
        self.best_weights: dict[str, Tensor] = {}
        self.losses: list[Tensor] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        rate, decay = self.settings.learning_rate, self.settings.weight_decay
        return torch.optim.AdamW(self.network.parameters(), rate, weight_decay=decay, foreach=True)

    def train_dataloader(self) -> "_Epoch":
        return _Epoch(self)

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(self.job.seed + 1 + len(self.history))  # dropout goes on alike after a resume

    def training_step(self, batch: Batch) -> Tensor:
        x, y, spin_up = (None if part is None else torch.as_tensor(part, device=self.device) for part in batch)
        assert y is not None
        if spin_up is not None:
            self.carried = None
            with torch.no_grad():
                for part in spin_up.split(1024) if len(spin_up) else ():
                    _, self.carried = self.network(part, self.carried)
        predicted, state = self.network(x, self.carried and tuple(part.to(self.device) for part in self.carried))
        self.carried = state and tuple(part.detach() for part in state)
        loss = masked_mse(predicted, y)
        self.losses.append(loss.detach())
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        # Early on the average is shorter, so that the random start does not linger in it.
        weight = 1 / min(self.settings.average_steps, 1 + self.global_step / 4)
        average, current = self.estimator.network, self.network
        with torch.no_grad():
            for kept, new in zip(average.parameters(), current.parameters(), strict=True):
                kept.lerp_(new, weight)
            for old, latest in zip(average.buffers(), current.buffers(), strict=True):
                old.copy_(latest)

    def on_train_epoch_end(self) -> None:
        loss = validation_loss(self.estimator, self.valid)
        if loss < min((entry[2] for entry in self.history if math.isfinite(entry[2])), default=math.inf):
            self.best_weights = {name: value.clone() for name, value in self.estimator.network.state_dict().items()}
        self.history.append((self.global_step, torch.stack(self.losses).mean().item(), loss))
        self.losses.clear()
        self.job.record(*self.history[-1])
        losses = [entry[2] if math.isfinite(entry[2]) else math.inf for entry in self.history]
        if len(losses) - 1 - losses.index(min(losses)) >= self.settings.patience:
            self.trainer.should_stop = True
        elif self.global_step < self.settings.max_steps:
            self.trainer.save_checkpoint(self.job.folder / CHECKPOINT, weights_only=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update({name: getattr(self, name) for name in self._PROGRESS})
        checkpoint["average"] = self.estimator.network.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name in self._PROGRESS:
            setattr(self, name, checkpoint[name])
        self.estimator.network.load_state_dict(checkpoint["average"])
        log.info("Resuming from the checkpoint at step %d", self.history[-1][0])
        for entry in self.history:
            self.job.record(*entry)


class _Epoch:
    """The batches up to the next validation."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def __iter__(self) -> Iterator[Batch]:
        settings = self.learner.settings
        first = len(self.learner.history) * settings.validate_every
        for step in range(first, min(first + settings.validate_every, settings.max_steps)):
            yield self.learner.batches[step]


class _AtomicCheckpoints(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        with storage.atomic(Path(path)) as draft:
            torch.save(checkpoint, draft)
