"""One fit of a network, between two optimiser steps: its weights, random draws, stopping and checkpoint."""

import logging
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fluxnets.datasets.batches import Batches
from fluxnets.errors import Diverged
from fluxnets.models.estimator import Fit
from fluxnets.models.neural.steps import gpu_numbers
from fluxnets.runtime import storage

log = logging.getLogger(__name__)
CHECKPOINT = "checkpoint.ckpt"


class NetworkFit:
    """All that one fit has to itself. An epoch is its optimiser steps between two validations.

    It goes on from the checkpoint in `fit.folder` if there is one. `fitting.train_until_one_ends` moves it on.

    Args:
        estimator: A `TorchEstimator`. Its own module holds the moving average of the weights, so that these are
            validated through `stream`, the path that every later prediction takes.
        batches: The arrays for each optimiser step.
        validate: Gives the estimator's validation loss. It is None without validation data.
        fit: The seed, the folder for the checkpoint, and the log of losses.

    Attributes:
        network: The module in training.
        moments: AdamW's state for each of the `weights`.
        carried: The tensors of the state that the last step returned. A checkpoint can hold no named type.
        step: How many optimiser steps it has taken.
        losses: The training loss of each step in this epoch, still on the device.
        history: Each epoch's last step, training loss and validation loss.
        best_weights: The averaged weights at the best epoch so far.
        error: What made it fail, if anything has.
    """

    def __init__(self, estimator: Any, batches: Batches, validate: Callable[[], float] | None, fit: Fit) -> None:
        self.estimator, self.batches, self.validate, self.fit = estimator, batches, validate, fit
        self.settings, self.device = estimator.settings, estimator.device
        self.network: nn.Module = estimator.build().to(self.device)
        self.average: nn.Module = estimator.network
        self.average.load_state_dict(self.network.state_dict())
        self.weights, self.averaged_weights = list(self.network.parameters()), list(self.average.parameters())
        self.moments: list[dict[str, Tensor]] = [{} for _ in self.weights]
        self.carried: tuple[Tensor, ...] = ()
        self.step = 0
        self.losses: list[Tensor] = []
        self.history: list[tuple[int, float, float]] = []
        self.best_weights: dict[str, Tensor] = {}
        self.error: Exception | None = None
        if _can_resume(fit.folder / CHECKPOINT):
            self._load_checkpoint()
        cards = gpu_numbers(self.device)
        self._generators = [torch.default_generator, *(torch.cuda.default_generators[card] for card in cards)]
        self._seed_epoch()

    @property
    def steps_to_validation(self) -> int:
        """How many optimiser steps are left of this epoch."""
        last = (len(self.history) + 1) * self.settings.validate_every
        return min(last, self.settings.max_steps) - self.step

    @property
    def has_ended(self) -> bool:
        """Whether it has failed, stopped improving, or taken all its steps."""
        is_stuck = self._epochs_since_best >= self.settings.patience
        return self.error is not None or is_stuck or self.step >= self.settings.max_steps

    @contextmanager
    def own_random_draws(self) -> Iterator[None]:
        """Within the `with`, torch's random numbers go on from where this fit left them, whoever has drawn since."""
        for generator, state in zip(self._generators, self._random_states, strict=True):
            generator.set_state(state)
        yield
        self._random_states: list[Tensor] = [generator.get_state() for generator in self._generators]

    def end_epoch(self, train_loss: float) -> None:
        """Validate, log, and keep the weights if they are the best. Unless it has ended, save a checkpoint."""
        valid_loss = self.validate() if self.validate else math.nan
        self.losses.clear()
        self.history.append((self.step, train_loss, valid_loss))
        self.fit.record(self.step, train_loss, valid_loss)
        if self._epochs_since_best == 0 and math.isfinite(valid_loss if self.validate else train_loss):
            self.best_weights = {name: value.clone() for name, value in self.average.state_dict().items()}
        if not self.has_ended:
            self._save_checkpoint()
            self._seed_epoch()

    def finish(self) -> None:
        """Leave the estimator with the averaged weights that had the best validation loss, or without any the last.

        If the fit has failed, this raises its error.
        """
        if self.error is not None:
            raise self.error
        if not self.best_weights:
            raise Diverged("Training diverged: the loss was never finite. Lower model.learning_rate.")
        self.average.load_state_dict(self.best_weights)

    @property
    def _epochs_since_best(self) -> int:
        if not (self.validate and self.history):
            return 0
        losses = [loss if math.isfinite(loss) else math.inf for _, _, loss in self.history]
        return len(losses) - 1 - losses.index(min(losses))

    def _seed_epoch(self) -> None:
        """Each epoch has a seed of its own, so that dropout goes on alike after a resume."""
        seed = self.fit.seed + 1 + len(self.history)
        self._random_states = [generator.manual_seed(seed).get_state() for generator in self._generators]

    def _save_checkpoint(self) -> None:
        """The first two keys are laid out as in a checkpoint of Lightning's, so that those resume as well."""
        checkpoint = {
            "state_dict": self.network.state_dict(prefix="network."),
            "optimizer_states": [{"state": dict(enumerate(self.moments))}],
            "average": self.average.state_dict(),
            "carried": tuple(part.clone() for part in self.carried),  # a view would bring the other fits' along
            "history": self.history,
            "best_weights": self.best_weights,
        }
        with storage.atomic(self.fit.folder / CHECKPOINT) as draft:
            torch.save(checkpoint, draft)

    def _load_checkpoint(self) -> None:
        checkpoint = torch.load(self.fit.folder / CHECKPOINT, map_location="cpu", weights_only=True)
        weights = {name.removeprefix("network."): value for name, value in checkpoint["state_dict"].items()}
        self.network.load_state_dict(weights)
        self.average.load_state_dict(checkpoint["average"])
        for number, moments in checkpoint["optimizer_states"][0]["state"].items():
            self.moments[number] = {name: value.to(self.device) for name, value in moments.items()}
        self.carried = tuple(part.to(self.device) for part in checkpoint["carried"] or ())
        self.history, self.best_weights = checkpoint["history"], checkpoint["best_weights"]
        self.step = self.history[-1][0]
        log.info("Resuming from the checkpoint at step %d", self.step)
        for epoch in self.history:
            self.fit.record(*epoch)


def _can_resume(checkpoint: Path) -> bool:
    """Whether the checkpoint is there and whole. Torch saves a ZIP archive, which has a checksum for each part."""
    if not checkpoint.exists():
        return False
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            is_whole = archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, NotImplementedError):
        is_whole = False
    if not is_whole:
        log.warning("%s is damaged, so this fit starts again from its first step", checkpoint)
    return is_whole
