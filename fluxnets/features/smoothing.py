"""Savitzky–Golay smoothing of satellite series, over the 80 days that ten MODIS composites span."""

import numpy as np

from fluxnets import timeaxis
from fluxnets.features.kernels import Array

_HALF_WINDOW_DAYS = 40


def reach(step: str) -> int:
    """The steps on each side that affect a value."""
    return round(_HALF_WINDOW_DAYS * 24 / timeaxis.HOURS[step])


def savitzky_golay(values: Array, step: str) -> Array:
    """Each of `values` `(time, place)` from a parabola through its window; as it was where that holds a gap."""
    half, stride = reach(step), timeaxis.steps_per_day(step)
    length, out = len(values) - 2 * half, values + 0
    if length > 0:
        weights = np.linalg.pinv(np.vander(np.arange(-half, half + 1, stride) / half, 3))[-1].tolist()
        fitted: Array = sum(weight * values[tap * stride :][:length] for tap, weight in enumerate(weights))
        known = fitted == fitted  # for arrays and tensors alike
        out[half:-half][known] = fitted[known]
    return out
