"""The groups of a product, and how a stream of predictions becomes their period means, member by member."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from einops import rearrange

from fluxnets import timeaxis
from fluxnets.domain.variables import CARBON_PER_CO2, describe
from fluxnets.features.backends.cpu import ArrayBackend, BackendArray
from fluxnets.timeaxis import Step
from fluxnets.upscaling.grid import TileCells


class GroupUnits(NamedTuple):
    factor: float  # a value in the stores' units, times this, is in `units`
    units: str


@dataclass(frozen=True)
class ProductGroup:
    """A group of the product.

    Attributes:
        period: It holds means over periods of this length.
        slots: 24 if each hour of the day has a mean of its own, else 1.
        chunk: The periods in a storage chunk.
        least_coverage: A period with a smaller share of valid steps is NaN.
    """

    period: Step
    slots: int
    chunk: int
    least_coverage: float = 0.0

    @property
    def finest(self) -> Step:
        """The longest step from which a model can give this group."""
        return "1h" if self.slots > 1 else self.period

    def units_of(self, target: str) -> GroupUnits:
        """The units of `target` here: water in mm and carbon in g/m², per hour or per day."""
        hours, per = (1, "h-1") if self.finest == "1h" else (24, "day-1")
        variable = describe(target)
        if variable.units == "mm h-1":
            return GroupUnits(hours, f"mm {per}")
        if variable.units == "umol m-2 s-1" and variable.kind == "flux":
            return GroupUnits(CARBON_PER_CO2 * hours, f"g m-2 {per}")
        return GroupUnits(1, variable.units)


PRODUCT_GROUPS = {
    "monthly": ProductGroup("1MS", slots=1, chunk=60),
    "daily": ProductGroup("1D", slots=1, chunk=183, least_coverage=0.9),  # part of a day is biased by its time of day
    "diurnal": ProductGroup("1MS", slots=24, chunk=12),
    "hourly": ProductGroup("1h", slots=1, chunk=240),
}


class GroupMeans(NamedTuple):
    """Some consecutive periods of a group, on the product's cells and in the stores' units."""

    first: int  # the number of the first period
    members: np.ndarray  # (period, slot, member, cell, target)
    coverage: np.ndarray  # (period, slot, cell): the share of the steps that were valid


class PeriodSums(NamedTuple):
    """Some consecutive periods of a group, at the computed places. A bin is one slot of one period."""

    first: int  # the number of the first period
    sums: BackendArray  # (bin, member, place, target)
    counts: BackendArray  # (bin, place), of the valid steps


class Aggregator:
    """Adds up consecutive blocks of a model's `step` on a tile's `cells`, into the periods of a `group`."""

    def __init__(self, group: ProductGroup, step: Step, cells: TileCells, backend: ArrayBackend) -> None:
        self.group, self.step, self.cells, self.backend = group, step, cells, backend
        # The sums and counts of a period that the last block left unfinished.
        self._unfinished: tuple[BackendArray, BackendArray] | None = None

    def add_up(self, y: BackendArray, valid: BackendArray, first: int, *, is_last: bool) -> PeriodSums:
        """Take in the next block, as `aggregate` describes it, and give the periods that it completes."""
        slots = self.group.slots
        edges = timeaxis.edges(first, first + len(valid), self.step)
        periods = timeaxis.index_of(edges[:-1], self.group.period)
        first_period, count = int(periods[0]), int(periods[-1] - periods[0]) + 1
        bins = (periods - first_period) * slots + timeaxis.index_of(edges[:-1], "1h") % slots
        sums, counts = self.backend.sum_by_bin(y, valid, bins, count * slots)
        if self._unfinished:
            sums[:slots] += self._unfinished[0]
            counts[:slots] += self._unfinished[1]
        self._unfinished = None
        if timeaxis.index_of(edges[-1], self.group.period) == periods[-1] and not is_last:
            self._unfinished = sums[-slots:], counts[-slots:]
            sums, counts = sums[:-slots], counts[:-slots]
        return PeriodSums(first_period, sums, counts)

    def means(self, first_period: int, sums: np.ndarray, counts: np.ndarray) -> GroupMeans:
        """From the parts of `PeriodSums`, once they are on the host."""
        sums = self.cells.pool(self.cells.on_all_places(sums, axis=2), axis=2)
        counts = self.cells.pool(self.cells.on_all_places(counts, axis=1), axis=1)
        sums = rearrange(sums, "(period slot) ... -> period slot ...", slot=self.group.slots)
        counts = rearrange(counts, "(period slot) cell -> period slot cell", slot=self.group.slots)
        edges = timeaxis.edges(first_period, first_period + len(sums), self.group.period)
        steps_per_period = np.diff(timeaxis.index_of(edges, self.step))
        coverage = counts * self.group.slots / steps_per_period[:, None, None]
        divisor = np.where((counts > 0) & (coverage >= self.group.least_coverage), counts, np.nan)
        means = sums / rearrange(divisor, "period slot cell -> period slot 1 cell 1")
        return GroupMeans(first_period, means.astype(np.float32), coverage.astype(np.float32))


def aggregate(
    predictions: Mapping[Aggregator, BackendArray], valid: BackendArray, first: int, *, is_last: bool
) -> dict[Aggregator, GroupMeans]:
    """Give the next block to aggregators that share a backend. A device is waited for once, if any period ends.

    Args:
        predictions: Each aggregator's values `(member, time, place, target)` at the computed places.
        valid: `(time, place)`: the steps that count.
        first: The number of the first step.
        is_last: Whether the stream ends here, so that an unfinished period is given as it is.

    Returns:
        For each aggregator, the periods that this block completes, which may be none.
    """
    ended = {each: each.add_up(y, valid, first, is_last=is_last) for each, y in predictions.items()}
    backend = next(iter(predictions)).backend
    on_host = backend.download([part for periods in ended.values() for part in (periods.sums, periods.counts)])
    return {
        aggregator: aggregator.means(periods.first, sums, counts)
        for (aggregator, periods), sums, counts in zip(ended.items(), on_host[::2], on_host[1::2], strict=True)
    }
