"""The stages `search` and `folds`: fitting one trial on one fold, logging its losses, and predicting the test sites.

Every function takes the `setup` that it works on, and numbers its `trial`, `fold` and `rank` from 0, as `Setup` does.
`device` is the torch device to compute on, such as 'cpu' or 'cuda:0'.
"""

import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from fluxnets import timeaxis
from fluxnets.datasets.corpus import Corpus, targets_present
from fluxnets.datasets.scaling import Scaling
from fluxnets.errors import Diverged, UserError
from fluxnets.models.bundle import MANIFEST, Bundle, copy_bundle
from fluxnets.models.estimator import Estimator, Fit, model_settings
from fluxnets.models.inference import loss_on_all_steps, predict_sites
from fluxnets.runtime import storage
from fluxnets.training.setups import Setup
from fluxnets.training.splits import ROLES

log = logging.getLogger(__name__)
_WANDB_PATIENCE_SECONDS = 30  # a compute node without a network must not hold up its job
ResultT = TypeVar("ResultT")
Work = Generator[Any, None, ResultT]
"""Work that pauses to have a network trained: it yields the `NetworkFit`, and goes on once that has ended.

A `TaskGroup` does the training, for several tasks together.
"""


def run_trial(setup: Setup, device: str, trial: int, fold: int) -> Work[None]:
    """Do a task of the stage `search`: fit a trial, and note its validation loss. One that diverges stops nothing."""
    try:
        loss = yield from fit_trial(setup, device, trial, fold)
    except Diverged:
        loss = None
    setup.run.files.write_json(setup.loss_file(trial, fold), {"validation_loss": loss})


def run_fold(setup: Setup, device: str, rank: int, fold: int) -> Work[None]:
    """Do a task of the stage `folds`: predict a fold's test sites with the trial of a rank, fitting it if need be.

    The trial of rank 0 also becomes the fold's member.
    """
    run = setup.run
    _, trial = rank_trials(setup, fold)[rank]
    run.files.discard(run.scores)  # they would describe what this replaces
    try:
        yield from fit_trial(setup, device, trial, fold)
    except Diverged:
        if rank == 0:
            raise
        run.files.write_json(setup.choice_file(rank, fold), {"trial": None})
        return
    if rank == 0 and setup.searches:
        with run.files.writing(run.log(fold)) as draft:
            shutil.copyfile(setup.fit_log(trial, fold), draft)
        copy_bundle(setup.fit_folder(trial, fold), run.member(fold), run.files.repair_command(run.member(fold)))
    predict_test_sites(setup, device, rank, fold, trial)
    run.files.write_json(setup.choice_file(rank, fold), {"trial": trial})


def rank_trials(setup: Setup, fold: int) -> list[tuple[float, int]]:
    """Each trial's validation loss, which is infinite if it diverged, and its number; best first.

    The losses are those on this fold or, in a shared search, on the first.
    """
    if not setup.searches:
        return [(0.0, 0)]
    losses = []
    for trial in range(len(setup.trials)):
        file = setup.loss_file(trial, 0 if setup.config.search.shared else fold)
        if not file.exists():
            raise UserError(f"Trial {trial} of {setup.run.path} is not done. Finish the stage 'search' first.")
        setup.run.files.verify(file)
        loss = storage.read_json(file)["validation_loss"]
        losses.append((math.inf if loss is None else loss, trial))
    return sorted(losses)


def fit_trial(setup: Setup, device: str, trial: int, fold: int) -> Work[float | None]:
    """Fit one trial on one fold and save its bundle, unless that is there and whole.

    Returns:
        The validation loss, or None if the split has no validation data.

    Raises:
        Diverged: If a loss is not finite.
    """
    run, folder = setup.run, setup.fit_folder(trial, fold)
    if run.files.is_whole(folder, setup.fit_log(trial, fold)) and (folder / MANIFEST).exists():
        return storage.read_json(folder / MANIFEST)["facts"]["validation_loss"]
    started, model = time.monotonic(), setup.trials[trial]
    parts = {role: setup.part(fold, role) for role in ROLES}
    train, valid = parts["train"], parts["valid"]
    begun = setup.start.member(fold, train.spec.step, device) if setup.start else None
    estimator: Any = begun.estimator if begun else _new_estimator(setup, model, train, valid, device)

    # The folder is named for the settings and the data, so that no other fit can resume from its checkpoint.
    checkpoints = run.path / "checkpoints" / f"{trial}-{fold}-{run.manifest['fingerprint']}"
    checkpoints.mkdir(parents=True, exist_ok=True)
    seed = int(np.random.SeedSequence([setup.config.seed, fold]).generate_state(1)[0]) // 2  # within a signed 32 bits
    with _loss_recorder(setup, trial, fold) as record:
        fit = Fit(seed, checkpoints, record)
        if begun:
            estimator.adapt(train, setup.config.adapt, fit)
        elif getattr(estimator, "trains_with_others", False):
            network_fit = estimator.begin_fit(train, valid, fit)
            yield network_fit
            network_fit.finish()
        else:
            estimator.fit(train, valid, fit)
    loss = loss_on_all_steps(estimator, valid) if setup.split.validation_folds else None
    if loss is not None and not math.isfinite(loss):
        raise Diverged(f"The validation loss of {model['name']} is {loss}. Check the model's settings.")

    sites = {role: part.all_sites for role, part in parts.items()}
    facts = {"sites": sites, "validation_loss": loss, "night_share": _night_shares(setup, train, begun)}
    Bundle(model["name"], estimator, setup.simulated, facts).save(folder, run.files.repair_command(folder))
    shutil.rmtree(checkpoints)
    if loss is not None:
        which = f"trial {trial}, fold {fold}" if setup.searches else f"fold {fold}"
        log.info("%s, %s: validation loss %.4f after %.0f s", setup.label, which, loss, time.monotonic() - started)
    return loss


