import json

import numpy as np
import pandas as pd
import pytest

import fluxnets
from fluxnets.datasets.sites import load_site
from fluxnets.errors import UserError
from fluxnets.models.bundle import Bundle
from fluxnets.models.inference import validation_loss
from fluxnets.models.neural import fitting
from fluxnets.runs.folder import Run
from fluxnets.towers.store import TowerStore
from tests.support import MODELS, editable_copy, quick, read, row_of


def bundle_files(run, fold=0):
    folder = run / "members" / str(fold)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def manifest(run, fold=0):
    return json.loads(bundle_files(run, fold)["bundle.json"])


def spoil(world, to, sites):
    group = editable_copy(world.towers, to)
    for site in sites:
        for name in ("LE", "NEE", "TA", "P"):
            group[name][row_of(to, site)] = group[name][row_of(to, site)] * 0.5 + 3
    return to


@pytest.mark.parametrize("name", MODELS)
def test_no_test_site_reaches_scaling_stopping_or_selection(name, world, trained, tmp_path):
    """Whatever the test sites hold, the member is the same to the byte. So fits are also repeatable."""
    towers = spoil(world, tmp_path / "towers.zarr", manifest(trained(name))["facts"]["sites"]["test"])
    run = fluxnets.train(quick(name), towers=towers, run=tmp_path / "run", task=0)
    assert bundle_files(run) == bundle_files(trained(name))
    assert (run / "logs" / "0.csv").read_text() == (trained(name) / "logs" / "0.csv").read_text()


def test_validation_sites_reach_the_loss_but_not_the_scaling(world, trained, tmp_path):
    before = manifest(trained("linear"))
    towers = spoil(world, tmp_path / "towers.zarr", before["facts"]["sites"]["valid"])
    after = manifest(fluxnets.train(quick("linear"), towers=towers, run=tmp_path / "run", task=0))
    assert after["scaling"] == before["scaling"]
    assert after["facts"]["validation_loss"] != before["facts"]["validation_loss"]


@pytest.mark.parametrize("name", MODELS)
def test_reloaded_bundles_reproduce_the_out_of_fold_predictions(name, world, trained, tmp_path):
    run = trained(name)
    every = read(fluxnets.predict(run, world.towers, tmp_path / "all.zarr", device="cpu"))
    out_of_fold = read(run / "predictions.zarr")
    assert every["ET"].dims == ("member", "site", "time")
    assert out_of_fold["ET"].attrs["units"] == "mm h-1"
    for site, fold in pd.read_csv(run / "folds.csv").itertuples(index=False):
        assert out_of_fold["ET"].sel(site=site).count() > 8000
        for target in ("ET", "NEE"):
            expected = out_of_fold[target].sel(site=site)
            np.testing.assert_allclose(every[target].sel(site=site, member=fold), expected, atol=2e-5)


@pytest.mark.parametrize("name", ["xgboost", "fcn", "lstm"])
def test_fitting_stops_early_and_keeps_the_best(name, world, tmp_path):
    wild = {"learning_rate": 0.3, "average_steps": 1, "max_steps": 2000, "validate_every": 6}
    model = {"learning_rate": 0.9, "depth": 10, "max_rounds": 2000} if name == "xgboost" else wild
    settings = quick(name, patience=2, **model) | {"targets": ["ET"]}
    run = fluxnets.train(settings, towers=world.towers, run=tmp_path / "run", task=0)
    losses = pd.read_csv(run / "logs" / "0.csv")["valid_loss"]
    assert losses.argmin() == len(losses) - 3
    assert manifest(run)["facts"]["validation_loss"] == pytest.approx(losses.min(), rel=1e-5)
    towers = TowerStore(world.towers)
    reloaded = Bundle.load(run / "members" / "0").estimator
    valid = [load_site(towers, site, reloaded.spec, ["ET"]) for site in manifest(run)["facts"]["sites"]["valid"]]
    assert validation_loss(reloaded, valid) == pytest.approx(losses.min(), rel=1e-5)


@pytest.mark.parametrize("name", ["fcn", "lstm"])
def test_an_interrupted_fit_resumes_to_the_same_weights(name, world, trained, tmp_path, monkeypatch):
    steps, original = [], fitting.TrainingModule.training_step

    def failing(self, batch):
        steps.append(self.fits[0].step)
        if len(steps) == 18:
            raise MemoryError
        return original(self, batch)

    monkeypatch.setattr(fitting.TrainingModule, "training_step", failing)
    settings = {**quick(name), "towers": world.towers, "run": tmp_path / "run"}
    with pytest.raises(MemoryError):
        fluxnets.train(settings, task=0)
    run = fluxnets.train(settings, task=0)
    assert steps == [*range(18), *range(12, 24)]
    assert bundle_files(run) == bundle_files(trained(name))


