"""The hybrid model, apart from its water balance."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fluxnets
from fluxnets.datasets.sites import load_site
from fluxnets.features.instantaneous import instantaneous_features
from fluxnets.features.resampling import Places
from fluxnets.features.spec import FeatureSpec
from fluxnets.models.bundle import Bundle
from fluxnets.models.neural.hybrid import training
from fluxnets.models.neural.hybrid.inputs import HourInputs, by_name
from fluxnets.towers.store import TowerStore
from tests.models.support import fit_model, read_corpus
from tests.support import quick


@pytest.fixture
def model(trained):
    return Bundle.load(trained("hybrid") / "members" / "0").estimator


@pytest.fixture
def corpus(world):
    return read_corpus(world.towers, quick("hybrid"))


def test_hours_add_up_to_what_their_days_give(world, daily_towers, corpus, tmp_path):
    settings = quick("hybrid", max_steps=150, validate_every=150, learning_rate=0.01)
    model, days = fit_model(settings["model"], corpus, corpus.subset([]), tmp_path), daily_towers
    for site in TowerStore(days).sites.index:
        means = []
        for form, path in ((model, world.towers), (model.daily(), days)):
            data = load_site(TowerStore(path), site, form.spec)
            means.append(form.stream(data.x[:, None])[0][data.lead :, 0].mean(axis=0))
        assert means[0][0] == pytest.approx(means[1][0], rel=0.03)
        assert means[0][1] == pytest.approx(means[1][1], abs=0.05 * float(model.scaling.y_spread[1]))


def test_training_sees_what_streaming_does(model, corpus, monkeypatch):
    """Given the model's own hours as targets, a window from the record's start has next to no error."""
    data = corpus[corpus.sites[0]].until(2 * 8760)
    y = model.stream(data.x[:, None])[0][:, 0]
    y[: data.lead] = np.nan

    class Predicted(list):
        spec, daily = corpus.spec, None

    def error(targets):
        found = []
        with monkeypatch.context() as patch:
            patch.setattr(training, "window_loss", lambda errors, _: found.append(errors[~errors.isnan()]) or 0)
            patch.setattr("fluxnets.models.neural.hybrid.module.Standardise.fit", lambda *_: None)
            batch = model.batches(Predicted([replace(data, y=targets)]), seed=0)[0]
            model.loss(model.network, [torch.as_tensor(part) for part in batch], None)
        return float(found[-1].detach().square().mean().sqrt())

    model.settings = model.settings.model_copy(update={"noise": 0.0, "dropout": 0.0})
    assert error(y) < 0.02
    assert error(np.roll(y, 24, axis=0)) > 0.1


def test_the_loss_forgives_part_of_each_windows_offset_but_not_their_bias():
    def loss(*windows):
        errors = torch.tensor(windows).T[..., None]
        return float(training.window_loss(errors, torch.ones(len(windows), 1)))

    assert loss([1.0, 1], [-1, -1]) < loss([1.0, -1], [-1, 1])
    assert loss([1.0, 1], [-1, -1]) < loss([1.0, 1], [1, 1])
    assert loss([1.0, -1, torch.nan], [torch.nan] * 3) == pytest.approx(loss([1.0, -1]))


@pytest.mark.parametrize(
    ("step", "given", "targets", "conserves"),
    [
        ("1h", ["met"], ["ET"], False),
        ("1h", ["VPD", "EVI"], ["LE"], False),
        ("1h", ["met", "prec", "RH", "memory"], ["H", "NEE"], False),
        ("1h", ["EVI", "lat"], ["ET"], False),
        ("1D", ["met", "prec"], ["ET"], True),
        ("1MS", ["met", "prec", "EVI"], ["ET", "NEE"], True),
    ],
)
def test_it_serves_any_step_features_and_targets(world, daily_towers, tmp_path, step, given, targets, conserves):
    towers = {"1h": world.towers, "1D": daily_towers}.get(step, tmp_path / "towers.zarr")
    if not towers.exists():
        fluxnets.ingest(world.files.towers, towers, step=step, workers=1)
    settings, log = {**quick("hybrid"), "features": given, "targets": targets}, []
    corpus = read_corpus(towers, settings)
    train, valid = corpus.subset(corpus.sites[:3]), corpus.subset(corpus.sites[3:4])
    model = fit_model(settings["model"], train, valid, tmp_path, record=lambda *row: log.append(row))
    assert model.conserves_water == conserves
    losses = pd.DataFrame(log, columns=["step", "train_loss", "valid_loss"])
    assert losses["train_loss"].is_monotonic_decreasing and np.isfinite(losses["valid_loss"]).all()


@pytest.mark.parametrize("step", ["1h", "30min"])
def test_a_day_begins_where_its_means_change_at_every_longitude(step):
    spec, lon = FeatureSpec(("SW_IN_POT",), step).with_days, np.arange(-180_000, 180_000, 5) / 1000
    x = torch.from_numpy(
        instantaneous_features(spec, {}, Places(np.full(len(lon), 50.0), lon, np.ones(len(lon), int)), 2400, 2449)
    )
    columns = by_name(x, spec.names)
    begins = HourInputs(spec).steps_into_day(columns["SOLAR_HOUR"][1:]) == 0
    assert torch.equal(begins, columns["SW_IN_POT@day"].diff(dim=0) != 0)
