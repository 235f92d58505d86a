"""How wide tiles are, and how neighbours share the decoding of the forcing."""

import os
import shutil
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
import zarr

import fluxnets
from fluxnets.errors import Damaged, UserError
from fluxnets.features.spec import FeatureSpec
from fluxnets.grids import chunks
from fluxnets.grids.store import ForcingStore
from fluxnets.runtime import contents, storage, workers
from fluxnets.runtime.tasks import TaskList
from fluxnets.upscaling.grid import Tile, land_tiles, neighbourhoods
from fluxnets.upscaling.job import UpscaleJob
from fluxnets.upscaling.settings import UpscaleSettings
from fluxnets.upscaling.sharing.background import BackgroundWork
from fluxnets.upscaling.sharing.sweeps import plan_sweeps
from fluxnets.upscaling.sharing.tiling import Workload
from tests.support import read, upscale
from tests.upscaling.made import write_days

PRETRAINED = "pretrained:et-evi"
HIGHEST = {"TA": 30, "VPD": 20, "SW_IN": 300, "P": 5, "EVI": 0.6}


def write_store(path, days, nodes, cells_per_node, chunk):
    """Random days on a square of `nodes` a degree apart, under grassland. EVI has a gap, which takes its margins."""
    rng, axis = np.random.default_rng(0), np.arange(nodes, dtype=float)
    fields = {name: rng.uniform(0, high, (days, nodes, nodes)) for name, high in HIGHEST.items()}
    fields["EVI"][200:230] = np.nan
    met = read(write_days(path, axis, axis, fields), "met").load().drop_encoding()
    met.to_zarr(path, group="met", mode="w", zarr_format=2, encoding={name: {"chunks": chunk} for name in fields})
    centres = (np.arange((nodes - 1) * cells_per_node) + 0.5) / cells_per_node
    cover = {"igbp": (("lat", "lon"), np.full((len(centres), len(centres)), 10, np.uint8))}
    xr.Dataset(cover, {"lat": centres, "lon": centres}).to_zarr(path, group="landcover", mode="a", zarr_format=2)
    return path


@pytest.fixture(scope="module")
def forcing(tmp_path_factory):
    """Six by six cells, on four by four nodes that lie in two by two chunks."""
    return write_store(tmp_path_factory.mktemp("f") / "f.zarr", 730, 4, 2, (32, 2, 2))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """400 by 400 cells."""
    return write_store(tmp_path_factory.mktemp("f") / "f.zarr", 365, 5, 100, (365, 5, 5))


def plan(forcing, out, shards=1, **options):
    return UpscaleJob.plan(PRETRAINED, forcing, out, UpscaleSettings(**{"device": "cpu", **options}), shards)


def test_a_whole_job_decodes_each_chunk_once_and_equals_a_single_tile(forcing, tmp_path, monkeypatch):
    options = {"period": "2022"}  # the year before it is the spin-up, so every chunk is needed just once
    whole, decoded, decode = upscale(PRETRAINED, forcing, tmp_path / "one.zarr", **options), [], chunks.decode_chunk
    monkeypatch.setattr(chunks, "decode_chunk", lambda array, at: decoded.append((array.path, at)) or decode(array, at))
    monkeypatch.setattr(chunks, "_LEAST_KEPT_VALUES", 0)  # or this small record would simply be kept whole
    monkeypatch.setattr("fluxnets.upscaling.drivers._BLOCK_STEPS", (48, 48))
    swept = upscale(PRETRAINED, forcing, tmp_path / "four.zarr", tile=3, **options)
    needed = len(HIGHEST) * 23 * 2 * 2
    assert len(set(decoded)) == needed
    assert len(decoded) <= 1.1 * needed, Counter(decoded).most_common(20)  # threads may overtake each other
    xr.testing.assert_allclose(read(swept, "monthly"), read(whole, "monthly"), atol=1e-4)


