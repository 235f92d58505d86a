"""Streaming estimators over whole tower records."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from fluxnets.models.estimator import Estimator
from fluxnets.models.sites import SiteData

SITES_ABREAST = 24  # a recurrent step costs no more for so many sites than for a few
_BLOCK = 8192


def predict_sites(estimator: Estimator, sites: Iterable[SiteData]) -> Iterator[tuple[SiteData, np.ndarray]]:
    """Each site with its predictions `(time, target)`: after the spin-up, and NaN where a driver is climatological."""
    queue = iter(sites)
    for data in queue if estimator.memory == 0 else ():
        predicted = np.full((len(data.real), len(estimator.targets)), np.nan, np.float32)
        predicted[data.real] = _predict_rows(estimator, data.x[data.lead :][data.real])
        yield data, predicted
    while group := list(islice(queue, SITES_ABREAST if estimator.memory is None else 1)):
        for data, predicted in zip(group, _stream_abreast(estimator, group), strict=True):
            yield data, np.where(data.real[:, None], predicted, np.float32("nan"))


def validation_loss(estimator: Estimator, sites: Iterable[SiteData]) -> float:
    """The mean over targets of the squared error in scaled units, on the steps that count."""
    pairs: Iterable[tuple[np.ndarray, np.ndarray]]
    if estimator.memory == 0:
        chosen = ((data, data.counted) for data in sites)
        pairs = ((data.y[rows], _predict_rows(estimator, data.x[rows])) for data, rows in chosen)
    else:
        cut = (data.until(data.counted[-1] + 1) for data in sites if len(data.counted))
        pairs = ((data.y[data.lead :], predicted) for data, predicted in predict_sites(estimator, cut))
    squares, counts = np.zeros((2, len(estimator.targets)))
    for observed, predicted in pairs:
        known = ~np.isnan(observed)
        errors = np.where(known, (predicted - observed) / estimator.scaling.y_spread, 0)
        squares += np.square(errors, dtype=np.float64).sum(axis=0)
        counts += known.sum(axis=0)
    return float(np.mean(squares[counts > 0] / counts[counts > 0]))


def _predict_rows(estimator: Estimator, x: np.ndarray) -> np.ndarray:
    return estimator.stream(x[:, None])[0][:, 0] if len(x) else np.empty((0, len(estimator.targets)), np.float32)


def _stream_abreast(estimator: Estimator, group: Sequence[SiteData]) -> list[np.ndarray]:
    lead = group[0].lead if estimator.memory is None else min(group[0].lead, estimator.memory)
    inputs = [data.x[data.lead - lead :] for data in group]
    longest = max(len(x) for x in inputs)
    out = np.empty((longest, len(group), len(estimator.targets)), np.float32)
    state = None
    for start in range(0, longest, _BLOCK):
        block = np.empty((min(_BLOCK, longest - start), len(group), inputs[0].shape[1]), np.float32)
        for number, x in enumerate(inputs):
            part = x[start : start + _BLOCK]
            block[: len(part), number], block[len(part) :, number] = part, x[-1]
        out[start : start + _BLOCK], state = estimator.stream(block, state)
    return [out[lead : len(x), number] for number, x in enumerate(inputs)]
