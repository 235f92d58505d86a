"""A driver brought from its own time step to the model's: short gaps filled, smoothed, then averaged or repeated.

A day is always the local solar day, which means the same at a tower and on a grid in UTC.
"""

import math
from typing import NamedTuple

import numpy as np

from fluxnets import timeaxis
from fluxnets.domain.variables import SATELLITE_GAP_DAYS, SATELLITE_HOLD_DAYS, describe
from fluxnets.features.backends.cpu import CPU, ArrayBackend, BackendArray, PeriodLookup
from fluxnets.features.spec import FeatureSpec, smoothed_source
from fluxnets.timeaxis import HOURS, Step

#: Hours added to solar time, so that a step centred on midnight, as at 7.5°E, starts the new day even in float32.
MIDNIGHT_MARGIN = 2e-5
_SHORT_GAP_HOURS = 3  # longer than this, a straight line misses the daily cycle
_SHORT_GAP_DAYS = 3
_SMOOTHING_DAYS = 40  # on each side: ten MODIS composites span 80 days
_COVERAGE_FOR_A_STEP = 0.8  # the share of a period that must be known for its mean to be a step of the model
_COVERAGE_TO_SPREAD = 0.4  # and for its mean to be repeated over finer steps


class Places(NamedTuple):
    """Towers or grid cells. Each array is `(place,)`."""

    lat: np.ndarray  # degrees north
    lon: np.ndarray  # degrees east
    igbp: np.ndarray  # positions in `variables.IGBP`
    utc_offset: float = 0.0  # the hours by which their shared clock leads UTC


class DriverSeries(NamedTuple):
    """A driver at its own time step."""

    values: BackendArray  # (time, place), float32, in the stores' units
    first: int  # the number of the first interval, as `timeaxis.index_of` counts
    step: Step
    has_gaps: bool = True  # false if each place is known to have all its values or none, which spares a search


def span_needed(spec: FeatureSpec, name: str, driver_step: Step, first: int, stop: int) -> tuple[int, int]:
    """Which intervals of a driver must be read for a block of features.

    Args:
        spec: The model's features.
        name: The driver.
        driver_step: The step at which the driver is stored.
        first: The number of the block's first step, at the model's step.
        stop: The number of the step after its last.

    Returns:
        The number of the driver's first interval that matters, and of the one after the last.
    """
    start, end = timeaxis.start_of(np.array([first, stop]), spec.step)
    learnt_step = spec.resolutions.get(name, spec.step)
    if spec.has_day_means or not driver_step == learnt_step == spec.step:
        whole_periods = np.timedelta64(math.ceil(HOURS[learnt_step] / 24) + 1, "D")  # a day more for solar time
        start, end = start - whole_periods, end + whole_periods
    low, high = timeaxis.index_of(np.array([start, end]), driver_step)
    margin = longest_short_gap(name, driver_step)
    if name in map(smoothed_source, spec.names):
        margin += _smoothing_steps(driver_step)
    return int(low) - margin, int(high) + margin + 1


def at_model_step(
    spec: FeatureSpec, feature: str, driver: DriverSeries, places: Places, first: int, stop: int, backend: ArrayBackend
) -> BackendArray:
    """A driver as the model learnt it. If that was from daily rain, each hour gets its day's mean.

    Args:
        spec: The model's features.
        feature: The driver's name, or that of its smoothed form.
        driver: Its values over `span_needed`.
        places: Where they are.
        first: The number of the first step wanted.
        stop: The number of the step after the last.
        backend: Where `driver.values` lie.

    Returns:
        `(time, place)`, NaN in long gaps. An amount, such as rain, has become a rate per hour.
    """
    name = smoothed_source(feature) or feature
    values, start, step = _as_rate(name, driver, backend), driver.first, driver.step
    if feature != name:
        values = _savitzky_golay(values, step, backend)
    learnt_step = spec.resolutions.get(name, spec.step)
    if timeaxis.is_subdaily(learnt_step):
        learnt_step = spec.step
    if HOURS[step] < HOURS[learnt_step]:
        periods = locate_periods(start, start + len(values), step, learnt_step, places)
        start, step = int(periods.period_of.min()), learnt_step
        coverage = _COVERAGE_FOR_A_STEP if learnt_step == spec.step else _COVERAGE_TO_SPREAD
        values = backend.period_means(values, periods.counted_from(start), coverage)
    if step == spec.step:
        return values[first - start : stop - start]
    periods = locate_periods(first, stop, spec.step, step, places)
    return backend.spread_over_steps(values, periods.counted_from(start))