def test_the_cache_reads_what_zarr_reads_and_keeps_few_chunks(forcing, monkeypatch):
    monkeypatch.setattr(chunks, "_LEAST_KEPT_VALUES", 0)
    array = ForcingStore(forcing).layers["EVI"].array
    cache, rows, columns = chunks.ChunkCache(array), np.array([1, 2, 3]), np.array([0, 3])
    for first in (*range(0, 200, 25), 5, 700):
        np.testing.assert_array_equal(
            cache.read(first, first + 30, rows, columns), array.oindex[first : first + 30, rows, columns]
        )
    assert {len(kept) for _, kept in cache._areas.values()} == {3}


def test_a_chunk_that_differs_from_the_record_is_not_decoded(forcing, tmp_path):
    copy = shutil.copytree(forcing, tmp_path / "f.zarr")
    contents.write(copy, contents.measure(copy), "fluxnets forcing")
    shutil.copyfile(copy / "met/TA/1.0.0", copy / "met/TA/0.0.0")
    with pytest.raises(Damaged, match=r"met/TA/0\.0\.0"):
        chunks.decode_chunk(storage.open_store(copy, "forcing")["met/TA"], (0, 0, 0))


def test_a_tile_that_fails_leaves_its_neighbours_to_finish(forcing, daily_run, tmp_path):
    copy = shutil.copytree(forcing, tmp_path / "f.zarr")
    (copy / "met/TA/1.1.1").write_bytes(b"not a chunk")
    with pytest.raises(UserError, match="4 of 9 tasks failed"):
        upscale(daily_run, copy, tmp_path / "p.zarr", tile=2)
    assert Counter(task.state for task in fluxnets.status(tmp_path / "p.zarr").tasks) == {"done": 5, "failed": 4}


def test_the_locks_of_a_killed_sweep_are_all_watched_at_once(forcing, daily_run, tmp_path, monkeypatch):
    out, lock = tmp_path / "p.zarr", TaskList.lock
    tasks = UpscaleJob.plan(daily_run, forcing, out, UpscaleSettings(tile=3)).claim(1)
    for number, task in enumerate(tasks.tasks):
        with pytest.raises(SystemExit), tasks.attempting(number, task):
            raise SystemExit
    left_behind = set(range(len(tasks.tasks)))
    all_watched = threading.Barrier(len(left_behind), action=left_behind.clear, timeout=10)

    def lock_that_lapses_when_watched(task_list, number):
        if number in left_behind:
            all_watched.wait()
        return lock(task_list, number)

    monkeypatch.setattr(TaskList, "lock", lock_that_lapses_when_watched)
    assert fluxnets.status(upscale(daily_run, forcing, out)).is_complete


def test_reads_go_ahead_on_several_threads_but_only_a_few():
    begun, both_running = [], threading.Barrier(2, timeout=10)

    def read_number(number):
        begun.append(number)
        if number < 2:
            both_running.wait()
        return number

    with BackgroundWork(2) as background:
        results = [background.order(lambda number=number: read_number(number)) for number in range(30)]
        assert results[29]() == 29  # one that is wanted early does not wait for the others
        for number in range(29):
            assert results[number]() == number
            assert max(set(begun) - {29}) <= number + 8


def test_neighbourhoods_are_compact():
    parts = neighbourhoods(land_tiles(np.ones((8, 8), bool), 1), 4)
    assert [np.ptp([tile[:2] for tile in part], axis=0).tolist() for part in parts] == [[3, 3]] * 4


def test_the_default_tile_follows_the_device_and_the_cores(wide, tmp_path):
    out = tmp_path / "p.zarr"
    assert plan(wide, out, workers=2).tiles[0].size == 100
    assert plan(wide, out, device="cuda").tiles[0].size == 200  # as on a login node, which has no card
    small = plan(wide, out, workers=2, shards=2, region=(0, 1, 0, 0.9))
    loads = [sum(tile.land_cells for tile in part) for part in neighbourhoods(small.tiles, 4)]
    assert len(loads) == 4 and max(loads) <= 1.1 * np.mean(loads)


