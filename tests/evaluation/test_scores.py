import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fluxnets import timeaxis
from fluxnets.evaluation.metrics import compare
from fluxnets.evaluation.scales import at_scales
from fluxnets.evaluation.scores import METRICS, SiteSeries, medians, score_sites

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def record(step, start="2003-10-05T13:30", stop="2008-09-01", site="A", seed=0):
    rng = np.random.default_rng(seed)
    first, last = (int(timeaxis.index_of(np.datetime64(time), step)) for time in (start, stop))
    season = np.sin(np.arange(last - first) * 2 * np.pi / timeaxis.steps_per_year(step))
    observed = 3 + seed + season + rng.normal(size=len(season))
    predicted = 0.8 * observed + rng.normal(size=len(season))
    observed[rng.random(len(season)) < (0.4 if timeaxis.is_subdaily(step) else 0.15)] = np.nan
    predicted[rng.random(len(season)) < 0.02] = np.nan
    return SiteSeries(site, "ET", first, observed, predicted)


def by_pandas(series, step, day_share):
    bounds = pd.DatetimeIndex(timeaxis.edges(series.first, series.first + len(series.observed), step))
    frame = pd.DataFrame({"o": series.observed, "p": series.predicted}, bounds[:-1]).dropna()
    scales = {}
    if step in ("30min", "1h"):
        scales["hourly"] = frame.resample("1h").mean().dropna()
        days = frame.resample("1D")
        frame = days.mean()[days.size() >= day_share * (48 if step == "30min" else 24)]
        length = pd.Series(1, frame.index)
    else:
        length = pd.Series((bounds[1:] - bounds[:-1]).days, bounds[:-1])[frame.index]
    scales[{"8D": "8-day", "16D": "16-day", "1MS": "monthly"}.get(step, "daily")] = frame
    period = frame.groupby(frame.index.month if step == "1MS" else frame.index.day_of_year)
    scales["seasonal"] = period.mean()[period.size() >= 2]
    scales["anomalies"] = (frame - period.transform("mean"))[period["o"].transform("size") >= 2]
    covered = length.groupby(frame.index.year).sum()
    annual = frame.mul(length, axis=0).groupby(frame.index.year).sum().div(covered, axis=0)[covered >= 183]
    return {**scales, "interannual": annual - annual.mean(), "spatial": annual.mean().to_frame().T}


@pytest.mark.parametrize(("step", "day_share"), [*((step, 0.5) for step in timeaxis.STEPS), ("1h", 0.25)])
@pytest.mark.parametrize("dates", [("2003-10-05T13:30", "2008-09-01"), ("1967-02-01", "1972-03-01")])
def test_scales_agree_with_pandas(step, day_share, dates):
    series = record(step, *dates)
    found, expected = at_scales(*series[2:], step, day_share=day_share), by_pandas(series, step, day_share)
    assert list(found) == list(expected)
    for scale, values in expected.items():
        assert len(values), scale
        np.testing.assert_allclose(found[scale].T, values, atol=1e-10, err_msg=scale)


def test_metrics_agree_with_the_scores_package():
    from scores import continuous

    observed, predicted = at_scales(*record("1D")[2:], "1D")["daily"]
    pearson = continuous.correlation.pearsonr
    oracles = (continuous.nse, continuous.rmse, continuous.additive_bias, pearson, continuous.kge)
    expected = [float(oracle(xr.DataArray(predicted), xr.DataArray(observed))) for oracle in oracles]
    assert compare(observed, predicted) == pytest.approx(expected)
    assert compare(observed, observed + 2).bias == pytest.approx(2)
    assert compare(-observed, -predicted).kge == pytest.approx(expected[-1])  # a sink, such as NEE


def test_kge_is_undefined_at_scales_without_a_mean():
    scores = score_sites([record("1D", seed=seed, site=str(seed)) for seed in range(3)], "1D")
    without_mean = scores["scale"].isin(["anomalies", "interannual"])
    assert scores["nse"].notna().all()
    assert list(scores["kge"].isna()) == list(without_mean)


@pytest.mark.parametrize(
    ("observed", "predicted", "undefined"),
    [
        ([], [], METRICS),
        ([1], [2], ("nse", "r", "kge")),
        ([0, 0], [1, 2], ("nse", "r", "kge")),
        ([1, 2, 3], [0.1] * 3, ("r", "kge")),
        ([-1, 1.01], [1, 2], ("kge",)),
        ([-1, 1.03], [1, 2], ()),
    ],
)
def test_undefined_metrics_are_nan(observed, predicted, undefined):
    found = compare(np.array(observed), np.array(predicted))._asdict()
    assert tuple(name for name, value in found.items() if np.isnan(value)) == undefined
    assert not np.isinf(list(found.values())).any()


def test_rounding_is_not_scored_as_variability():
    series = record("1h")
    scores = score_sites([series._replace(observed=series.observed * 0 + 0.1)], "1h")
    assert (scores["n"] > 0).all()
    assert scores["nse"].isna().all()


def test_interannual_needs_three_years():
    assert at_scales(*record("1D", "2001", "2003")[2:], "1D")["interannual"].shape == (2, 0)
    assert at_scales(*record("1D", "2001", "2004")[2:], "1D")["interannual"].shape == (2, 3)


def test_spatial_scale_uses_every_site_with_data():
    year = SiteSeries("year", "ET", 0, np.repeat([1.0, 50], [8760, 240]), np.repeat([2.0, 50], [8760, 240]))
    days = SiteSeries("days", "ET", 0, np.repeat([3.0, 50], [48, 2]), np.repeat([5.0, 50], [48, 2]))
    hours = SiteSeries("hours", "ET", 0, np.array([8, np.inf]), np.array([8, 50]))
    nothing = SiteSeries("nothing", "ET", 0, np.full(5, np.nan), np.ones(5))
    row = score_sites([year, days, hours, nothing], "1h").iloc[-1]
    assert (row["scale"], row["site"], row["n"]) == ("spatial", "all", 3)
    assert list(row[list(METRICS)]) == pytest.approx(compare(np.array([1, 3, 8]), np.array([2, 5, 8])))


def test_medians_count_sites_and_keep_scales_in_order():
    sites = [record("1D", site=str(seed), seed=seed) for seed in range(3)] + [record("1D", "2001", "2002", "short")]
    scores = score_sites(iter([*sites, sites[-1]._replace(target="NEE")]), "1D")
    table = medians(scores.sample(frac=1, random_state=0)).set_index("target")
    assert list(table.columns) == ["scale", "sites", *METRICS]
    assert list(table.loc["ET", "scale"]) == ["daily", "seasonal", "anomalies", "interannual", "spatial"]
    assert list(table.loc["ET", "sites"]) == [4, 3, 3, 3, 4]
    assert list(table.loc["NEE", "sites"]) == [1, 0, 0, 0, 1]
    seasonal = [compare(*at_scales(*site[2:], "1D")["seasonal"]).nse for site in sites[:3]]
    assert table.loc["ET", "nse"].iloc[1] == sorted(seasonal)[1]


def test_no_sites_give_empty_tables():
    assert medians(score_sites([], "1h")).shape == (0, 8)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="one length"):
        at_scales(0, np.ones(3), np.ones(1), "1h")
    with pytest.raises(ValueError, match="day_share"):
        at_scales(0, np.ones(3), np.ones(3), "1h", day_share=50)
