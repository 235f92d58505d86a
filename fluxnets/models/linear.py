"""Ordinary least squares, one regression per target."""

from pathlib import Path
from typing import Any

import numpy as np

from fluxnets.models.corpus import Corpus
from fluxnets.models.estimator import Estimator, Fit
from fluxnets.settings import Settings


class Linear(Estimator[Settings]):
    """The paper's `linearreg` baseline. It has no settings."""

    coefficients: np.ndarray  # (feature + 1, target) on scaled features; the last row is the intercept

    def fit(self, train: Corpus, valid: Corpus, fit: Fit) -> None:
        size = len(self.spec.names) + 1
        gram, moment = np.zeros((len(self.targets), size, size)), np.zeros((len(self.targets), size))
        for data in train:
            for number, y in enumerate(data.y.T):
                known = ~np.isnan(y)
                design = np.column_stack([self.scaling.features(data.x[known]), np.ones(known.sum())])
                gram[number] += design.T @ design
                moment[number] += design.T @ y[known]
        # One-hot columns add up to the intercept, so the system is singular up to float32 rounding.
        solutions = [np.linalg.lstsq(a, b, rcond=1e-10)[0] for a, b in zip(gram, moment, strict=True)]
        self.coefficients = np.column_stack(solutions).astype(np.float32)

    def stream(self, x: np.ndarray, state: Any = None) -> tuple[np.ndarray, Any]:
        rows = self.scaling.features(x).reshape(-1, x.shape[-1])
        return (rows @ self.coefficients[:-1] + self.coefficients[-1]).reshape(*x.shape[:2], -1), None

    def save(self, folder: Path) -> None:
        np.save(folder / "coefficients.npy", self.coefficients)

    def load(self, folder: Path) -> None:
        self.coefficients = np.load(folder / "coefficients.npy")
