"""Annual sums of filled fluxes, with the uncertainty that the filling adds."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fluxnets import timeaxis
from fluxnets.studies.gapfill import trials
from fluxnets.towers.store import TowerStore
from fluxnets.variables import LEAST_MEASURED_SHARE, WHOLE_YEAR_SHARE, Flag, unit_of_sum

COLUMNS = ["site", "flux", "year", "sum", "sd", "unit", "coverage", "kept", "longest_gap_days"]


def annual_sums(filled: TowerStore, skill: pd.DataFrame) -> pd.DataFrame:
    """For each site and flux in the chosen method's `skill`. A year that the fill leaves incomplete has no sum."""
    rows = [
        (site, flux, *row)
        for flux, own in skill.groupby("flux", sort=False)
        for site in dict.fromkeys(own["site"])
        for row in _years(filled, site, str(flux), *trials.persistence(own))
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def _years(store: TowerStore, site: str, flux: str, lengths: np.ndarray, shares: np.ndarray) -> Iterator[tuple]:
    """Errors within a gap are as correlated as in artificial gaps of its length; those of two gaps are not."""
    hours, (factor, unit), (first, stop) = timeaxis.HOURS[store.step], unit_of_sum(flux), store.record(site)
    start, last = timeaxis.start_of(np.array([first, stop - 1]), store.step).astype("datetime64[Y]")
    for year in np.arange(start, last + 1):
        low, high = (int(n) for n in timeaxis.index_of(np.array([year, year + 1]), store.step))
        values = store.read(site, flux, low, high, Flag.UNKNOWN).astype(float)
        is_filled, sd = store.read(site, f"{flux}_FILLED", low, high) == 1, store.read(site, f"{flux}_SD", low, high)
        gap = np.unique((~is_filled).cumsum()[is_filled], return_inverse=True)[1]
        steps, summed = np.bincount(gap), np.bincount(gap, sd[is_filled])
        error = np.sqrt(np.sum((summed * np.interp(np.log(steps * hours), np.log(lengths), shares)) ** 2))
        coverage = np.isfinite(values).mean()
        kept = (np.isfinite(values) & ~is_filled).mean()
        counts = coverage >= WHOLE_YEAR_SHARE and kept >= LEAST_MEASURED_SHARE
        total = (np.nanmean(values) * len(values), error) if counts else (np.nan, np.nan)
        facts = (unit, coverage, kept, steps.max(initial=0) * hours / 24)
        yield year.astype(int) + 1970, *(factor * hours * amount for amount in total), *facts
