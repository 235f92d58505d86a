"""PLUMBER2's seven metrics and its two normalised metric values (Abramowitz et al. 2024). Lower is always better."""

import math

import numpy as np
from scipy.ndimage import gaussian_filter1d

from fluxnets.evaluation.metrics import compare

METRICS = ("bias", "nme", "sd", "correlation", "p5", "p95", "overlap")
_BINS = 2048


def metrics(observed: np.ndarray, modelled: np.ndarray) -> dict[str, float]:
    """Of two `(n,)` series of finite values; NaN where undefined."""
    o, m = np.asarray(observed, np.float64), np.asarray(modelled, np.float64)
    if len(o) < 2 or o.min() == o.max():
        return dict.fromkeys(METRICS, math.nan)
    quantiles = [np.percentile(values, [5, 25, 75, 95]) for values in (o, m)]
    p5, _, _, p95 = np.abs(quantiles[1] - quantiles[0])
    span = (min(o.min(), m.min()), max(o.max(), m.max()))
    densities = [
        _density(values, high - low, span) for values, (_, low, high, _) in zip((o, m), quantiles, strict=True)
    ]
    return {
        "bias": abs(m.mean() - o.mean()),
        "nme": np.abs(m - o).sum() / np.abs(o - o.mean()).sum(),
        "sd": abs(1 - m.std() / o.std()),
        "correlation": 1 - compare(o, m).r,
        "p5": p5,
        "p95": p95,
        "overlap": max(1 - np.minimum(*densities).sum(), 0),
    }


def independent_nmv(values: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Where `values` `(...)` lie between the best (0) and worst (1) of the `references` `(reference, ...)`."""
    low, high = references.min(axis=0), references.max(axis=0)
    return (values - low) / np.where(high > low, high - low, np.nan)


def dependent_nmv(values: np.ndarray, references: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Likewise, in the range of the references and the `model` together."""
    return independent_nmv(values, np.concatenate([references, model[None]]))


def _density(values: np.ndarray, quartile_range: float, span: tuple[float, float]) -> np.ndarray:
    """The share in each bin under a Gaussian kernel with Silverman's bandwidth, as in R. The ends reflect."""
    bandwidth = 0.9 * (min(values.std(), quartile_range / 1.34) or values.std()) * len(values) ** -0.2
    shares = np.histogram(values, _BINS, span)[0] / len(values)
    return gaussian_filter1d(shares, max(bandwidth * _BINS / (span[1] - span[0]), 0.1))
