"""Which solar day each step of a block belongs to, where days begin at a different step from place to place.

Days are numbered alike everywhere, from the one in which the record begins. Places are then never more than a day
apart, so all of them go through the same days together, however many longitudes they span.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fluxnets.features.spec import CLOCK
from fluxnets.models.neural.hybrid.inputs import HourInputs, pick_day_means
from fluxnets.models.water import Columns


class OpenDays(NamedTuple):
    """The one or two days that are not yet over at every place, between two blocks.

    Attributes:
        head_start: `(place,)`, how many steps of its first solar day each place had behind it as the record began.
        steps: How many steps of the first open day have passed at a place without a head start.
        means: The daily features `(feature, day, place)`, which count only where that day has begun. None at first.
    """

    head_start: Tensor
    steps: int = 0
    means: Tensor | None = None


class SolarDays(NamedTuple):
    """The days that a block of steps touches. Step `t` at place `i` lies in day `(t + passed[i]) // steps_per_day`.

    Attributes:
        means: The daily features, each `(day, place)`.
        passed: `(place,)`, the steps from the beginning of the first day to that of the block.
        steps_per_day: 24 for hours.
        finished: How many of the days are over everywhere when the block ends.
    """

    means: Columns
    passed: Tensor
    steps_per_day: int
    finished: int


def find_solar_days(
    hours: Columns, names: Sequence[str], inputs: HourInputs, before: OpenDays | None
) -> tuple[SolarDays, OpenDays]:
    """The days of a block, and those of them that stay open. The host never has to read a tensor for it.

    Args:
        hours: The block's features, each `(time, place)`.
        names: The daily features.
        inputs: Those of the hourly network, which know the length of a day.
        before: What the last block left open; None at first.
    """
    clock, per_day = hours[CLOCK], inputs.steps_per_day
    before = before or OpenDays(inputs.steps_into_day(clock[0]))
    passed, end = before.head_start + before.steps, before.steps + len(clock)
    # Every step carries its day's means, so they are read at the first step that is seen of each day.
    day_starts = torch.arange(0, end + per_day - 1, per_day, device=clock.device)[:, None] - passed
    rows = day_starts.clamp(0, len(clock) - 1)
    means = torch.stack([values.gather(0, rows) for values in pick_day_means(hours, names).values()])
    if before.means is not None:
        carried = slice(before.means.shape[1])
        means[:, carried] = torch.where(day_starts[carried] < 0, before.means, means[:, carried])
    finished, steps = divmod(end, per_day)
    days = SolarDays(dict(zip(names, means, strict=True)), passed, per_day, finished)
    return days, OpenDays(before.head_start, steps, means[:, finished:].clone())
