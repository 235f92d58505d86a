"""Which sites a run can use, and why not the others."""

import logging
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fluxnets import progress, timeaxis
from fluxnets.errors import UserError, listing, suggest
from fluxnets.features.spec import COMPUTED, DERIVED, GROUPS, MEMORY, FeatureSpec, expand
from fluxnets.models.corpus import Corpus, remember
from fluxnets.models.drivers import check_offered, driver_resolution, is_constant, is_night, with_categories
from fluxnets.models.sites import SiteData, UnusableSite, load_site
from fluxnets.towers.store import TowerStore
from fluxnets.training.config import SiteSettings, TrainSettings
from fluxnets.variables import FROM_LATENT_HEAT

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """The usable sites as a `corpus`, and a `table` of every chosen site.

    Its columns are `left_out` (the reason, or empty), `steps`, `real_drivers` (the share of steps without climatology)
    and, for each target, the valid steps `n_<target>` and those among them at night, `night_<target>`.
    """

    corpus: Corpus
    table: pd.DataFrame


def survey(config: TrainSettings) -> Survey:
    store = TowerStore(config.towers)
    spec, targets = FeatureSpec(with_categories(store, config.inputs), store.step), tuple(dict.fromkeys(config.targets))
    if not spec.names:
        raise UserError("features: memory is derived from other features. Add some, such as met.")
    if unused := [name for name in expand(config.features) if name not in config.inputs]:
        log.warning(
            "%s has fixed inputs, %s, and takes no %s", config.model["name"], listing(spec.names, 12), listing(unused)
        )
    check_offered(store, "feature", spec.drivers, also=[*GROUPS, MEMORY, *COMPUTED, *DERIVED])
    check_offered(store, "target", targets)
    for target in targets:
        for name in spec.names:
            if _flux_behind(target) in map(_flux_behind, DERIVED.get(name, (name,))):
                raise UserError(f"features: {name} holds the target {target} itself. Remove it from the features.")
    sites = _chosen(store, config.sites)
    cache_bytes = int(config.cache_gb * 1e9)
    rows: dict[str, dict] = {site: {"left_out": ""} for site in sites}
    for site in sites:
        if (problem := store.sites.at[site, "problem"]) and config.sites.include:
            log.warning("%s failed a check (%s), and is used since sites.include names it", site, problem)
        elif problem:
            rows[site]["left_out"] = f"failed a check ({problem}); name it in sites.include to use it anyway"
    checksums: dict[str, str] = {}
    # Only the sites that are used may set a driver's resolution, so a change in them can call for a second look.
    while (usable := [site for site in sites if not rows[site]["left_out"]]) and (
        (resolutions := _resolutions(store, usable, spec)) != spec.resolutions or not checksums
    ):
        spec, checksums = FeatureSpec(spec.names, spec.step, resolutions), {}
        for site in progress.track(usable, "Reading sites", len(usable)):
            try:
                data = load_site(store, site, spec, targets, config.max_flag)
                rows[site] |= _counts(store, data, targets, config)
                checksums[site] = remember(data, cache_bytes)
            except UnusableSite as reason:
                rows[site] = {"left_out": str(reason)}
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("site")
    return Survey(Corpus(store, spec, targets, config.max_flag, checksums, cache_bytes), table)


def _flux_behind(name: str) -> str:
    return FROM_LATENT_HEAT.get(name, name).removesuffix("_CORR")


def describe_left_out(table: pd.DataFrame) -> str:
    """The sites that are left out, grouped by reason; empty if there are none."""
    by_reason = defaultdict(list)
    for site, reason in table["left_out"].items():
        if reason:
            by_reason[reason].append(site)
    return " ".join(f"Left out, {reason}: {listing(sites, 40)}." for reason, sites in by_reason.items())


def _chosen(store: TowerStore, choice: SiteSettings) -> list[str]:
    for key, names in (("include", choice.include), ("exclude", choice.exclude)):
        for name in names:
            if name not in store.sites.index:
                raise UserError(f"sites.{key}: {store.path} has no site '{name}'. {suggest(name, store.sites.index)}")
    sites = [s for s in store.sites.index if s not in choice.exclude and (s in choice.include or not choice.include)]
    if not sites:
        raise UserError("sites.exclude leaves no site to train on.")
    return sites


def _resolutions(store: TowerStore, sites: list[str], spec: FeatureSpec) -> dict[str, timeaxis.Step]:
    """Each time-varying driver's coarsest resolution among the sites, which all of them are then given."""
    return {
        name: max((driver_resolution(store, site, name) for site in sites), key=timeaxis.HOURS.__getitem__)
        for name in spec.drivers
        if not is_constant(store, name)
    }


def _counts(store: TowerStore, data: SiteData, targets: tuple[str, ...], config: TrainSettings) -> dict[str, float]:
    valid = ~np.isnan(data.y[data.lead :])
    lacking = [name for name, has in zip(targets, valid.any(axis=0), strict=True) if not has]
    if len(lacking) >= (len(targets) if config.sites.partial else 1):
        raise UnusableSite(f"no {', '.join(lacking)} with a flag of {config.max_flag} or better")
    night = is_night(store, data.name, data.first, data.first + len(valid))
    counts = {"steps": len(valid), "real_drivers": float(data.real.mean())}
    for name, column in zip(targets, valid.T, strict=True):
        counts |= {f"n_{name}": int(column.sum()), f"night_{name}": int(column[night].sum())}
    return counts
