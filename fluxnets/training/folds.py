"""Sites into spatially grouped folds."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from fluxnets.errors import UserError, listing
from fluxnets.training.config import DEFAULT_FOLDS, SplitSettings

log = logging.getLogger(__name__)
FEWEST_FOLDS = 3  # one each to test, to stop and to train on


def assign(
    sites: pd.DataFrame, usable: Sequence[str], split: SplitSettings, spread_first: Sequence[str] = ()
) -> pd.Series:
    """The fold, from 0, of each usable site.

    `sites` holds `lat`, `lon` and `fold` for every chosen site, and may hold the other columns of `Stores.site_table`.
    Folds are drawn over all chosen sites where that leaves none empty, so runs with other features share them.
    The sites in `spread_first` are dealt before the others, so that each fold gets its share of them.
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
        _check_no_rivals(sites.loc[usable])
        return _from_table(_completed_labels(sites, neighbours, split.seed), neighbours[usable], usable)
    count = split.folds or DEFAULT_FOLDS
    if groups < count:
        raise _too_few(len(usable), groups, count)
    fold_of = _deal_in_turn(neighbours, spread_first, count, split.seed)[usable]
    if fold_of.nunique() == count:
        return fold_of
    return _deal_in_turn(neighbours[usable], spread_first, count, split.seed)


def neighbourhoods(sites: pd.DataFrame, degrees: float) -> pd.Series:
    """A label for each site, shared by all that a chain of steps of at most `degrees` connects."""
    lat, lon = (sites[name].to_numpy(float) for name in ("lat", "lon"))
    apart = np.hypot(lat[:, None] - lat, (lon[:, None] - lon + 180) % 360 - 180)
    return pd.Series(connected_components(apart <= degrees + 1e-9)[1], sites.index)


def _deal(neighbours: pd.Series, count: int, seed: int, placed: pd.Series | None = None) -> pd.Series:
    """Each site's fold: whole neighbourhoods, largest first, go to the fold that holds the fewest sites.

    A neighbourhood with a site that is already `placed` in a fold goes there.
    """
    fold_of_group = {} if placed is None else placed.groupby(neighbours[placed.index]).first().to_dict()
    sizes = neighbours.value_counts().sort_index()
    held = np.zeros(count, int)
    for group, fold in fold_of_group.items():
        held[fold] += sizes[group]
    sizes = sizes.drop(list(fold_of_group))
    shuffled = sizes.iloc[np.random.default_rng(seed).permutation(len(sizes))]
    for group, size in shuffled.sort_values(ascending=False, kind="stable").items():
        fold_of_group[group] = fold = int(held.argmin())
        held[fold] += size
    return neighbours.map(fold_of_group)


def _deal_in_turn(neighbours: pd.Series, first: Sequence[str], count: int, seed: int) -> pd.Series:
    placed = _deal(neighbours[neighbours.index.isin(first)], count, seed)
    return _deal(neighbours, count, seed, placed)


def _check_no_rivals(sites: pd.DataFrame) -> None:
    if "rival_fold" not in sites:
        return
    disputed = sites[sites["rival_fold"] != ""]
    if len(disputed):
        found = [f"{site} ({row['fold']} and {row['rival_fold']})" for site, row in disputed.iterrows()]
        raise UserError(
            f"The stores give a site two values of FOLD: {listing(found)}. Make them agree, or set split.folds to "
            "draw new folds."
        )


def _completed_labels(sites: pd.DataFrame, neighbours: pd.Series, seed: int) -> pd.Series:
    """The FOLD of each site. One from a store without folds gets its neighbour's, or that of the smallest fold."""
    labels = sites["fold"]
    if "takes_any_fold" not in sites:
        return labels
    given = labels[labels != ""]
    numbers, names = pd.factorize(given, sort=True)
    dealt = _deal(neighbours, len(names), seed, placed=pd.Series(numbers, given.index))
    return labels.mask(sites["takes_any_fold"], dealt.map(dict(enumerate(names))))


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
