import numpy as np
import pytest
import xarray as xr

from fluxnets import physics, timeaxis
from fluxnets.errors import UserError
from fluxnets.grids.forcing import build_forcing
from tests.grids.samples import load, save


@pytest.fixture
def build(shared, tmp_path):
    return lambda *names, **options: build_forcing(
        [shared / "grids" / name for name in names], tmp_path / "forcing.zarr", **options
    )


def test_bavaria_is_a_year_with_its_reference_means(build):
    met = load(build("era5/bavaria_year"))
    assert dict(met.sizes) == {"time": 8758, "lat": 14, "lon": 20}
    assert (met.TA.mean(), met.SW_IN.mean()) == pytest.approx((8.48, 148.9), rel=1e-3)
    assert met.SW_IN.isnull().sum() == 1
    monthly = load(build("era5/bavaria_year", step="1MS"))
    assert monthly.sizes["time"] == 12
    np.testing.assert_allclose(monthly.SW_IN, met.SW_IN.resample(time="MS").mean(), rtol=1e-5)


def test_old_and_new_cds_agree_with_the_reference_and_each_other(build):
    old, new = load(build("era5/swengland_oldcds")), load(build("era5/swengland_newcds"))
    assert (old.TA.mean(), old.SW_IN.mean(), old.P.mean()) == pytest.approx((12.08, 237.7, 0.0651), rel=2e-3)
    tolerances = {"TA": 1e-3, "VPD": 2e-3, "RH": 0.01, "PA": 1e-3, "WS": 1e-3, "SW_IN": 0.01, "P": 1e-3, "LW_IN": 0.01}
    for name, tolerance in tolerances.items():
        np.testing.assert_allclose(new[name], old[name].sel(lat=new.lat, lon=new.lon), rtol=0, atol=tolerance)


def test_files_with_their_own_packing_are_joined(build, shared):
    met = load(build("era5/norway_oldcds"))
    december = xr.load_dataset(shared / "grids/era5/norway_oldcds/SURF_201812.nc").sortby("latitude")
    assert met.sizes["time"] == 92 * 24 - 1
    np.testing.assert_allclose(met.LW_IN[-744:], december.strd / 3600, rtol=1e-6)


def test_radiation_at_the_top_of_the_atmosphere_lands_on_the_suns_own_hour(shared, tmp_path):
    october = xr.load_dataset(shared / "grids/era5/norway_oldcds/SURF_201810.nc")
    met = load(build_forcing(save(tmp_path / "in", october[["tisr"]].rename(tisr="ssrd")), tmp_path / "out"))
    hours = timeaxis.to_hours(met.time.values)
    sun = physics.potential_radiation(np.append(hours, hours[-1] + 1), float(met.lat[3]), float(met.lon[4]))
    assert np.abs(met.SW_IN[:, 3, 4] - sun[:, 0]).max() < 5  # an hour's shift gives over 150 W/m²


def test_era5_land_running_totals_are_undone(build, shared):
    met = load(build("era5land/indonesia_ssrd"))
    totals = xr.load_dataset(shared / "grids/era5land/indonesia_ssrd/data_0.nc").ssrd.sortby("latitude")
    np.testing.assert_allclose(met.SW_IN.sum("time", skipna=False) * 3600, totals[-1], rtol=1e-4)
    assert met.SW_IN.max() < 1100


@pytest.mark.parametrize(
    ("name", "shape"), [("MCD12C1_2019_igbp_005.nc", (40, 80)), ("MCD12C1_2005_igbp_01_OpenBench.nc", (20, 40))]
)
def test_land_cover_shows_devon_and_the_sea(build, name, shape):
    igbp = load(build("era5/swengland_oldcds", f"landcover/{name}"), "landcover").igbp
    assert (igbp.shape, igbp.dtype) == (shape, np.uint8)
    assert igbp.sel(lat=50.8, lon=-3.9, method="nearest") in range(1, 15)
    assert igbp.sel(lat=51, lon=-6.5, method="nearest") == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("era5land/borneo_monthly", "ERA5_land.nc holds monthly means"),
        ("era5/zip_named_nc", "telangana_test_data.nc is a zip"),
        ("era5/yukon_grib", "is GRIB"),
        ("modis/hdf4", "is HDF4"),
        ("et_reference/le.nc", "no meteorology"),
    ],
)
def test_other_downloads_are_refused_by_name(build, name, cause):
    with pytest.raises(UserError, match=cause):
        build(name)
