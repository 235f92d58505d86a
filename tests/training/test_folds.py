import numpy as np
import pandas as pd
import pytest

from fluxnets.errors import UserError
from fluxnets.training import folds
from fluxnets.training.config import SplitSettings


def table(lon, fold=""):
    return pd.DataFrame({"lat": 10.0, "lon": lon, "fold": fold}, [f"S{number}" for number in range(len(lon))])


def test_neighbours_share_a_fold_along_chains_and_across_the_date_line():
    sites = table([0, 0.04, 0.08, 179.99, -179.99, *range(10, 29)])
    for seed in range(5):
        fold_of = folds.assign(sites, sites.index, SplitSettings(seed=seed))
        assert fold_of.iloc[:3].nunique() == fold_of.iloc[3:5].nunique() == 1
        assert list(fold_of.value_counts()) == [3] * 8


def test_a_left_out_site_does_not_move_the_others():
    sites = table(np.arange(30.0))
    full = folds.assign(sites, sites.index, SplitSettings())
    assert folds.assign(sites, sites.index[2:], SplitSettings()).equals(full.iloc[2:])


def test_the_site_tables_folds_are_used_in_numeric_order():
    sites = table(np.arange(11.0), [str(number) for number in range(11, 0, -1)])
    assert list(folds.assign(sites, sites.index, SplitSettings())) == list(range(10, -1, -1))


@pytest.mark.parametrize(
    ("labels", "message"), [(["0", "1", "2", ""], "no FOLD for S3"), (["0", "3", "5", "7"], "fewer site groups")]
)
def test_unusable_table_folds_are_refused(labels, message):
    sites = table(np.arange(4.0), labels)
    with pytest.raises(UserError, match=message):
        folds.assign(sites, sites.index, SplitSettings())


def test_a_site_from_a_store_without_folds_joins_its_neighbour():
    sites = table([0, 1, 2, 3, 0.01, 1.01, 9], ["x", "x", "y", "z", "", "", ""])
    fold_of = folds.assign(sites.assign(takes_any_fold=sites["fold"] == ""), sites.index, SplitSettings())
    assert list(fold_of) == [0, 0, 1, 2, 0, 0, 1]


def test_a_few_hourly_sites_are_spread_over_all_folds():
    sites = table(np.arange(40.0))
    for seed in range(5):
        fold_of = folds.assign(sites, sites.index, SplitSettings(seed=seed), spread_first=sites.index[:8])
        assert fold_of.iloc[:8].nunique() == 8 and list(fold_of.value_counts()) == [5] * 8