@pytest.mark.parametrize("limit", ["_MOST_STATE_BYTES", "_MOST_STEPS_ON_CPU"])
def test_a_large_state_or_a_long_record_gets_smaller_tiles(wide, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"fluxnets.upscaling.sharing.tiling.{limit}", 2**19)
    assert plan(wide, tmp_path / "p.zarr", workers=1).tiles[0].size < 100


def test_a_product_keeps_its_tiles_on_any_device(wide, tmp_path):
    out = tmp_path / "p.zarr"
    plan(wide, out, tile=40).claim(1)
    assert {plan(wide, out, device=device).tiles[0].size for device in ("cpu", "cuda")} == {40}
    (out / ".zattrs").write_text("damaged")
    assert " ".join(plan(wide, out).arguments).count("--tile 40") == 1


def test_a_shard_takes_the_tiles_of_one_that_began_the_product_meanwhile(forcing, daily_run, tmp_path, monkeypatch):
    out, claim = tmp_path / "p.zarr", UpscaleJob.claim
    rival = UpscaleJob.plan(daily_run, forcing, out, UpscaleSettings(tile=3))
    monkeypatch.setattr(UpscaleJob, "claim", lambda job, shards: claim(rival, shards) and claim(job, shards))
    assert zarr.open_array(upscale(daily_run, forcing, out) / "monthly/ET").chunks[1:] == (3, 3)


def test_the_days_that_a_mean_looks_back_on_count_as_state():
    spec = FeatureSpec(("P", "P_mean1to100d"), "1h")
    model = SimpleNamespace(spec=spec, scaling=SimpleNamespace(x_mean=np.ones(2)), stream=lambda x, state: (x, None))
    assert Workload(None, [[model]], (0, 1), cold_start=True).state_bytes(10_000) == 10_000 * 100 * 24 * 4


def sweep_lengths(job, tiles):
    return [len(sweep) for sweep in plan_sweeps(job.work, job.workload, tiles, 1, "cpu")]


def test_a_requeued_job_halves_its_sweeps_down_to_single_tiles(wide, tmp_path, monkeypatch):
    job = plan(wide, tmp_path / "p.zarr", tile=100)
    for restarts, lengths in {0: [16], 1: [8] * 2, 2: [4] * 4, 100: [1] * 16}.items():
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        assert sweep_lengths(job, job.tiles) == lengths


def test_a_sweep_has_room_for_its_state_and_for_the_checkpoints_copy(wide, tmp_path, monkeypatch):
    job = plan(wide, tmp_path / "p.zarr", tile=100)
    vars(job.workload)["_state_bytes_per_cell"] = 2**16
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8192")
    assert 1 < max(sweep_lengths(job, job.tiles)) <= 4096 * 2**20 / (2 * 2**16 * 100**2)


def test_scattered_islands_are_swept_only_as_far_as_their_chunks_fit(wide, tmp_path, monkeypatch):
    job = plan(wide, tmp_path / "p.zarr", tile=100)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2")  # half of it holds five chunks of each driver
    in_one_chunk = [Tile(row, column, 100, land_cells=1) for row in range(4) for column in range(4)]
    in_sixteen = [Tile(5 * tile.row, 5 * tile.column, 100, land_cells=1) for tile in in_one_chunk]
    assert sweep_lengths(job, in_one_chunk) == [16]
    assert sweep_lengths(job, in_sixteen) == [4] * 4


def process_of(number):
    if number < 0:
        os._exit(1)
    return number, os.getpid()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="processes cannot be forked here")
def test_forks_give_their_results_in_order_and_a_killed_one_is_explained():
    with workers.in_forks(process_of, range(4), 2) as results:
        numbers, processes = zip(*results, strict=True)
    assert numbers == (0, 1, 2, 3) and os.getpid() not in processes
    with pytest.raises(UserError, match="was killed"), workers.in_forks(process_of, [0, -1], 2) as results:
        list(results)
