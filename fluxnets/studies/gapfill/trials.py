"""Artificial gaps, which tell a method's skill and the uncertainty of its fills."""

import numpy as np
import pandas as pd

from fluxnets.studies.gapfill.site import Site

# Each length's hours, and how many such gaps a year gets. Together they hide a quarter of it.
LENGTHS = {"3 months": (2184, 0.4), "1 month": (720, 1.2), "1 week": (168, 2), "1 day": (24, 8), "1 hour": (1, 100)}
SKILL_COLUMNS = ["site", "flux", "method", "gap", "n", "rmse", "bias", "gap_error"]
_BINS = 8


def place_gaps(site: Site) -> tuple[np.ndarray, np.ndarray]:
    """For each step, the number of its gap from 1, or 0; and for each such number, its position in `LENGTHS`.

    Gaps do not touch, and none takes more than a third of the record.
    """
    rng, steps = site.rng("gaps"), site.span[1] - site.span[0]
    gap, kinds = np.zeros(steps, np.int32), [-1]
    for kind, (hours, yearly) in enumerate(LENGTHS.values()):
        length = hours * site.per_day // 24
        wanted, margin = int(yearly * steps / site.per_day / 365 + rng.random()), min(length, 7 * site.per_day)
        for start in rng.integers(steps - length, size=20 * wanted) if 0 < length <= steps / 3 else ():
            if wanted and not gap[max(start - margin, 0) : start + length + margin].any():
                gap[start : start + length], wanted = len(kinds), wanted - 1
                kinds.append(kind)
    return gap, np.array(kinds)


def skill(errors: np.ndarray, gap: np.ndarray, kinds: np.ndarray) -> list[tuple]:
    """For each length: the steps scored, RMSE, bias, and the root mean square of the gaps' mean errors."""
    rows = []
    for kind, name in enumerate(LENGTHS):
        if (chosen := np.isfinite(errors) & (kinds[gap] == kind)).any():
            own = pd.Series(errors[chosen], dtype=float)
            means = own.groupby(gap[chosen]).transform("mean")
            rows.append((name, len(own), np.sqrt((own**2).mean()), own.mean(), np.sqrt((means**2).mean())))
    return rows


def spread(estimates: np.ndarray, tried: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The RMSE to expect of `estimates`, from the `errors` of the `tried` estimates of like size."""
    known = np.flatnonzero(np.isfinite(errors))
    if not len(known):
        return np.full(len(estimates), np.nan)
    parts = np.array_split(known[np.argsort(tried[known])], np.clip(len(known) // 50, 1, _BINS))
    return np.interp(estimates, [tried[p].mean() for p in parts], [np.sqrt(np.mean(errors[p] ** 2)) for p in parts])


def persistence(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Gaps' hours, ascending, and the share of a step's error that remains in such a gap's mean, over all sites."""
    shares = ((table["gap_error"] / table["rmse"]) ** 2).groupby(table["gap"]).mean().dropna() ** 0.5
    names = [name for name in reversed(LENGTHS) if name in shares]
    return np.array([LENGTHS[name][0] for name in names] or [1]), np.array(list(shares[names]) or [1])
