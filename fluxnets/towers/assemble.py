"""One site's readings, from however many files, into one record on the store's step."""

from collections import Counter, defaultdict
from functools import reduce

import numpy as np

from fluxnets import timeaxis
from fluxnets.errors import UserError, listing
from fluxnets.timeaxis import HOURS, Step
from fluxnets.towers import checks, resample
from fluxnets.towers.record import Reading, Record, Series
from fluxnets.variables import REANALYSIS_SUFFIX, VARIABLES, describe


def assemble(readings: list[Reading], step: Step) -> Record | None:
    """The site's record; None if the readings hold only covariates."""
    towers = _tower_readings(readings, step)
    if not towers:
        return None
    spans = [resample.covering(reading.first, reading.stop, reading.step, step) for reading in towers]
    first, stop = min(span[0] for span in spans), max(span[1] for span in spans)
    notes = list(dict.fromkeys(note for reading in readings for note in reading.notes))

    offers: dict[str, list[tuple[str, Series]]] = defaultdict(list)
    outliers: Counter[str] = Counter()
    for reading in sorted(readings, key=lambda reading: (HOURS[reading.step], not _has_flux(reading))):
        for name, series in reading.series.items():
            if describe(name).kind == "flux" and HOURS[series.step] > HOURS[step]:
                continue
            lead = timeaxis.steps_per_year(step) + 1 if name.endswith(REANALYSIS_SUFFIX) else 0  # for spin-up
            low, high = resample.covering(first - lead, stop, step, series.step)
            low, high = max(low, series.first), min(high, series.stop)
            if low < high and not np.isnan((series := series.between(low, high)).values).all():
                series, count = checks.flag_out_of_range(series, name)
                outliers[name] += count
                offers[name].append((reading.file, series))

    merged = {}
    for name, offered in offers.items():
        series = _merge(name, offered, step)
        start = series.first if name.endswith(REANALYSIS_SUFFIX) else max(first, series.first)
        series = series.between(start, min(stop, series.stop))
        if not np.isnan(series.values).all():
            merged[name] = series
    if not merged:
        raise UserError(f"{towers[0].file} covers too little of any {step} step. Choose a finer --step.")
    if +outliers:
        notes.append(f"out of range: {listing(f'{name} ({count})' for name, count in (+outliers).items())}")
    if unused := [reading.file for reading in readings if _has_flux(reading) and HOURS[reading.step] > HOURS[step]]:
        notes.append(f"fluxes coarser than {step} not used: {listing(unused)}")
    return Record(first, stop, merged, notes + checks.remarks(merged))


def _has_flux(reading: Reading) -> bool:
    return any(describe(name).kind == "flux" for name in reading.series)


def _tower_readings(readings: list[Reading], step: Step) -> list[Reading]:
    """The readings that set the extent of the record: those with fluxes or, failing that, with weather."""
    with_flux = [reading for reading in readings if _has_flux(reading)]
    with_weather = [r for r in readings if any(n in VARIABLES and VARIABLES[n].kind == "weather" for n in r.series)]
    fine = [reading for reading in with_flux or with_weather if HOURS[reading.step] <= HOURS[step]]
    if with_flux and not fine:
        finest = min(with_flux, key=lambda reading: HOURS[reading.step])
        raise UserError(
            f"{finest.file} has steps of {finest.step}, coarser than the {step} asked for. "
            f"Use --step {finest.step}, or give a finer table."
        )
    return fine


def _merge(name: str, offered: list[tuple[str, Series]], step: Step) -> Series:
    """One series from several, finest first. A later one fills gaps only if it is as finely resolved in the store."""
    by_step: dict[Step, Series] = {}
    for file, series in offered:
        if earlier := by_step.get(series.step):
            if describe(name).kind == "flux" and _contradicts(earlier, series):
                others = listing(other for other, one in offered if one is not series and one.step == series.step)
                raise UserError(f"{file} and {others} give different {name} for the same times. Keep one release.")
            series = earlier.filled_from(series)
        by_step[series.step] = series
    stepped = [resample.to_step(series, name, step) for series in by_step.values()]
    return reduce(Series.filled_from, (series for series in stepped if series.resolution == stepped[0].resolution))


def _contradicts(one: Series, other: Series) -> bool:
    difference = np.abs(one.values - other.between(one.first, one.stop).values)
    return bool((difference > 1e-4 * np.abs(one.values)).any())
