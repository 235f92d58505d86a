"""New files for a site that is in the store: covariates or other years join it, and the rest replaces it."""

import json
from dataclasses import replace

import numpy as np

from fluxnets.errors import UserError, listing
from fluxnets.timeaxis import HOURS
from fluxnets.towers.record import Record, Series
from fluxnets.towers.store import TowerStore
from fluxnets.variables import REANALYSIS_SUFFIX, VARIABLES, Flag


def joined(store: TowerStore, site: str, new: Record) -> tuple[Record, bool]:
    """The stored record with the new one, and whether any stored value changed.

    What the tower measures only has its gaps filled, as when all files are given together. For the rest the new wins.
    """
    first, stop = store.record(site)
    series, changed = _stored_series(store, site), []
    for name, added in new.series.items():
        old = series.get(name, added)
        best, other = (old, added) if name in VARIABLES and VARIABLES[name].kind != "satellite" else (added, old)
        if best.resolution == other.resolution or new.first >= stop or new.stop <= first:
            best = replace(
                best.filled_from(other), resolution=max(best.resolution, other.resolution, key=HOURS.__getitem__)
            )
        series[name] = best
        if (series[name].between(old.first, old.stop).values != old.values)[~np.isnan(old.values)].any():
            changed.append(name)
    standing = [text for text in store.sites["problem"][site].split("; ") if text.partition(" ")[0] not in changed]
    problem = "; ".join(filter(None, dict.fromkeys([*standing, *new.problem.split("; ")])))
    return Record(min(first, new.first), max(stop, new.stop), series, new.notes, problem), bool(changed)


def refuse_loss(store: TowerStore, site: str, new: Record) -> None:
    first, stop = store.record(site)
    lost = [name for name in json.loads(store.sites["provenance"][site]) if name not in new.series]
    if new.first > first or new.stop < stop:
        lost.append("part of its period")
    if lost:
        raise UserError(
            f"{site} is in the store, and these files would replace it without {listing(lost)}. "
            "Give all of its files together, or use another --out."
        )


def _stored_series(store: TowerStore, site: str) -> dict[str, Series]:
    first, stop = store.record(site)
    series = {}
    for name, known in json.loads(store.sites["provenance"][site]).items():
        start = store.first if name.endswith(REANALYSIS_SUFFIX) else first
        values, flags = store.read(site, name, start, stop), store.flags(site, name, start, stop)
        texts = (known[field] for field in ("resolution", "source", "flags", "conversion"))
        series[name] = Series(store.step, start, values, flags, (flags <= Flag.GOOD).astype(np.float32), *texts)
    return series
