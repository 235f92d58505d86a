"""The benchmark's report: what was compared and how, the rankings, and the figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import pandas as pd

from fluxnets.errors import listing
from fluxnets.evaluation.plumber import METRICS
from fluxnets.reports.page import Block, Caution, Section, Table
from fluxnets.studies.plumber import figures, ranking
from fluxnets.studies.plumber.hierarchy import REFERENCES, Benchmark
from fluxnets.studies.plumber.options import BenchmarkSettings
from fluxnets.studies.plumber.outputs import LandModel
from fluxnets.studies.plumber.scoring import Tables
from fluxnets.towers.store import TowerStore
from fluxnets.training.survey import describe_left_out


@dataclass(frozen=True)
class Report:
    store: TowerStore
    options: BenchmarkSettings
    benchmarks: Sequence[Benchmark]
    land_models: Sequence[LandModel]
    tables: Tables

    @cached_property
    def normalised(self) -> pd.DataFrame:
        return ranking.normalised(self.tables.metrics)

    @cached_property
    def groups(self) -> dict[str, pd.DataFrame]:
        """The rows of the benchmarks, then of all models, each on their common sites; only those that have any."""
        own, scored = [one.name for one in self.benchmarks], set(self.normalised["model"])
        land = [model.name for model in self.land_models if model.name in scored]
        names = {"the benchmarks": own, **({"all models": own + land} if land else {})}
        groups = {label: ranking.on_common_sites(self.normalised, models) for label, models in names.items()}
        return {label: rows for label, rows in groups.items() if len(rows)}

    def overview(self) -> pd.DataFrame:
        """The widest ranking or, without the references, the median NME."""
        return (
            ranking.ranking([*self.groups.values()][-1])
            if self.groups
            else self._medians()[["flux", "step", "model", "sites", "nme"]]
        )

    def sections(self) -> Iterator[Section]:
        rows = [self.normalised, *self.groups.values()][-1]
        means = self.tables.means
        means = (
            means.merge(rows[["model", "site", "flux"]].drop_duplicates())
            if len(rows)
            else ranking.on_common_sites(means, means["model"])
        )
        models = [one.name for one in (*self.benchmarks, *self.land_models) if one.name in set(means["model"])]  # type: ignore[attr-defined]
        drawn = [model for model in models if model in set(rows["model"])]
        land = self.normalised[self.normalised["model"].isin([model.name for model in self.land_models])]
        blocks = {
            "Ranking": self._rankings(),
            "PLUMBER plots": chain(*(figures.plumber_plots(rows, drawn, name) for name in ranking.INDICATORS)),
            "Flux partitioning": chain(figures.partitioning(means, models), figures.ratios(means, models)),
            "By vegetation type": figures.by_vegetation(rows, drawn, self.store.sites["igbp"]),
            "Water balance": figures.budyko(
                self.tables.water, *((land, "the land models") if len(land) else (rows, "the benchmarks"))
            ),
            "What was compared": self._methods(),
        }
        return (Section(title, own, self.store.simulated) for title, own in blocks.items())

    def _rankings(self) -> Iterator[Block]:
        kind = "corrected for the energy balance" if self.options.corrected else "as measured, not corrected"
        wind = f" Only steps with wind above {self.options.wind:g} m/s count." * bool(self.options.wind)
        yield f"Lower is better throughout. No benchmark has seen the site that it predicts. LE and H are {kind}.{wind}"
        yield from map(Caution, self.cautions())
        for label, rows in reversed(self.groups.items()):
            sites = "; ".join(f"{flux}: {listing(sorted(set(own)), 200)}" for flux, own in rows.groupby("flux")["site"])
            caption = (
                f"Mean normalised metric values of {label}, on their common sites ({sites}). The first two columns "
                f"are means over the fluxes that all give: {listing(ranking.shared_fluxes(rows)) or 'none'}."
            )
            yield Table(f"ranking_{label}", caption, ranking.ranking(rows))
        caption = "The median of each metric over each model's own sites and steps, so rows may not be comparable."
        yield Table("medians", caption, self._medians(), folded="All metrics" if self.groups else "")

    def cautions(self) -> Iterator[str]:
        yield from (f"{one.name} was not run: {one.skipped}." for one in self.benchmarks if one.skipped)
        if not len(self.normalised):
            yield f"There are no normalised values, since they need {listing(REFERENCES)} at one site."
        shifts = self.tables.shifts
        for model, own in shifts.dropna().groupby("model"):
            found = listing((f"{row.site} ({int(row.steps_late):+d})" for row in own.itertuples()), 200)
            yield f"{model} has a time shift, in its own steps late, at {found}. It is scored with the shift undone."
        for model, own in shifts[shifts["steps_late"].isna()].groupby("model"):
            yield f"{model} is too short to check its stamps, which stand, at {listing(own['site'], 200)}."
        for model in self.land_models:
            if model.name not in set(self.tables.metrics["model"]):
                coarse = ", or is too coarse for the wind filter" * bool(self.options.wind)
                yield f"{model.name} is not scored: it shares no valid step with the towers{coarse}."
            elif len(self.normalised) and model.name not in set([*self.groups.values()][-1]["model"]):
                yield f"{model.name} is not ranked, for want of a site that all models have. See its metrics below."

    def _medians(self) -> pd.DataFrame:
        metrics = self.tables.metrics.merge(self.tables.means[["model", "site", "flux", "step"]])
        keys = ["flux", "step", "model"]
        table = metrics.pivot_table("value", keys, "metric", "median").reindex(columns=METRICS)
        table = metrics.groupby(keys)["site"].nunique().to_frame("sites").join(table).reset_index()
        return table.sort_values([*keys[:2], "nme"], ignore_index=True)

    def _methods(self) -> Iterator[Block]:
        rows = []
        for one in self.benchmarks:
            if one.config:
                sites = pd.read_csv(f"{one.config.run}/sites.csv", index_col="site", dtype=str, keep_default_na=False)
                held = f"{one.config.split.folds} groups" if one.config.split.folds else one.config.split.method
                rows.append(
                    (
                        one.name,
                        listing(one.config.features, 30),
                        listing(one.dropped, 30),
                        held,
                        describe_left_out(sites),
                    )
                )
        if rows:
            table = pd.DataFrame(rows, columns=["benchmark", "inputs", "dropped", "held out", "sites"])
            yield Table("benchmarks", "The benchmarks. An input is dropped where most sites lack it.", table)
        for model in self.land_models:
            steps = listing(sorted(set(self.tables.means.loc[self.tables.means["model"] == model.name, "step"])))
            unplaced = f" Left out, for no site of the store: {listing(model.unplaced, 200)}." * bool(model.unplaced)
            count = len(model.variables)
            yield f"{model.name} has output for {count} of the sites, compared at {steps or 'no step'}.{unplaced}"
        rules = self.tables.rules
        shown = rules.assign(text=rules["rule"] + " (" + rules["n"].map("{:,}".format) + ")")
        caption = (
            "The steps that count: measured ones where a site's flags tell them from filled ones, else its good ones. "
            "For coarser output a period counts, with its filled steps, when 80% of it is good."
        )
        shown = shown.pivot(index="site", columns="flux", values="text").reset_index()
        yield Table("rules", caption, rules, shown, "The rule at each site" if len(shown) > 30 else "")
