"""Checks of a site's values."""

from dataclasses import replace

import numpy as np

from fluxnets import timeaxis
from fluxnets.errors import listing
from fluxnets.towers.columns import PREFERENCE
from fluxnets.towers.record import Series
from fluxnets.variables import Flag, describe


def flag_out_of_range(series: Series, name: str) -> tuple[Series, int]:
    """`series` with its implausible values flagged, and their number."""
    variable, values = describe(name), series.values
    if variable.kind == "total":
        values = values / timeaxis.HOURS[series.step]
    outside = (values < variable.low) | (values > variable.high)
    if not outside.any():
        return series, 0
    flags = np.where(outside, np.uint8(Flag.OUT_OF_RANGE), series.flags)
    return replace(series, flags=flags, good=np.where(outside, 0, series.good)), int(outside.sum())


def remarks(series: dict[str, Series]) -> list[str]:
    """What a user should know about a site's variables before training on them."""
    fluxes = {name: one for name, one in series.items() if describe(name).kind == "flux"}
    groups = {
        "no flag column": [name for name, one in fluxes.items() if not one.flag_source],
        "no good values": [name for name, one in fluxes.items() if not (one.flags <= Flag.GOOD).any()],
        "own columns": [name for name in series if name not in PREFERENCE],
    }
    notes = [f"{what}: {listing(names)}" for what, names in groups.items() if names]
    return notes if fluxes else [*notes, "no fluxes"]
