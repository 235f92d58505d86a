"""The moving averages and water deficits on a torch device, over all steps at once: a card is slow to go one by one.

`definitions` has the same recurrences as plain loops. All tensors lie on one device, and none is changed.
"""

import torch
from torch import Tensor

from fluxnets.runtime.kernel_check import CheckedKernel

MOST_HALVINGS = 900  # in one call of `moving_averages`: float64 reaches 2**1023, and the values need room too


def moving_averages(
    x: Tensor, sources: Tensor, halvings: Tensor, means: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Exponential moving averages, as running sums in which each step outweighs the one before.

    Args:
        x: Float32 features `(time, place, feature)`.
        sources: `(average,)`: the column that each follows.
        halvings: Float64 `(average,)`: the length of a step in half-lives. All steps have `MOST_HALVINGS` at most.
        means: Float64 `(place, average)`, before the first step.
        weights: Float64 `(average,)`: the total weight of the steps before, from 0 to 1.

    Returns:
        The averages `(time, place, average)`, and the means and the weights after the last step.
    """
    steps = torch.arange(1, len(x) + 1, device=x.device)
    growth = (steps[:, None, None] * halvings).exp2()  # (time, 1, average)
    step_weights = growth * (1 - (-halvings).exp2())
    total_weights = weights + (growth - 1)
    averages = (x.index_select(2, sources) * step_weights).cumsum_(dim=0).add_(means * weights).div_(total_weights)
    return averages.float(), averages[-1].clone(), (total_weights / growth)[-1, 0]


def water_deficits(
    potential: Tensor, rain: Tensor, capacities: Tensor, hours: float, deficits: Tensor
) -> tuple[Tensor, Tensor]:
    """The water missing from buckets that rain fills and evaporation empties.

    A step turns a deficit `d` into `max(kept * d + gain, floor)`, and so does any run of steps. Runs are joined in
    pairs until each reaches back to the start, which takes ten rounds for a thousand steps.

    Args:
        potential: Potential evaporation `(time, place)` in mm/h.
        rain: `(time, place)` in mm/h.
        capacities: Float64 `(bucket,)` in mm.
        hours: The length of a step.
        deficits: Float64 `(place, bucket)` in mm, before the first step.

    Returns:
        The deficits `(time, place, bucket)`, and in float64 those after the last step.
    """
    drying = (potential[..., None] * (hours / capacities)).clamp_(max=1)  # the share of the water that evaporates
    kept, floor = 1 - drying, torch.zeros_like(drying)
    gain = drying * capacities - rain[..., None].clamp(min=0).double() * hours
    reach = 1
    while reach < len(rain):
        earlier, later = slice(-reach), slice(reach, None)
        floor[later] = torch.addcmul(gain[later], kept[later], floor[earlier]).maximum(floor[later])
        gain[later] = torch.addcmul(gain[later], kept[later], gain[earlier])
        kept[later] = kept[later] * kept[earlier]
        reach *= 2
    series = torch.addcmul(gain, kept, deficits).maximum(floor)
    return series.float(), series[-1].clone()


fastest_moving_averages = CheckedKernel(moving_averages, "fluxnets.features.backends.fused:moving_averages")
fastest_water_deficits = CheckedKernel(water_deficits, "fluxnets.features.backends.fused:water_deficits")
