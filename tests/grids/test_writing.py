import numpy as np
import pytest
import xarray as xr

from fluxnets.errors import UserError
from fluxnets.grids import writing
from fluxnets.grids.forcing import build_forcing
from tests.grids.samples import era5, load, save, temperature


@pytest.fixture
def runs(monkeypatch):
    """The markers of the tasks that ran."""
    done, run = [], writing.Task.run
    monkeypatch.setattr(writing.Task, "run", lambda task: (run(task), done.append(task.marker.name)))
    return done


def test_an_interrupted_store_is_incomplete_and_resumes(tmp_path, monkeypatch, runs):
    monkeypatch.setattr(writing, "BLOCK_VALUES", 1)
    inputs = save(tmp_path / "in", era5(500, lat=np.arange(33, 0, -1), lon=np.arange(33), names=["t2m"]))
    run = writing.Task.run

    def interrupted(task):
        if len(runs) == 3:
            raise KeyboardInterrupt
        run(task)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing.Task, "run", interrupted)
        build_forcing(inputs, tmp_path / "out")
    assert xr.open_zarr(tmp_path / "out").complete == 0

    met = load(build_forcing(inputs, tmp_path / "out"))
    assert len(runs) == len(set(runs)) == 8
    assert xr.open_zarr(tmp_path / "out").complete == 1
    expected = temperature(met.lat, met.lon).values + (np.arange(499)[:, None, None] + 0.5) / 100
    np.testing.assert_allclose(met.TA, expected, atol=1e-4)


def test_the_same_inputs_are_skipped_and_changed_ones_replace_the_store(tmp_path, runs):
    data = era5(names=["t2m"])
    inputs = save(tmp_path / "in", data)
    (inputs / "README.txt").write_text("notes")
    out = inputs / "forcing.zarr"
    before = load(build_forcing(inputs, out))
    build_forcing(inputs, out)
    assert len(runs) == 1
    (data + 1).to_netcdf(inputs / "part0.nc")
    np.testing.assert_allclose(load(build_forcing(inputs, out)).TA, before.TA + 1, atol=1e-4)
    assert load(build_forcing(inputs, out, step="1D")).sizes["time"] == 2


def test_a_late_fault_in_new_inputs_leaves_the_old_store_whole(tmp_path):
    out = build_forcing(save(tmp_path / "good", era5(names=["t2m"])), tmp_path / "out")
    before, bad = load(out), era5(600, names=["t2m"])
    bad["t2m"][500:] = -9999
    with pytest.raises(UserError, match="impossible values"):
        build_forcing(save(tmp_path / "bad", bad), out)
    xr.testing.assert_identical(load(out), before)
    assert xr.open_zarr(out).complete == 1


def test_an_output_that_holds_something_else_is_kept(tmp_path):
    inputs = save(tmp_path / "in", era5())
    with pytest.raises(UserError, match="is not a fluxnets forcing store"):
        build_forcing(inputs, inputs)
    assert [file.name for file in inputs.iterdir()] == ["part0.nc"]
