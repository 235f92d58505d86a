"""The main job on real towers and grids, with fits cut short. docs/results.md has the full-length figures."""

import pytest

import fluxnets
from fluxnets.errors import UserError
from tests.support import read


@pytest.fixture(scope="module")
def allhours(shared, tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "allhours.zarr"
    fluxnets.ingest(shared / "towers" / "allhours", out)
    return out


def forcing(shared, name, folder):
    inputs = [shared / "grids" / "era5" / name, shared / "grids" / "landcover" / "MCD12C1_2019_igbp_005.nc"]
    return fluxnets.build_forcing(inputs, folder / f"{name}.zarr")


def test_an_lstm_maps_a_plausible_bavarian_year(allhours, shared, tmp_path):
    model = {"name": "lstm", "width": 16, "batch_size": 24, "max_steps": 192, "learning_rate": 0.01}
    features = ["TA", "SW_IN", "SW_IN_POT", "dSW_IN_POT"]
    run = fluxnets.train(towers=allhours, run=tmp_path / "run", model=model, features=features)
    weather = fluxnets.build_forcing(shared / "grids" / "era5" / "bavaria_year", tmp_path / "f.zarr")  # all is land
    et = read(fluxnets.upscale(run, weather, tmp_path / "p.zarr"), "monthly")["ET"]
    assert 380 < float((et.mean(["lat", "lon"]) * et["time"].dt.days_in_month).sum()) < 600
    assert et.sel(time="2022-07").mean() > 5 * et.sel(time="2022-01").mean()


def test_an_fcn_maps_south_west_england_and_not_its_sea(allhours, shared, tmp_path):
    model = {"name": "fcn", "max_steps": 300}
    settings = {"features": ["met", "prec", "pft"], "split": {"folds": 4}, "workers": 1}
    run = fluxnets.train(settings, towers=allhours, run=tmp_path / "run", model=model)
    england = forcing(shared, "swengland_oldcds", tmp_path)
    et = read(fluxnets.upscale(run, england, tmp_path / "p.zarr"), "monthly")["ET"].squeeze()
    assert (et.notnull() == (read(england, "landcover")["igbp"] != 0)).all()
    assert 1 < float(et.mean()) < 4  # mm a day in May
    with pytest.raises(UserError, match="lacks the model's input VPD, P"):
        fluxnets.upscale(run, forcing(shared, "bavaria_year", tmp_path), tmp_path / "q.zarr")
