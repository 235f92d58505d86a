"""What a report reads of a finished run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fluxnets import progress, timeaxis
from fluxnets.evaluation import agreement
from fluxnets.evaluation.scales import at_scales
from fluxnets.evaluation.scores import SiteSeries, score_sites
from fluxnets.models.estimator import label_of
from fluxnets.runs.folder import Run
from fluxnets.runs.scoring import paired_series
from fluxnets.variables import PFTS

OTHER_PFT = "other"
LONGEST_LABEL = 36
_PFT_OF = {igbp: pft for pft, classes in PFTS.items() for igbp in classes}


@dataclass(frozen=True, eq=False)
class Record:
    """A run with its `scores`, and its `site_means` by target: `observed` and `predicted`, indexed by site.

    `model` and `features` name it in the report. Runs that share both, and their kind of split, are numbered from #2.
    """

    run: Run
    model: str
    features: str
    day_share: float
    scores: pd.DataFrame
    site_means: dict[str, pd.DataFrame]

    @property
    def label(self) -> str:
        return f"{self.model}, {self.features}"

    @property
    def config(self) -> dict[str, Any]:
        return self.run.manifest["config"]

    @property
    def step(self) -> str:
        return self.run.manifest["step"]

    @cached_property
    def saw_its_sites(self) -> bool:
        return held_out(self.run) != "sites"

    @cached_property
    def sums(self) -> pd.DataFrame:
        """`target`, `site`, `scale`, `condition` and the `agreement.SUMS`."""
        rows, drivers = [], [name for name in agreement.EXTREMES.values() if name in self.observations]
        for site in self.sites.index:
            weather = {name: self.observed(name, site) for name in drivers}
            for target in self.site_means:
                pair = self.observed(target, site), self.predicted(target, site)
                found = agreement.site_sums(self.first, *pair, weather, self.step, self.day_share)
                rows += [(target, site, *row) for row in found]
        return pd.DataFrame(rows, columns=["target", "site", "scale", "condition", *agreement.SUMS])

    @cached_property
    def observations(self) -> xr.Dataset:
        return _open(self.run.observations)

    @cached_property
    def predictions(self) -> xr.Dataset:
        return _open(self.run.predictions)

    @cached_property
    def first(self) -> int:
        """The number of the stores' first interval."""
        return int(timeaxis.index_of(self.observations["time"][0].values, self.step))

    @cached_property
    def sites(self) -> pd.DataFrame:
        """`lat`, `lon`, `elevation`, `igbp`, `pft` and `citation`, by site, in the order of the stores' rows."""
        facts = {name: self.observations[name].values for name in ("lat", "lon", "elevation", "igbp", "citation")}
        table = pd.DataFrame(facts, pd.Index(self.observations["site"].values, name="site"))
        return table.assign(pft=table["igbp"].map(_PFT_OF).fillna(OTHER_PFT), citation=table["citation"].fillna(""))

    def observed(self, name: str, site: str) -> np.ndarray:
        return self.observations[name].variable[self.sites.index.get_loc(site)].values

    def predicted(self, name: str, site: str, span: slice = slice(None)) -> np.ndarray:
        return self.predictions[name].variable[self.sites.index.get_loc(site), span].values


class Steps(NamedTuple):
    """The steps of one site at which several runs all have an observation and a prediction."""

    numbers: np.ndarray  # (step,), ascending interval numbers
    observed: np.ndarray  # (step,), as the first run has them
    predicted: np.ndarray  # (run, step)


def read_records(runs: Sequence[Run], day_share: float | None) -> list[Record]:
    """Score each run, with one site in memory at a time. `day_share` defaults to each run's own."""
    records, seen = [], Counter[tuple[str, str, bool]]()
    for run, features in progress.track(zip(runs, _feature_labels(runs), strict=True), "Scoring runs", len(runs)):
        config = run.manifest["config"]
        model = label_of(config["model"])
        seen[key := (model, features, held_out(run) == "sites")] += 1
        if seen[key] > 1:
            model = f"{model} #{seen[key]}"
        share = config["day_share"] if day_share is None else day_share
        records.append(Record(run, model, features, share, *_score(run, share)))
    return records


def held_out(run: Run) -> str:
    """What a run's folds are made of: sites, years or steps."""
    if run.manifest["config"]["split"]["method"] == "random":
        return "steps"
    return "years" if "year" in pd.read_csv(run.path / "folds.csv", nrows=0) else "sites"


def _feature_labels(runs: Sequence[Run]) -> list[str]:
    """Where they would be long, what all runs share is cut short."""
    sets = [run.manifest["config"]["features"] for run in runs]
    if max(len("+".join(own)) for own in sets) <= LONGEST_LABEL:
        return ["+".join(own) for own in sets]
    common = set(sets[0]).intersection(*sets)
    rests = ["+".join(name for name in own if name not in common) for own in sets]
    return [rest + "+…" * bool(common) if rest else f"{len(common)} features" for rest in rests]


def shared_steps(records: Sequence[Record], target: str, site: str) -> Steps:
    """The runs must have the same time step, but their stores may cover different periods."""
    lead = records[0]
    observed = lead.observed(target, site)
    numbers = lead.first + np.flatnonzero(np.isfinite(observed))
    for record in records:
        numbers = numbers[(numbers >= record.first) & (numbers < record.first + record.predictions.sizes["time"])]
    predicted = np.empty((len(records), len(numbers)), np.float32)
    for row, record in enumerate(records if len(numbers) else ()):
        span = slice(numbers[0] - record.first, numbers[-1] + 1 - record.first)
        predicted[row] = record.predicted(target, site, span)[numbers - numbers[0]]
    known = np.isfinite(predicted).all(axis=0)
    return Steps(numbers[known], observed[numbers[known] - lead.first], predicted[:, known])


def read_site_table(path: Path, *texts: str) -> pd.DataFrame:
    """A run's CSV with `site` and the columns `texts` as they were before `storage.write_table`; NA is a name."""
    names = ("site", *texts)
    table = pd.read_csv(path, dtype=dict.fromkeys(names, str), keep_default_na=False, na_values=[""])
    table = table.fillna(dict.fromkeys(names, ""))
    return table.assign(**{name: table[name].str.replace(r"^'(?=[=+\-@\t\r])", "", regex=True) for name in names})


def _score(run: Run, day_share: float) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    step, means = run.manifest["step"], dict[str, dict[str, np.ndarray]]()

    def noting_means() -> Iterator[SiteSeries]:
        for series in paired_series(run):
            mean = at_scales(series.first, series.observed, series.predicted, step, day_share=day_share)["spatial"]
            means.setdefault(series.target, {})[series.site] = mean[:, 0] if mean.size else np.full(2, np.nan)
            yield series

    scores = score_sites(noting_means(), step, day_share=day_share)
    return scores, {target: pd.DataFrame(rows, ["observed", "predicted"]).T.dropna() for target, rows in means.items()}


def _open(path: Path) -> xr.Dataset:
    return xr.open_zarr(path, chunks=None, create_default_indexes=False)  # leaves the long time axis on disk
