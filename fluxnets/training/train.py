"""Cross-validation from settings to a finished run."""

import logging
import operator
from pathlib import Path
from typing import Any

from fluxnets import progress, storage, tasks
from fluxnets.errors import UserError
from fluxnets.evaluation.scores import medians
from fluxnets.models.bundle import Bundle
from fluxnets.models.corpus import Corpus
from fluxnets.models.devices import choose_devices
from fluxnets.models.estimator import find
from fluxnets.models.inference import predict_sites
from fluxnets.runs.folder import Run
from fluxnets.runs.scoring import score
from fluxnets.runs.series import write_series
from fluxnets.settings import Source
from fluxnets.training import folds
from fluxnets.training.config import read_settings
from fluxnets.training.member import MemberTask
from fluxnets.training.survey import describe_left_out, survey

log = logging.getLogger(__name__)


def train(*configs: Source, task: int | None = None, **overrides: Any) -> Path:
    """Fit one member per fold, predict each site with the member that never saw it, and score that.

    `configs` are YAML paths, `key=value` texts or dictionaries, and `overrides` win over them, as in
    `train("lstm.yaml", towers="towers.zarr", run="runs/lstm", model={"width": 128})`. With `task`, only that fold is
    fitted; the task that completes the ensemble also scores it. Calling again resumes or skips. Returns the run folder.
    """
    config = read_settings([*configs, overrides])
    devices = choose_devices(config.device, find(config.model["name"]))
    found = survey(config)
    corpus, left_out = found.corpus, describe_left_out(found.table)
    try:
        fold_of = folds.assign(corpus.store.sites.loc[found.table.index], corpus.sites, config.split)
    except UserError as error:
        raise UserError(f"{error} {left_out}".strip()) from error
    splits = folds.rotate(fold_of)
    if task is not None and not 0 <= task < len(splits):
        raise UserError(f"There is no task {task}: this run has the tasks 0 to {len(splits) - 1}.")
    if left_out:
        log.warning(left_out)

    run = Run(Path(config.run))
    data = {site: storage.fingerprint(corpus.checksums[site], int(fold)) for site, fold in fold_of.items()}
    with storage.lock(run.manifest_file):
        facts = {"simulated": corpus.store.simulated, "step": corpus.spec.step, "folds": len(splits)}
        run.claim(config.model_dump(mode="json"), config.identity, data, **facts)
        if not (run.path / "folds.csv").exists():
            run.write_config()
            storage.write_table(run.path / "sites.csv", found.table.reset_index())
            storage.write_table(run.path / "folds.csv", fold_of.rename_axis("site").reset_index(name="fold"))

    members = [MemberTask(run, config, found, k, fold, devices[k % len(devices)]) for k, fold in enumerate(splits)]
    pending = [member for member in members if not member.is_done and task in (None, member.number)]
    if pending:
        log.info("Fitting %s: %d of %d folds, %d sites", config.model["name"], len(pending), len(splits), len(data))
    workers = config.workers or (tasks.cpu_count() if devices == ["cpu"] else len(devices))
    for _ in progress.track(tasks.in_processes(operator.call, pending, workers), "Fitting folds", len(pending)):
        pass
    if all(member.is_done for member in members):
        with storage.lock(run.scores):
            if pending or not run.is_finished:
                _finish(run, corpus, splits, devices[0])
        log.info("%s is complete", run.path)
    return run.path


def _finish(run: Run, corpus: Corpus, splits: list[folds.Fold], device: str) -> None:
    """Write out-of-fold predictions from the saved bundles, the observations that count, and last the scores."""
    run.scores.unlink(missing_ok=True)
    layout = (corpus.store, corpus.sites, corpus.targets)
    with (
        write_series(run.predictions, *layout, simulated=run.simulated) as predictions,
        write_series(run.observations, *layout, simulated=run.simulated) as observations,
    ):
        for number, fold in enumerate(progress.track(splits, "Predicting test sites", len(splits))):
            estimator = Bundle.load(run.member(number), device).estimator
            for data, predicted in predict_sites(estimator, corpus.subset(fold.test)):
                predictions.write(data.name, data.first, predicted)
                observations.write(data.name, data.first, data.y[data.lead :])
    scores = score(run)
    storage.write_table(run.scores, scores.assign(data="simulated") if run.simulated else scores)
    for row in medians(scores).drop_duplicates("target").itertuples():
        note = f" ({storage.SIMULATED_NOTICE})" if run.simulated else ""
        log.info("%s: median %s NSE %.3f over %d sites%s", row.target, row.scale, row.nse, row.sites, note)
