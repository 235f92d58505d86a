"""How well one series matches another."""

import math
from typing import Any, NamedTuple

import numpy as np

ROUNDING = 1e-12  # a difference below this share of a value is an artefact of float64 sums
ABOUT_ZERO = 0.01  # a mean within this many standard deviations of zero is no base for a ratio


class Metrics(NamedTuple):
    """Each is NaN where it is undefined. `rmse` and `bias` are in the unit of the series."""

    nse: float
    """Nash–Sutcliffe efficiency: 1 is perfect, 0 is as good as the observed mean."""
    rmse: float
    bias: float
    """Predicted minus observed."""
    r: float
    """Pearson's correlation."""
    kge: float
    """Kling–Gupta efficiency (Gupta et al. 2009): 1 is perfect. Undefined where the observed mean is about zero."""


def compare(observed: np.ndarray, predicted: np.ndarray) -> Metrics:
    """The metrics of two `(n,)` series of finite values."""
    if len(observed) == 0:
        return Metrics(nse=math.nan, rmse=math.nan, bias=math.nan, r=math.nan, kge=math.nan)
    observed, predicted = np.asarray(observed, np.float64), np.asarray(predicted, np.float64)
    error = predicted - observed
    mse = _mean_product(error, error)
    observed_departures, observed_variance = _centre(observed)
    predicted_departures, predicted_variance = _centre(predicted)
    observed_sd, predicted_sd = math.sqrt(observed_variance), math.sqrt(predicted_variance)
    covariance = _mean_product(observed_departures, predicted_departures)
    r = float(np.clip(covariance / (observed_sd * predicted_sd), -1, 1))

    observed_mean = observed.mean()
    if abs(observed_mean) > ABOUT_ZERO * observed_sd:
        kge = kling_gupta(r, predicted_sd / observed_sd, float(predicted.mean() / observed_mean))
    else:
        kge = math.nan
    return Metrics(nse=1 - mse / observed_variance, rmse=math.sqrt(mse), bias=float(error.mean()), r=r, kge=kge)


def kling_gupta(r: Any, sd_ratio: Any, mean_ratio: Any) -> Any:
    """KGE from the correlation and the two ratios, predicted over observed. Each is a number, or an array of them."""
    return 1 - ((r - 1) ** 2 + (sd_ratio - 1) ** 2 + (mean_ratio - 1) ** 2) ** 0.5


def _centre(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Departures from the mean, and their variance: NaN for a constant series, so that no ratio divides by zero."""
    mean = values.mean()
    departures = values - mean
    variance = _mean_product(departures, departures)
    return departures, variance if variance > (ROUNDING * mean) ** 2 else math.nan


def _mean_product(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i", a, b)) / len(a)  # not BLAS, whose threads stall on a busy machine
