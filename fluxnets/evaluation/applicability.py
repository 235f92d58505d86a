"""The area of applicability (Meyer and Pebesma 2021), on the monthly climate of places."""

import numpy as np
from scipy.spatial.distance import cdist


def aligned(climates: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Climates `(place, month, feature)` with the south's months moved by six, so that summers meet."""
    return np.where((lat < 0)[:, None, None], np.roll(climates, 6, axis=1), climates)


def dissimilarity(towers: np.ndarray, groups: np.ndarray, places: np.ndarray, scaled: np.ndarray) -> np.ndarray:
    """For each place, the distance to its most similar tower, as a share of the limit of applicability.

    `towers` and `places` are `aligned` climates. A place is compared on the months that it has, and is NaN with none.
    The features marked `scaled` are standardised over the towers. The limit comes from each tower's distance to the
    nearest in another of the `groups`: the upper quartile plus 1.5 quartile ranges, or the largest if that is less.
    """
    spread = np.where(scaled, towers.std(axis=(0, 1)), 1)
    gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6 * np.abs(towers).max(axis=(0, 1)))
    result = np.full(len(places), np.nan)
    patterns, pattern = np.unique(np.isfinite(places).all(axis=2), axis=0, return_inverse=True)
    for number, months in enumerate(patterns):
        if months.any() and len(set(groups)) > 1:
            known, asked = ((a[:, months] * gain).reshape(len(a), -1) for a in (towers, places[pattern == number]))
            nearest = np.where(groups[:, None] == groups, np.inf, cdist(known, known)).min(axis=1)
            low, high = np.percentile(nearest, [25, 75])
            limit = min(high + 1.5 * (high - low), nearest.max())
            result[pattern == number] = cdist(asked, known).min(axis=1) / max(limit, 1e-12)
    return result
