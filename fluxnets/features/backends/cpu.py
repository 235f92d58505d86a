"""The interface of an array backend, with its implementation in numpy and numba."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluxnets.domain import physics
from fluxnets.grids.interpolation import Bilinear
from fluxnets.runtime.jit import compiled

BackendArray = Any  # a numpy array, or a torch tensor on the backend's device
_ROWS_IN_CACHE = 2**13  # steps times places


class PeriodLookup(NamedTuple):
    """Which coarse period holds each fine step. That depends on the place, because days are solar days.

    Time is counted in days, or in periods if these are shorter. Step `t` at place `i` lies in the period
    `period_of[int(middle[t] + shift[i])]`.
    """

    middle: np.ndarray  # (time,): the middle of each fine step
    shift: np.ndarray  # (place,): from the clock to solar time
    period_of: np.ndarray

    def counted_from(self, first_period: int) -> "PeriodLookup":
        """The same lookup for an array whose row 0 is the period numbered `first_period`."""
        return self._replace(period_of=self.period_of - first_period)


class ArrayBackend:
    """Every operation on whole blocks of cells, on the CPU. A subclass runs them on another device.

    Series are float32 `(time, place)`, with NaN where a value is missing.
    """

    cell_steps_per_block = 2**20

    def asarray(self, values: BackendArray, dtype: type = np.float32) -> BackendArray:
        """`values`, from the host or from this backend, on this backend and of the numpy type `dtype`."""
        return np.asarray(values, dtype)

    def upload(self, arrays: Sequence[np.ndarray]) -> list[BackendArray]:
        """Each of the host's `arrays` as float32 on this backend. They go to a device in one transfer."""
        return [self.asarray(values) for values in arrays]

    def constant(self, values: np.ndarray) -> BackendArray:
        """As `asarray`, for `values` that are the same in every block. A device keeps them, so never change them."""
        return self.asarray(values)

    def along_time(self, values: np.ndarray) -> BackendArray:
        """`values` `(time,)` on this backend, with their own type. A device counts out evenly spaced ones by itself."""
        return values

    def download(self, arrays: Sequence[BackendArray]) -> list[np.ndarray]:
        """As `to_numpy` for several `arrays` of one type. They come from a device in one transfer."""
        return list(arrays)

    def to_numpy(self, values: BackendArray) -> np.ndarray:
        """`values` as a numpy array of the same type, which may share their memory."""
        return values

    def empty(self, shape: tuple[int, ...]) -> BackendArray:
        """A float32 array of this `shape`, not yet filled."""
        return np.empty(shape, np.float32)

    def stack_features(self, columns: Sequence[BackendArray | float], steps: int, places: int) -> BackendArray:
        """Float32 `(time, place, feature)` from `columns` that each broadcast to `(steps, places)`."""
        x = self.empty((steps, places, len(columns)))
        series = [np.broadcast_to(column, (steps, places)) for column in columns]
        length = max(1, _ROWS_IN_CACHE // max(1, places))
        for start in range(0, steps, length):  # all steps at once would take `x` through memory for each feature
            for number, column in enumerate(series):
                x[start : start + length, :, number] = column[start : start + length]
        return x

    def first_known(self, values: BackendArray, others: BackendArray) -> BackendArray:
        """`values`, or `others` where these are NaN."""
        return np.where(np.isnan(values), others, values)

    def interpolate_to_cells(self, bilinear: Bilinear, field: BackendArray) -> BackendArray:
        """The series `(time, cell)` of a `field` `(time, row, column)` that is given on the nodes of `bilinear`."""
        return bilinear(field)

    def potential_radiation(self, utc_hours: np.ndarray, lat: np.ndarray, lon: np.ndarray) -> BackendArray:
        """The mean sunlight at the top of the atmosphere, `(time, place)` in W/m².

        Args:
            utc_hours: The bounds of the steps `(time + 1,)`, in hours since 1970.
            lat: Degrees north `(place,)`.
            lon: Degrees east `(place,)`.
        """
        return physics.potential_radiation(utc_hours, lat, lon)

    def solar_hour(self, days: PeriodLookup) -> BackendArray:
        """The solar time `(time, place)`, from 0 to 24 hours, at the middle of each step of a lookup of `days`."""
        # Both terms wrap round first, so that float32 is precise enough for their many sums.
        hours = self.asarray(days.middle % 1 * 24)[:, None] + self.asarray(days.shift % 1 * 24)
        hours[hours >= 24] -= 24
        return hours

    def interpolate_gaps(self, values: BackendArray, longest: int, hold: int) -> BackendArray:
        """A series with its short gaps filled by straight lines.

        Args:
            values: `(time, place)`. They are not changed.
            longest: The longest gap to interpolate, in steps.
            hold: For how many steps the nearest value is carried into a longer gap, from either side.
        """
        if not np.isnan(values).any():
            return values
        return _interpolate_gaps(np.ascontiguousarray(values, np.float32), longest, hold)

    def period_means(self, values: BackendArray, periods: PeriodLookup, least_coverage: float) -> BackendArray:
        """The means `(period, place)` of `values` `(time, place)`; NaN where under `least_coverage` are known."""
        return _period_means(np.ascontiguousarray(values), *periods, least_coverage)

    def spread_over_steps(self, values: BackendArray, periods: PeriodLookup) -> BackendArray:
        """For each fine step, its period's entry in `values` `(period, place)`; NaN beyond the periods given."""
        return _spread_over_steps(np.ascontiguousarray(values), *periods)

    def fill_missing(self, x: BackendArray, fill_values: np.ndarray) -> BackendArray:
        """Put `fill_values` `(feature,)` into the gaps of `x` `(time, place, feature)`.

        Returns:
            `(time, place)`: true where no feature was missing.
        """
        missing = np.isnan(x)
        if not missing.any():
            return np.ones(x.shape[:2], bool)
        np.copyto(x, fill_values, where=missing)
        return ~missing.any(axis=2)

    def sum_by_bin(
        self, y: BackendArray, valid: BackendArray, bins: np.ndarray, bin_count: int
    ) -> tuple[BackendArray, BackendArray]:
        """Add up time steps by bin, such as by month.

        Args:
            y: `(member, time, cell, target)`.
            valid: `(time, cell)`: the steps that count.
            bins: `(time,)`: the bin of each step.
            bin_count: The number of bins.

        Returns:
            The sums `(bin, member, cell, target)` and the numbers of valid steps `(bin, cell)`, both float64.
        """
        return _sum_by_bin(np.ascontiguousarray(y), valid, bins, bin_count)


CPU = ArrayBackend()


@compiled
def _interpolate_gaps(values: np.ndarray, longest: int, hold: int) -> np.ndarray:
    out = values.copy()
    steps, places = values.shape
    last_known = np.full(places, -1)
    for t in range(steps + 1):  # one step past the end, to close a gap that runs to it
        for i in range(places):
            if t < steps and np.isnan(values[t, i]):
                continue
            before = last_known[i]
            last_known[i] = t
            if before >= 0 and t < steps and t - before - 1 <= longest:
                for s in range(before + 1, t):
                    out[s, i] = values[before, i] + (values[t, i] - values[before, i]) * (s - before) / (t - before)
                continue
            if before >= 0:
                for s in range(before + 1, min(before + 1 + hold, t)):
                    out[s, i] = values[before, i]
            if t < steps:
                for s in range(max(t - hold, before + 1), t):
                    out[s, i] = values[t, i]
    return out


@compiled
def _period_means(
    values: np.ndarray, middle: np.ndarray, shift: np.ndarray, period_of: np.ndarray, least_coverage: float
) -> np.ndarray:
    """A step lies in one of two days, by place. Adding it to each where it belongs lets the compiler vectorise."""
    shape = (period_of.max() + 1, values.shape[1])
    sums, known, total = np.zeros(shape), np.zeros(shape), np.zeros(shape)
    earliest, latest = shift.min(), shift.max()
    for t in range(len(values)):
        row, time = values[t], middle[t]
        for day in range(int(time + earliest), int(time + latest) + 1):
            period_sum, period_known, period_total = sums[period_of[day]], known[period_of[day]], total[period_of[day]]
            for i in range(len(row)):
                is_inside = (time + shift[i] >= day) & (time + shift[i] < day + 1)
                is_known = is_inside & ~np.isnan(row[i])
                period_total[i] += is_inside
                period_known[i] += is_known
                period_sum[i] += row[i] if is_known else 0
    is_covered = (known >= least_coverage * total) & (known > 0)
    return np.where(is_covered, sums / np.maximum(known, 1), np.nan).astype(np.float32)


@compiled
def _spread_over_steps(values: np.ndarray, middle: np.ndarray, shift: np.ndarray, period_of: np.ndarray) -> np.ndarray:
    out = np.full((len(middle), values.shape[1]), np.nan, np.float32)
    for t in range(len(middle)):
        for i in range(values.shape[1]):
            period = period_of[int(middle[t] + shift[i])]
            if 0 <= period < len(values):
                out[t, i] = values[period, i]
    return out


@compiled
def _sum_by_bin(y: np.ndarray, valid: np.ndarray, bins: np.ndarray, bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    members, steps, cells, targets = y.shape
    sums, counts = np.zeros((bin_count, members, cells * targets)), np.zeros((bin_count, cells))
    rows = y.reshape(members, steps, cells * targets)
    for t in range(steps):
        count, is_valid = counts[bins[t]], valid[t]
        for i in range(cells):
            count[i] += is_valid[i]
        all_valid = is_valid.all()
        for member in range(members):
            total, values = sums[bins[t], member], rows[member, t]
            if all_valid:  # the usual case, which the compiler can vectorise
                for j in range(len(total)):
                    total[j] += values[j]
                continue
            for i in range(cells):
                if is_valid[i]:
                    for j in range(i * targets, (i + 1) * targets):
                        total[j] += values[j]
    return sums.reshape(bin_count, members, cells, targets), counts
