"""The hybrid model's hourly networks on a GPU, in float32. No hidden unit is ever written to memory.

In stock torch, the hidden units and the steering of every step take several times the memory traffic of all else.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fluxnets.models.neural.hybrid.module import MOST_SHARE
from fluxnets.models.neural.hybrid.solar_days import SolarDays
from fluxnets.models.neural.hybrid.stacked import StackedHourNetwork

_PLACES = tl.constexpr(128)  # in one program, with a place for each thread
_STEPS = tl.constexpr(24)  # in one program: a day's steering is then read from memory about once
_MOST_SHARE = tl.constexpr(MOST_SHARE)
_LEAST_SIDE = 16  # of a matrix in `tl.dot`


def run_hours(
    network: StackedHourNetwork, inputs: Tensor, light: Tensor, daily: Tensor, count: int, days: SolarDays
) -> Tensor:
    """As `StackedHourNetwork.forward`."""
    (members, width, input_count), (steps, places) = network.first.weight.shape, light.shape
    layers = (network.first, network.second, network.head)
    y = torch.empty(count, members, steps, places, device=light.device)
    _hours[(members * triton.cdiv(places, _PLACES.value) * triton.cdiv(steps, _STEPS.value),)](
        *(values.contiguous() for values in (inputs, light, daily, days.passed)),
        *(values.contiguous() for layer in layers for values in (layer.weight, layer.bias)),
        y,
        members,
        steps,
        places,
        day_count=daily.shape[2],
        steps_per_day=days.steps_per_day,
        inputs=input_count,
        width=width,
        daily_outputs=daily.shape[1],
        outputs=count,
        evaporates=network.evaporates,
        side=max(_LEAST_SIDE, triton.next_power_of_2(max(input_count, width))),
    )
    return y


@triton.jit
def _read_layer(
    weights: tl.tensor,
    biases: tl.tensor,
    member: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    side: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A member's weights and its column of biases, filled up with zeros to `side` rows and columns."""
    row, column = tl.arange(0, side)[:, None], tl.arange(0, side)[None, :]
    weight = tl.load(weights + (member * rows + row) * columns + column, (row < rows) & (column < columns), 0.0)
    return weight, tl.load(biases + member * rows + row, row < rows, 0.0)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["members", "steps", "places", "day_count"])
def _hours(
    x: tl.tensor,
    light: tl.tensor,
    daily: tl.tensor,
    passed: tl.tensor,
    first_weights: tl.tensor,
    first_biases: tl.tensor,
    second_weights: tl.tensor,
    second_biases: tl.tensor,
    head_weights: tl.tensor,
    head_biases: tl.tensor,
    y: tl.tensor,
    members: tl.int64,
    steps: tl.int64,
    places: tl.int64,
    day_count: tl.int64,
    steps_per_day: tl.constexpr,
    inputs: tl.constexpr,
    width: tl.constexpr,
    daily_outputs: tl.constexpr,
    outputs: tl.constexpr,
    evaporates: tl.constexpr,
    side: tl.constexpr,
) -> None:
    """The programs of all members for the same steps and places follow each other, so the cache serves their inputs."""
    program, place_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(places, _PLACES)
    member, block = program % members, program // members
    place, top = block % place_blocks * _PLACES + tl.arange(0, _PLACES), block // place_blocks * _STEPS
    unit, inside = tl.arange(0, side)[:, None], place < places
    per_series, per_daily_output = steps.to(tl.int64) * places, day_count.to(tl.int64) * places
    first, first_bias = _read_layer(first_weights, first_biases, member, width, inputs, side)
    second, second_bias = _read_layer(second_weights, second_biases, member, width, width, side)
    head_start = tl.load(passed + place, inside, 0).to(tl.int32)
    for t in range(top, tl.minimum(top + _STEPS, steps)):
        at, day = t * places + place, (head_start + tl.cast(t, tl.int32)) // steps_per_day
        today = daily + member * daily_outputs * per_daily_output + day.to(tl.int64) * places + place
        scales, is_unit = today[None, :] + (daily_outputs - 2 * width + unit) * per_daily_output, unit < width
        scale = tl.load(scales, is_unit & inside[None, :], 0.0)
        shift = tl.load(scales + width * per_daily_output, is_unit & inside[None, :], 0.0)
        hidden = tl.load(x + unit * per_series + at[None, :], (unit < inputs) & inside[None, :], 0.0)
        hidden = _relu((tl.dot(first, hidden, input_precision="ieee") + first_bias) * scale + shift)
        hidden = _relu(tl.dot(second, hidden, input_precision="ieee") + second_bias)
        for output in tl.static_range(outputs):
            value = tl.load(today + output * per_daily_output, inside)
            if output < len(evaporates):
                row = member * len(evaporates) + output
                head = tl.load(head_weights + row * width + unit, is_unit, 0.0)
                departure = tl.sum(head * hidden, axis=0) + tl.load(head_biases + row)
                if evaporates[output]:
                    value *= tl.sigmoid(departure) * (_MOST_SHARE * tl.load(light + at, inside))
                else:
                    value += departure
            tl.store(y + (output * members + member) * per_series + at, value, inside)
