"""The region and period to which a user cuts the inputs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fluxnets import timeaxis
from fluxnets.errors import UserError
from fluxnets.grids.geometry import Grid
from fluxnets.grids.groups import cut_to

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extent:
    """South, north, west and east; the first moment and the one after the last. Without them nothing is cut."""

    box: tuple[float, float, float, float] | None
    moments: tuple[np.datetime64, np.datetime64] | None

    @classmethod
    def of(cls, region: Sequence[float] | None, period: object) -> "Extent":
        return cls(None if region is None else _box(region), None if period is None else _moments(period))

    def cells(self, grid: Grid, cut: Callable[[Grid, Grid], Grid], source: str) -> Grid:
        """The part of a source's `grid` that `cut` keeps for the region."""
        return cut_to(grid, Grid(np.array(self.box[:2]), np.array(self.box[2:])), cut, source) if self.box else grid

    def intervals(self, held: range, step: str, source: str) -> range:
        """Those of the intervals that a source holds which lie in the period."""
        if not self.moments:
            return held
        start, end = self.moments
        first, last = timeaxis.index_of(np.array([start, end - np.timedelta64(1, "s")]), step)
        kept = range(max(held.start, first), min(held.stop, last + 1))
        own = timeaxis.start_of(np.array([held.start, held.stop]), step)
        spans = f"{source} runs from {own[0]} to {own[1]}, but the period from {start} to {end}."
        if not kept:
            raise UserError(f"{spans} Change the period, or give its files.")
        if len(kept) < last - first:  # a download of whole days lacks the stamp that ends its last hour
            log.warning("%s", spans)
        return kept


def _box(region: Sequence[float]) -> tuple[float, float, float, float]:
    if len(region) != 4 or not (-90 <= region[0] <= region[1] <= 90 and all(abs(x) <= 360 for x in region[2:])):
        raise UserError(f"{tuple(region)} is not a region. Give south, north, west and east in degrees, in that order.")
    south, north, west, east = map(float, region)
    if east - west >= 360:
        return south, north, -180.0, 180.0
    start = (west + 180) % 360 - 180
    return south, north, start, start + (east - west) % 360


def first_and_last(period: object) -> list[str]:
    """A single year, month or day is both."""
    return [str(moment) for moment in np.broadcast_to(np.asarray(period, object), 2)]


def _moments(period: object) -> tuple[np.datetime64, np.datetime64]:
    problem = f"{period} is not a period. Give its first and last year, month or day, such as 2001 and 2021-06."
    try:
        first, last = (np.datetime64(moment) for moment in first_and_last(period))
    except ValueError as error:
        raise UserError(problem) from error
    start, end = first.astype("datetime64[s]"), (last + 1).astype("datetime64[s]")
    if not start < end < np.datetime64("3000"):  # 20010101 would be a year
        raise UserError(problem)
    return start, end
