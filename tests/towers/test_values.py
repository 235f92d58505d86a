"""Columns, units, flags and aggregation."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from fluxnets.errors import UserError
from fluxnets.towers.store import TowerStore


def test_an_hour_takes_its_worst_half_hour(downloads):
    downloads.tower(
        LE_F_MDS=[10, 20, 10, 20, 10, 20, 10, nan, 10, 5000, nan, nan],
        LE_F_MDS_QC=[0, 0, 0, 2, 0, nan, 0, 0, 0, 0, 0, 0],
        P_F=[1, 2, 0, 0, 0, 0, 1, nan, 0, 0, 0, 0],
    )
    site = downloads.site()
    assert_array_equal(site.LE, [15, 15, 15, 10, 2505, nan])
    assert_array_equal(site.LE_QC, [0, 2, 5, 3, 6, 255])
    assert_array_equal(site.P, [3, 0, 0, nan, 0, 0])
    assert site.time[0] == np.datetime64("2020-01-01T00:00")


def test_a_day_is_good_from_four_fifths_and_its_mean_leaves_outliers_out(downloads):
    flags = np.concatenate([np.arange(24) >= good for good in (20, 19, 11, 24, 24)]) * 3
    latent, air = np.full(120, 50.0), np.full(120, 10.0)
    latent[72], latent[96:], air[:12] = 9000, 9000, nan
    downloads.tower(freq="1h", LE_F_MDS=latent, LE_F_MDS_QC=flags, TA=air, P=0.5)
    site = downloads.site("1D")
    assert_array_equal(site.LE_QC, [1, 2, 3, 1, 6])
    assert_array_equal(site.LE, [50, 50, 50, 50, 9000])
    assert_array_equal(site.TA, [nan, 10, 10, 10, 10])
    assert_array_equal(site.P, 12)


@pytest.mark.parametrize(("step", "days"), [("8D", [8, 6, 8]), ("16D", [16, 14, 16]), ("1MS", [30, 31, 31])])
def test_long_periods_start_afresh_each_year(downloads, step, days):
    downloads.tower(start="2020-01-01", freq="D", LE=np.full(366 + 365, 40.0), P_F=2.0)
    site = downloads.site(step)
    new_year = int(np.searchsorted(site.time, np.datetime64("2021-01-01")))
    assert_allclose(site.P[new_year - 2 : new_year + 1], 2 * np.array(days))
    assert_array_equal(site.LE, 40)


def test_monthly_amounts_are_per_day_and_flags_are_fractions(downloads):
    downloads.tower(
        freq="MS", P_F=2.0, ET=2.4, NEE_VUT_REF=-1.03775, NEE_VUT_REF_QC=[1, 0.8, 0.6, 0, nan], GPP_NT_VUT_REF=10.3775
    )
    site = downloads.site("1MS")
    assert_allclose(site.P, [62, 58, 62, 60, 62])
    assert_allclose([site.NEE[0], site.GPP[0], site.ET[0]], [-1, 10, 0.1], rtol=1e-5)
    assert_array_equal(site.NEE_QC, [1, 1, 2, 3, 5])
    assert_array_equal(site.GPP_QC, site.NEE_QC)


def test_a_month_weighs_the_good_fractions_of_its_days(downloads):
    downloads.tower(freq="D", LE_F_MDS=30, LE_F_MDS_QC=[0.79] * 20 + [1.0] * 11 + [0.8] * 24 + [0.0] * 5)
    assert_array_equal(downloads.site("1MS").LE_QC, [1, 2])


def test_daily_flags_that_are_classes_are_not_read_as_fractions(downloads):
    downloads.tower(freq="D", LE=30, LE_QC=[0, 1, 3])
    assert_array_equal(downloads.site("1D").LE_QC, [0, 1, 3])


def test_columns_are_chosen_by_preference(downloads):
    downloads.tower(
        freq="1h",
        P_F=[nan, 1],
        P=[4, 9],
        TA_F=[5, 6],
        TA_F_QC=[0, 2],
        LE_F_MDS=20,
        LE_F_MDS_QC=2,
        LE_CORR=25,
        NEE_VUT_REF=nan,
        NEE_VUT_REF_QC=0,
        NEE_CUT_REF=-3,
        NEE_CUT_REF_QC=3,
        GPP_NT_CUT_REF=[7, nan],
        GPP_DT_VUT_REF=8,
        NEE_VUT_25=0,
        sap_flow=[0.5, 1.5],
        observer="me",
    )
    notes = downloads.ingest().notes["XX-Aaa"]
    site = downloads.open().isel(site=0)
    assert set(TowerStore(downloads.out).variables) == {"P", "TA", "LE", "LE_CORR", "NEE", "GPP", "sap_flow"}
    assert_array_equal([site.P, site.GPP, site.sap_flow], [[4, 1], [7, nan], [0.5, 1.5]])
    assert_array_equal([site.TA_QC, site.LE_CORR_QC, site.GPP_QC], [[0, 4], [2, 2], [3, 255]])
    assert json.loads(site.provenance.item())["P"]["source"] == "P_F, P"
    assert "observer" in notes and "no good values: LE, LE_CORR, NEE, GPP" in notes


def test_a_flux_without_a_flag_column_is_used_and_named(downloads):
    downloads.tower(LE=[1, 2], H_F_MDS=3, H_F_MDS_QC=0)
    assert downloads.ingest().notes["XX-Aaa"] == "no flag column: LE"
    assert downloads.open().LE_QC.item() == 1


def test_the_coverage_of_drivers_is_recorded_and_named_when_low(downloads):
    downloads.tower(freq="1h", LE=1, TA=5, NETRAD=[9, nan, nan, nan])
    assert downloads.ingest().notes["XX-Aaa"].endswith("low coverage: NETRAD (25%)")
    assert json.loads(downloads.open().provenance.item())["TA"]["coverage"] == 1


def test_daily_covariates_repeat_unless_the_tower_has_its_own(downloads):
    downloads.tower(freq="1h", LE=np.ones(48))
    downloads.tower("XX-Bbb.csv", freq="1h", LE=np.ones(48), P=[nan] + [0.25] * 47)
    dates = ["2019-12-31", "2020-01-01", "2020-01-02"]
    sites = ["xx-aaa"] * 3 + ["XX-Bbb"] * 3 + ["XX-Ccc"] * 3
    downloads.table("daily.csv", SITE_ID=sites, DATE=dates * 3, P_F=[9, 24, 48] * 3, EVI=[0.1, 0.5, nan] * 3)
    assert downloads.ingest().status.to_dict() == {"XX-Aaa": "kept", "XX-Bbb": "kept", "XX-Ccc": "skipped"}
    data, store = downloads.open(), TowerStore(downloads.out)
    assert_array_equal(data.P, [[1] * 24 + [2] * 24, [nan] + [0.25] * 47])
    assert_array_equal(data.EVI[0], [0.5] * 24 + [nan] * 24)
    assert [store.resolution(site, "P") for site in ("XX-Aaa", "XX-Bbb")] == ["1D", "1h"]


def test_a_few_clear_days_make_a_good_satellite_month(downloads):
    downloads.tower(freq="MS", LE=[1, 2])
    downloads.table("XX-Aaa_modis.csv", DATE=["2020-01-03", "2020-01-20"], NDVI=[0.25, 0.75])
    site = downloads.site("1MS")
    assert_array_equal([site.NDVI, site.NDVI_QC], [[0.5, nan], [1, 255]])


def test_composites_repeat_over_their_period(downloads):
    downloads.tower(freq="D", LE=np.ones(20))
    downloads.tower("XX-Aaa_lai.csv", freq="8D", LAI=[1, 2, 3])
    assert_array_equal(downloads.site("1D").LAI, [1] * 8 + [2] * 8 + [3] * 4)


def test_reanalysis_is_kept_apart_with_a_year_of_spin_up(downloads):
    downloads.tower(freq="D", LE=[1, 2], TA=[5, nan])
    downloads.tower("XX-Aaa_ERAI.csv", start="2010-01-01", freq="D", TA_ERA=np.full(5000, 7.0))
    site = downloads.site("1D")
    assert pd.Timestamp(site.time.values[0]) == pd.Timestamp("2018-12-31")
    assert site.record_start == np.datetime64("2020-01-01")
    assert_array_equal([site.TA[-2:], site.TA_ERA[-2:]], [[5, nan], [7, 7]])


def test_a_coarser_table_is_refused_unless_a_finer_one_is_there(downloads):
    downloads.tower("FLX_XX-Aaa_DD.csv", freq="D", LE=[1, 2], H=5)
    with pytest.raises(UserError, match=r"FLX_XX-Aaa_DD.csv has steps of 1D.*--step 1D"):
        downloads.ingest()
    downloads.tower("FLX_XX-Aaa_HH.csv", LE=[7, 7])
    site = downloads.site()
    assert site.LE.item() == 7 and "H" not in site


def test_files_of_one_site_are_joined_and_a_contradiction_is_named(downloads):
    downloads.tower("XX-Aaa_a.csv", freq="1h", LE=[1, 2])
    downloads.tower("XX-Aaa_b.csv", start="2020-01-01 03:00", freq="1h", LE=[4, 5])
    assert_array_equal(downloads.site().LE, [1, 2, nan, 4, 5])
    downloads.tower("XX-Aaa_c.csv", freq="1h", LE=[1, 3])
    assert "XX-Aaa_c.csv wins where XX-Aaa_a.csv differs in LE" in downloads.ingest().notes["XX-Aaa"]
    assert_array_equal(downloads.open().LE[0], [1, 3, nan, 4, 5])
