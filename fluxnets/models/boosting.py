"""Gradient-boosted trees, one booster per target."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xgboost
from einops import rearrange
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fluxnets.models.corpus import Corpus
from fluxnets.models.estimator import Estimator, Fit
from fluxnets.settings import Settings


class XGBoostSettings(Settings):
    depth: PositiveInt = 10
    """The deepest a tree may grow."""
    learning_rate: PositiveFloat = 0.05
    """The share of each tree that is added."""
    min_child_weight: NonNegativeFloat = 5
    """The fewest rows in a leaf."""
    row_share: float = Field(0.5, gt=0, le=1)
    """The share of rows that each tree sees."""
    column_share: float = Field(1, gt=0, le=1)
    """The share of features considered at each split."""
    max_rounds: PositiveInt = 1000
    """The most trees."""
    patience: PositiveInt = 10
    """Stop after this many trees without a better validation loss."""
    threads: PositiveInt = 1
    """CPU threads for each fit. It is fixed, since another number rounds differently and so gives other trees."""
    max_rows: PositiveInt = 20_000_000
    """Beyond this many valid steps, a random sample is used, which bounds memory."""


class XGBoost(Estimator[XGBoostSettings]):
    """XGBoost on the steps with a valid target."""

    settings_class = XGBoostSettings
    search_space: ClassVar = {
        "depth": (4, 6, 8, 10),
        "learning_rate": (0.03, 0.05, 0.1),
        "min_child_weight": (5, 50, 200),
        "row_share": (0.5, 0.8),
        "column_share": (0.4, 0.7, 1),
    }
    boosters: list[xgboost.Booster]

    def fit(self, train: Corpus, valid: Corpus, fit: Fit) -> None:
        settings, rng = self.settings, np.random.default_rng(fit.seed)
        parameters = {
            "tree_method": "hist",
            "max_depth": settings.depth,
            "eta": settings.learning_rate,
            "min_child_weight": settings.min_child_weight,
            "subsample": settings.row_share,
            "colsample_bynode": settings.column_share,
            "seed": fit.seed,
            "nthread": settings.threads,
        }
        (x, y), (valid_x, valid_y) = train.rows(settings.max_rows, rng), valid.rows(settings.max_rows, rng)
        y, valid_y = self.scaling.targets(y), self.scaling.targets(valid_y)
        self.boosters, rounds = [], 0
        for number in range(len(self.targets)):
            known, valid_known = ~np.isnan(y[:, number]), ~np.isnan(valid_y[:, number])
            rows = xgboost.QuantileDMatrix(x[known], y[known, number], nthread=settings.threads)
            valid_rows = xgboost.DMatrix(valid_x[valid_known], valid_y[valid_known, number], nthread=settings.threads)
            history: dict = {}
            booster = xgboost.train(
                parameters,
                rows,
                settings.max_rounds,
                evals=[(rows, "train"), (valid_rows, "valid")],
                early_stopping_rounds=settings.patience,
                evals_result=history,
                verbose_eval=False,
            )
            # A booster predicts with all its trees, even those after the best round.
            self.boosters.append(booster[: booster.best_iteration + 1])
            for train_rmse, valid_rmse in zip(history["train"]["rmse"], history["valid"]["rmse"], strict=True):
                rounds += 1
                fit.record(rounds, train_rmse**2, valid_rmse**2)

    def stream(self, x: np.ndarray, state: Any = None) -> tuple[np.ndarray, Any]:
        rows = rearrange(x, "time place feature -> (time place) feature")
        scaled = np.column_stack([booster.inplace_predict(rows) for booster in self.boosters])
        return rearrange(self.scaling.restore(scaled), "(time place) target -> time place target", time=len(x)), None

    def save(self, folder: Path) -> None:
        for number, booster in enumerate(self.boosters):
            booster.save_model(folder / f"booster-{number}.ubj")

    def load(self, folder: Path) -> None:
        self.boosters = [xgboost.Booster(model_file=folder / f"booster-{n}.ubj") for n in range(len(self.targets))]
