"""Real tables against plain pandas."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from fluxnets.towers.ingest import ingest


@pytest.fixture
def stored(tmp_path):
    def make(step, *paths):
        report = ingest(paths, tmp_path / "towers.zarr", step=step)
        assert "refused" not in set(report.status)
        return xr.open_zarr(tmp_path / "towers.zarr", chunks=None)

    return make


@pytest.mark.parametrize(("step", "rule"), [("30min", "30min"), ("1h", "1h"), ("1D", "1D"), ("1MS", "MS")])
def test_half_hours_aggregate_as_in_pandas(shared, stored, step, rule):
    folder = shared / "towers/allhours"
    site = stored(step, folder / "US-Me2.parquet", folder / "sites.csv").isel(site=0)
    table = pd.read_parquet(folder / "US-Me2.parquet")
    periods = table.set_index(pd.to_datetime(table.TIMESTAMP_START.astype(str))).resample(rule)
    assert_allclose(site.LE, periods.LE_F_MDS.mean(), atol=1e-3)
    share = periods.P_F.count() / periods.size()
    assert_allclose(site.P, (periods.P_F.sum() / share).where(share >= 0.8), atol=1e-3)


def test_wide_towers_get_their_daily_rain_and_fold(shared, stored):
    folder = shared / "towers/wide"
    site = stored("1h", folder / "AR-SLu.parquet", folder / "daily_covariates.parquet", folder / "sites.csv")
    daily = pd.read_parquet(folder / "daily_covariates.parquet").query("SITE_ID == 'AR-SLu'")
    assert_allclose(site.P.values.reshape(-1, 24).sum(1), daily.P_F, atol=1e-3)
    assert (site.fold.item(), int((site.LE_QC <= 1).sum())) == ("2", 3650)


def test_a_long_monthly_table_keeps_every_site_and_value(shared, stored):
    folder = shared / "towers/coarse"
    data = stored("1MS", folder / "warmwinter2020_monthly.parquet", folder / "sites.csv")
    table = pd.read_parquet(folder / "warmwinter2020_monthly.parquet")
    assert data.sizes["site"] == 68
    assert int((data.LE_QC <= 1).sum()) == (table.LE_F_MDS_QC >= 0.8).sum()
    assert_allclose(np.nansum(data.P), (table.P_F * table.DATE.dt.days_in_month).sum(), rtol=1e-5)
