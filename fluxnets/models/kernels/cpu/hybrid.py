"""Kernels for predicting with the hybrid model: what its `inputs` and `stacked` say, in compiled loops.

A tile of `LANES` columns is read once, and goes through the networks of all members while it is in the cache.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from einops import rearrange
from numpy import ndarray
from torch import Tensor

from fluxnets.domain import physics
from fluxnets.features.spec import DEFICITS, deficit_drivers
from fluxnets.models.kernels.cpu import matmul
from fluxnets.models.kernels.cpu.feedforward import PackedLayers
from fluxnets.models.kernels.cpu.matmul import LANES, LINEAR, RELU, TILE_OUTPUTS, as_array, kernel, new_buffer
from fluxnets.models.neural.hybrid.inputs import DayInputs
from fluxnets.models.neural.hybrid.module import MOST_SHARE
from fluxnets.models.neural.hybrid.solar_days import SolarDays
from fluxnets.models.neural.hybrid.stacked import StackedDayNetwork, StackedHourNetwork, StackedHybridLayers
from fluxnets.models.water import Columns
from fluxnets.timeaxis import HOURS

_ZERO: Any = np.float32(0)
_ONE = np.float32(1)
_TINY = np.float32(1e-30)  # through a drought the rain's average fades, and smaller numbers than this are slow


DayHistory = tuple[int, ndarray]
"""The state of `day_inputs`: how many days have passed, and the averages and deficits `(input, place)`.