def _new_estimator(setup: Setup, model: dict[str, Any], train: Corpus, valid: Corpus, device: str) -> Estimator:
    kind = setup.config.estimator_class
    estimator = kind(model_settings(model), train.spec, train.targets, Scaling.from_corpus(train), device)
    if any(part.stops_each_target for part in kind.kinds(estimator.settings)):
        lacking = [name for name in valid.targets if name not in targets_present(*valid.by_step)]
        if lacking:
            raise UserError(f"No validation site of this fold has {lacking[0]}. Lower split.folds.")
    return estimator


def predict_test_sites(setup: Setup, device: str, rank: int, fold: int, trial: int) -> None:
    """Save an array `(time, target)` in `Setup.tested_folder` for each test site of the fold, at each time step.

    The predictions come from the bundle as it was saved, so they are those that a user of it would get.
    """
    bundle = setup.run.member(fold) if rank == 0 else setup.fit_folder(trial, fold)
    estimator = Bundle.load(bundle, device).estimator
    test, folder = setup.part(fold, "test"), setup.tested_folder(rank, fold)
    with storage.recorded_folder(folder, setup.run.files.repair_command(folder)) as draft:
        for corpus in test.by_step:
            for data, predicted in predict_sites(estimator.daily() if corpus is test.daily else estimator, corpus):
                np.save(draft / setup.tested_name(corpus.spec.step, data.name), predicted)


def _night_shares(setup: Setup, train: Corpus, begun: Bundle | None) -> dict[str, float] | None:
    """For each target, the share of its steps at the training sites that lay in the night.

    A target of which the model also learnt daily sums is left out, since these fix its nights. An adapted member still
    knows the nights of the member from which it has `begun`.
    """
    if not timeaxis.is_subdaily(train.spec.step):
        return None
    sums = setup.survey.table.loc[train.sites].sum(numeric_only=True)
    has_days = targets_present(train.daily) if train.daily else set()
    shares = {name: float(sums[f"night_{name}"] / sums[f"n_{name}"]) for name in train.targets if name not in has_days}
    if begun is None:
        return shares
    return {name: max(share, shares[name]) for name, share in begun.facts["night_share"].items() if name in shares}


@contextmanager
def _loss_recorder(setup: Setup, trial: int, fold: int) -> Iterator[Callable[[int, float, float], None]]:
    """Yield the function that logs a step and its two losses. A resumed fit reports its whole history again."""
    path = setup.fit_log(trial, fold)
    with setup.run.files.writing(path) as draft:  # the name becomes the run's before the log grows in place
        draft.touch()
    mirror = _WandbMirror(setup, trial, fold)
    with path.open("w", buffering=1) as file:
        file.write("step,train_loss,valid_loss\n")

        def record(step: int, train_loss: float, valid_loss: float) -> None:
            print(step, train_loss, valid_loss, sep=",", file=file)
            mirror.call("log", {"train_loss": train_loss, "valid_loss": valid_loss}, step=step)

        try:
            yield record
        finally:
            setup.run.files.record(path)
            mirror.call("finish")


class _WandbMirror:
    """Copies a fit's losses to Weights & Biases, if the settings ask for it. No failure there stops the fit."""

    def __init__(self, setup: Setup, trial: int, fold: int) -> None:
        self._run: Any = None
        if setup.config.wandb.mode != "disabled":
            with self._giving_up_on_failure():
                self._run = _start_wandb_run(setup, trial, fold)

    def call(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Call a method of the wandb run, if there is one."""
        if self._run:
            with self._giving_up_on_failure():
                getattr(self._run, method)(*args, **kwargs)

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            hint = "pip install wandb" if isinstance(error, ImportError) else "the CSV logs are complete"
            log.warning("Going on without wandb (%s): %s", hint, error)


def _start_wandb_run(setup: Setup, trial: int, fold: int) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    run, options = setup.run, setup.config.wandb
    experiment = run.path.parent.name if setup.name else run.path.name
    identifier = storage.fingerprint(run.manifest["fingerprint"], experiment, trial, fold)
    # wandb cannot resume offline, and a second folder would not sync onto the first; so the new one takes its place.
    for earlier in (run.path / "wandb").glob(f"offline-run-*-{identifier}"):
        shutil.rmtree(earlier)
    return wandb.init(
        id=identifier,
        resume="allow" if options.mode == "online" else None,
        mode=options.mode,
        project=options.project,
        entity=options.entity,
        group=experiment,
        job_type=setup.name or None,
        name=f"{setup.label} trial {trial} fold {fold}",
        tags=["simulated"] if run.simulated else None,
        config={**setup.config.identity, "model": setup.trials[trial], "trial": trial, "fold": fold},
        dir=run.path,
        reinit="create_new",
        settings=wandb.Settings(
            init_timeout=_WANDB_PATIENCE_SECONDS,
            finish_timeout=_WANDB_PATIENCE_SECONDS,
            silent=True,
            console="off",
            disable_git=True,
        ),
    )
