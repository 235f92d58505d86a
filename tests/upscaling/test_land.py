"""Which cells are computed, and which are counted as missing."""

import numpy as np
import pytest

import fluxnets
from fluxnets.features.backends.cpu import CPU
from fluxnets.features.instantaneous import instantaneous_features
from fluxnets.features.resampling import Places
from fluxnets.features.spec import FeatureSpec
from fluxnets.grids.store import ForcingStore
from fluxnets.models.baselines.linear import Linear
from fluxnets.upscaling.drivers import DriverReader
from tests.support import read, upscale
from tests.upscaling.made import write_days

DAYS = 30


def coast(path, **maps):
    """Five cells: three have weather, one has it on the last day alone, and one never."""
    celsius = np.full((DAYS, 1, 5), 20.0)
    celsius[:-1, 0, 3], celsius[:, 0, 4] = np.nan, np.nan
    return write_days(path, [40], np.arange(5), {"TA": celsius}, start="2021-06-01", **maps)


@pytest.mark.parametrize(
    ("maps", "land", "computed", "missing"),
    [
        ({}, [1, 1, 1, 1, 0], 4, DAYS - 1),
        ({"land_fraction": [[0, 0.2, 1, 0, 0]]}, [0, 1, 1, 0, 0], 2, 0),
        ({"land_fraction": [[0, 0.2, 1, 0, 1]]}, [0, 1, 1, 0, 1], 2, DAYS),
        ({"igbp": [[10, 0, 10, 10, 10]]}, [1, 0, 1, 1, 1], 3, 2 * DAYS - 1),
    ],
)
def test_only_land_with_weather_is_computed(maps, land, computed, missing, daily_run, tmp_path, monkeypatch):
    forcing, widths, stream = coast(tmp_path / "f.zarr", **maps), set(), Linear.stream
    assert fluxnets.estimate_upscaling(daily_run, forcing, tmp_path / "p.zarr").cells == sum(land)
    monkeypatch.setattr(Linear, "stream", lambda model, x, state: widths.add(x.shape[1]) or stream(model, x, state))
    out = upscale(daily_run, forcing, tmp_path / "p.zarr")
    monthly = read(out, "monthly").isel(time=0, lat=0)
    assert list(monthly["land_fraction"].notnull()) == land
    assert list(monthly["ET"].notnull()) == [*land[:4], 0]
    assert widths == {computed}
    assert read(out).attrs["missing_cell_steps"] == missing


def test_a_tile_without_any_weather_is_written_as_missing(daily_run, tmp_path):
    out = upscale(daily_run, coast(tmp_path / "f.zarr", igbp=[[10] * 5]), tmp_path / "p.zarr", tile=2)
    np.testing.assert_allclose(fluxnets.open_product(out)["coverage"][0, 0], [1, 1, 1, 1 / DAYS, 0])


def test_a_satellites_gaps_are_bridged_alike_in_any_block(tmp_path):
    line = np.linspace(0.1, 0.7, 200)
    evi = np.tile(line[:, None, None], (1, 1, 3))
    evi[50:120, 0, 1], evi[:, 0, 2] = np.nan, np.nan
    store = ForcingStore(write_days(tmp_path / "f.zarr", [0], [0, 1, 2], {"TA": evi, "EVI": evi})).buffered()
    spec, places = FeatureSpec(("EVI",), "1D"), Places(np.zeros(3), np.arange(3.0), np.zeros(3, int))
    source, (begins, ends) = DriverReader(store, [spec], places, CPU), store.period("1D")
    blocks = [
        instantaneous_features(spec, source.interpolate(source.read(first, first + 20)), places, first, first + 20)
        for first in range(begins, ends, 20)
    ]
    np.testing.assert_allclose(np.concatenate(blocks)[..., 0].T, [line, line, line * np.nan], rtol=1e-5)
