"""A run's intervals and area of applicability, from its out-of-fold predictions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fluxnets.evaluation import applicability, intervals
from fluxnets.evaluation.intervals import Interval
from fluxnets.models.sites import SiteData, monthly_means
from fluxnets.runs.trust import Trust
from fluxnets.training import folds
from fluxnets.training.setups import Setup

SCALES = ("step", "monthly")
COVERAGE_COLUMNS = ["target", "scale", "site", "n", "covered"]


@dataclass
class Calibration:
    """`held_out[group][scale][target]` is calibrated on the sites of the other groups; `trust` on all."""

    setup: Setup
    group_of: pd.Series
    trust: Trust
    held_out: dict[int, dict[str, dict[str, Interval]]]

    @classmethod
    def of(cls, setup: Setup, predictions: Iterator[tuple[SiteData, np.ndarray]]) -> "Calibration":
        corpus, group_of = setup.survey.corpus, _groups(setup)
        features = list(corpus.spec.climate)
        samples: dict[tuple[str, str], dict[str, np.ndarray]] = defaultdict(dict)
        climates = []
        for data, predicted in predictions:
            for key, pairs in _pairs(setup, data, predicted).items():
                samples[key][data.name] = intervals.thinned(pairs)
            climates.append(_climate(data, [corpus.spec.names.index(name) for name in features], corpus.spec.step))

        def without(group: int | None) -> dict[str, dict[str, Interval]]:
            found: dict[str, dict[str, Interval]] = {scale: {} for scale in SCALES}
            for (scale, target), sites in samples.items():
                if interval := intervals.calibrate([pairs for site, pairs in sites.items() if group_of[site] != group]):
                    found[scale][target] = interval
            return found

        seen = applicability.aligned(np.array(climates), corpus.store.sites.loc[corpus.sites, "lat"].to_numpy())
        # Errors at sites that a model has learnt from would promise too much anywhere else.
        elsewhere = {scale: {} for scale in SCALES} if setup.split.cuts_time else without(None)
        trust = Trust(elsewhere, features, seen, group_of[corpus.sites].to_numpy())
        return cls(setup, group_of, trust, {group: without(group) for group in set(group_of)})

    def own(self, site: str) -> dict[str, dict[str, Interval]]:
        """The intervals for a site, to which it and its group gave nothing."""
        return self.held_out[self.group_of[site]]

    def coverage(self, data: SiteData, predicted: np.ndarray) -> list[tuple]:
        """For each scale and target, a site's number of observations, and the share inside its intervals."""
        return [
            (target, scale, data.name, pairs.shape[1], interval.covers(pairs).mean())
            for (scale, target), pairs in _pairs(self.setup, data, predicted).items()
            if pairs.size and (interval := self.own(data.name)[scale].get(target))
        ]


def _groups(setup: Setup) -> pd.Series:
    """The folds of a split by site; otherwise, and for very many folds, eight groups of neighbourhoods."""
    table, corpus = setup.split.table, setup.survey.corpus
    if table["site"].is_unique and setup.split.count <= 2 * folds.DEFAULT_FOLDS:
        return table.set_index("site")["fold"]
    return folds.neighbourhoods(corpus.store.sites.loc[corpus.sites], setup.config.split.distance) % folds.DEFAULT_FOLDS


def _pairs(setup: Setup, data: SiteData, predicted: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
    corpus, found = setup.survey.corpus, {}
    for target, *series in zip(corpus.targets, data.y[data.lead :].T, predicted.T, strict=True):
        found["step", target] = intervals.step_pairs(*series)
        found["monthly", target] = intervals.monthly_pairs(data.first, series[0], series[1], corpus.spec.step)
    return found


def _climate(data: SiteData, columns: list[int], step: str) -> np.ndarray:
    """`(month, feature)`. The spin-up year counts too, so that every month is there."""
    return np.nan_to_num(monthly_means(data.x[:, columns], data.first - data.lead, step))
