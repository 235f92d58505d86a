"""One site's observed and predicted series, aggregated to each time scale under one mask."""

from typing import NamedTuple

import numpy as np

from fluxnets import timeaxis
from fluxnets.evaluation.metrics import ROUNDING

_PERIOD_NAMES = {"1D": "daily", "8D": "8-day", "16D": "16-day", "1MS": "monthly"}
SCALES = ("hourly", *_PERIOD_NAMES.values(), "seasonal", "anomalies", "interannual", "spatial")
SEASONAL_YEARS = 2
INTERANNUAL_YEARS = 3
YEAR_SHARE = 0.5


class _Groups(NamedTuple):
    keys: np.ndarray  # (group,), ascending
    means: np.ndarray  # (2, group): observed and predicted
    counts: np.ndarray  # (group,)

    def where(self, keep: np.ndarray) -> "_Groups":
        return _Groups(self.keys[keep], self.means[:, keep], self.counts[keep])


def name_of_step(step: str) -> str:
    """A time step in words, such as hourly or 8-day."""
    return {"30min": "half-hourly", "1h": "hourly", **_PERIOD_NAMES}[step]


def at_scales(
    first: int, observed: np.ndarray, predicted: np.ndarray, step: str, *, day_share: float = 0.5
) -> dict[str, np.ndarray]:
    """For each scale that `step` resolves, finest first, the `(2, n)` observed and predicted values to compare.

    `observed` and `predicted` are `(time,)` from the interval numbered `first`; a step counts where both are finite.
    A day needs `day_share` of its steps. "spatial" holds the site's mean, to be compared across sites.
    """
    if np.ndim(observed) != 1 or np.shape(observed) != np.shape(predicted):
        raise ValueError(f"Need two series of one length, not shapes {np.shape(observed)} and {np.shape(predicted)}.")
    if not 0 <= day_share <= 1:
        raise ValueError(f"day_share is a share from 0 to 1, not {day_share}.")
    step = timeaxis.as_step(step)
    index, steps = _valid(first, observed, predicted)
    pairs = steps

    scales = {}
    if timeaxis.is_subdaily(step):
        per_hour = round(1 / timeaxis.HOURS[step])
        scales["hourly"] = pairs if per_hour == 1 else _group(index // per_hour, pairs).means
        index, pairs = _days(index, pairs, step, day_share)
        step = "1D"
    scales[_PERIOD_NAMES[step]] = pairs

    years = timeaxis.start_of(index, step).astype("datetime64[Y]")
    scales["seasonal"], scales["anomalies"] = _split_season(index - timeaxis.index_of(years, step), pairs)
    annual = _annual_means(index, years, pairs, step)
    enough = annual.shape[1] >= INTERANNUAL_YEARS
    scales["interannual"] = _departures(annual, annual.mean(axis=1, keepdims=True)) if enough else annual[:, :0]
    # Whole years weigh the seasons evenly, but a site without one is better placed roughly than left out.
    best = next((values for values in (annual, pairs) if values.size), steps)
    scales["spatial"] = best.mean(axis=1, keepdims=True) if best.size else best
    return scales


def at_periods(
    first: int, observed: np.ndarray, predicted: np.ndarray, step: str, day_share: float
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """At `step` and each longer step that it nests in: the intervals' numbers, and the `(2, n)` values to compare.

    A day needs `day_share` of its steps, and a longer period half its days.
    """
    index, pairs = _valid(first, observed, predicted)
    found = {name_of_step(step): (index, pairs)}
    if timeaxis.is_subdaily(step):
        found["daily"] = index, pairs = _days(index, pairs, step, day_share)
    for longer in ("8D", "16D", "1MS") if "daily" in found else ():
        periods = _group(timeaxis.index_of(timeaxis.start_of(index, "1D"), longer), pairs)
        start, end = (timeaxis.index_of(timeaxis.start_of(periods.keys + later, longer), "1D") for later in (0, 1))
        found[_PERIOD_NAMES[longer]] = periods.where(2 * periods.counts >= end - start)[:2]
    return found


def _valid(first: int, observed: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    valid = np.flatnonzero(np.isfinite(observed) & np.isfinite(predicted))
    return first + valid, np.array([np.take(observed, valid), np.take(predicted, valid)], dtype=np.float64)


def _days(index: np.ndarray, pairs: np.ndarray, step: str, share: float) -> tuple[np.ndarray, np.ndarray]:
    days = _group(index // timeaxis.steps_per_day(step), pairs)
    return days.where(days.counts / timeaxis.steps_per_day(step) >= share)[:2]


def _group(keys: np.ndarray, pairs: np.ndarray, weights: np.ndarray | None = None) -> _Groups:
    """The means of `(2, n)` pairs that share an integer key, and each group's count or total weight."""
    lowest = keys.min() if len(keys) else 0
    bins = keys - lowest
    counts = np.bincount(bins, weights)
    sums = np.array([np.bincount(bins, row if weights is None else row * weights) for row in pairs])
    used = np.flatnonzero(counts)
    return _Groups(used + lowest, sums[:, used] / counts[used], counts[used])


def _split_season(period_of_year: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean seasonal cycle, and each series' departures from its own cycle."""
    cycle = _group(period_of_year, pairs)
    cycle = cycle.where(cycle.counts >= SEASONAL_YEARS)
    known = np.isin(period_of_year, cycle.keys)
    usual = cycle.means[:, np.searchsorted(cycle.keys, period_of_year[known])]
    return cycle.means, _departures(pairs[:, known], usual)


def _annual_means(index: np.ndarray, years: np.ndarray, pairs: np.ndarray, step: str) -> np.ndarray:
    """`(2, year)` for calendar years with enough valid days; each period weighs as many days as it has."""
    days = (timeaxis.start_of(index + 1, step) - timeaxis.start_of(index, step)) / np.timedelta64(1, "D")
    annual = _group(years.astype(np.int64), pairs, days)
    start, end = (timeaxis.index_of((annual.keys + later).astype("datetime64[Y]"), "1D") for later in (0, 1))
    return annual.where(annual.counts >= YEAR_SHARE * (end - start)).means


def _departures(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """`values - usual`, with rounding errors zeroed so that they are not scored as variability."""
    difference = values - usual
    return np.where(np.abs(difference) > ROUNDING * np.abs(values), difference, 0)
