"""A product whose forcing has grown is extended to the values of one made at once."""

import logging
import shutil
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import fluxnets
from fluxnets.domain.variables import IGBP
from fluxnets.errors import UserError
from fluxnets.grids.store import ForcingStore
from fluxnets.models.neural.modules import LSTMState
from fluxnets.runtime import contents, storage
from fluxnets.upscaling.extending.packing import PackedState, UnpackableState
from tests.harm import files, flip
from tests.support import upscale, write_forcing
from tests.upscaling.made import write_days

RESUMED, RECOMPUTED = "went on from their saved state", "were computed from the start"
HIGHEST = {"TA": 30, "VPD": 20, "SW_IN": 800, "P": 0.2}


@pytest.fixture(autouse=True)
def stores_have_grown(monkeypatch, caplog):
    """The stores here are written whole, so they have no history of having been extended."""
    monkeypatch.setattr(ForcingStore, "grew_from", lambda store, fingerprint: "other" not in store.path.name)
    caplog.set_level(logging.INFO, "fluxnets")


def noise(highest, steps, seed=0):
    """`(step, 1, 2)`; a longer series begins with the shorter one."""
    return np.random.default_rng(seed).uniform(0, highest, (steps, 1, 2))


def hours(folder, days, evi=None):
    """Two cells whose solar days begin at different hours, neither at midnight in UTC."""
    fields = {name: noise(high, round(24 * days), seed) for seed, (name, high) in enumerate(HIGHEST.items())}
    daily = {"EVI": noise(0.6, int(days) + 1) if evi is None else evi}
    igbp = np.full((1, 2), IGBP.index("GRA"))
    return write_forcing(folder / f"{days}.zarr", "2017-01-01", [40], [-100, -60], fields, igbp, daily)


def days(folder, count, name="", **maps):
    fields = {name: noise(high, count, seed) for seed, (name, high) in enumerate(HIGHEST.items())}
    igbp = np.full((1, 2), IGBP.index("GRA"))
    return write_days(
        folder / f"{name}{count}.zarr", [40.5], [10.5, 11.5], {**fields, "P": 30 * fields["P"]}, igbp=igbp, **maps
    )


def assert_same_products(found, expected):
    attrs, expected_attrs = (storage.read_json(product / ".zattrs") for product in (found, expected))
    assert attrs["made_from"] == expected_attrs["made_from"]
    for name in ("missing_cell_steps", "total_outside_applicability", "ET_above_rain"):
        assert attrs.get(name) == pytest.approx(expected_attrs.get(name), abs=1e-6)
    for group in attrs["made_from"]["groups"]:
        both = [fluxnets.open_product(product, group).load() for product in (found, expected)]
        xr.testing.assert_allclose(*both, rtol=1e-5, atol=1e-5)
    assert sorted(files(found)) == sorted(files(expected))
    assert contents.read(found).damaged() == []


def extend(run, forcings, folder, **options):
    """Upscale each forcing in turn to one product, which must end as if it were made from the last."""
    for forcing in forcings:
        product = upscale(run, forcing, folder / "p.zarr", **options)
    assert_same_products(product, upscale(run, forcings[-1], folder / "once.zarr", **options))
    return product


def test_every_group_goes_on_from_an_unfinished_month_and_solar_day(trained, tmp_path, caplog):
    options = {"groups": "daily,diurnal,hourly", "water_balance": True, "cold_start": True}
    extend(trained("hybrid"), [hours(tmp_path, 160.5), hours(tmp_path, 170)], tmp_path, **options)
    assert f"1 of 1 tiles {RESUMED} of 2017-02-01" in caplog.text


def test_a_users_model_is_extended_twice_and_its_second_year_becomes_whole(bucket, tmp_path, caplog):
    forcings = [days(tmp_path, count) for count in (365, 500, 740)]
    product = extend(bucket, forcings, tmp_path, groups="daily", water_balance=True, resolution=2)
    assert caplog.text.count(RESUMED) == 2
    assert fluxnets.open_product(product)["ET_excess"].notnull().all()


def test_changed_fills_have_only_their_tile_computed_anew(trained, tmp_path, caplog):
    evi = noise(0.6, 171)
    evi[10:20, 0, 1] += 0.2
    extend(trained("tcn"), [hours(tmp_path, 160), hours(tmp_path, 170, evi)], tmp_path, cold_start=True, tile=1)
    assert f"1 of 2 tiles {RECOMPUTED}, since earlier values or fills of EVI have changed" in caplog.text
    assert f"1 of 2 tiles {RESUMED}" in caplog.text


