import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

import fluxnets
from fluxnets.synthetic.world import write_world
from tests.support import SEARCH, quick

os.environ["WANDB_MODE"] = "offline"


@pytest.fixture(scope="session")
def shared():
    """The folder of real data. Tests that ask for it are skipped where it is absent."""
    path = Path(os.environ.get("FLUXNETS_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (path / "towers").is_dir():
        pytest.skip("real data not found: set FLUXNETS_TEST_DATA")
    return path


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A tiny simulated world, with its stores as `towers` and `forcing`."""
    folder = tmp_path_factory.mktemp("world")
    files = write_world(folder, years=2, towers=8, cells=(10, 10))
    fluxnets.ingest(files.towers, folder / "towers.zarr")
    fluxnets.build_forcing(files.grids, folder / "forcing.zarr")
    return SimpleNamespace(files=files, towers=folder / "towers.zarr", forcing=folder / "forcing.zarr")


@pytest.fixture(scope="session")
def trained(world, tmp_path_factory):
    """A function from a model's name to a finished run on the simulated towers. Runs are shared: do not alter them."""

    @cache
    def run(name):
        return fluxnets.train(quick(name), towers=world.towers, run=tmp_path_factory.mktemp(name) / "run")

    return run


@pytest.fixture(scope="session")
def searched(world, tmp_path_factory):
    """A finished search over XGBoost's settings. It is shared: do not alter it."""
    return fluxnets.train(quick("xgboost"), SEARCH, towers=world.towers, run=tmp_path_factory.mktemp("search") / "run")


@pytest.fixture
def slurm(monkeypatch):
    """The tests' own Slurm. No job ever goes to a real cluster."""
    if "FLUXNETS_TEST_SLURM" not in os.environ:
        pytest.skip("no Slurm for tests: start one with .ci/slurm and set FLUXNETS_TEST_SLURM")
    monkeypatch.setenv("SLURM_CONF", os.environ["FLUXNETS_TEST_SLURM"])
