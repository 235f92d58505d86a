"""Running a fitted estimator: over whole tower records, for its validation loss, and to check how it streams."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from einops import rearrange

from fluxnets.datasets.corpus import Corpus
from fluxnets.datasets.sites import SiteData
from fluxnets.domain.physics import keep_physical
from fluxnets.errors import UserError
from fluxnets.models.ensemble import Ensemble
from fluxnets.models.estimator import Estimator, combined_memory, name_of

SITES_AT_ONCE = 24  # a recurrent step costs no more for so many sites than for a few
_BLOCK_ROWS = 8192 * SITES_AT_ONCE  # steps times sites; each block has a fixed cost, which one site would feel
_ROUNDING = 1e-3  # standard deviations of a target by which two ways to the same prediction may differ


def predict_sites(estimator: Estimator, sites: Iterable[SiteData]) -> Iterator[tuple[SiteData, np.ndarray]]:
    """Predict whole records, within the targets' physical limits.

    Args:
        estimator: A fitted model.
        sites: Prepared with the model's `spec`.

    Yields:
        Each site with its predictions `(time, target)` in the stores' units. They begin after the spin-up, and are NaN
        where climatology stands in for a driver.
    """
    for site, predicted in predict_members(Ensemble([estimator]), sites):
        yield site, predicted[0]


def predict_members(ensemble: Ensemble, sites: Iterable[SiteData]) -> Iterator[tuple[SiteData, np.ndarray]]:
    """As `predict_sites`, for all members of an `ensemble` at once. The predictions are `(member, time, target)`."""
    for site, predicted in _predict_without_limits(ensemble, sites):
        keep_physical(predicted, ensemble.members[0].targets)
        yield site, predicted


def validation_loss(estimator: Estimator, sites: Iterable[SiteData]) -> float:
    """The mean over targets of the squared error in scaled units, on the steps of `sites` that count.

    Like the training loss, it is taken before the physical limits.
    """
    squares, counts = np.zeros((2, len(estimator.targets)))
    for observed, predicted in _observed_and_predicted(estimator, sites):
        known = ~np.isnan(observed)
        errors = np.where(known, (predicted - observed) / estimator.scaling.y_spread, 0)
        squares += np.square(errors, dtype=np.float64).sum(axis=0)
        counts += known.sum(axis=0)
    return float(np.mean(squares[counts > 0] / counts[counts > 0]))


def loss_on_all_steps(estimator: Estimator, valid: Corpus) -> float:
    """The mean of `validation_loss` over the time steps, such as hours and days, at which `valid` has targets."""
    losses = []
    for corpus in valid.by_step:
        if any(len(site.counted) for site in corpus):
            losses.append(validation_loss(estimator.daily() if corpus is valid.daily else estimator, corpus))
    return float(np.mean(losses))


def check_streaming(estimator: Estimator) -> None:
    """Raise a `UserError` if a model breaks a promise of `Estimator.stream`, on 48 made-up steps at three places.

    Such a model would score well at towers, and then give maps that depend on how the work was cut into blocks.
    """
    scaling, name = estimator.scaling, name_of(type(estimator))
    # No feature goes below its mean, so that rain and light stay positive.
    spreads = np.random.default_rng(0).random((48, 3, len(scaling.x_mean)), np.float32)
    x = scaling.x_mean + np.divide(spreads, scaling.x_gain, out=np.zeros_like(spreads), where=scaling.x_gain > 0)
    whole = estimator.stream(x.copy())[0]

    def differs(y: np.ndarray, expected: np.ndarray) -> bool:
        return not np.allclose(scaling.targets(y), scaling.targets(expected), _ROUNDING, _ROUNDING, equal_nan=True)

    if differs(estimator.stream(x[:, 1:].copy())[0], whole[:, 1:]):
        raise UserError(f"{name}: a prediction depends on the other places. The axes are (time, place, feature).")
    cut = 19
    if estimator.memory == 0 and differs(estimator.stream(x[cut:].copy())[0], whole[cut:]):
        raise UserError(f"{name} depends on other steps, but its `memory` is 0. Set `memory = None` in its class.")
    first, state = estimator.stream(x[:cut].copy())
    if differs(first, whole[:cut]) or differs(estimator.stream(x[cut:].copy(), state)[0], whole[cut:]):
        raise UserError(
            f"{name}: its predictions change with how time is cut into blocks. It must not look at later steps, and "
            "must return all that it needs of earlier ones as its state."
        )


def _observed_and_predicted(estimator: Estimator, sites: Iterable[SiteData]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Both `(row, target)` for each site. No more is predicted than the steps with a target need."""
    alone = Ensemble([estimator])
    if estimator.memory == 0:
        for site in sites:
            yield site.y[site.counted], _predict_rows(alone, site.x[site.counted])[0]
    else:
        shortened = (site.until(site.counted[-1] + 1) for site in sites if len(site.counted))
        for site, predicted in _predict_without_limits(alone, shortened):
            yield site.y[site.lead :], predicted[0]


