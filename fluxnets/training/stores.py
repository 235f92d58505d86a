"""The tower stores of a run: joined into one for each step, with one table of all their sites."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fluxnets import timeaxis
from fluxnets.errors import UserError, listing
from fluxnets.towers.store import JoinedStore, TowerStore

log = logging.getLogger(__name__)
SAME_PLACE_DEGREES = 0.1  # networks round a tower's coordinates differently, but not by ten kilometres


@dataclass(frozen=True)
class Stores:
    """The stores as they were `given`, and joined by step: the `finest`, and beside hours perhaps the `daily`."""

    given: tuple[TowerStore, ...]
    finest: TowerStore
    daily: TowerStore | None

    @classmethod
    def open(cls, paths: Sequence[str]) -> "Stores":
        """Raises a `UserError` if the stores' steps or sites do not go together."""
        given = tuple(TowerStore(path) for path in paths)
        steps = [step for step in timeaxis.STEPS if any(store.step == step for store in given)]
        is_hours_and_days = len(steps) == 2 and timeaxis.is_subdaily(steps[0]) and steps[1] == "1D"
        if len(steps) > 1 and not is_hours_and_days:
            found = ", ".join(f"{store.path} has {store.step}" for store in given)
            raise UserError(
                f"towers: these steps cannot be learnt from together: {found}. Give stores of one step, or of one "
                "step of hours and 1D. Ingest again with another --step."
            )
        _check_places(given)
        joined = [_join([store for store in given if store.step == step]) for step in steps]
        return cls(given, finest=joined[0], daily=joined[1] if is_hours_and_days else None)

    @property
    def by_step(self) -> list[TowerStore]:
        """One store for each step, finest first."""
        return [self.finest, self.daily] if self.daily else [self.finest]

    @property
    def name(self) -> str:
        """For messages."""
        return " or ".join(store.name for store in self.by_step)

    def site_table(self) -> pd.DataFrame:
        """A row for each site of any store, indexed by its name.

        `lat`, `lon` and `igbp` are those of the first store that has them, the finest step going first. `fold` is the
        FOLD that any store gives it, and `rival_fold` a different one from a later store; both may be empty.
        `takes_any_fold` is true if none of the site's stores gives folds at all.
        """
        tables = []
        for store in sorted(self.given, key=lambda store: timeaxis.HOURS[store.step]):
            gives_folds = (store.sites["fold"] != "").any()
            tables.append(store.sites[["lat", "lon", "igbp", "fold"]].assign(takes_any_fold=not gives_folds))
        rows = pd.concat(tables)
        rows[["igbp", "fold"]] = rows[["igbp", "fold"]].mask(rows[["igbp", "fold"]] == "")
        by_site = rows.groupby(level="site", sort=False)
        table = by_site[["lat", "lon", "igbp", "fold"]].first()  # `first` passes over missing values
        table["takes_any_fold"] = by_site["takes_any_fold"].all()
        rivals = rows["fold"].mask(rows["fold"] == by_site["fold"].transform("first"))
        table["rival_fold"] = rivals.groupby(level="site").first()
        return table.fillna({"igbp": "", "fold": "", "rival_fold": ""})

    def log_repeated_sites(self) -> None:
        """Say which sites lie in several stores of one step."""
        for number, store in enumerate(self.given):
            earlier = [other.sites.index for other in self.given[:number] if other.step == store.step]
            repeated = [site for site in store.sites.index if any(site in names for names in earlier)]
            if repeated:
                log.warning("Read from an earlier store in towers, not from %s: %s", store.path, listing(repeated, 40))


def _join(stores: Sequence[TowerStore]) -> TowerStore:
    return stores[0] if len(stores) == 1 else JoinedStore(stores)


def _check_places(stores: Sequence[TowerStore]) -> None:
    for number, store in enumerate(stores):
        for earlier in stores[:number]:
            for site in store.sites.index.intersection(earlier.sites.index):
                here, there = store.sites.loc[site], earlier.sites.loc[site]
                north = abs(here["lat"] - there["lat"])
                east = abs((here["lon"] - there["lon"] + 180) % 360 - 180)
                if north > SAME_PLACE_DEGREES or east > SAME_PLACE_DEGREES:
                    raise UserError(
                        f"The site {site} lies at {there['lat']:g}°N, {there['lon']:g}°E in {earlier.path}, but at "
                        f"{here['lat']:g}°N, {here['lon']:g}°E in {store.path}. Correct its coordinates or, if these "
                        "are two towers, rename one. Then ingest again."
                    )
