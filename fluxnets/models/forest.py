"""A random forest for each target, grown by XGBoost's histogram method."""

from typing import ClassVar

import numpy as np
import xgboost
from pydantic import Field, PositiveInt

from fluxnets.models.boosting import Trees
from fluxnets.models.corpus import Corpus
from fluxnets.models.estimator import Fit
from fluxnets.settings import Settings


class ForestSettings(Settings):
    trees: PositiveInt = 60
    """How many are averaged."""
    depth: PositiveInt = 14
    """The deepest a tree may grow."""
    leaf_rows: PositiveInt = 10
    """The fewest rows in a leaf."""
    row_share: float = Field(0.632, gt=0, le=1)
    """The share of rows that each tree sees; a bootstrap sample holds 63.2% of them."""
    column_share: float = Field(0.4, gt=0, le=1)
    """The share of features considered at each split."""
    threads: PositiveInt = 1
    """CPU threads for each fit."""
    max_rows: PositiveInt = 100_000
    """Beyond this many valid steps, a random sample is used."""


class Forest(Trees[ForestSettings]):
    settings_class = ForestSettings
    stops_early = False
    search_space: ClassVar = {"depth": (10, 14, 18), "leaf_rows": (5, 10, 50), "column_share": (0.33, 0.5, 1)}

    def fit(self, train: Corpus, valid: Corpus, fit: Fit) -> None:
        own = self.settings
        parameters = {
            "num_parallel_tree": own.trees,
            "max_depth": own.depth,
            "min_child_weight": own.leaf_rows,
            "subsample": own.row_share,
            "colsample_bynode": own.column_share,
            "eta": 1,
            "lambda": 0,
            "seed": fit.seed,
            "nthread": own.threads,
        }
        x, y = train.rows(own.max_rows, np.random.default_rng(fit.seed))
        self.boosters = []
        for column in self.scaling.targets(y).T:
            known = ~np.isnan(column)
            rows = xgboost.QuantileDMatrix(x[known], column[known], nthread=own.threads)
            self.boosters.append(xgboost.train(parameters, rows, 1))
