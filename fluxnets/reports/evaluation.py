"""`fluxnets evaluate`: score tables and a report for one run or several."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from fluxnets import storage
from fluxnets.errors import UserError
from fluxnets.evaluation.scores import medians
from fluxnets.reports import agreement, provenance, series, skill, unseen
from fluxnets.reports.cohorts import form_cohorts
from fluxnets.reports.differences import between_runs
from fluxnets.reports.error_space import error_space
from fluxnets.reports.page import Section, write_page
from fluxnets.reports.records import Record, read_records
from fluxnets.runs.folder import Run

log = logging.getLogger(__name__)
_COMPARISONS = {
    "NSE by scale": skill.by_scale,
    "differences between runs": between_runs,
    "errors by flux and radiation": error_space,
    "plant functional types": skill.by_pft,
    "from days to months": agreement.by_period,
    "extremes": agreement.in_extremes,
    "time series": series.site_series,
}


def evaluate(
    runs: storage.Paths,
    out: str | Path | None = None,
    *,
    day_share: float | None = None,
    towers: str | Path | None = None,
) -> pd.DataFrame:
    """Score the out-of-fold predictions of `runs` at every scale, and return the medians over sites.

    `site_scores.csv`, `medians.csv`, `report.html` and its `report_files/` go to `out`: by default `evaluation/` in a
    single run or sweep, or in the working folder for several. The medians are over each run's own sites, whereas the
    report compares runs on common sites. `day_share` is the share of a day's steps that must be valid; by default
    each run's own.
    """
    paths = storage.as_paths(runs)
    opened = list({run.path.resolve(): run for path in paths for run in Run.all_finished(path)}.values())
    if not opened:
        raise UserError("Give at least one run folder to evaluate.")
    if day_share is not None and not 0 < day_share <= 1:
        raise UserError(f"The day share must be above 0 and at most 1, not {day_share}.")
    folder = storage.as_path(out or Path(paths[0] if len(paths) == 1 else ".") / "evaluation")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror}. Choose another with --out.") from error
    records = read_records(opened, day_share)
    per_site: list[pd.DataFrame] = []
    summary: list[pd.DataFrame] = []
    for record in records:
        run, scores = record.run, record.scores
        label = {"run": str(run.path), **({"data": "simulated"} if run.simulated else {})}
        for tables, table in ((per_site, scores), (summary, medians(scores))):
            tables.append(pd.concat([pd.DataFrame(label, index=table.index), table], axis=1))
    result = pd.concat(summary, ignore_index=True)
    storage.write_table(folder / "site_scores.csv", pd.concat(per_site))
    storage.write_table(folder / "medians.csv", result)
    write_page(folder / "report.html", "Cross-validation at the towers", _sections(records))
    log.info("The report is %s", folder / "report.html")
    return result


def _sections(records: Sequence[Record]) -> Iterator[Section]:
    simulated = any(record.run.simulated for record in records)
    cohorts = form_cohorts(records)
    groups = [
        f"{cohort.name} holds {'; '.join(record.label for record in cohort.records)}."
        for cohort in cohorts
        if cohort.name != cohort.target
    ]
    if groups:
        groups.insert(
            0,
            "Runs are set apart if they differ in step, split or being simulated, or share no site.",
        )
    yield Section("Runs", [*provenance.runs_and_splits(records), *groups], simulated)
    for cohort in cohorts:
        for title, blocks in _COMPARISONS.items():
            if cohort.sites:
                yield Section(f"{cohort.name}: {title}", blocks(cohort), cohort.simulated)
    for target in dict.fromkeys(cohort.target for cohort in cohorts):
        if pairs := unseen.twins(records, target):
            yield Section(f"{target}: the cost of an unseen site", unseen.remainder(pairs, target), simulated)
    for kind in dict.fromkeys(record.run.simulated for record in records):
        own = [record for record in records if record.run.simulated == kind]
        yield Section("Learning curves", series.learning_curves(own), kind)
        yield Section("Sites", provenance.sites_used(own), kind)
        yield Section("Citations", provenance.citations(own), kind)
