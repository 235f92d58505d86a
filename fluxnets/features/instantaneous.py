"""The features that need no state: the drivers themselves, formulae of them, the sun, the calendar and the place."""

from collections.abc import Callable, Mapping

import numpy as np

from fluxnets import timeaxis
from fluxnets.domain import physics
from fluxnets.domain.variables import BORROWED_PFTS, IGBP, PFTS
from fluxnets.features.backends.cpu import CPU, ArrayBackend, BackendArray
from fluxnets.features.resampling import DriverSeries, Places, at_model_step, locate_periods, solar_day_means
from fluxnets.features.spec import (
    CLOCK,
    DAY_SUFFIX,
    DERIVED,
    PFT_FEATURES,
    SEASON_FEATURES,
    SUN_FEATURES,
    FeatureSpec,
    day_source,
    needs_other_steps,
    smoothed_source,
)

#: By name: a series that covers `resampling.span_needed`, or a constant `(place,)`.
Drivers = Mapping[str, DriverSeries | BackendArray]
_Columns = dict[str, BackendArray]  # features by name, each `(time, place)` or `(place,)`

_YEAR_HOURS = 365.2425 * 24
_DECEMBER = 30.5 / 365  # of a year; the seasons are quarters from 1 December
_FORMULAE: dict[str, Callable[..., BackendArray]] = {
    "RH": physics.relative_humidity,
    "QAIR": physics.specific_humidity,
    "PET": physics.makkink,
    "PAR": physics.photon_flux,
    "EF": physics.evaporative_fraction,
}


def instantaneous_features(
    spec: FeatureSpec, drivers: Drivers, places: Places, first: int, stop: int, backend: ArrayBackend = CPU
) -> BackendArray:
    """The first stage of the pipeline, for one block of time.

    Args:
        spec: The model's features.
        drivers: Each of `spec.drivers`, in the stores' units.
        places: The towers or cells.
        first: The number of the block's first step, on the places' clock.
        stop: The number of the step after its last.
        backend: Where the drivers lie and the work is done.

    Returns:
        Float32 `(time, place, feature)`, NaN in long gaps, with rain in mm/h. Normals and stateful features are zero.
    """
    columns = _time_and_place(spec, places, first, stop, backend)
    for name in (*spec.drivers, *filter(smoothed_source, spec.names)):
        driver = drivers[smoothed_source(name) or name]
        if isinstance(driver, DriverSeries):
            driver = at_model_step(spec, name, driver, places, first, stop, backend)
        columns[name] = driver
    for name in DERIVED.keys() & set(spec.names):
        columns[name] = _FORMULAE[name](*(columns[source] for source in DERIVED[name]))
    if spec.has_day_means:
        columns |= _day_means(spec, drivers, columns, places, first, stop, backend)
    in_order = [0 if needs_other_steps(name) else columns[name] for name in spec.names]
    return backend.stack_features(in_order, stop - first, len(places.lat))


def _time_and_place(spec: FeatureSpec, places: Places, first: int, stop: int, backend: ArrayBackend) -> _Columns:
    """Those of a model's features that need no driver."""
    utc_hours = timeaxis.to_hours(timeaxis.edges(first - 1, stop, spec.step)) - places.utc_offset
    columns: _Columns = {}
    if {"lat", "lon"} & set(spec.names):
        columns |= {"lat": backend.constant(places.lat), "lon": backend.constant((places.lon + 180) % 360 - 180)}
    if set(SUN_FEATURES) & set(spec.names):
        columns |= _sun(utc_hours, places, backend)
    if CLOCK in spec.names:
        columns[CLOCK] = backend.solar_hour(locate_periods(first, stop, spec.step, "1D", places))
    if spec.uses_pft:
        columns |= _plant_types(places, backend)
    if {"TIME_OF_YEAR", *SEASON_FEATURES} & set(spec.names):
        columns |= _calendar(utc_hours[1:], places, backend)
    return columns


def _sun(utc_hours: np.ndarray, places: Places, backend: ArrayBackend) -> _Columns:
    """Potential radiation and its change, for all but the first of the steps that `utc_hours` bound."""
    potential = backend.potential_radiation(utc_hours, places.lat, places.lon)
    return {"SW_IN_POT": potential[1:], "dSW_IN_POT": potential[1:] - potential[:-1]}


def _plant_types(places: Places, backend: ArrayBackend) -> _Columns:
    """1 for a place's plant functional type and 0 for the others; all NaN if its class has none."""
    pft_of_class = np.full(256, -1)
    for number, (pft, classes) in enumerate(PFTS.items()):
        borrowers = [name for name, lender in BORROWED_PFTS.items() if lender == pft]
        pft_of_class[[IGBP.index(name) for name in (*classes, *borrowers)]] = number
    pfts = pft_of_class[places.igbp]
    return {name: backend.constant(np.where(pfts < 0, np.nan, pfts == n)) for n, name in enumerate(PFT_FEATURES)}


def _calendar(utc_hours: np.ndarray, places: Places, backend: ArrayBackend) -> _Columns:
    """The share of the year gone, and the season. South of the equator both are half a year on, to mean the same."""
    middle = backend.along_time((utc_hours[:-1] + utc_hours[1:]) / 2)
    hemisphere = backend.constant(np.where(places.lat < 0, 0.5, 0))
    share = (backend.asarray(middle / _YEAR_HOURS % 1)[:, None] + hemisphere) % 1
    quarter = (share + _DECEMBER) % 1 // 0.25
    return {"TIME_OF_YEAR": share, **{name: quarter == number for number, name in enumerate(SEASON_FEATURES)}}


def _day_means(
    spec: FeatureSpec, drivers: Drivers, columns: _Columns, places: Places, first: int, stop: int, backend: ArrayBackend
) -> _Columns:
    """The features such as `TA@day`: at each step, what a daily model would get for its day."""
    days = locate_periods(first, stop, spec.step, "1D", places)
    wanted = set(filter(None, map(day_source, spec.names)))
    means = {}
    if wanted & set(SUN_FEATURES):
        # Days of UTC, so that a tower's clock does not set it apart from a cell at the same place.
        first_day, last_day = days.period_of.min(), days.period_of.max()
        utc_hours = timeaxis.to_hours(timeaxis.edges(first_day - 1, last_day + 1, "1D"))
        for name, values in _sun(utc_hours, places, backend).items():
            means[name] = backend.spread_over_steps(values, days.counted_from(first_day))
    for name in spec.drivers:
        driver = drivers[name]
        if isinstance(driver, DriverSeries) and spec.varies_within_a_day(name):
            daily = solar_day_means(name, driver, places, backend)
            means[name] = backend.spread_over_steps(daily.values, days.counted_from(daily.first))
    for name in wanted & DERIVED.keys():
        means[name] = _FORMULAE[name](*(means.get(source, columns[source]) for source in DERIVED[name]))
    return {name + DAY_SUFFIX: means[name] for name in wanted}
