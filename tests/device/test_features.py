"""Features and sums on the stand-in: the values of the compiled loops, and no waits."""

import numpy as np
import pytest

from fluxnets import timeaxis
from fluxnets.features import spec as specs
from fluxnets.features.backends.cpu import CPU
from fluxnets.features.backends.gpu import TorchBackend
from fluxnets.features.pipeline import FeaturePipeline, add_stateful_features
from fluxnets.features.resampling import DriverSeries, Places, span_needed
from fluxnets.features.spec import CLOCK, FeatureSpec, expand
from tests.standin import DEVICE, counting, on_standin

STATEFUL = ["TA_mean1h", "TA_mean30d", "P_mean3d", "P_mean2to5d", "DEFICIT_50", "DEFICIT_300"]


def weather(spec, steps):
    """With dry spells that empty a bucket, and storms that overfill it."""
    rng, x = np.random.default_rng(0), np.zeros((steps, 3, len(spec.names)), np.float32)
    rain = rng.exponential(2, (steps, 3)) * (rng.random((steps, 3)) < 0.1)
    for name, values in {
        "TA": rng.normal(10, 15, (steps, 3)),
        "SW_IN": rng.uniform(-5, 600, (steps, 3)),
        "P": rain,
    }.items():
        x[..., spec.names.index(name)] = values
    return x


@pytest.mark.parametrize(("step", "steps"), [("1h", 2100), ("1D", 400), ("1MS", 40)])
@on_standin
def test_stateful_features_agree_with_the_loops_however_time_is_cut(step, steps):
    spec, backend = FeatureSpec(expand(STATEFUL), step), TorchBackend(DEVICE)
    expected = weather(spec, steps)
    x, state = backend.asarray(expected), None
    add_stateful_features(spec, expected)
    with counting() as counts:
        for block in x.split([1, 7, steps - 11, 3]):
            add_stateful_features(spec, block, state)  # which must leave the state as it was
            state = add_stateful_features(spec, block, state)
    assert counts.waits == 0, counts
    np.testing.assert_allclose(backend.to_numpy(x), expected, rtol=2e-6, atol=1e-5)


@on_standin
def test_a_family_that_knows_no_device_goes_by_way_of_the_host(monkeypatch):
    monkeypatch.setattr(specs, "STATEFUL_FEATURES", ["tests.features.test_new_feature:DrySpell"])
    spec = FeatureSpec(("P", "DRY_HOURS"), "1D")
    x, state = TorchBackend(DEVICE).asarray([[[0, 0]], [[0, 0]], [[1, 0]], [[0, 0]]]), None
    for block in x.split(1):
        state = add_stateful_features(spec, block, state)
    assert x[:, 0, 1].tolist() == [24, 48, 0, 24]


@on_standin
def test_a_later_block_of_every_kind_of_feature_uploads_nothing_but_its_drivers():
    names = ["met", "prec", "EVI_smooth", "pft", "lat", "season", "RH", "TA@day", "SW_IN_POT@day", CLOCK, *STATEFUL]
    spec = FeatureSpec(expand(names), "1h", {"TA": "1h", "P": "1D", "EVI": "1D"})
    rng, first = np.random.default_rng(0), int(timeaxis.index_of(np.datetime64("2020-02-20"), "1h"))
    places = Places(np.linspace(-80, 80, 5), np.linspace(-179, 172.5, 5), np.arange(1, 6))
    backend, fill_values = TorchBackend(DEVICE), np.ones(len(spec.names), np.float32)
    states = {backend: None, CPU: None}
    for block in ((first, first + 100), (first + 100, first + 231)):
        steps = {name: "1D" if name == "EVI" else "1h" for name in spec.drivers}
        spans = {name: span_needed(spec, name, step, *block) for name, step in steps.items()}
        series = [rng.random((high - low, 5)) for low, high in spans.values()]
        series[0][rng.random(series[0].shape) < 0.4] = np.nan
        features = {}
        with counting() as counts:
            for each in states:
                on_backend = zip(steps, each.upload(series), strict=True)
                drivers = {name: DriverSeries(values, spans[name][0], steps[name]) for name, values in on_backend}
                pipeline = FeaturePipeline(spec, places, each, fill_values)
                features[each] = pipeline.fill_gaps(pipeline.instantaneous(drivers, *block), block[0]).x
                states[each] = pipeline.add_past(features[each], states[each])
        assert counts.waits == 0, counts
        np.testing.assert_allclose(backend.to_numpy(features[backend]), features[CPU], rtol=1e-5, atol=2e-4)
    assert counts.uploads == 1, counts


@on_standin
def test_sums_by_bin_agree_with_the_loop_without_a_float64_copy_of_the_block():
    rng, backend, hours = np.random.default_rng(0), TorchBackend(DEVICE), np.arange(5, 1029)
    y, valid = rng.normal(size=(4, len(hours), 9, 2)).astype(np.float32), rng.random((len(hours), 9)) < 0.9
    y[:, ~valid] = np.nan
    on_device = backend.asarray(y), backend.asarray(valid, bool)
    for bins in (hours // 744, hours // 24, hours // 744 * 24 + hours % 24, hours // 90 % 5):
        with counting() as counts:
            held = counts.peak_bytes
            actual = backend.sum_by_bin(*on_device, bins, int(bins.max()) + 1)
        assert (counts.waits, counts.uploads) == (0, 0) and counts.peak_bytes - held < y.nbytes, counts
        for part, expected in zip(
            backend.download(actual), CPU.sum_by_bin(y, valid, bins, bins.max() + 1), strict=True
        ):
            np.testing.assert_allclose(part, expected, atol=1e-12)