It is no class, since a saved state is read with the classes of a state after one step, when no solar day is over.
"""


class _HourBlock(NamedTuple):
    """What the hourly networks are given for one block."""

    inputs: ndarray  # (input × time × place,)
    daily: ndarray  # (member × output, day × place), each member's steering last
    passed: ndarray  # (place,), as in `SolarDays`
    steps_per_day: int
    steps: int


def by_name(x: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
    """As `inputs.by_name`, for `x` `(time, place, feature)`."""
    columns = torch.empty(len(names), *x.shape[:2])
    _transpose(x.numpy(), columns.numpy())
    return dict(zip(names, columns, strict=True))


@kernel
def _transpose(x: ndarray, columns: ndarray) -> None:
    for t in range(len(x)):
        for feature in range(len(columns)):
            for i in range(np.uintp(x.shape[1])):
                columns[feature, t, i] = x[t, i, feature]


def day_inputs(inputs: DayInputs, days: Columns, history: Any = None) -> tuple[Tensor, DayHistory]:
    """As `DayInputs.__call__`. The values of each input lie together."""
    today = list(inputs.todays_values(days).values())
    (steps, places), hours = today[0].shape, HOURS[inputs.spec.step]
    x = torch.empty(len(inputs.spec.names), steps, places)
    torch.stack(today, out=x[: len(today)])
    averages = len(inputs.sources) * len(inputs.half_lives)
    capacities = np.array([DEFICITS[name] for name in inputs.deficits], np.float32)
    if history is None:
        at_first = np.concatenate([np.zeros(averages, np.float32), capacities / 2])
        history = 0, np.repeat(at_first[:, None], places, axis=1)
    passed, values, rows = history[0], history[1].copy(), x.numpy()
    # An average is the weighted mean of the days seen so far, so the first days have a greater share in it.
    seen, half_lives = passed + 1 + np.arange(steps), inputs.half_lives[:, None] * 24 / hours
    shares = ((1 - 0.5 ** (1 / half_lives)) / (1 - 0.5 ** (seen / half_lives))).astype(np.float32)
    _average(
        rows, np.array([inputs.today.index(name) for name in inputs.sources], np.int64), shares, len(today), values
    )
    if inputs.deficits:
        celsius, light, rain = (days[name] for name in deficit_drivers(inputs.features))
        potential: Any = physics.makkink(celsius, light)  # type: ignore[arg-type]
        deficits = rows[-len(capacities) :]
        _drain(as_array(potential), as_array(rain), capacities, np.float32(hours), values[averages:], deficits)
    _take_roots(rearrange(rows, "input day place -> input (day place)"), inputs.skewed)
    return rearrange(x, "input day place -> day place input"), (passed + steps, values)


@kernel
def _average(x: ndarray, sources: ndarray, shares: ndarray, first: int, means: ndarray) -> None:
    """Fill in the rows of `x` from the `first`, for each half-life and source. `shares` is `(half-life, day)`."""
    for average in range(len(shares) * len(sources)):
        share, source = shares[average // len(sources)], x[sources[average % len(sources)]]
        mean, series = means[average], x[first + average]
        for t in range(len(source)):
            weight = share[t]
            for i in range(np.uintp(len(mean))):
                moved = mean[i] + weight * (source[t, i] - mean[i])
                mean[i] = series[t, i] = moved if abs(moved) > _TINY else _ZERO


@kernel
def _drain(potential: ndarray, rain: ndarray, capacities: ndarray, hours: Any, deficits: ndarray, x: ndarray) -> None:
    """Move the `deficits` `(bucket, place)` on, and write them into `x` `(bucket, day, place)`."""
    for bucket, capacity in enumerate(capacities):
        deficit, series = deficits[bucket], x[bucket]
        for t in range(len(rain)):
            for i in range(np.uintp(len(deficit))):
                lost = (capacity - deficit[i]) * min(potential[t, i] * (hours / capacity), _ONE)
                deficit[i] = series[t, i] = max(deficit[i] + lost - max(rain[t, i], _ZERO) * hours, _ZERO)


@kernel
def _take_roots(x: ndarray, skewed: ndarray) -> None:
    for row in np.flatnonzero(skewed):
        values = x[row]
        for i in range(np.uintp(len(values))):
            values[i] = np.sqrt(max(values[i], _ZERO))


@lru_cache(maxsize=8)
def _packed(network: StackedHybridLayers, count: int) -> PackedLayers:
    """The layers for the first `count` outputs, each with an axis of members. Stacked weights never change."""

    def pack(layer: Any, rows: int | None = None) -> ndarray:
        return np.stack(list(map(matmul.pack, layer.weight[:, :rows], layer.bias[:, :rows])))

    return PackedLayers(pack(network.first), pack(network.second), pack(network.head, count))


@numba.njit(inline="always")
def _copy(x: ndarray, start: int, y: ndarray, to: int, count: int) -> None:
    """Copy `count` values, at most `LANES`, between two flat arrays."""
    if count == LANES:
        matmul.copy_lanes(x, start, y, to)
    else:
        for i in range(np.uintp(count)):
            y[np.uintp(to) + i] = x[np.uintp(start) + i]


def run_days(network: StackedDayNetwork, inputs: Tensor, count: int) -> Tensor:
    """As `StackedDayNetwork.forward`."""
    layers = _packed(network, count)
    y = torch.empty(len(layers.first), count, *inputs.shape[1:])
    _days(as_array(inputs).ravel(), layers, count, y.numpy().ravel())
    return y


@kernel
def _days(x: ndarray, layers: PackedLayers, outputs: int, y: ndarray) -> None:
    """From `x` `(input × column,)` to `y` `(member × output × column,)`."""
    (first, second, head), count = layers, layers.first.shape[2] - 1
    columns, rows = len(x) // count, max(count, first.shape[1] * TILE_OUTPUTS, head.shape[1] * TILE_OUTPUTS)
    tile, hidden, spare = new_buffer(count * LANES), new_buffer(rows * LANES), new_buffer(rows * LANES)
    all_inputs, nonzero_inputs = matmul.list_inputs(rows, LANES), matmul.list_inputs(rows, LANES)
    for left in range(0, columns, LANES):
        lanes = min(LANES, columns - left)
        for row in range(count):
            _copy(x, row * columns + left, tile, row * LANES, lanes)
        for member in range(len(first)):
            matmul.dense(first[member], tile, 0, all_inputs, count, hidden, 0, LANES, RELU)
            matmul.sparse_dense(second[member], hidden, nonzero_inputs, spare, 0, RELU)
            matmul.dense(head[member], spare, 0, all_inputs, head.shape[2] - 1, hidden, 0, LANES, LINEAR)
            for output in range(outputs):
                _copy(hidden, output * LANES, y, (member * outputs + output) * columns + left, lanes)


def run_hours(
    network: StackedHourNetwork, inputs: Tensor, light: Tensor, daily: Tensor, count: int, days: SolarDays
) -> Tensor:
    """As `StackedHourNetwork.forward`."""
    targets, members = len(network.evaporates), len(daily)
    y, departures = (np.empty((rows, members, *light.shape), np.float32) for rows in (count, targets))
    by_row = as_array(daily).reshape(members * daily.shape[1], -1)
    block = _HourBlock(as_array(inputs).ravel(), by_row, as_array(days.passed), days.steps_per_day, len(light))
    _hours(block, _packed(network, targets), y.ravel(), departures.ravel())
    for target, is_evaporation in enumerate(network.evaporates):
        if is_evaporation:
            _share_out(departures[target], as_array(MOST_SHARE * light), y[target])
        else:
            y[target] += departures[target]
    return torch.from_numpy(y)


@kernel
def _hours(block: _HourBlock, layers: PackedLayers, of_day: ndarray, departures: ndarray) -> None:
    """Fill in each step's `departures`, and the first outputs `of_day`. Both are `(output × member × time × place,)`.

    A tile is one step of `LANES` places, or several steps of fewer. `today` has the daily outputs of its lanes.
    """
    (x, daily, passed, steps_per_day, steps), (first, second, head) = block, layers
    members, places, count, width = len(first), len(passed), first.shape[2] - 1, head.shape[2] - 1
    series, per_member = steps * places, len(daily) // members * LANES
    outputs, targets = len(of_day) // (members * series), len(departures) // (members * series)
    rows = max(count, first.shape[1] * TILE_OUTPUTS, head.shape[1] * TILE_OUTPUTS)
    tile, hidden, spare = new_buffer(count * LANES), new_buffer(rows * LANES), new_buffer(rows * LANES)
    all_inputs, nonzero_inputs = matmul.list_inputs(rows, LANES), matmul.list_inputs(rows, LANES)
    today = new_buffer((len(daily) + TILE_OUTPUTS) * LANES)
    wanted, held = np.full(LANES, -1), np.full(LANES, -1)
    for left in range(0, places, LANES):
        across = min(LANES, places - left)
        for top in range(0, steps, LANES // across):
            down = min(LANES // across, steps - top)
            for t in range(down):
                for row in range(count):
                    _copy(x, row * series + (top + t) * places + left, tile, row * LANES + t * across, across)
                for i in range(across):
                    day = np.uint32(top + t + passed[left + i]) // np.uint32(steps_per_day)
                    wanted[t * across + i] = day * places + left + i
            _fetch_days(daily, wanted, held, today)
            for member in range(members):
                shifts = (member + 1) * per_member - width * LANES
                matmul.modulated_dense(first[member], tile, all_inputs, today, shifts - width * LANES, shifts, hidden)
                matmul.sparse_dense(second[member], hidden, nonzero_inputs, spare, 0, RELU)
                matmul.dense(head[member], spare, 0, all_inputs, width, hidden, 0, LANES, LINEAR)
                for output in range(outputs):
                    for t in range(down):
                        start = output * LANES + t * across
                        to = (output * members + member) * series + (top + t) * places + left
                        _copy(today, member * per_member + start, of_day, to, across)
                        if output < targets:
                            _copy(hidden, start, departures, to, across)


@kernel
def _fetch_days(daily: ndarray, wanted: ndarray, held: ndarray, today: ndarray) -> None:
    """Give each lane of `today` the column of `daily` that is `wanted`, unless that is already `held`.

    Neighbours mostly begin their days together, so each run of them is copied as one.
    """
    start = 0
    while start < LANES:
        column, stop = wanted[start], start
        while stop < LANES and held[stop] != wanted[stop] and wanted[stop] == column + stop - start:
            held[stop], stop = wanted[stop], stop + 1
        if stop > start:
            for row in range(len(daily)):
                for i in range(np.uintp(stop - start)):
                    today[np.uintp(row * LANES + start) + i] = daily[row, np.uintp(column) + i]
        start = max(stop, start + 1)


@kernel
def _share_out(logits: ndarray, most_share: ndarray, y: ndarray) -> None:
    """Multiply `y` `(member, time, place)` by the sigmoid of `logits`, and by `most_share` `(time, place)`."""
    most = most_share.ravel()
    for member in range(len(y)):
        values, logit = y[member].ravel(), logits[member].ravel()
        for i in range(np.uintp(len(most))):
            values[i] *= most[i] * matmul.sigmoid_base_2(np.float32(matmul.TO_BASE_2) * logit[i])
