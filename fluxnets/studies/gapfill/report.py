"""The gap-filling report: notices, skill on artificial gaps, annual sums and u* thresholds."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fluxnets.errors import listing
from fluxnets.reports.drawing import WIDTH, look, new_figure, panels, pretty_unit, short, unit_of
from fluxnets.reports.page import Block, Caution, Chart, Section, Table
from fluxnets.studies.gapfill.trials import LENGTHS


def pooled(skill: pd.DataFrame) -> pd.DataFrame:
    """For each flux and gap length, the sites, the steps, and each method's RMSE over all of them."""
    keys = [skill["flux"], pd.Categorical(skill["gap"], [*reversed(LENGTHS)]), skill["method"]]
    sums = (
        skill.assign(squares=skill["rmse"] ** 2 * skill["n"], sites=1)
        .groupby(keys, observed=True)[["squares", "n", "sites"]]
        .sum()
    )
    table = sums[["sites", "n"]].groupby(level=[0, 1], observed=True).first()
    table = table.join(np.sqrt(sums["squares"] / sums["n"]).unstack().add_prefix("rmse_"))
    return table.rename_axis(["flux", "gap"]).reset_index().astype({"gap": str})


def sections(
    skill: pd.DataFrame,
    annual: pd.DataFrame,
    thresholds: pd.DataFrame,
    notices: Mapping[str, Sequence[str]],
    simulated: bool,
) -> Iterator[Section]:
    yield Section("Notices", (Caution(f"{text}: {listing(sites, 40)}.") for text, sites in notices.items()), simulated)
    yield Section("Skill on artificial gaps", _skill(skill), simulated)
    yield Section("Annual sums", _annual(annual), simulated)
    caption = "Percentiles of 200 bootstrap estimates of the threshold, in m/s. U50 was applied."
    yield Section("Friction velocity", [Table("ustar", caption, thresholds)] * bool(len(thresholds)), simulated)


def _skill(skill: pd.DataFrame) -> Iterator[Block]:
    table = pooled(skill)
    figure, axes = panels(table["flux"].nunique(), 3, 2.6)
    for axis, (flux, own) in zip(axes, table.groupby("flux", sort=False), strict=True):
        for number, column in enumerate(own.filter(like="rmse_")):
            axis.plot(own["gap"], own[column], **look(number), label=column.removeprefix("rmse_"))
        axis.set(xlabel="Length of the gap", ylabel=f"RMSE of {flux} ({unit_of(str(flux))})", ylim=(0, None))
        axis.grid(axis="y")
    axes[0].legend()
    caption = "Errors over all sites' hidden measurements. They include the measurements' own noise."
    yield Chart("skill", caption, figure)
    yield Table("skill", f"{caption} skill.csv, beside this page, has every site.", table)


def _annual(annual: pd.DataFrame) -> Iterator[Block]:
    for flux, own in annual.dropna(subset="sum").groupby("flux", sort=False):
        sites = own.groupby("site")["sum"].mean().sort_values().index
        figure = new_figure(0.16 * len(sites) + 0.8, 0.7 * WIDTH)
        axis = figure.subplots()
        rows = sites.get_indexer(own["site"]) + 0.6 * (own.groupby("site")["year"].rank(pct=True) - 0.6)
        axis.errorbar(own["sum"], rows, xerr=own["sd"], fmt=".", color=look(0)["color"], elinewidth=0.7)
        axis.set(yticks=range(len(sites)), yticklabels=[short(site, 24) for site in sites], ylim=(-1, len(sites)))
        axis.set(xlabel=f"Annual {flux} ({pretty_unit(own['unit'].iloc[0])})")
        axis.grid(axis="x")
        yield Chart(f"annual_{flux}", "Each whole year, with one standard error from the filling alone.", figure)
    caption = "A sum needs values for 99% of the year (coverage), and 10% that were not filled here (kept)."
    yield Table("annual", caption, annual, folded="Every year" if len(annual) > 20 else "")
