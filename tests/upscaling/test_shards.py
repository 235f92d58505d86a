"""However a product's making is shared out or interrupted, it is whole or it says that it is not."""

import errno
import shutil
import signal

import numpy as np
import pytest
import xarray as xr
import zarr

import fluxnets
from fluxnets.errors import UserError
from fluxnets.upscaling.grid import assign_shards, land_tiles
from tests.support import Forked, read, upscale, wait_until
from tests.upscaling.made import write_hours

OPTIONS = {"tile": 2, "groups": ["daily"], "period": ["2017-01", "2017-02"]}


@pytest.fixture(scope="module")
def forcing(tmp_path_factory):
    """Four by four cells of grassland, but for a lake."""
    igbp = np.full((4, 4), 10)
    igbp[0, 0] = 0
    return write_hours(tmp_path_factory.mktemp("f") / "f.zarr", 62, igbp)


@pytest.fixture(scope="module")
def whole(forcing, trained, tmp_path_factory):
    return upscale(trained("xgboost"), forcing, tmp_path_factory.mktemp("p") / "p.zarr", **OPTIONS | {"tile": 40})


def assert_same(product, expected):
    for group in ("monthly", "daily"):
        xr.testing.assert_equal(fluxnets.open_product(product, group), read(expected, group))


def test_shards_are_even_in_land_cells_and_share_no_tile():
    land = np.random.default_rng(0).random((400, 700)) < np.linspace(0, 1, 700) ** 3
    tiles = land_tiles(land, 40)
    loads = np.bincount(assign_shards(tiles, 7), [tile.land_cells for tile in tiles])
    assert loads.sum() == land.sum()
    assert loads.max() / loads.min() < 1.01


def test_concurrent_shards_killed_and_renumbered_equal_the_unsharded_product(whole, forcing, trained, tmp_path):
    out = tmp_path / "p.zarr"
    command = ["upscale", trained("xgboost"), "--forcing", forcing, "--out", out, "--tile", 1]
    command += ["--groups", "daily", "--period", "2017-01", "2017-02"]
    first = [Forked(*command, "--shard", f"{index}/2") for index in (1, 0)]
    wait_until(lambda: len(list(out.glob("tasks/done/[!.]*"))) >= 3)
    for process in first:
        process.kill()
    assert -signal.SIGKILL in [process.wait() for process in first]
    with pytest.raises(UserError, match="is incomplete"):
        fluxnets.open_product(out)
    second = [Forked(*command, "--shard", shard) for shard in ("2/3", "0/3", "0/3", "1/3")]
    assert [process.wait() for process in second] == [0] * 4
    assert_same(out, whole)


def test_a_missing_tile_names_its_shard_and_is_made_again(whole, forcing, trained, tmp_path):
    out = tmp_path / "p.zarr"
    for shard in ("0/3", "2/3"):
        upscale(trained("xgboost"), forcing, out, shard=shard, **OPTIONS)
    with pytest.raises(UserError, match=r"again with --shard 1/3\.$"):
        fluxnets.open_product(out)
    upscale(trained("xgboost"), forcing, out, shard="1/3", **OPTIONS)
    (out / "monthly" / "ET" / "0" / "1" / "1").unlink()
    with pytest.raises(UserError, match=r"monthly/ET/0/1/1 is missing. To repair it, run: fluxnets upscale"):
        fluxnets.open_product(out)
    for shard in ("0/3", "1/3", "2/3"):
        upscale(trained("xgboost"), forcing, out, shard=shard, **OPTIONS)
    assert_same(out, whole)


def test_a_full_disk_leaves_no_tile_marked_done(whole, forcing, trained, tmp_path, monkeypatch):
    original = zarr.storage.LocalStore.set

    async def write(self, key, value):
        if key.startswith("ET_mad/") and "/." not in key:
            raise OSError(errno.ENOSPC, "No space left on device")
        await original(self, key, value)

    with monkeypatch.context() as patch:
        patch.setattr(zarr.storage.LocalStore, "set", write)
        with pytest.raises(UserError, match="No space left"):
            upscale(trained("xgboost"), forcing, tmp_path / "p.zarr", **OPTIONS)
    assert {task.state for task in fluxnets.status(tmp_path / "p.zarr").tasks} == {"failed"}
    assert_same(upscale(trained("xgboost"), forcing, tmp_path / "p.zarr", **OPTIONS), whole)


def test_several_runs_share_one_pass_and_equal_their_own(world, trained, tmp_path, monkeypatch):
    names, extent = ("lstm", "tcn", "linear"), {"period": ["2017-01", "2017-02"], "region": [36, 36.1, -106, -105.9]}
    runs = [shutil.copytree(trained(name), tmp_path / "runs" / name) for name in names]
    reads, original = [], fluxnets.grids.store.Layer.read
    monkeypatch.setattr(fluxnets.grids.store.Layer, "read", lambda *given: reads.append(1) or original(*given))
    upscale(runs, world.forcing, tmp_path / "products", **extent)
    shared = len(reads)
    assert fluxnets.status(tmp_path / "products").is_complete
    for name, run in zip(names, runs, strict=True):
        alone = upscale(run, world.forcing, tmp_path / f"{name}.zarr", **extent)
        if name == "lstm":
            assert len(reads) == 2 * shared
        together = fluxnets.open_product(tmp_path / "products" / f"{name}.zarr")
        xr.testing.assert_allclose(together, read(alone, "monthly"), atol=1e-4)


def test_a_dry_run_counts_the_work_and_writes_nothing(whole, forcing, trained, tmp_path):
    found = fluxnets.estimate_upscaling(trained("xgboost"), forcing, tmp_path / "p.zarr", **OPTIONS)
    stored = sum(
        int(a.count())
        for g in ("monthly", "daily")
        for a in read(whole, g).values()
        if "lat" in a.dims and "time" in a.dims
    )
    assert (found.cells, found.hours, found.members) == (read(whole, "monthly")["land_fraction"].count(), 59 * 24, 3)
    assert found.bytes == 4 * stored
    assert "core-minutes" in str(found)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "workers"), [("linear", 1), ("lstm", 3)])
def test_the_spin_up_counts_towards_starting_workers(world, trained, tmp_path, monkeypatch, name, workers):
    asked, cells = [], fluxnets.estimate_upscaling(trained(name), world.forcing, tmp_path / "p.zarr").cells
    monkeypatch.setattr("fluxnets.upscaling.sharing.tiling._STEPS_WORTH_A_PROCESS", 3 * cells * 4000)
    monkeypatch.setattr("fluxnets.upscaling.sharing.sweeps.cpu_count", lambda: 8)
    monkeypatch.setattr("fluxnets.upscaling.sharing.sweeps.plan_sweeps", lambda *given: asked.append(given[3]) or [])
    upscale(trained(name), world.forcing, tmp_path / "p.zarr", period=["2017-01", "2017-06"], workers=None, tile=2)
    assert asked == [workers]
