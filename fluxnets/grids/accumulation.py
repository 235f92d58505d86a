"""Telling ERA5-Land's daily running totals from ERA5's hourly amounts, and undoing them.

The two products share names, units and GRIB attributes, so only the values can tell.
"""

import numpy as np

from fluxnets.errors import UserError
from fluxnets.grids.fields import Field

_NOISE = {"P": 0.02, "SW_IN": 2.0, "LW_IN": 2.0}  # a fall that packing cannot explain, in mm or W h/m²
_PROOF = 3  # daily restarts with no fall in between
_SAMPLE_VALUES = 2**22
_LAND_SPACING = 0.1


def is_running_total(field: Field) -> bool:
    """Whether an hourly field only ever falls from 00:00 to 01:00. Reads until the values settle the question."""
    noise, last = _NOISE[field.name], int(field.indices[-1])
    hours = int(np.clip(_SAMPLE_VALUES // np.prod(field.grid.shape), 1, 240))
    restarts, rose = 0, False
    for first in range(int(field.indices[0]), last, hours):
        change = np.diff(field.read(first, min(first + hours, last) + 1, field.grid), axis=0)
        falls, midnight = (change < -noise).any(axis=(1, 2)), _from_midnight(first, len(change))
        if (falls & ~midnight).any():
            return False
        restarts += int(falls.sum())
        rose = rose or bool((change > noise).any())
        if restarts >= _PROOF:
            break
    # A record too short or too dry to show a restart is judged by its grid.
    return restarts > 0 or (rose and abs(field.grid.spacing - _LAND_SPACING) < 1e-3)


def hourly_amounts(totals: np.ndarray, first: int, field: Field) -> np.ndarray:
    """The amounts between consecutive stamps of running `totals`, which start at hour `first` since 1970."""
    amounts, midnight = np.diff(totals, axis=0), _from_midnight(first, len(totals) - 1)
    amounts[midnight] = totals[1:][midnight]
    if (amounts < -10 * _NOISE[field.name]).any():
        raise UserError(f"{field} mixes running totals with hourly amounts. Give either ERA5-Land or ERA5, unaltered.")
    return amounts


def _from_midnight(first: int, count: int) -> np.ndarray:
    return np.arange(first, first + count) % 24 == 0
