"""Files given on their own for a site that is in the store."""

import pytest
import xarray as xr
from numpy import nan
from numpy.testing import assert_array_equal

from fluxnets.errors import UserError


@pytest.fixture
def stored(downloads):
    downloads.tower(freq="1h", LE=[1, 2], LE_QC=[0, 3], TA=[5, nan])
    downloads.ingest()
    return downloads


def test_covariates_on_their_own_give_the_store_of_one_go(stored):
    added = [
        stored.tower("xx-aaa_weather.csv", freq="1h", TA=[9, 6, 7]),
        stored.write("cam_1day.csv", "# Lat: 47.5\n# Lon: 8.5\ndate,image_count,gcc_90\n2020-01-01,3,0.375\n"),
    ]
    assert stored.ingest(paths=added).status.to_dict() == {"XX-Aaa": "kept"}
    stepwise = stored.open()
    assert_array_equal([stepwise.TA[0], stepwise.GCC[0], stepwise.LE_QC[0]], [[5, 6], [0.375, 0.375], [0, 3]])
    stored.out = stored.out.with_name("whole.zarr")
    stored.ingest()
    xr.testing.assert_identical(
        *(store.drop_vars(["fingerprint", "provenance"]) for store in (stepwise, stored.open()))
    )


def test_a_mended_covariate_replaces_the_faulty_one(stored):
    for value, status in ((20, "failed check"), (293, "kept")):
        assert stored.ingest(paths=[stored.tower("XX-Aaa_lst.csv", freq="D", LST=[value] * 2)]).status.item() == status
        assert_array_equal(stored.open().LST, value)


def test_covariates_of_other_years_say_so(stored):
    with pytest.raises(UserError, match="within the stored record of XX-Aaa"):
        stored.ingest(paths=[stored.tower("XX-Aaa_evi.csv", start="2010-01-01", freq="D", EVI=[0.5, 0.5])])


def test_earlier_years_join_the_stored_ones(stored):
    earlier = stored.tower("XX-Aaa_2019.csv", start="2019-12-31 21:00", freq="1h", LE=[7, 8])
    stored.ingest(paths=[earlier, stored.folder / "sites.csv"])
    site = stored.open().isel(site=0)
    assert_array_equal([site.LE, site.TA], [[7, 8, nan, 1, 2], [nan, nan, nan, 5, nan]])
    assert site.record_start == site.time[0]
