"""The area of applicability (Meyer and Pebesma 2021), on the monthly climate of places."""

import numpy as np
from scipy.spatial.distance import cdist


def aligned(climates: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Climates `(place, month, feature)` with the south's months moved by six, so that summers meet."""
    return np.where((lat < 0)[:, None, None], np.roll(climates, 6, axis=1), climates)


def dissimilarity(towers: np.ndarray, groups: np.ndarray, places: np.ndarray, scaled: np.ndarray) -> np.ndarray:
    """For each place, the distance to its most similar tower, as a share of the limit of applicability; or, if that is
    more, how far the mean of any `scaled` feature lies out in the towers' range, whose ends are 1.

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
            means = (a[:, months][..., scaled & (gain > 0)].mean(axis=1) for a in (towers, places[pattern == number]))
            result[pattern == number] = np.maximum(
                cdist(asked, known).min(axis=1) / max(limit, 1e-12), _outness(*means)
            )
    return result


def _outness(towers: np.ndarray, places: np.ndarray) -> np.ndarray:
    """A distance alone passes a place just beyond the driest tower, since towers lie as far from each other.

    The range is widened by the towers' mean spacing, as its unbiased estimate is.
    """
    low, high = towers.min(axis=0), towers.max(axis=0)
    reach = (high - low) / 2 * (len(towers) + 1) / (len(towers) - 1)
    return (np.abs(places - (low + high) / 2) / np.where(reach > 0, reach, np.inf)).max(axis=1, initial=0)
