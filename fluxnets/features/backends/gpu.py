"""The array backend in stock torch operations, so that only coarse fields go to a GPU and period sums come back.

Nothing here makes the host wait for the device, except `to_numpy` and `download`. Nothing adds up in an order that
depends on the device's threads, so the same inputs always give the same bits.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from fluxnets.domain import physics
from fluxnets.features.backends import transfers
from fluxnets.features.backends.cpu import ArrayBackend, BackendArray, PeriodLookup
from fluxnets.grids.interpolation import Bilinear

_BYTES_PER_CELL_STEP = 4096  # of the device's memory: a block's arrays take up to half, and the networks the rest
_SUN_TABLE_STEPS = 2**16  # the sun's positions are uploaded for so many steps at once, which is seven years of hours
_STEPS_SUMMED_AT_ONCE = 256  # torch sums a float64 copy, which should be much smaller than a block
_EVEN_WITHIN = 1e-10  # of a day or an hour: above float64's rounding of a time, and far below MIDNIGHT_MARGIN


class TorchBackend(ArrayBackend):
    """The operations that `ArrayBackend` documents, on a torch `device` such as `cuda:0`."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.cell_steps_per_block = transfers.memory_of(device) // _BYTES_PER_CELL_STEP
        self._corners_and_weights: WeakKeyDictionary[Bilinear, list[Tensor]] = WeakKeyDictionary()

    def asarray(self, values: BackendArray, dtype: type = np.float32) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(self.device, getattr(torch, np.dtype(dtype).name))
        return transfers.upload([np.asarray(values, dtype)], self.device)[0]

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        return transfers.upload([np.asarray(values, np.float32) for values in arrays], self.device)

    def constant(self, values: np.ndarray) -> Tensor:
        return transfers.constant(np.asarray(values, np.float32), self.device)

    def along_time(self, values: np.ndarray) -> Tensor:
        spacing = (values[-1] - values[0]) / max(len(values) - 1, 1)
        if np.abs(values[0] + spacing * np.arange(len(values)) - values).max() > _EVEN_WITHIN:
            return transfers.constant(values, self.device)
        steps = torch.arange(len(values), dtype=torch.float64, device=self.device)
        return self.asarray(float(values[0]) + float(spacing) * steps, values.dtype.type)

    def download(self, arrays: Sequence[Tensor]) -> list[np.ndarray]:
        return transfers.download(arrays)

    def to_numpy(self, values: Tensor) -> np.ndarray:
        return values.cpu().numpy()

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, device=self.device)

    def stack_features(self, columns: Sequence[Tensor | float], steps: int, places: int) -> Tensor:
        planes = self.empty((len(columns), steps, places))  # a card writes these much faster than columns
        for number, column in enumerate(columns):
            planes[number] = column
        return rearrange(planes, "feature time place -> time place feature").contiguous()

    def first_known(self, values: Tensor, others: Tensor) -> Tensor:
        return torch.where(values.isnan(), others, values)

    def interpolate_to_cells(self, bilinear: Bilinear, field: BackendArray) -> Tensor:
        if bilinear not in self._corners_and_weights:
            by_corner = [bilinear.corners.T.astype(np.int64), bilinear.weights.T]
            self._corners_and_weights[bilinear] = transfers.upload(by_corner, self.device)
        corners, weights = self._corners_and_weights[bilinear]  # (4, cell)
        nodes = rearrange(self.asarray(field), "time row column -> time (row column)")
        total = nodes.nan_to_num()[:, corners].mul_(weights).sum(dim=1)
        return total.div_(((~nodes.isnan())[:, corners] * weights).sum(dim=1))  # missing nodes get no weight

    def potential_radiation(self, utc_hours: np.ndarray, lat: np.ndarray, lon: np.ndarray) -> Tensor:
        hours = float(np.diff(utc_hours).max())
        if hours > 24:  # few steps, each of many days
            return self.asarray(super().potential_radiation(utc_hours, lat, lon))
        # All in float64, since the result is a small difference of two integrals.
        sun = _sun_positions(float(utc_hours[0]), hours, len(utc_hours) - 1, self.device)
        declination, hour_angle, irradiance = rearrange(sun, "time term -> term time 1")
        step_angle = hours / 12 * math.pi
        north, east = transfers.constant(np.array([lat, lon], np.float64), self.device).deg2rad()
        # The cosine of the zenith angle is a + b cos(hour angle).
        a, b = north.sin() * declination.sin(), north.cos() * declination.cos()
        sunset = (-a / b.clamp(min=1e-12)).clamp(-1, 1).acos()

        def integral(angle: Tensor) -> Tensor:
            turns = (angle / math.tau).round()
            within = (angle - turns * math.tau).clamp(-sunset, sunset)
            return a * (within + 2 * turns * sunset) + b * (within.sin() + 2 * turns * sunset.sin())

        gained = integral(hour_angle + east + step_angle / 2) - integral(hour_angle + east - step_angle / 2)
        return (gained.clamp(min=0) * irradiance / step_angle).float()

    def solar_hour(self, days: PeriodLookup) -> Tensor:
        return ((self.along_time(days.middle) % 1 * 24).float()[:, None] + self.constant(days.shift % 1 * 24)) % 24

    def interpolate_gaps(self, values: Tensor, longest: int, hold: int) -> Tensor:
        steps, known = len(values), ~values.isnan()
        now = torch.arange(steps, device=self.device)[:, None]
        far = steps + longest + hold + 1
        # The nearest steps with a value; far outside the series where there is none.
        before = torch.where(known, now, -far).cummax(dim=0).values
        after = torch.where(known, now, 2 * far).flip(0).cummin(dim=0).values.flip(0)
        earlier, later = values.gather(0, before.clamp(0, steps - 1)), values.gather(0, after.clamp(0, steps - 1))
        carried = torch.where(after - now <= hold, later, torch.where(now - before <= hold, earlier, torch.nan))
        line = earlier + (later - earlier) * (now - before) / (after - before).clamp(min=1)
        return torch.where(after - before - 1 <= longest, line, carried)

    def period_means(self, values: Tensor, periods: PeriodLookup, least_coverage: float) -> Tensor:
        numbers = torch.arange(int(periods.period_of.max()) + 2, device=self.device)
        starts = torch.searchsorted(self.along_time(periods.period_of), numbers)[:, None]
        clock_starts = starts - transfers.constant(periods.shift, self.device)
        bounds = torch.searchsorted(self.along_time(periods.middle), clock_starts)  # (period + 1, place), as steps

        def total(series: Tensor, dtype: torch.dtype) -> Tensor:
            return pad(series, (0, 0, 1, 0)).cumsum(dim=0, dtype=dtype).gather(0, bounds).diff(dim=0)

        sums, known = total(values.nan_to_num(), torch.float64), total(~values.isnan(), torch.int32)
        return torch.where(known >= least_coverage * bounds.diff(dim=0).double(), sums / known, torch.nan).float()

    def spread_over_steps(self, values: Tensor, periods: PeriodLookup) -> Tensor:
        period_of = self.along_time(periods.period_of)
        inside = period_of.clamp(0, len(values) - 1)
        by_day = torch.where((inside == period_of)[:, None], values[inside], torch.nan)
        days = self.along_time(periods.middle)[:, None] + transfers.constant(periods.shift, self.device)
        return by_day.gather(0, days.long())

    def fill_missing(self, x: Tensor, fill_values: np.ndarray) -> Tensor:
        missing = x.isnan()
        torch.where(missing, self.constant(fill_values), x, out=x)
        return ~missing.any(dim=2)

    def sum_by_bin(self, y: Tensor, valid: Tensor, bins: np.ndarray, bin_count: int) -> tuple[Tensor, Tensor]:
        steps = rearrange(y, "member time cell target -> time member cell target")
        sums = y.new_zeros(bin_count, *steps.shape[1:], dtype=torch.float64)
        counts = y.new_zeros(bin_count, valid.shape[1], dtype=torch.float64)
        for times, filled in _even_stretches(bins):
            counted = torch.where(valid[times, None, :, None], steps[times], 0)
            for totals, values in ((sums[filled], counted), (counts[filled], valid[times])):
                totals.add_(values.unflatten(0, (len(totals), -1)).sum(dim=1, dtype=torch.float64))
        return sums, counts


