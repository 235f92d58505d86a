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


class DayHistory(NamedTuple):
    """The state of `day_inputs`: how many `days` have passed, and the averages and deficits `(input, place)`."""

    days: int
    values: ndarray


class _HourBlock(NamedTuple):
    """What the hourly networks are given for one block."""

    inputs: ndarray  # (input, time, place)
    most_share: ndarray  # (time, place): the most that a step may evaporate, over its day's mean
    daily: ndarray  # (member × output, day × place), each member's steering last
    passed: ndarray  # (place,), as in `SolarDays`
    steps_per_day: int
    evaporates: ndarray  # (target,)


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
        history = DayHistory(0, np.repeat(at_first[:, None], places, axis=1))
    values, rows = history.values.copy(), x.numpy()
    # An average is the weighted mean of the days seen so far, so the first days have a greater share in it.
    seen, half_lives = history.days + 1 + np.arange(steps), inputs.half_lives[:, None] * 24 / hours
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
    return rearrange(x, "input day place -> day place input"), DayHistory(history.days + steps, values)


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
def _drain(potential: ndarray, rain: ndarray, capacities: ndarray, hours: float, deficits: ndarray, x: ndarray) -> None:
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


def run_days(network: StackedDayNetwork, inputs: Tensor, count: int) -> Tensor:
    """As `StackedDayNetwork.forward`."""
    layers, x = _packed(network, count), rearrange(inputs, "day place input -> input (day place)")
    y = torch.empty(len(layers.first), count, x.shape[1])
    _days(as_array(x), layers, y.numpy())
    return y.unflatten(-1, inputs.shape[:2])


@kernel
def _days(x: ndarray, layers: PackedLayers, y: ndarray) -> None:
    """From `x` `(input, column)` to `y` `(member, output, column)`."""
    count, columns = x.shape
    rows = max(count, layers.first.shape[1] * TILE_OUTPUTS, layers.head.shape[1] * TILE_OUTPUTS)
    tile, hidden, spare = new_buffer(count * LANES), new_buffer(rows * LANES), new_buffer(rows * LANES)
    all_inputs, nonzero_inputs = matmul.list_inputs(rows, LANES), matmul.list_inputs(rows, LANES)
    for left in range(0, columns, LANES):
        lanes, first = np.uintp(min(LANES, columns - left)), np.uintp(left)
        for row in range(count):
            for i in range(lanes):
                tile[np.uintp(row * LANES) + i] = x[row, first + i]
        for member in range(len(y)):
            matmul.dense(layers.first[member], tile, 0, all_inputs, count, hidden, 0, LANES, RELU)
            matmul.sparse_dense(layers.middle[member], hidden, nonzero_inputs, spare, 0, RELU)
            matmul.dense(layers.head[member], spare, 0, all_inputs, layers.head.shape[2] - 1, hidden, 0, LANES, LINEAR)
            for output in range(y.shape[1]):
                for i in range(lanes):
                    y[member, output, first + i] = hidden[np.uintp(output * LANES) + i]


def run_hours(
    network: StackedHourNetwork, inputs: Tensor, light: Tensor, daily: Tensor, count: int, days: SolarDays
) -> Tensor:
    """As `StackedHourNetwork.forward`."""
    layers, y = _packed(network, len(network.evaporates)), torch.empty(count, len(daily), *light.shape)
    block = _HourBlock(
        inputs=as_array(inputs),
        most_share=as_array(MOST_SHARE * light),
        daily=as_array(rearrange(daily, "member output day place -> (member output) (day place)")),
        passed=as_array(days.passed),
        steps_per_day=days.steps_per_day,
        evaporates=np.array(network.evaporates),
    )
    _hours(block, layers, y.numpy())
    return y


@kernel
def _hours(block: _HourBlock, layers: PackedLayers, y: ndarray) -> None:
    """A tile is one step of `LANES` places, or several steps of fewer. `today` has the daily outputs of its lanes."""
    x, most_share, daily, passed, steps_per_day, evaporates = block
    (count, steps, places), (outputs, members) = x.shape, y.shape[:2]
    width, per_member = layers.head.shape[2] - 1, len(daily) // members * LANES
    rows = max(count, layers.first.shape[1] * TILE_OUTPUTS, layers.head.shape[1] * TILE_OUTPUTS)
    tile, hidden, spare = new_buffer(count * LANES), new_buffer(rows * LANES), new_buffer(rows * LANES)
    all_inputs, nonzero_inputs = matmul.list_inputs(rows, LANES), matmul.list_inputs(rows, LANES)
    today, held, wanted = new_buffer(len(daily) * LANES), np.full(LANES, -1), np.zeros(LANES, np.int64)
    for left in range(0, places, LANES):
        across, first = min(LANES, places - left), np.uintp(left)
        for top in range(0, steps, LANES // across):
            down = min(LANES // across, steps - top)
            for t in range(down):
                for i in range(across):
                    day = np.uint32(top + t + passed[left + i]) // np.uint32(steps_per_day)
                    wanted[t * across + i] = day * places + left + i
                for row in range(count):
                    for i in range(np.uintp(across)):
                        tile[np.uintp(row * LANES + t * across) + i] = x[row, top + t, first + i]
            _fetch_days(daily, wanted, held, today)
            for member in range(members):
                matmul.dense(layers.first[member], tile, 0, all_inputs, count, hidden, 0, LANES, LINEAR)
                shifts = np.uintp((member + 1) * per_member - width * LANES)
                scales = shifts - np.uintp(width * LANES)
                for i in range(np.uintp(width * LANES)):
                    hidden[i] = max(hidden[i] * (_ONE + today[scales + i]) + today[shifts + i], _ZERO)
                matmul.sparse_dense(layers.middle[member], hidden, nonzero_inputs, spare, 0, RELU)
                matmul.dense(layers.head[member], spare, 0, all_inputs, width, hidden, 0, LANES, LINEAR)
                for output in range(outputs):
                    for t in range(down):
                        lane = np.uintp(output * LANES + t * across)
                        of_day = lane + np.uintp(member * per_member)
                        if output >= len(evaporates):
                            for i in range(np.uintp(across)):
                                y[output, member, top + t, first + i] = today[of_day + i]
                        elif evaporates[output]:
                            for i in range(np.uintp(across)):
                                share = _sigmoid(hidden[lane + i]) * most_share[top + t, first + i]
                                y[output, member, top + t, first + i] = today[of_day + i] * share
                        else:
                            for i in range(np.uintp(across)):
                                y[output, member, top + t, first + i] = today[of_day + i] + hidden[lane + i]


@kernel
def _fetch_days(daily: ndarray, wanted: ndarray, held: ndarray, today: ndarray) -> None:
    """Give each lane of `today` the column of `daily` that is `wanted`, unless it is the one already `held`."""
    for lane in range(np.uintp(LANES)):
        if wanted[lane] != held[lane]:
            held[lane], column = wanted[lane], np.uintp(wanted[lane])
            for row in range(np.uintp(len(daily))):
                today[row * np.uintp(LANES) + lane] = daily[row, column]


@numba.njit(inline="always")
def _sigmoid(x: np.float32) -> np.float32:
    return _ONE / (_ONE + np.exp(-x))
