"""Score tables: every metric at every scale, per site and as medians."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from fluxnets.evaluation.metrics import Metrics, compare
from fluxnets.evaluation.scales import SCALES, at_scales

METRICS = Metrics._fields
ALL_SITES = "all"


class SiteSeries(NamedTuple):
    """One target at one site. `observed` and `predicted` are `(time,)`, in one unit, and NaN where not valid."""

    site: str
    target: str
    first: int
    """The number of the first interval, from `timeaxis.index_of` in local time."""
    observed: np.ndarray
    predicted: np.ndarray


def score_sites(series: Iterable[SiteSeries], step: str, *, day_share: float = 0.5) -> pd.DataFrame:
    """A row for each target, scale and site, with columns `target, scale, site, n, nse, rmse, bias, r, kge`.

    `n` counts the values compared; a site too short for a scale has 0 and NaN metrics. The spatial scale has one row
    per target, whose site is "all". `series` is read one at a time, so a generator keeps memory flat.
    """
    rows: dict[str, list[tuple]] = defaultdict(list)
    site_means = defaultdict(list)
    for site, target, first, observed, predicted in series:
        scales = at_scales(first, observed, predicted, step, day_share=day_share)
        site_means[target].append(scales.pop("spatial"))
        rows[target] += [_row(scale, site, pairs) for scale, pairs in scales.items()]
    table = []
    for target, means in site_means.items():
        rows[target].append(_row("spatial", ALL_SITES, np.hstack(means)))
        table += [(target, *row) for row in sorted(rows[target], key=lambda row: SCALES.index(row[0]))]
    return pd.DataFrame(table, columns=["target", "scale", "site", "n", *METRICS])


def medians(scores: pd.DataFrame) -> pd.DataFrame:
    """The median over sites of a `score_sites` table, with columns `target, scale, sites, nse, rmse, bias, r, kge`.

    `sites` counts the sites that have values at the scale. Undefined metrics are left out of their median.
    """
    table = []
    for target, of_target in scores.groupby("target", sort=False):
        for scale, rows in sorted(of_target.groupby("scale"), key=lambda group: SCALES.index(group[0])):
            sites = rows["n"].sum() if scale == "spatial" else (rows["n"] > 0).sum()
            table.append((target, scale, int(sites), *(rows[metric].dropna().median() for metric in METRICS)))
    return pd.DataFrame(table, columns=["target", "scale", "sites", *METRICS])


def _row(scale: str, site: str, pairs: np.ndarray) -> tuple:
    return (scale, site, pairs.shape[1], *compare(*pairs))
