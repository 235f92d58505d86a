"""The last task of a setup: the folds' test predictions joined into one record per site, and scored."""

import logging
import shutil
from collections.abc import Iterator
from functools import reduce

import numpy as np
import pandas as pd

from fluxnets import storage
from fluxnets.errors import UserError
from fluxnets.evaluation.agreement import EXTREMES
from fluxnets.evaluation.scores import SiteSeries, medians, score_sites
from fluxnets.models.estimator import label_of
from fluxnets.models.sites import SiteData
from fluxnets.runs.scoring import score
from fluxnets.runs.series import write_series
from fluxnets.training import fits
from fluxnets.training.calibration import COVERAGE_COLUMNS, Calibration
from fluxnets.training.setups import Setup
from fluxnets.variables import REANALYSIS_SUFFIX

log = logging.getLogger(__name__)
# Kept beside the observations, so that a report needs no tower store.
CONTEXT = ("SW_IN", "TA", "P")


def assemble(setup: Setup, device: str) -> None:
    """Write predictions, observations and the search's tables, and last the scores, which mark the run finished."""
    run, corpus = setup.run, setup.survey.corpus
    chosen = [
        [_chosen_trial(setup, device, rank, fold) for fold in range(setup.split.count)] for rank in range(setup.top)
    ]
    run.scores.unlink(missing_ok=True)
    calibration, coverage = Calibration.of(setup, _joined(setup, 0)), []
    held = {name.removesuffix(REANALYSIS_SUFFIX) for name in corpus.store.variables}
    context = [
        name
        for name in dict.fromkeys([*CONTEXT, *filter(held.__contains__, EXTREMES.values())])
        if name not in corpus.targets
    ]
    with (
        write_series(
            run.predictions, corpus.store, corpus.sites, corpus.targets, simulated=run.simulated, bounds=True
        ) as predicted,
        write_series(
            run.observations, corpus.store, corpus.sites, [*corpus.targets, *context], simulated=run.simulated
        ) as observed,
    ):
        for data, values in _joined(setup, 0):
            predicted.write(data.name, data.first, values)
            predicted.write_bounds(data.name, data.first, values, calibration.own(data.name)["step"])
            coverage += calibration.coverage(data, values)
            span = (data.first, data.first + len(data.real))
            weather = [corpus.store.read_with_reanalysis(data.name, name, *span) for name in context]
            observed.write(data.name, data.first, np.column_stack([data.y[data.lead :], *weather]))
    calibration.trust.save(run)
    storage.write_table(
        run.path / "coverage.csv", storage.labelled(pd.DataFrame(coverage, columns=COVERAGE_COLUMNS), run.simulated)
    )
    if setup.searches:
        storage.write_table(run.path / "trials.csv", storage.labelled(_trial_table(setup), run.simulated))
        tables = [_scores(setup, rank).assign(rank=rank) for rank, trials in enumerate(chosen) if None not in trials]
        storage.write_table(run.top_scores, storage.labelled(pd.concat(tables), run.simulated))
    scores = score(run)
    storage.write_table(run.scores, storage.labelled(scores, run.simulated))
    for folder in (run.path / "checkpoints", *(run.path / "tested").glob("*/")):
        shutil.rmtree(folder, ignore_errors=True)
    for row in medians(scores).drop_duplicates("target").itertuples():
        note = f" ({storage.SIMULATED_NOTICE})" if run.simulated else ""
        what = f"{setup.name} {row.target}".strip()
        log.info("%s: median %s NSE %.3f over %d sites%s", what, row.scale, row.nse, row.sites, note)


def _chosen_trial(setup: Setup, device: str, rank: int, fold: int) -> int | None:
    """The trial tested at this rank, None if it diverged. Its predictions are made again if they were cleared away."""
    file = setup.choice_file(rank, fold)
    if not file.exists() or not setup.run.member(fold).exists():
        raise UserError(f"Fold {fold} of {setup.run.path} is not done. Finish the stage 'folds' first.")
    trial = storage.read_json(file)["trial"]
    expected = len(setup.split.part(setup.survey.corpus, fold, "test").sites)
    if trial is not None and len(list(file.with_suffix("").glob("*.npy"))) < expected:
        fits.predict_test_data(setup, device, rank, fold, trial)
    return trial


def _joined(setup: Setup, rank: int) -> Iterator[tuple[SiteData, np.ndarray]]:
    """Each site with its predictions `(time, target)`, each step from the fold that tested it."""
    folds_of = setup.split.table.groupby("site")["fold"].unique()
    for number, data in enumerate(setup.survey.corpus):
        parts = (
            np.load(setup.choice_file(rank, fold).with_suffix("") / f"{number}.npy") for fold in folds_of[data.name]
        )
        yield data, reduce(np.fmax, parts)  # all but one are NaN


def _scores(setup: Setup, rank: int) -> pd.DataFrame:
    corpus = setup.survey.corpus
    series = (
        SiteSeries(data.name, target, data.first, data.y[data.lead :, column], predicted[:, column])
        for data, predicted in _joined(setup, rank)
        for column, target in enumerate(corpus.targets)
    )
    return score_sites(series, corpus.spec.step, day_share=setup.config.day_share)


def _trial_table(setup: Setup) -> pd.DataFrame:
    searched = setup.config.search.space[label_of(setup.config.model)]
    return pd.DataFrame(
        {"fold": fold, "rank": rank, "trial": trial, "validation_loss": loss}
        | {key: setup.trials[trial][key] for key in searched}
        for fold in range(1 if setup.config.search.shared else setup.split.count)
        for rank, (loss, trial) in enumerate(fits.ranking(setup, fold))
    )
