"""Hourly meteorology as daily or monthly means and totals."""

import logging
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from fluxnets import timeaxis
from fluxnets.errors import UserError
from fluxnets.grids.geometry import Grid
from fluxnets.grids.groups import Blocks, Group, chunks_for, cuts
from fluxnets.variables import describe

log = logging.getLogger(__name__)
# A download of whole months lacks the stamp that ends its last hour. A month can spare that hour; a day cannot.
_COVERAGE = 0.99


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
        grain=1,
        source_steps=timeaxis.HOURS[step],
        step=step,
        intervals=range(kept[0], kept[-1] + 1),
    )


def _read(hourly: Group, step: str, first: int, stop: int, grid: Grid) -> Blocks:
    bounds, shape = _bounds(first, stop, step), (stop - first, *grid.shape)
    sums = {name: np.zeros(shape, np.float32) for name in hourly.arrays}
    counts = {name: np.zeros(shape, np.uint16) for name in hourly.arrays}
    hours = range(max(bounds[0], hourly.intervals.start), min(bounds[-1], hourly.intervals.stop))
    depth, band = hourly.block(len(hours), grid)
    for slab, strip in product(cuts(len(hours), depth), cuts(grid.shape[0], band)):
        start, end = hours[slab].start, hours[slab].stop
        edges = bounds.clip(start, end) - start
        for name, values in hourly.read(start, end, grid[strip, :]):
            for place in np.flatnonzero(np.diff(edges)):
                period = values[edges[place] : edges[place + 1]]
                known = ~np.isnan(period)
                sums[name][place, strip] += period.sum(0, np.float64, where=known)
                counts[name][place, strip] += known.sum(0, np.uint16)
    lengths = np.diff(bounds).astype(np.float32)[:, None, None]
    for name, count in counts.items():
        mean = sums.pop(name) / np.where(count >= _COVERAGE * lengths, count, np.float32("nan"))
        yield name, mean * lengths if describe(name).kind == "total" else mean


def _bounds(first: int, stop: int, step: str) -> np.ndarray:
    return timeaxis.index_of(timeaxis.edges(first, stop, step), "1h")
