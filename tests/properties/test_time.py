"""Intervals and their means, against the calendar of the standard library and pandas."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fluxnets import timeaxis
from fluxnets.domain.variables import Flag
from fluxnets.features.backends.cpu import ArrayBackend
from fluxnets.timeaxis import HOURS, STEPS
from fluxnets.towers.series import TowerSeries, resample
from fluxnets.upscaling.aggregation import PRODUCT_GROUPS, Aggregator, aggregate
from fluxnets.upscaling.grid import TileCells
from tests.properties.strategies import blocks, generators, seeded

# Mostly near the turn of the year and the leap day, on both sides of 1970.
times = st.builds(
    lambda year, minutes: datetime(year, 1, 1) + timedelta(minutes=minutes),
    st.sampled_from([1900, 1969, 1970, 2000, 2021, 2100]),
    st.integers(-20 * 1440, 65 * 1440),
)


def floor(time, step):
    if step == "1MS":
        return datetime(time.year, time.month, 1)
    year, length = datetime(time.year, 1, 1), timedelta(hours=HOURS[step])
    return year + (time - year) // length * length


def following(start, step):
    return floor(start + timedelta(hours=31 * 24 if step == "1MS" else HOURS[step]), step)


def number(time, step):
    return int(timeaxis.index_of(np.datetime64(time), step))


def series(values, time, step):
    flags = np.where(np.isnan(values), Flag.MISSING, Flag.MEASURED).astype(np.uint8)
    return TowerSeries(step, number(time, step), values.astype(np.float32), flags, np.float32(flags == 0), step, "")


@seeded(150)
@given(times, st.sampled_from(STEPS))
def test_a_time_lies_in_the_calendar_s_interval(time, step):
    index, start = number(time, step), floor(time, step)
    assert timeaxis.edges(index, index + 1, step).tolist() == [start, following(start, step)]
    assert timeaxis.to_digits(np.datetime64(time)) == int(f"{time:%Y%m%d%H%M}")


@seeded(80)
@given(times, st.sampled_from(STEPS[:3]), st.sampled_from(STEPS[3:]) | st.just("1D"), st.booleans(), generators)
def test_a_flux_is_the_mean_of_what_is_known_and_a_driver_needs_four_fifths(time, fine, coarse, is_driver, rng):
    values = rng.random(rng.integers(1, 1200))
    values[rng.random(len(values)) < rng.choice([0, 0.2, 0.6])] = np.nan
    stamps = pd.date_range(floor(time, fine), periods=len(values), freq=fine).to_pydatetime()
    groups = pd.Series(values).groupby([floor(stamp, coarse) for stamp in stamps]).agg(["mean", "count"])
    starts = groups.index.to_pydatetime()
    share = groups["count"] / [(following(start, coarse) - start) / timedelta(hours=HOURS[fine]) for start in starts]
    found = resample(series(values, time, fine), "TA" if is_driver else "LE", coarse)
    assert found.first == number(time, coarse)
    assert_allclose(found.values, groups["mean"].where(share >= 0.8 * is_driver), rtol=1e-5)
    assert_allclose(found.good_share, share, rtol=1e-5)
    assert_array_equal(found.flags == Flag.MISSING, np.isnan(found.values))


@seeded(60)
@given(st.integers(1968, 2024), st.permutations(STEPS), generators)
def test_a_year_s_rain_is_the_same_at_any_step(year, steps, rng):
    start, end = datetime(year, 1, 1), datetime(year + 1, 1, 1)
    rain = rng.random(number(end, steps[0]) - number(start, steps[0]))
    found = resample(series(rain, start, steps[0]), "P", steps[1])
    assert timeaxis.start_of([found.first, found.stop], steps[1]).tolist() == [start, end]
    assert_allclose(found.values.sum(dtype=float), rain.sum(), rtol=1e-5)


@seeded(50)
@given(times, st.sampled_from(list(PRODUCT_GROUPS)), st.sampled_from(STEPS[:2]), blocks(900), generators)
def test_streamed_means_are_those_of_the_whole(time, name, step, cuts, rng):
    output, first = PRODUCT_GROUPS[name], number(time, step)
    y, valid = rng.random((2, 900, 3, 2), np.float32), rng.random((900, 3)) < [1, 0.9, 0.3]
    cells = TileCells(None, None, np.arange(3), np.ones(3), None, None)
    aggregator = Aggregator(output, step, cells, ArrayBackend())
    parts = [
        aggregate({aggregator: y[:, a:b].copy()}, valid[a:b], first + a, is_last=b == 900)[aggregator] for a, b in cuts
    ]
    lengths = [len(part.members) for part in parts]
    assert [part.first for part in parts] == list(number(time, output.period) + np.cumsum([0, *lengths[:-1]]))

    stamps = pd.date_range(floor(time, step), periods=900, freq=step).to_pydatetime()
    starts, period = np.unique([floor(stamp, output.period) for stamp in stamps], return_inverse=True)
    where = period, [stamp.hour % output.slots for stamp in stamps]
    sums, counts = np.zeros((len(starts), output.slots, 2, 3, 2)), np.zeros((len(starts), output.slots, 3))
    np.add.at(sums, where, (y * valid[..., None]).swapaxes(0, 1))
    np.add.at(counts, where, valid)
    whole = np.array([(following(start, output.period) - start) / timedelta(hours=HOURS[step]) for start in starts])
    coverage = counts * output.slots / whole[:, None, None]
    counts[(counts == 0) | (coverage < output.least_coverage)] = np.nan
    assert_allclose(np.concatenate([part.coverage for part in parts]), coverage, rtol=1e-6)
    assert_allclose(np.concatenate([part.members for part in parts]), sums / counts[:, :, None, :, None], rtol=1e-6)
