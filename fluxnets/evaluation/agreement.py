"""Taylor's statistics and relative errors, from sums that add up over sites, at calendar steps and in extremes."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from fluxnets.evaluation.metrics import ABOUT_ZERO, ROUNDING, kling_gupta
from fluxnets.evaluation.scales import at_periods

SUMS = ["n", "o", "p", "oo", "pp", "op"]  # of the observed and the predicted values, and of their products
ALWAYS = "all"
#: The driver that defines each extreme.
EXTREMES = {"heat": "TA", "high VPD": "VPD", "drought": "SPEI"}
PERCENTILE, DROUGHT = 95, -1.5


def site_sums(
    first: int,
    observed: np.ndarray,
    predicted: np.ndarray,
    weather: Mapping[str, np.ndarray],
    step: str,
    day_share: float,
) -> Iterator[tuple]:
    """Scale, condition and `SUMS` at `step` and each longer period; for days, also in and outside each extreme.

    All series are `(time,)` from the interval numbered `first`. `weather` holds any of the `EXTREMES`' drivers.
    """
    periods = at_periods(first, observed, predicted, step, day_share)
    for scale, (_, pairs) in periods.items():
        yield scale, ALWAYS, *_sums(pairs)
    scale = "daily" if "daily" in periods else next(iter(periods))
    numbers, pairs = periods[scale]
    for condition, name in EXTREMES.items():
        if name in weather and np.isfinite(weather[name]).any():
            # Percentiles are of the whole record, not only of the days with a flux.
            known, (values, _) = at_periods(first, weather[name], weather[name], step, 0.8)[scale]
            extreme = (
                values < DROUGHT if name == "SPEI" else values > np.percentile(values if len(values) else 0, PERCENTILE)
            )
            for label, chosen in ((condition, extreme), (f"no {condition}", ~extreme)):
                yield scale, label, *_sums(pairs[:, np.isin(numbers, known[chosen])])


def _sums(pairs: np.ndarray) -> tuple:
    o, p = pairs
    return len(o), o.sum(), p.sum(), (o * o).sum(), (p * p).sum(), (o * p).sum()


def statistics(sums: pd.DataFrame) -> pd.DataFrame:
    """For each row of `SUMS`. `pbias` and `cv_rmse` are percentages, and need a mean above zero."""
    n = sums["n"].where(sums["n"] > 0)
    o, p, oo, pp, op = (sums[name] / n for name in SUMS[1:])
    observed, predicted = (
        (square - mean**2).where(square - mean**2 > ROUNDING * square) for square, mean in ((oo, o), (pp, p))
    )
    squared_error = (oo + pp - 2 * op).clip(lower=0)
    r, nsd = ((op - o * p) / (observed * predicted) ** 0.5).clip(-1, 1), (predicted / observed) ** 0.5
    return pd.DataFrame(
        {
            "n": sums["n"],
            "r2": r**2,
            "nse": 1 - squared_error / observed,
            "rmse": squared_error**0.5,
            "bias": p - o,
            "r": r,
            "kge": kling_gupta(r, nsd, p / o.where(o.abs() > ABOUT_ZERO * observed**0.5)),
            "nurmse": ((squared_error - (p - o) ** 2).clip(lower=0) / observed) ** 0.5,
            "nsd": nsd,
            "taylor_skill": 2 * (1 + r) / (nsd + 1 / nsd) ** 2,
            "pbias": 100 * (p - o) / o.where(o > 0),
            "cv_rmse": 100 * squared_error**0.5 / o.where(o > 0),
        }
    )
