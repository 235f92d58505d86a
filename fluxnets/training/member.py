"""One task of a run: fitting the member of one fold."""

import logging
import shutil
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fluxnets import storage, timeaxis
from fluxnets.models.bundle import Bundle
from fluxnets.models.estimator import Fit, find
from fluxnets.models.inference import validation_loss
from fluxnets.models.scaling import Scaling
from fluxnets.runs.folder import Run
from fluxnets.training.config import TrainSettings
from fluxnets.training.folds import Fold
from fluxnets.training.survey import Survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemberTask:
    run: Run
    config: TrainSettings
    survey: Survey
    number: int
    fold: Fold
    device: str

    @property
    def is_done(self) -> bool:
        return self.run.member(self.number).exists()

    def __call__(self) -> None:
        """Fit and save the member, unless it is there. A second process given this task waits, then finds it done."""
        with storage.lock(self.run.member(self.number)):
            if not self.is_done:
                self._fit()

    def _fit(self) -> None:
        started, corpus, name = time.monotonic(), self.survey.corpus, self.config.model["name"]
        train, valid = corpus.subset(self.fold.train), corpus.subset(self.fold.valid)
        estimator = find(name)(self.config.model_settings, corpus.spec, corpus.targets, Scaling.of(train), self.device)
        scratch, log_file = (self.run.path / "logs" / f"{self.number}{suffix}" for suffix in (".partial", ".csv"))
        scratch.mkdir(parents=True, exist_ok=True)
        seed = int(np.random.SeedSequence([self.config.seed, self.number]).generate_state(1)[0]) >> 1
        with log_file.open("w", buffering=1) as file:
            file.write("step,train_loss,valid_loss\n")
            estimator.fit(train, valid, Fit(seed, scratch, lambda *row: print(*row, sep=",", file=file)))
        loss = validation_loss(estimator, valid)
        facts = {"sites": self.fold._asdict(), "validation_loss": loss, "night_share": self._night_shares()}
        Bundle(name, estimator, corpus.store.simulated, facts).save(self.run.member(self.number))
        shutil.rmtree(scratch)
        log.info("Fold %d: validation loss %.4f after %.0f s", self.number, loss, time.monotonic() - started)

    def _night_shares(self) -> dict[str, float] | None:
        """For each target, the share of its training steps that lay in the night."""
        corpus = self.survey.corpus
        if not timeaxis.is_subdaily(corpus.spec.step):
            return None
        sums: pd.Series = self.survey.table.loc[self.fold.train].sum(numeric_only=True)
        return {name: float(sums[f"night_{name}"] / sums[f"n_{name}"]) for name in corpus.targets}
