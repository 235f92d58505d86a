"""Streams of predictions into period means, member by member."""

from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np

from fluxnets import timeaxis
from fluxnets.timeaxis import Step
from fluxnets.variables import CARBON_PER_CO2, describe


@dataclass(frozen=True)
class Output:
    """A group of the product: means over each `period`, kept apart by hour of the day if it has 24 `slots`."""

    period: Step
    slots: int
    chunk: int  # periods in a storage chunk
    least_coverage: float = 0.0

    @property
    def finest(self) -> Step:
        return "1h" if self.slots > 1 else self.period

    def convert(self, target: str) -> tuple[float, str]:
        """The factor from a target's unit in the stores to its unit in this group, and that unit."""
        hours, per = (1, "h-1") if self.finest == "1h" else (24, "day-1")
        units = describe(target).units
        if units == "mm h-1":
            return hours, f"mm {per}"
        if units == "umol m-2 s-1" and describe(target).kind == "flux":
            return CARBON_PER_CO2 * hours, f"g m-2 {per}"
        return 1, units


OUTPUTS = {
    "monthly": Output("1MS", 1, 60),
    "daily": Output("1D", 1, 183, least_coverage=0.9),  # the mean of part of a day is biased by the time of day
    "diurnal": Output("1MS", 24, 12),
    "hourly": Output("1h", 1, 240),
}


class Means(NamedTuple):
    first: int  # the number of the first period
    members: np.ndarray  # (period, slot, member, cell, target)
    coverage: np.ndarray  # (period, slot, cell)


class Aggregator:
    """Adds up consecutive blocks, and hands over each period once the stream has passed it."""

    def __init__(self, output: Output, step: Step) -> None:
        self.output, self.step = output, step
        self._open: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, y: np.ndarray, valid: np.ndarray, first: int, *, is_last: bool) -> Means:
        """The periods that `y` `(member, time, cell, target)`, from step `first`, completes."""
        members, steps, cells, targets = y.shape
        stamps = timeaxis.edges(first, first + steps, self.step)
        periods, slots = timeaxis.index_of(stamps, self.output.period), self.output.slots
        start, count = int(periods[0]), int(periods[-2] - periods[0]) + 1
        sums, counts = np.zeros((count, slots, members, cells, targets)), np.zeros((count, slots, cells), np.int32)
        if self._open:
            sums[0], counts[0] = self._open
        _accumulate(y, valid, periods - start, timeaxis.index_of(stamps, "1h") % slots, sums, counts)
        self._open = None
        if periods[-1] == periods[-2] and not is_last:
            self._open, sums, counts = (sums[-1], counts[-1]), sums[:-1], counts[:-1]
        bounds = timeaxis.index_of(timeaxis.edges(start, start + len(sums), self.output.period), self.step)
        coverage = counts * slots / np.diff(bounds)[:, None, None]
        divisor = np.where((counts > 0) & (coverage >= self.output.least_coverage), counts, np.nan)
        return Means(start, (sums / divisor[:, :, None, :, None]).astype(np.float32), coverage.astype(np.float32))


@numba.njit(cache=True, nogil=True)
def _accumulate(
    y: np.ndarray, valid: np.ndarray, period: np.ndarray, slot: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> None:
    members, steps, cells, targets = y.shape
    for t in range(steps):
        count, known = counts[period[t], slot[t]], valid[t]
        for i in range(cells):
            count[i] += known[i]
        for member in range(members):
            total, values = sums[period[t], slot[t], member], y[member, t]
            for k in range(targets):
                for i in range(cells):
                    total[i, k] += values[i, k] if known[i] else 0
