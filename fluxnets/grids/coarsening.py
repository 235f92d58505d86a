"""Hourly meteorology as daily or monthly means and totals."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from fluxnets import timeaxis
from fluxnets.errors import UserError
from fluxnets.grids.geometry import Grid
from fluxnets.grids.groups import Blocks, Group, chunks_for
from fluxnets.variables import describe

log = logging.getLogger(__name__)
# A download of whole months lacks the stamp that ends its last hour. A month can spare that hour; a day cannot.
_COVERAGE = 0.99
_SLAB_HOURS = 744


def coarsen(hourly: Group, step: str) -> Group:
    """`hourly` at a longer step, over the periods of which it covers at least 99%."""
    hours = hourly.intervals
    first, last = timeaxis.index_of(timeaxis.start_of(np.array([hours[0], hours[-1]]), "1h"), step)
    bounds = _bounds(first, last + 1, step)
    covered, lengths = np.diff(bounds.clip(hours.start, hours.stop)), np.diff(bounds)
    whole = covered >= _COVERAGE * lengths
    if not whole.any():
        raise UserError(f"No whole {step} step lies within {hourly}. Give a longer record, or use a shorter step.")
    for period in np.flatnonzero(covered < lengths):
        start = timeaxis.start_of(first + period, step).astype("datetime64[D]")
        fate = "made from those" if whole[period] else "left out"
        log.info("The %s step from %s has %d of its %d hours: %s", step, start, covered[period], lengths[period], fate)
    kept = first + np.flatnonzero(whole)
    return replace(
        hourly,
        read=partial(_read, hourly, step),
        chunks=chunks_for(step, hourly.grid),
        depth=_SLAB_HOURS,
        step=step,
        intervals=range(kept[0], kept[-1] + 1),
    )


def _read(hourly: Group, step: str, first: int, stop: int, grid: Grid) -> Blocks:
    out = {name: np.empty((stop - first, *grid.shape), np.float32) for name in hourly.arrays}
    at_once = int(_SLAB_HOURS // timeaxis.HOURS[step])
    for start in range(first, stop, at_once):
        bounds = _bounds(start, min(start + at_once, stop), step)
        held = bounds.clip(hourly.intervals.start, hourly.intervals.stop)
        for name, values in hourly.read(int(held[0]), int(held[-1]), grid):
            periods = zip(np.split(values, held[1:-1] - held[0]), np.diff(bounds), strict=True)
            for place, (period, length) in enumerate(periods, start - first):
                count = np.count_nonzero(~np.isnan(period), axis=0)
                mean = np.nansum(period, 0, np.float64) / np.where(count >= _COVERAGE * length, count, np.nan)
                out[name][place] = mean * length if describe(name).kind == "total" else mean
    yield from out.items()


def _bounds(first: int, stop: int, step: str) -> np.ndarray:
    return timeaxis.index_of(timeaxis.edges(first, stop, step), "1h")
