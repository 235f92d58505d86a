"""Sites into spatially grouped folds."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from fluxnets.errors import UserError, listing
from fluxnets.training.config import SplitSettings

log = logging.getLogger(__name__)
DEFAULT_FOLDS = 8
FEWEST_FOLDS = 3  # one each to test, to stop and to train on


def assign(sites: pd.DataFrame, usable: Sequence[str], split: SplitSettings) -> pd.Series:
    """The fold, from 0, of each usable site. `sites` holds `lat`, `lon` and `fold` for every chosen site.

    Folds are drawn over all chosen sites where that leaves none empty, so runs with other features share them.
    """
    usable = list(usable)
    neighbours = neighbourhoods(sites, split.distance)
    groups = neighbours[usable].nunique()
    if split.method in ("leave_one_site_out", "leave_n_sites_out"):
        size = split.n if split.method == "leave_n_sites_out" else 1
        count = max(min(-(-len(usable) // size), groups), FEWEST_FOLDS)
        if groups < count:
            raise _too_few(len(usable), groups, count)
        return _deal(neighbours[usable], count, split.seed)
    if split.folds is None and (sites["fold"] != "").any():
        return _from_table(sites["fold"], neighbours[usable], usable)
    count = split.folds or DEFAULT_FOLDS
    if groups < count:
        raise _too_few(len(usable), groups, count)
    fold_of = _deal(neighbours, count, split.seed)[usable]
    return fold_of if fold_of.nunique() == count else _deal(neighbours[usable], count, split.seed)


def neighbourhoods(sites: pd.DataFrame, degrees: float) -> pd.Series:
    """A label for each site, shared by all that a chain of steps of at most `degrees` connects."""
    lat, lon = (sites[name].to_numpy(float) for name in ("lat", "lon"))
    apart = np.hypot(lat[:, None] - lat, (lon[:, None] - lon + 180) % 360 - 180)
    return pd.Series(connected_components(apart <= degrees + 1e-9)[1], sites.index)


def _deal(neighbours: pd.Series, count: int, seed: int) -> pd.Series:
    sizes = neighbours.value_counts().sort_index()
    shuffled = sizes.iloc[np.random.default_rng(seed).permutation(len(sizes))]
    held, fold_of_group = np.zeros(count, int), {}
    for group, size in shuffled.sort_values(ascending=False, kind="stable").items():
        fold_of_group[group] = fold = int(held.argmin())
        held[fold] += size
    return neighbours.map(fold_of_group)


def _from_table(labels: pd.Series, neighbours: pd.Series, usable: list[str]) -> pd.Series:
    if blank := [site for site in usable if not labels[site]]:
        raise UserError(
            f"The table gives no FOLD for {listing(blank)}. Fill it in, or set split.folds to draw new folds."
        )
    labels, intended = labels[usable], 0
    numbers = pd.to_numeric(labels, errors="coerce")
    if numbers.notna().all():
        labels, intended = numbers, min(int(numbers.max() - min(numbers.min(), 1)) + 1, DEFAULT_FOLDS)
    fold_of = pd.Series(pd.factorize(labels, sort=True)[0], labels.index)
    if neighbours.nunique() < max(intended, FEWEST_FOLDS):
        raise _too_few(len(usable), neighbours.nunique(), max(intended, FEWEST_FOLDS))
    if fold_of.nunique() < FEWEST_FOLDS:
        raise UserError(
            f"The usable sites lie in {fold_of.nunique()} of the table's folds, but {FEWEST_FOLDS} are needed. "
            "Add sites, or set split.folds to draw new folds."
        )
    if parted := list(fold_of.index[fold_of.groupby(neighbours).transform("nunique") > 1]):
        log.warning("The table's FOLD parts neighbouring towers, which flatters the scores: %s", listing(parted))
    return fold_of


def _too_few(sites: int, groups: int, folds: int) -> UserError:
    return UserError(
        f"There are fewer site groups than folds: {sites} usable sites form {groups} groups of neighbouring towers, "
        f"for {folds} folds. Add sites, or lower split.folds (to {FEWEST_FOLDS} at least)."
    )
