"""How well one series matches another."""

import math
from typing import NamedTuple

import numpy as np

ROUNDING = 1e-12  # a difference below this share of a value is an artefact of float64 sums


class Metrics(NamedTuple):
    """Each is NaN where it is undefined. `rmse` and `bias` are in the unit of the series."""

    nse: float
    """Nash–Sutcliffe efficiency: 1 is perfect, 0 is as good as the observed mean."""
    rmse: float
    bias: float
    """Predicted minus observed."""
    r: float
    """Pearson's correlation."""


def compare(observed: np.ndarray, predicted: np.ndarray) -> Metrics:
    """The metrics of two `(n,)` series of finite values."""
    if len(observed) == 0:
        return Metrics(math.nan, math.nan, math.nan, math.nan)
    observed, predicted = np.asarray(observed, np.float64), np.asarray(predicted, np.float64)
    error = predicted - observed
    mse = _mean_product(error, error)
    (x, x_variance), (y, y_variance) = _centre(observed), _centre(predicted)
    r = _mean_product(x, y) / (math.sqrt(x_variance) * math.sqrt(y_variance))
    return Metrics(1 - mse / x_variance, math.sqrt(mse), float(error.mean()), float(np.clip(r, -1, 1)))


def _centre(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Departures from the mean, and their variance: NaN for a constant series, so that no ratio divides by zero."""
    mean = values.mean()
    departures = values - mean
    variance = _mean_product(departures, departures)
    return departures, variance if variance > (ROUNDING * mean) ** 2 else math.nan


def _mean_product(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i", a, b)) / len(a)  # not BLAS, whose threads stall on a busy machine