def test_a_gap_at_the_end_of_the_spin_up_that_is_bridged_later_is_noticed(bucket, tmp_path, caplog):
    forcings = [days(tmp_path, 365), days(tmp_path, 400)]
    for forcing in forcings:
        met = xr.open_zarr(forcing, group="met", chunks=None).load()
        met["TA"][363:365] = np.nan
        met.to_zarr(forcing, group="met", mode="a", zarr_format=2)
    extend(bucket, forcings, tmp_path)
    assert f"{RECOMPUTED}, since the grown forcing changes the inputs of the spin-up" in caplog.text


def test_the_weather_follows_elevations_that_the_forcing_gains(bucket, tmp_path, caplog):
    low = fluxnets.open_product(upscale(bucket, days(tmp_path, 365), tmp_path / "p.zarr")).load()
    hills = days(tmp_path, 366, elevation=[[500, 2500]], weather_elevation=[[500, 500]])
    high = fluxnets.open_product(upscale(bucket, hills, tmp_path / "p.zarr"))
    assert f"{RECOMPUTED}, since the forcing has gained elevations" in caplog.text
    et, potential = ((high[name] / low[name]).values.ravel()[:2] for name in ("ET", "PET_mean"))
    assert [et[0], potential[0]] == pytest.approx([1, 1], rel=1e-4)
    assert abs(et[1] - 1) > 0.005
    assert potential[1] < 0.9


@pytest.fixture
def earlier(bucket, tmp_path):
    return upscale(bucket, days(tmp_path, 365), tmp_path / "p.zarr", tile=1)


def test_the_earlier_product_stays_until_the_last_shard_and_outlives_a_kill(earlier, bucket, tmp_path, monkeypatch):
    (earlier / "monthly/notes.txt").write_text("mine")
    flip(earlier / "tasks/state/0/1")
    upscale(bucket, days(tmp_path, 380), earlier, tile=1, shard="1/2")  # an attempt that the forcing outgrows
    forcing = days(tmp_path, 400)
    upscale(bucket, forcing, earlier, tile=1, shard="0/2")
    assert fluxnets.open_product(earlier).load().sizes["time"] == 12

    def rename(path, target, rename=Path.rename):
        if target == earlier:
            raise KeyboardInterrupt  # between the two renames, and again as they are undone
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        upscale(bucket, forcing, earlier, tile=1, shard="1/2")
    with pytest.raises(UserError, match="was being replaced"):
        fluxnets.open_product(earlier)
    with monkeypatch.context() as patch:
        patch.setattr("fluxnets.upscaling.tile_work.TileStream", None)  # no tile is computed twice
        upscale(bucket, forcing, earlier, tile=1)
    assert (earlier / "monthly/notes.txt").read_text() == "mine"
    (earlier / "monthly/notes.txt").unlink()
    assert_same_products(earlier, upscale(bucket, forcing, tmp_path / "once.zarr", tile=1))
    assert not list(tmp_path.glob(".p.zarr*"))


def test_what_is_no_extension_is_refused(earlier, bucket, tmp_path):
    before, longer = files(earlier), days(tmp_path, 400)
    for forcing, period in [
        (days(tmp_path, 400, "other"), None),
        (longer, "2021-01"),
        (longer, ("2021-02", "2022-01")),
    ]:
        with pytest.raises(UserError, match="made otherwise"):
            upscale(bucket, forcing, earlier, tile=1, period=period)
    assert files(earlier) == before
    shutil.rmtree(earlier / contents.FOLDER)  # as a released product
    with pytest.raises(UserError, match="made otherwise"):
        upscale(bucket, longer, earlier, tile=1)


def test_the_products_of_several_runs_are_extended_together(bucket, daily_run, tmp_path, caplog):
    for count in (365, 400):
        out = upscale([bucket, daily_run], days(tmp_path, count), tmp_path / "products")
    assert caplog.text.count(RESUMED) == 2
    assert fluxnets.status(out).is_complete
    assert [fluxnets.open_product(path).sizes["time"] for path in out.glob("*.zarr")] == [14, 14]


@dataclass(frozen=True)
class Snow:
    depth: np.ndarray
    age: np.float32


def test_a_state_comes_back_as_it_was_but_only_with_the_classes_that_its_reader_brings(tmp_path):
    state = {3: [Snow(np.arange(2.0), np.float32(1)), None], "a": (slice(None), LSTMState(*torch.eye(2)), "list")}
    packed = PackedState.pack(state)
    packed.save(tmp_path / "state", {})
    loaded, _ = PackedState.load(tmp_path / "state")
    assert repr(loaded.unpack(packed.classes, "cpu")) == repr(state)
    with pytest.raises(UnpackableState, match="Snow"):
        loaded.unpack({}, "cpu")
    for part in (deque(), np.array([None]), print):
        with pytest.raises(UnpackableState):
            PackedState.pack([part])
