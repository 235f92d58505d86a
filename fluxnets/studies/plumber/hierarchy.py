"""The benchmarks as settings of `train`, fitted to what a store's sites have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fluxnets.errors import UserError, listing, suggest
from fluxnets.features.spec import FeatureSpec, expand
from fluxnets.models.estimator import find
from fluxnets.studies.plumber.options import BenchmarkSettings
from fluxnets.towers.store import TowerStore
from fluxnets.training import folds
from fluxnets.training.config import TrainSettings, read_settings
from fluxnets.variables import PFTS, REANALYSIS_SUFFIX

NAMES = ("penman_monteith", "manabe", "1lin", "2lin", "3km27", "6km729", "6km729lag", "forest", "lstm")
REFERENCES = ("1lin", "3km27", "lstm")
_WEATHER = ("TA", "SW_IN", "LW_IN", "QAIR", "PA", "WS", "RH", "CO2", "VPD", "LAI")
_STATIC = (
    *("TA_normal", "TA_range", "P_normal", "LAI_normal", "LAI_range", "SW_IN_normal", "PET_normal"),
    *("elevation", "canopy_height", "reference_height", "lat", "pft"),
)
# The inputs that are used where most sites have them.
_OPTIONAL = {
    "forest": _WEATHER,
    "lstm": (*_WEATHER, "P", *_STATIC),
    "penman_monteith": ("LW_IN",),
    "manabe": ("LW_IN",),
}
_LSTM = {"width": 32, "batch_size": 16, "dropout": 0.2, "learning_rate": 0.005, "validate_every": 240, "patience": 2}


@dataclass(frozen=True)
class Benchmark:
    """`config` is None, and `skipped` says why, if too few sites have what it needs."""

    name: str
    config: TrainSettings | None
    dropped: Sequence[str] = ()
    skipped: str = ""


def hierarchy(store: TowerStore, out: Path, options: BenchmarkSettings) -> Iterator[Benchmark]:
    for name in (*(options.models or ()), *options.train):
        if name not in NAMES:
            raise UserError(f"There is no benchmark '{name}'. {suggest(name, NAMES)}")
    sites = store.sites[store.sites["problem"] == ""]
    for name in (name for name in NAMES if options.models is None or name in options.models):
        wanted, kind = _OPTIONAL.get(name, ()), find(name)
        kept = [one for one in wanted if 2 * _have(store, sites, [one]).sum() >= len(sites)]
        dropped = [one for one in wanted if one not in kept]
        inputs = kind.inputs(kind.settings_class(), kept)
        usable = sites[_have(store, sites, inputs)]
        offered = [variable for variable in options.variables.values() if variable in (kind.predicts or [variable])]
        targets = [one for one in offered if _groups(usable[_have(store, usable, [one])]) >= folds.FEWEST_FOLDS]
        if not targets or not inputs:
            reason = f"fewer than {folds.FEWEST_FOLDS} separate sites have a flux and {listing(inputs or wanted, 12)}"
            yield Benchmark(name, None, dropped, reason)
            continue
        split: dict[str, Any] = {"method": "leave_n_sites_out" if name == "lstm" else "leave_one_site_out"}
        if name in ("forest", "lstm") and options.folds:
            with_flux = pd.concat([_have(store, usable, [target]) for target in targets], axis=1).any(axis=1)
            split = {"folds": min(options.folds, _groups(usable[with_flux]))}
        config = {
            "model": {"name": name, **(_LSTM if name == "lstm" else {})},
            "features": list(inputs),
            "targets": targets,
            "max_flag": "measured",
            "sites": {"partial": True},
            "split": {**split, "validation": kind.stops_early},
            "device": options.device,
            "workers": options.workers,
        }
        paths = {"towers": store.path, "run": out / "runs" / f"{name}{'_eb' * options.corrected}"}
        yield Benchmark(name, read_settings([config, options.train.get(name, {}), paths]), dropped)


def _have(store: TowerStore, sites: pd.DataFrame, features: Sequence[str]) -> pd.Series:
    """Which of `sites` have all that these features are made from."""
    spec, have = FeatureSpec(expand(features), store.step), pd.Series(True, sites.index)
    for name in spec.drivers:
        if name in sites and name not in store.variables:
            have &= pd.to_numeric(sites[name], errors="coerce").notna()
        else:
            have &= sites.index.isin(
                [s for s in sites.index if store.has(s, name) or store.has(s, name + REANALYSIS_SUFFIX)]
            )
    return have & sites["igbp"].isin([one for classes in PFTS.values() for one in classes]) if spec.uses_pft else have


def _groups(sites: pd.DataFrame) -> int:
    distance = TrainSettings.model_fields["split"].default.distance
    return folds.neighbourhoods(sites, distance).nunique() if len(sites) else 0
