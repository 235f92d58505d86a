"""The units that gridded files declare, converted to those of the stores, and a check that they were true."""

import re
from functools import cache

import numpy as np

from fluxnets.errors import UserError, listing
from fluxnets.variables import describe

_WILD_MARGIN = 0.25  # of a variable's range at towers; the globe is colder and higher than any tower
_MOST_WILD = 0.01


@cache
def conversion(given: str, name: str, hours: float, source: str) -> tuple[float, float]:
    """The scale and offset from the unit `given` to that of the store's variable `name`, at a step of `hours`."""
    wanted, seconds = describe(name).units, hours * 3600
    if not wanted:
        return 1, 0
    ratios = dict.fromkeys(("1", "", "-", "none", "unitless", "dimensionless", name), 1.0)
    scales: dict[str, dict[str, float]] = {
        "degC": {"K": 1, "degC": 1},
        "K": {"K": 1, "degC": 1},
        "hPa": {"Pa": 0.01, "hPa": 1, "kPa": 10},
        "kPa": {"Pa": 0.001, "hPa": 0.1, "kPa": 1},
        "W m-2": {"W m-2": 1, "J m-2": 1 / seconds, "MJ m-2": 1e6 / seconds},
        "mm": {"m": 1000, "mm": 1, "kg m-2": 1, "kg m-2 s-1": seconds, "mm h-1": hours, "mm d-1": hours / 24},
        "%": {"%": 1, "1": 100, "m3 m-3": 100},
        "1": ratios,
        "m2 m-2": {"m2 m-2": 1, **ratios},
    }
    known = scales.get(wanted, {wanted: 1})
    for unit, scale in known.items():
        if _spell(unit) == _spell(given):
            return scale, {("K", "degC"): -273.15, ("degC", "K"): 273.15}.get((unit, wanted), 0)
    found = f"is in '{given}'" if given else "has no units"
    raise UserError(f"{source} {found}. Give it a `units` attribute out of: {listing(filter(None, known))}.")


def screen(values: np.ndarray, name: str, hours: float, source: str) -> np.ndarray:
    """`values` with stray impossible ones made NaN. Many of them betray a wrong unit, and are refused."""
    variable = describe(name)
    margin = _WILD_MARGIN * (variable.high - variable.low)
    high = (variable.high + margin) * (hours if variable.kind == "total" else 1)
    wild = (values < variable.low - margin) | (values > high) | np.isinf(values)
    if not wild.any():
        return values
    if wild.sum() > max(1, _MOST_WILD * np.count_nonzero(~np.isnan(values))):
        raise UserError(
            f"{source} gives impossible values of {name}, such as {np.median(values[wild]):.4g} {variable.units}. "
            "Check its units, scale factor and fill value."
        )
    return np.where(wild, np.nan, values)


def _spell(unit: str) -> str:
    """One spelling for `W m**-2`, `W/m2`, `W.m^-2` and the like."""
    text = re.sub(r"[\s*^._]", "", unit.lower().replace("²", "2").replace("µ", "u"))
    text = re.sub(r"/([a-z]+)(\d?)", lambda match: f"{match[1]}-{match[2] or 1}", text)
    for spelling, short in (
        (r"^(deg(rees?)?|°)?c(elsius)?$", "degc"),
        (r"^(deg(rees?)?)?k(elvin)?$", "k"),
        ("watts?", "w"),
        ("day", "d"),
        ("hour|hr", "h"),
        ("percent", "%"),
    ):
        text = re.sub(spelling, short, text)
    return text
