"""The area of applicability (Meyer and Pebesma 2021), on the monthly climate of places."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

_NO_TOWER = 10.0  # the dissimilarity of a class that no tower has: far outside, but fit to be averaged and drawn


class Comparison(NamedTuple):
    """For each place, dissimilarities that are 1 at the limit of applicability and NaN where unknown."""

    climate: np.ndarray  # from all towers
    feature: np.ndarray  # the number of the feature that does most to make it so
    within_class: np.ndarray  # from the towers of the place's class; 0 if no classes were given


def aligned(climates: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Climates `(place, month, feature)` with the south's months moved by six, so that summers meet."""
    return np.where((lat < 0)[:, None, None], np.roll(climates, 6, axis=1), climates)


def dissimilarity(towers: np.ndarray, groups: np.ndarray, places: np.ndarray, scaled: np.ndarray) -> np.ndarray:
    """The dissimilarity of each place's climate from the towers', as `compare` gives it."""
    return compare(towers, groups, places, scaled).climate


def compare(
    towers: np.ndarray,
    groups: np.ndarray,
    places: np.ndarray,
    scaled: np.ndarray,
    same_class: np.ndarray | None = None,
) -> Comparison:
    """Set the climates of `places` against those of `towers`, both `(place, month, feature)`.

    The dissimilarity is the distance to the most similar tower, as a share of the limit of applicability; or, if that
    is more, how far the mean of any `scaled` feature lies out in the towers' range, whose ends are 1. The features
    marked `scaled` are standardised over the towers. The limit comes from each tower's distance to the nearest in
    another of the `groups`. `same_class` `(place, tower)` says which towers are of each place's class.

    Every tower also stands for its climate half a year on, so hemispheres need no telling apart and nothing jumps at
    the equator. A place is compared on the months that it has, and is NaN with none.
    """
    count = len(places)
    found = Comparison(np.full(count, np.nan), np.zeros(count, int), np.full(count, np.nan))
    if len(set(groups)) < 2:
        return found
    spread = np.where(scaled, towers.std(axis=(0, 1)), 1)
    varies = spread > 1e-6 * np.abs(towers).max(axis=(0, 1))
    gain = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
    both_ways = np.concatenate([towers, np.roll(towers, 6, axis=1)]) * gain
    has_month = np.isfinite(places).all(axis=2)
    patterns = has_month @ 2 ** np.arange(has_month.shape[1])  # one number for each set of months
    for pattern in np.unique(patterns[patterns > 0]):
        chosen = np.flatnonzero(patterns == pattern)
        months = has_month[chosen[0]]
        known, asked = both_ways[:, months], places[chosen][:, months] * gain
        limit, ranking = _limit(known, groups), _ranking(known, asked)
        squares = _squares_by_feature(asked, known[ranking.argmin(axis=1)])
        distance = np.sqrt(squares.sum(axis=1)) / limit
        outness = _outness(known.mean(axis=1), asked.mean(axis=1), len(towers))
        outness[:, ~scaled] = 0
        found.climate[chosen] = np.maximum(distance, outness.max(axis=1))
        found.feature[chosen] = np.where(outness.max(axis=1) > distance, outness.argmax(axis=1), squares.argmax(axis=1))
        if same_class is None:
            found.within_class[chosen] = 0
            continue
        peers = np.tile(same_class[chosen], 2)
        squares = _squares_by_feature(asked, known[np.where(peers, ranking, np.inf).argmin(axis=1)])
        found.within_class[chosen] = np.sqrt(squares.sum(axis=1)) / limit
    if same_class is not None:
        found.within_class[~same_class.any(axis=1)] = _NO_TOWER
    return found


def _limit(both_ways: np.ndarray, groups: np.ndarray) -> float:
    """The upper quartile plus 1.5 quartile ranges of the towers' distances to another group; at most the largest."""
    rows = both_ways.reshape(len(both_ways), -1)
    distances = cdist(rows[: len(groups)], rows)
    distances[groups[:, None] == np.tile(groups, 2)] = np.inf
    nearest = distances.min(axis=1)
    low, high = np.percentile(nearest, [25, 75])
    return max(min(high + 1.5 * (high - low), nearest.max()), 1e-12)


def _ranking(towers: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`(place, tower)`: the squared distances, less a constant for each place, which one matrix product gives."""
    towers, places = towers.reshape(len(towers), -1), places.reshape(len(places), -1)
    ranking = places @ (-2 * towers.T)
    ranking += np.square(towers).sum(axis=1)
    return ranking


def _squares_by_feature(places: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    difference = places - nearest
    return np.einsum("pmf,pmf->pf", difference, difference)


def _outness(towers: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """`(place, feature)`. A distance alone passes a place just beyond the driest tower, since towers lie as far apart.

    The range of the `count` towers is widened by their mean spacing, as its unbiased estimate is.
    """
    low, high = towers.min(axis=0), towers.max(axis=0)
    reach = (high - low) / 2 * (count + 1) / (count - 1)
    return np.abs(places - (low + high) / 2) / np.where(reach > 1e-9, reach, np.inf)
