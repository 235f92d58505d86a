"""A damaged run or store of predictions is an error, and the command that the error names repairs it."""

import shutil

import pytest
import torch

import fluxnets
from fluxnets import settings
from fluxnets.errors import Damaged, UserError
from fluxnets.models.neural import network_fit
from fluxnets.runs.folder import Run
from fluxnets.runtime import storage
from fluxnets.training.config import _settings_if_run
from tests.harm import advice, at_once_without_flock, cut, files, flip, lose, rewritten_by
from tests.support import SEARCH, quick

SETTINGS = {**quick("linear"), "features": ["TA", "SW_IN"], "targets": ["ET"], "max_flag": 3}


@pytest.fixture(scope="module")
def towers(daily_towers):
    return daily_towers


@pytest.fixture(scope="module")
def whole(towers, once):
    return once("whole-run", lambda folder: fluxnets.train(SETTINGS, towers=towers, run=folder / "run"))


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "it's moved")


def test_a_run_in_the_working_folder_is_known_by_its_bare_name(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    lose(run / "scores.csv")
    fluxnets.train(run.name)
    assert fluxnets.status(run).is_complete
    name = next(iter(settings.shipped_configs()))  # which keeps its meaning beside a run of that name
    run.rename(name)
    assert _settings_if_run(name) == name


def refitted(written):
    return {name.split("/")[1] for name in written if name.startswith("members/") and "notes" not in name}


@pytest.mark.parametrize(
    ("harm", "name", "reader", "members"),
    [
        (cut, "members/1/coefficients.npy", "predict", {"1"}),
        (flip, "logs/2.csv", "evaluate", {"2"}),
        (lose, "predictions.zarr/ET/3/0", "evaluate", set()),
        (cut, "observations.zarr/.zmetadata", "predict", set()),
        (flip, "trust.json", "predict", set()),
        (lose, "scores.csv", "evaluate", set()),
        (cut, "run.json", "predict", set()),
        (lose, "run.json", "evaluate", set()),
        (cut, "folds.csv", "evaluate", set()),
        (cut, "tasks/list.json", "", set()),
    ],
)
def test_damage_is_named_and_only_its_member_is_fitted_again(run, whole, towers, tmp_path, harm, name, reader, members):
    own = ["notes.txt", "members/1/notes.txt", "predictions.zarr/ET/notes.txt", "checkpoints/a", "tested/0-1/a.npy"]
    for note in own:
        (run / note).parent.mkdir(exist_ok=True)
        (run / note).write_text("mine")
    harm(run / name)
    command = advice(lambda: fluxnets.status(run), run / name)
    if reader == "predict":
        assert advice(lambda: fluxnets.predict(run, towers, tmp_path / "p.zarr"), run / name) == command
    if reader == "evaluate":
        assert advice(lambda: fluxnets.evaluate(run, tmp_path / "report"), run / name) == command
    assert refitted(rewritten_by(command, run)) == members
    assert files(run) == files(whole) | dict.fromkeys(own, b"mine")
    assert fluxnets.status(run).is_complete


def test_a_damaged_member_is_submitted_and_its_own_task_repairs_it(slurm, run, whole):
    flip(run / "members/2/bundle.json")
    folds, _ = fluxnets.submit_train(run, dry_run=True)
    assert "--array=2 " in folds
    fluxnets.train(run, task=2)
    assert files(run) == files(whole)


def test_a_search_in_a_sweep_is_repaired(towers, tmp_path):
    sweep = {"sweep": {"models": [quick("xgboost")["model"]], "features": [["TA"], ["SW_IN"]]}}
    rest = {key: value for key, value in SETTINGS.items() if key not in ("model", "features")}
    search = {"search": {**SEARCH["search"], "trials": 2, "top": 1, "shared": True}}
    root = fluxnets.train(rest, sweep, search, towers=towers, run=tmp_path / "sweep")
    run = root / "xgboost-TA"
    before = files(root)
    for file in (run / "members/1/bundle.json", run / "trials/1/0.json", next(run.glob("trials/*/2/bundle.json"))):
        cut(file)
        rewritten_by(advice(lambda: fluxnets.status(root), file), root)
    assert before.items() <= files(root).items()
    assert fluxnets.status(root).is_complete


def test_a_run_without_records_says_what_is_damaged(whole, towers, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns(".fluxnets"))
    cut(run / "trust.json")
    rewritten_by(advice(lambda: fluxnets.predict(run, towers, tmp_path / "p.zarr"), run / "trust.json"), run)
    assert files(run) == files(whole)
    cut(run / "members/0/coefficients.npy")
    with pytest.raises(Damaged, match="members/0 cannot be loaded"):
        Run(run).members()
    cut(run / "run.json")
    with pytest.raises(Damaged, match=r"run\.json has been cut short\. Restore"):
        fluxnets.train(run / "config.yaml", run=run)


@pytest.mark.parametrize("harm", [cut, flip])
def test_a_damaged_checkpoint_is_named_and_not_resumed(tmp_path, caplog, harm):
    torch.save({"weights": torch.ones(10_000)}, checkpoint := tmp_path / network_fit.CHECKPOINT)
    assert network_fit._can_resume(checkpoint)
    harm(checkpoint)
    assert not network_fit._can_resume(checkpoint)
    assert str(checkpoint) in caplog.text


def test_predictions_are_repaired_and_a_users_file_stays(whole, towers, tmp_path):
    light = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("*.zarr"))
    out = fluxnets.predict(light, towers, tmp_path / "p.zarr")
    (out / "notes.txt").write_text("mine")
    before = files(out)
    lose(out / "ET/1/2/0")
    rewritten_by(advice(lambda: storage.open_dataset(out).load(), out / "ET/1/2/0"), out)
    assert files(out) == before


def test_no_output_goes_inside_its_towers_or_among_a_runs_files(run, towers):
    before = files(run), files(towers)
    places = {towers / "new": "inside the input", run / "daily": "belongs to a run", run / "members/0/x": "belongs"}
    for out, message in places.items():
        with pytest.raises(UserError, match=message):
            fluxnets.predict(run, towers, out)
        with pytest.raises(UserError, match=message):
            fluxnets.train(SETTINGS, towers=towers, run=out)
    assert (files(run), files(towers)) == before


def test_a_users_file_is_not_overwritten_for_its_name(towers, tmp_path):
    fluxnets.train(SETTINGS, towers=towers, run=tmp_path, task=0)
    (tmp_path / "coverage.csv").write_text("mine")
    with pytest.raises(UserError, match=r"coverage\.csv was not written by fluxnets"):
        fluxnets.train(tmp_path)
    assert (tmp_path / "coverage.csv").read_text() == "mine"


@pytest.mark.parametrize("flock", ["local", "unsupported"])
def test_two_processes_given_one_task_need_no_flock(whole, tmp_path, flock):
    run, log = tmp_path / "run", tmp_path / "log"
    commands = [["train", whole, f"run={run}", "--task", task] for task in (0, 0, 1, 2)]
    assert at_once_without_flock(flock, commands, log) == [0] * 4, log.read_text()
    assert log.read_text().count("fold 0: validation loss") == 1
    assert (run / "scores.csv").read_bytes() == (whole / "scores.csv").read_bytes()
    assert fluxnets.status(run).is_complete