def _even_stretches(bins: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Cut time into stretches that consecutive bins share out evenly, as days do hours. Yields their steps and bins."""
    for start in range(0, len(bins), _STEPS_SUMMED_AT_ONCE):
        piece = bins[start : start + _STEPS_SUMMED_AT_ONCE].tolist()
        runs = [(number, len(list(steps))) for number, steps in groupby(piece)]
        # Along a stretch the bin's number keeps pace with the count of runs.
        keys = [(number - position, length) for position, (number, length) in enumerate(runs)]
        first_step, position = start, 0
        for (lead, length), stretch in groupby(keys):
            count, first_bin = len(list(stretch)), lead + position
            yield slice(first_step, first_step + count * length), slice(first_bin, first_bin + count)
            first_step, position = first_step + count * length, position + count


def _sun_positions(start: float, hours: float, steps: int, device: str) -> Tensor:
    """`physics.sun_position` `(time, 3)` amid so many `steps` of so many `hours`, from `start` in hours since 1970."""
    table_start = start - start // hours % _SUN_TABLE_STEPS * hours
    first = round((start - table_start) / hours)
    length = math.ceil((first + steps) / _SUN_TABLE_STEPS) * _SUN_TABLE_STEPS
    return _sun_table(table_start, hours, length, device)[first : first + steps]


@lru_cache(maxsize=16)
def _sun_table(start: float, hours: float, steps: int, device: str) -> Tensor:
    return transfers.upload([physics.sun_positions(start + (np.arange(steps) + 0.5) * hours)], device)[0]