def solar_day_means(name: str, driver: DriverSeries, places: Places, backend: ArrayBackend) -> DriverSeries:
    """The means of the sub-daily `driver` called `name` over each solar day at `places`. Amounts become rates per hour.

    Part of a day is a poor guide to the whole, so such a day takes its neighbours' mean where there is one.
    """
    values = _as_rate(name, driver, backend)
    days = locate_periods(driver.first, driver.first + len(values), driver.step, "1D", places)
    first_day = int(days.period_of.min())
    means = backend.period_means(values, days.counted_from(first_day), _COVERAGE_FOR_A_STEP)
    means = backend.interpolate_gaps(means, longest=1, hold=1)
    partial_means = backend.period_means(values, days.counted_from(first_day), least_coverage=0)
    return DriverSeries(backend.first_known(means, partial_means), first_day, "1D")


def locate_periods(first: int, stop: int, fine: Step, coarse: Step, places: Places) -> PeriodLookup:
    """Which interval of the step `coarse` holds each of the `fine` steps `first` to `stop - 1`, at `places`."""
    unit_hours = min(HOURS[coarse], 24)
    shift = np.zeros(len(places.lon))
    if timeaxis.is_subdaily(fine) and not timeaxis.is_subdaily(coarse):
        hours_to_solar_time = (places.lon / 15 - places.utc_offset + 12) % 24 - 12
        shift = (hours_to_solar_time + MIDNIGHT_MARGIN) / unit_hours
    bounds = timeaxis.to_hours(timeaxis.edges(first, stop, fine))
    middle = (bounds[:-1] + bounds[1:]) / 2 / unit_hours
    origin = math.floor(middle[0] + shift.min())
    units = np.arange(origin, math.floor(middle[-1] + shift.max()) + 2)
    unit_starts = (units * int(unit_hours * 3600)).astype("datetime64[s]")
    return PeriodLookup(middle - origin, shift, timeaxis.index_of(unit_starts, coarse))


def longest_short_gap(name: str, step: str) -> int:
    """The longest gap in the driver `name` that is interpolated, as a number of steps of length `step`."""
    if describe(name).kind == "satellite":
        hours = SATELLITE_GAP_DAYS * 24
    else:
        hours = _SHORT_GAP_HOURS if timeaxis.is_subdaily(step) else _SHORT_GAP_DAYS * 24
    return math.floor(hours / HOURS[step])


def interpolate_short_gaps(values: BackendArray, name: str, step: str, backend: ArrayBackend = CPU) -> BackendArray:
    """The `values` `(time, place)` of the driver `name`, given at `step`, with straight lines through short gaps.

    A satellite's value also holds for some days into a long gap. A step's result depends only on the values within
    `longest_short_gap` steps of it.
    """
    hold = math.floor(SATELLITE_HOLD_DAYS * 24 / HOURS[step]) if describe(name).kind == "satellite" else 0
    return backend.interpolate_gaps(values, longest_short_gap(name, step), hold)


def _as_rate(name: str, driver: DriverSeries, backend: ArrayBackend) -> BackendArray:
    """A driver's values, with amounts per hour and short gaps interpolated."""
    values = driver.values
    if describe(name).kind == "total":
        bounds = timeaxis.to_hours(timeaxis.edges(driver.first, driver.first + len(values), driver.step))
        values = values / backend.asarray(backend.along_time(np.diff(bounds)))[:, None]
    return interpolate_short_gaps(values, name, driver.step, backend) if driver.has_gaps else values


def _smoothing_steps(step: str) -> int:
    """The steps on each side that affect a smoothed value."""
    return round(_SMOOTHING_DAYS * 24 / HOURS[step])


def _savitzky_golay(values: BackendArray, step: str, backend: ArrayBackend) -> BackendArray:
    """Each of `values` `(time, place)` from a parabola through its window; unchanged where the window has a gap."""
    half, stride = _smoothing_steps(step), timeaxis.steps_per_day(step)
    length = len(values) - 2 * half
    if length <= 0:
        return values
    offsets = np.arange(-half, half + 1, stride) / half
    weights = np.linalg.pinv(np.vander(offsets, 3))[-1].tolist()  # they give the parabola's value at the centre
    fitted: BackendArray = sum(weight * values[tap * stride :][:length] for tap, weight in enumerate(weights))
    smoothed = values + 0  # a copy, of arrays and tensors alike
    smoothed[half:-half] = backend.first_known(fitted, values[half:-half])
    return smoothed
