"""The Python functions, with what a notebook gives them."""

import sys

import numpy as np
import pytest

import fluxnets
from fluxnets.models.baselines.linear import Linear
from fluxnets.studies.sensitivity import explain
from fluxnets.upscaling.sharing import tiling
from tests.support import read


@pytest.mark.usefixtures("undrawn")
def test_a_model_of_the_notebook_s_own_and_paths_from_home(world, tmp_path, monkeypatch):
    own = type("Own", (Linear,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Own", own, raising=False)
    monkeypatch.setattr(tiling, "_STEPS_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(explain, "_STEPS_WORTH_A_PROCESS", 1)
    home, desk = tmp_path / "home", tmp_path / "desk"
    for folder in (home, desk):
        folder.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(desk)
    (home / "towers.zarr").symlink_to(world.towers)
    (home / "own.yaml").write_text("features: [TA, SW_IN]")
    sites = read(world.towers)["site"].to_index()[:3]

    options = {"model": {"name": own}, "sites": {"include": sites}, "split": {"folds": np.int64(3)}}
    fluxnets.train("~/own.yaml", towers="~/towers.zarr", run="~/run", **options)
    fluxnets.predict("~/run", "~/towers.zarr", "~/predicted.zarr")
    fluxnets.explain("~/run", "~/explained", trajectories=2)
    fluxnets.build_forcing(world.files.grids, "~/forcing.zarr", period="2017-06")
    fluxnets.upscale("~/run", "~/forcing.zarr", "~/product.zarr", period=2017, tile=5)
    fluxnets.summarise("~/product.zarr", "~/summary")

    assert not any(desk.iterdir())
    assert list(read(home / "run" / "predictions.zarr")["site"]) == list(sites)
    assert list(fluxnets.open_product("~/product.zarr")["time"].dt.month) == [6]
    assert repr(fluxnets.status("~/run")).startswith(f"{home / 'run'} is complete")
    assert set(fluxnets.__all__) <= set(dir(fluxnets))
