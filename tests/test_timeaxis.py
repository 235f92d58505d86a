import numpy as np
import pytest

from fluxnets import timeaxis
from fluxnets.errors import UserError


@pytest.mark.parametrize("step", timeaxis.STEPS)
def test_an_interval_holds_its_first_and_last_second(step):
    bounds, numbers = timeaxis.edges(-800, 3000, step), np.arange(-800, 3000)
    np.testing.assert_array_equal(timeaxis.index_of(bounds[:-1], step), numbers)
    np.testing.assert_array_equal(timeaxis.index_of(bounds[1:] - np.timedelta64(1, "s"), step), numbers)


@pytest.mark.parametrize(
    ("step", "start", "per_year"),
    [
        ("30min", "2020-12-31T23:30", 17520),
        ("1h", "2020-12-31T23", 8760),
        ("1D", "2020-12-31", 365),
        ("8D", "2020-12-26", 46),
        ("16D", "2020-12-18", 23),
        ("1MS", "2020-12-01", 12),
    ],
)
def test_the_last_interval_of_a_leap_year(step, start, per_year):
    last = timeaxis.index_of(np.datetime64("2020-12-31T23:59", "ns"), step)
    assert list(timeaxis.edges(last, last + 1, step)) == [np.datetime64(start), np.datetime64("2021-01-01")]
    assert timeaxis.steps_per_year(step) == per_year


@pytest.mark.parametrize("unit", ["m", "s", "ns"])
def test_hours_count_from_1970(unit):
    assert timeaxis.to_hours(np.array(["1970-01-02T00:30"], f"datetime64[{unit}]")) == [24.5]


def test_a_wrong_step_is_refused_with_advice():
    with pytest.raises(UserError, match="Did you mean '1D'"):
        timeaxis.as_step("1d")
    with pytest.raises(UserError, match="Choose from: 1h, 1MS"):
        timeaxis.as_step("8D", ("1h", "1MS"))


def test_stamps_as_fluxnet_writes_them():
    times = np.array(["1969-12-31T23:30", "2020-02-29T00:00", "2021-11-05T07:30"], "datetime64[s]")
    assert list(timeaxis.to_digits(times)) == [196912312330, 202002290000, 202111050730]
