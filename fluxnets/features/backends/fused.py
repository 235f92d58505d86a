"""The moving averages and water deficits as Triton kernels, which pass over a block once.

Each thread takes one series, such as one average at one place, through all steps. Offsets are 64-bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SERIES = tl.constexpr(128)  # in one program, one for each of its threads
_STEPS_AHEAD = tl.constexpr(4)  # that are being read, so that no step waits for the memory


def moving_averages(
    x: Tensor, sources: Tensor, halvings: Tensor, means: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """As `recurrences.moving_averages`."""
    averages = x.new_empty(len(x), *means.shape)
    means, next_weights = means.clone(memory_format=torch.contiguous_format), torch.empty_like(weights)
    _average[(triton.cdiv(means.numel(), _SERIES.value),)](
        x.contiguous(), sources, halvings, means, weights, next_weights, averages, *x.shape, len(sources)
    )
    return averages, means, next_weights


def water_deficits(
    potential: Tensor, rain: Tensor, capacities: Tensor, hours: float, deficits: Tensor
) -> tuple[Tensor, Tensor]:
    """As `recurrences.water_deficits`."""
    series = rain.new_empty(len(rain), *deficits.shape)
    deficits = deficits.clone(memory_format=torch.contiguous_format)
    _drain[(triton.cdiv(deficits.numel(), _SERIES.value),)](
        potential.contiguous(), rain.contiguous(), capacities, deficits, series, *series.shape, hours
    )
    return series, deficits


@triton.jit(do_not_specialize=["steps", "places", "features", "count"])
def _average(
    x: tl.tensor,
    sources: tl.tensor,
    halvings: tl.tensor,
    means: tl.tensor,
    weights: tl.tensor,
    next_weights: tl.tensor,
    averages: tl.tensor,
    steps: tl.int64,
    places: tl.int64,
    features: tl.int64,
    count: tl.int64,
) -> None:
    """Move the `means` on, and fill in `next_weights` and the `averages`, of which each place has `count`."""
    series = tl.program_id(0).to(tl.int64) * _SERIES + tl.arange(0, _SERIES)
    inside, place, average = series < places * count, series // count, series % count
    rate = 1 - tl.exp2(-tl.load(halvings + average))
    mean, weight = tl.load(means + series, inside), tl.load(weights + average)
    x += place * features + tl.load(sources + average)
    averages += series
    for _ in tl.range(steps, num_stages=_STEPS_AHEAD):
        weight += rate * (1 - weight)
        mean += rate / weight * (tl.load(x, inside) - mean)
        tl.store(averages, mean, inside)
        x += places * features
        averages += places * count
    tl.store(means + series, mean, inside)
    tl.store(next_weights + average, weight, place == 0)


@triton.jit(do_not_specialize=["steps", "places", "buckets"])
def _drain(
    potential: tl.tensor,
    rain: tl.tensor,
    capacities: tl.tensor,
    deficits: tl.tensor,
    all_steps: tl.tensor,
    steps: tl.int64,
    places: tl.int64,
    buckets: tl.int64,
    hours: tl.constexpr,
) -> None:
    """Move the `deficits` on, and write those of `all_steps`. `where` keeps a NaN, which `maximum` would drop."""
    series = tl.program_id(0).to(tl.int64) * _SERIES + tl.arange(0, _SERIES)
    inside, at = series < places * buckets, series // buckets
    capacity, deficit = tl.load(capacities + series % buckets), tl.load(deficits + series, inside)
    all_steps += series
    for _ in tl.range(steps, num_stages=_STEPS_AHEAD):
        drying = tl.load(potential + at, inside) * (hours / capacity)
        fallen = tl.load(rain + at, inside).to(tl.float64) * hours
        deficit += (capacity - deficit) * tl.where(drying > 1, 1.0, drying) - tl.where(fallen < 0, 0.0, fallen)
        deficit = tl.where(deficit < 0, 0.0, deficit)
        tl.store(all_steps, deficit, inside)
        at += places
        all_steps += places * buckets
    tl.store(deficits + series, deficit, inside)