def _predict_without_limits(ensemble: Ensemble, sites: Iterable[SiteData]) -> Iterator[tuple[SiteData, np.ndarray]]:
    remaining, memory = iter(sites), combined_memory([member.memory for member in ensemble.members])
    while group := list(islice(remaining, SITES_AT_ONCE if memory is None else 1)):
        if memory is None:
            predictions = _stream_side_by_side(ensemble, group)
        else:
            predictions = [_predict_in_segments(ensemble, group[0], memory)]
        for site, predicted in zip(group, predictions, strict=True):
            yield site, np.where(site.real[:, None], predicted, np.float32("nan"))


def _new_predictions(ensemble: Ensemble, *shape: int) -> np.ndarray:
    """Room for `(member, *shape, target)`."""
    return np.empty((len(ensemble.members), *shape, len(ensemble.members[0].targets)), np.float32)


def _predict_rows(ensemble: Ensemble, x: np.ndarray) -> np.ndarray:
    """`(member, row, target)` from `(row, feature)`, for a model without memory."""
    return ensemble.stream_unlimited(x[:, None]).y[:, :, 0] if len(x) else _new_predictions(ensemble, 0)


def _predict_in_segments(ensemble: Ensemble, site: SiteData, memory: int) -> np.ndarray:
    """With a bounded `memory`, a long record is cut into overlapping segments that are streamed side by side."""
    steps = len(site.real)
    if memory == 0:
        predicted = _new_predictions(ensemble, steps)
        predicted[:, site.real] = _predict_rows(ensemble, site.x[site.lead :][site.real])
        return predicted
    overlap = min(site.lead, memory)
    segments = SITES_AT_ONCE if memory <= min(site.lead, steps / SITES_AT_ONCE) else 1
    length = math.ceil(steps / segments)
    rows = site.lead + np.arange(-overlap, length)[:, None] + length * np.arange(segments)
    y = ensemble.stream_unlimited(site.x.take(rows, axis=0, mode="clip")).y
    return rearrange(y[:, overlap:], "member time segment target -> member (segment time) target")[:, :steps]


def _stream_side_by_side(ensemble: Ensemble, sites: Sequence[SiteData]) -> list[np.ndarray]:
    """The sites are the places of one stream. A shorter record has its last step repeated."""
    longest = max(len(site.x) for site in sites)
    y = _new_predictions(ensemble, longest, len(sites))
    state, length = None, _BLOCK_ROWS // len(sites)
    for start in range(0, longest, length):
        stop = min(start + length, longest)
        block = np.stack([site.x.take(np.arange(start, stop), axis=0, mode="clip") for site in sites], axis=1)
        y[:, start:stop], _, state = ensemble.stream_unlimited(block, state)
    return [y[:, site.lead : len(site.x), place] for place, site in enumerate(sites)]
