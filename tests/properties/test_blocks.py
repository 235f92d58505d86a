"""Neither the cuts of time nor the other places change a result."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fluxnets.datasets.scaling import Scaling
from fluxnets.features.instantaneous import instantaneous_features
from fluxnets.features.pipeline import add_stateful_features
from fluxnets.features.resampling import DriverSeries, Places, span_needed
from fluxnets.features.spec import FeatureSpec, expand
from fluxnets.models.estimator import find_estimator
from fluxnets.timeaxis import index_of
from fluxnets.upscaling.streaming import schedule
from tests.properties.strategies import blocks, generators, seeded

STEPS = 60


def some(places, rng):
    return rng.permutation(places)[: rng.integers(1, places + 1)]


@seeded(40)
@given(st.sampled_from(["30min", "1h", "1D", "8D"]), st.integers(1, 9), blocks(STEPS), generators)
def test_stateful_features(step, places, cuts, rng):
    spec = FeatureSpec(expand(["TA", "SW_IN", "P", "memory", "P_mean1to1d", "P_mean2to9d", "TA_mean8to30d"]), step)
    x = np.zeros((STEPS, places, len(spec.names)), np.float32)
    x[..., :3] = rng.random((STEPS, places, 3)) * [30, 800, 0.3]
    chosen, state, parts = some(places, rng), None, []
    for first, stop in cuts:
        parts.append(np.ascontiguousarray(x[first:stop, chosen]))
        state = add_stateful_features(spec, parts[-1], state)
    add_stateful_features(spec, x)
    assert x.any(axis=(0, 1)).all()
    assert_allclose(np.concatenate(parts), x[:, chosen], rtol=1e-5, atol=1e-6)


@seeded(40)
@given(st.sampled_from(["30min", "1h", "1D"]), st.sampled_from(["1D", "8D", "16D", "1MS"]), blocks(STEPS), generators)
def test_features(step, coarse, cuts, rng):
    names = expand(["met", "P", "EVI", "EVI_smooth", "RH", "season", "TIME_OF_YEAR"])
    fine = "1h" if step == "1D" else step
    sources = {"TA": fine, "VPD": step, "SW_IN": fine, "P": fine, "EVI": str(rng.choice(["1D", coarse]))}
    spec = FeatureSpec(names, step, {"P": "1D", "VPD": coarse, "EVI": coarse})
    start = int(index_of(np.datetime64("2019-12-20") + rng.integers(80), step))
    places = Places(rng.uniform(-89, 89, 5), rng.uniform(-180, 360, 5), np.ones(5, int), rng.integers(-24, 28) / 2)
    whole = {}
    for name, source in sources.items():
        low, high = span_needed(spec, name, source, start, start + STEPS)
        values = rng.random((high - low + 200, 5), np.float32)
        whole[name] = DriverSeries(
            np.where(rng.random(values.shape) < 0.1, np.float32("nan"), values), low - 100, source
        )
    chosen, parts = some(5, rng), []
    own = Places(*(part[chosen] for part in places[:3]), places.utc_offset)
    for first, stop in start + np.array(cuts):
        drivers = {}
        for name, (values, origin, source, _) in whole.items():
            low, high = span_needed(spec, name, source, first, stop)
            drivers[name] = DriverSeries(
                np.ascontiguousarray(values[low - origin : high - origin, chosen]), low, source
            )
        parts.append(instantaneous_features(spec, drivers, own, first, stop))
    expected = instantaneous_features(spec, whole, places, start, start + STEPS)
    assert np.isfinite(expected).any(axis=(0, 1)).all()
    assert_allclose(np.concatenate(parts), expected[:, chosen], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["lstm", "tcn", "fcn"])
@seeded(12)
@given(st.integers(1, 20), st.sampled_from([1, 3, 17, 49, 250, 490]), blocks(STEPS), generators)
def test_networks(name, width, places, cuts, rng):
    kind, depth = find_estimator(name), int(rng.integers(1, 4))
    settings = kind.settings_class(width=width, **{"blocks" if name == "tcn" else "layers": depth})
    scaling = Scaling(*(rng.uniform(0.5, 2, size).astype(np.float32) for size in (3, 3, 2, 2)))
    estimator = kind(settings, FeatureSpec(("TA", "VPD", "P"), "1h"), ("LE", "GPP"), scaling)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(width)
        network = estimator.network
    x = rng.standard_normal((STEPS, places, 3), np.float32)
    state, parts = None, []
    for first, stop in cuts:
        y, state = estimator.stream(x[first:stop], state)
        parts.append(y)
    for place in {0, int(rng.integers(places)), places - 1}:
        alone = network(torch.as_tensor(scaling.features(x[:, [place]])))[0]  # plain torch, in one call
        assert_allclose(np.concatenate(parts)[:, [place]], scaling.restore(alone.detach().numpy()), atol=3e-5)


@seeded(150)
@given(st.integers(1, 900), st.none() | st.integers(0, 500), st.integers(1, 400), generators)
def test_a_period_is_scheduled_as_the_end_of_the_whole_record(days, memory, length, rng):
    begins = int(rng.integers(-1000, 1000))
    first, stop = sorted(begins + rng.choice(days + 1, 2, replace=False))
    forcing = SimpleNamespace(period=lambda step: (begins, begins + days))
    stretches = schedule(forcing, "1D", (first, stop), memory, length)
    played = [day for stretch in stretches for day in range(stretch.first, stretch.stop)]
    endless = [*range(begins, begins + min(days, 365))] * -(-365 // days) + [*range(begins, stop)]
    spin_up = len(played) - (stop - first)
    assert played == endless[-len(played) :]
    assert spin_up >= min(365, 365 if memory is None else memory)
    for stretch in stretches:
        assert 0 < stretch.stop - stretch.first <= length
        spin_up -= stretch.stop - stretch.first
        assert stretch.spin_up_left == max(spin_up, -1)