def test_the_papers_literal_windows_train(world, tmp_path):
    settings = quick("lstm", windows="paper", max_steps=8, validate_every=2, batch_size=2)
    run = fluxnets.train(settings, towers=world.towers, run=tmp_path / "run", task=0)
    losses = pd.read_csv(run / "logs" / "0.csv")["valid_loss"]
    assert losses.iloc[-1] < losses.iloc[0]


def test_tasks_one_by_one_equal_parallel_workers(daily_towers, trained_on_days, tmp_path):
    settings = {**quick("xgboost"), "towers": daily_towers}
    for task in (2, 0):
        fluxnets.train(settings, run=tmp_path / "run", task=task)
    assert [task.state for task in fluxnets.status(tmp_path / "run").tasks] == ["done", "to do", "done", "to do"]
    with pytest.raises(UserError, match="not finished"):
        Run.finished(tmp_path / "run")
    fluxnets.train(settings, run=tmp_path / "run", task=1)
    fluxnets.train(settings, run=tmp_path / "parallel", workers=2)
    for run in ("run", "parallel"):
        assert (tmp_path / run / "scores.csv").read_text() == (trained_on_days("xgboost") / "scores.csv").read_text()


def test_a_finished_run_is_skipped_and_another_one_refused(world, trained, tmp_path):
    run = trained("linear")
    written = (run / "scores.csv").stat().st_mtime_ns
    fluxnets.train(run / "config.yaml", cache_gb=1)
    with pytest.raises(UserError, match="max_flag was 1, now 0"):
        fluxnets.train(run / "config.yaml", "max_flag=0")
    with pytest.raises(UserError, match="sites changed: SIM-03"):
        fluxnets.train(run / "config.yaml", towers=spoil(world, tmp_path / "towers.zarr", ["SIM-03"]))
    assert (run / "scores.csv").stat().st_mtime_ns == written


def test_a_folder_of_other_files_is_not_taken_over(daily_towers, tmp_path):
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(UserError, match="is not a run folder"):
        fluxnets.train(quick("linear"), towers=daily_towers, run=tmp_path)
    assert (tmp_path / "scores.csv").read_text() == "mine"


def test_sites_that_lack_something_are_left_out_and_named(daily_towers, tmp_path, caplog):
    group = editable_copy(daily_towers, tmp_path / "towers.zarr")
    group["EVI"][0], group["LE_QC"][1] = np.nan, 5
    run = fluxnets.train(quick("linear"), towers=tmp_path / "towers.zarr", run=tmp_path / "run")
    assert "no EVI: SIM-01" in caplog.text
    assert "no ET with a flag of 1 or better: SIM-02" in caplog.text
    assert len(read(run / "predictions.zarr")["site"]) == 6


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("features=[met,LST]", "No site .* has the feature 'LST'"),
        ("features=[mett]", "Did you mean 'met'"),
        ("features=[met,LE]", "LE holds the target ET itself"),
        ("targets=[FCH4]", "has the target 'FCH4'"),
        ("split.folds=9", "fewer site groups than folds: 8 usable sites form 8 groups"),
        ("split.distance=5", "form 1 groups"),
        ("sites.exclude=[SIM-1]", "no site 'SIM-1'"),
        ("model.name=lsmt", "Did you mean 'lstm'"),
        ("model.widht=3", "model: unknown key 'widht'. Did you mean 'width'"),
        ("model.width=0", "model.width=0"),
        ("feature=[met]", "Did you mean 'features'"),
        ("device=tpu", "not a device"),
    ],
)
def test_mistakes_stop_before_any_work(override, message, daily_towers, tmp_path):
    with pytest.raises(UserError, match=message):
        fluxnets.train(quick("lstm"), override, towers=daily_towers, run=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_site_without_coordinates_stops_before_any_work(daily_towers, tmp_path):
    editable_copy(daily_towers, tmp_path / "towers.zarr")["lat"][2] = np.nan
    with pytest.raises(UserError, match=r"SIM-03 .* has no coordinates"):
        fluxnets.train(quick("linear"), towers=tmp_path / "towers.zarr", run=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_evaluate_agrees_with_the_predictions_and_the_towers(world, trained, tmp_path, undrawn):
    run = trained("xgboost")
    table = fluxnets.evaluate([run, trained("linear")], tmp_path).set_index(["run", "target", "scale"])
    towers, predicted = read(world.towers), read(run / "predictions.zarr")["ET"]
    observed = (towers["LE"] * 3600 / 2.45e6).where((towers["LE_QC"] == 0) & predicted.notnull())
    nse = 1 - ((predicted - observed) ** 2).mean("time") / observed.var("time")
    assert table.at[(str(run), "ET", "hourly"), "nse"] == pytest.approx(float(nse.median()), abs=1e-5)
    assert set(pd.read_csv(tmp_path / "site_scores.csv")["data"]) == {"simulated"}
