"""A site's observations and a land model's output, brought onto the same intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fluxnets import timeaxis
from fluxnets.evaluation.metrics import compare
from fluxnets.studies.plumber.outputs import Series
from fluxnets.towers.resample import GOOD_SHARE
from fluxnets.towers.store import TowerStore
from fluxnets.variables import Flag

_LONGEST_SHIFT = 14  # hours, which covers output in UTC
_FEWEST_CHANGES, _CLEAR_GAIN = 100, 0.05


@dataclass(frozen=True)
class Tower:
    """One site over its own record. Its series are `(time,)`, from the interval numbered `first`."""

    store: TowerStore
    site: str

    @cached_property
    def span(self) -> tuple[int, int]:
        return self.store.record(self.site)

    def read(self, name: str, worst: int = Flag.UNKNOWN) -> np.ndarray:
        return self.store.read(self.site, name, *self.span, worst)

    def on_steps(self, series: Series) -> np.ndarray | None:
        """Output at the tower's step or finer as a series of the tower; None for coarser output."""
        low, high = (
            timeaxis.index_of(times, self.store.step) - self.span[0] for times in (series.start, series.end - 1)
        )
        if (high > low).any():
            return None
        size = self.span[1] - self.span[0]
        inside = (low >= 0) & (low < size) & np.isfinite(series.values)
        seconds = (series.end - series.start)[inside].astype(float)
        covered, sums = (np.bincount(low[inside], part, size) for part in (seconds, seconds * series.values[inside]))
        whole = np.diff(timeaxis.edges(*self.span, self.store.step)).astype(float)
        return sums / np.where(covered >= 0.99 * whole, covered, np.nan)

    def means(self, values: np.ndarray, over: Series) -> np.ndarray:
        """The mean of a series over each interval of coarser output; NaN where under 80% of it is known."""
        cuts = np.array([timeaxis.index_of(times, self.store.step) - self.span[0] for times in (over.start, over.end)])
        known, sums = (
            np.diff(np.r_[0, part.cumsum(dtype=np.float64)][cuts.clip(0, len(values))], axis=0)[0]
            for part in (np.isfinite(values), np.nan_to_num(values))
        )
        return sums / np.where(known >= GOOD_SHARE * (cuts[1] - cuts[0]), known, np.nan)

    def shift(self, modelled: np.ndarray, observed: np.ndarray) -> int:
        """The steps by which a model's turbulent heat is late, as when its stamps are the intervals' ends.

        Clouds make fluxes jump at once in any model, so changes from step to step line up sharply only at the right
        shift, whatever the model's own inertia. The observed flux and the sunlight must both say so.
        """
        step = self.store.step
        reach = round(_LONGEST_SHIFT / timeaxis.HOURS[step]) if timeaxis.is_subdaily(step) else 1
        found, own = set(), np.diff(modelled)
        for reference in map(np.diff, (observed, self.read("SW_IN"))):
            if np.isfinite(reference + own).sum() >= _FEWEST_CHANGES:
                fits = {lag: _correlation(moved(own, lag), reference) for lag in range(-reach, reach + 1)}
                best = max(fits, key=fits.__getitem__)
                found.add(best if fits[best] > max(fits[0], 0.1) + _CLEAR_GAIN else 0)
        return found.pop() if len(found) == 1 else 0


def moved(values: np.ndarray, steps: int) -> np.ndarray:
    """A series moved earlier by `steps`."""
    return np.pad(values, abs(steps), constant_values=np.nan)[abs(steps) + steps :][: len(values)]


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    known = np.isfinite(one + other)
    return float(np.nan_to_num(compare(one[known], other[known]).r))
