"""All members at once, on the stand-in device, against each member alone on the CPU."""

import numpy as np
import pytest
import torch

from fluxnets.datasets.scaling import Scaling
from fluxnets.datasets.sites import SiteData
from fluxnets.features.spec import FeatureSpec
from fluxnets.models import network
from fluxnets.models.blend import Blend
from fluxnets.models.ensemble import Ensemble
from fluxnets.models.estimator import Estimator, find_estimator, model_settings, name_of
from fluxnets.models.inference import predict_members, predict_sites
from fluxnets.models.neural import stacked
from fluxnets.models.neural.estimators import FCN
from fluxnets.upscaling.extending.packing import PackedState
from tests.standin import DEVICE, counting, on_standin

SPEC = FeatureSpec(("SW_IN", "TA", "P", "EVI", "SOLAR_HOUR"), "1h")
MEANS, SPREADS = np.float32([[200, 8, 0.5, 0.3, 12], [150, 8, 0.5, 0.1, 7]])
TARGETS = ("ET", "GPP")  # the second has a physical limit
FCN_6, LSTM_6 = {"name": "fcn", "width": 6}, {"name": "lstm", "width": 6}
TCN_6 = {"name": "tcn", "width": 6, "kernel": 3, "blocks": 2}
MULTISCALE = {"name": "multiscale", "width": 6, "hourly_width": 4}
MODELS = {
    "fcn": FCN_6,
    "lstm": LSTM_6,
    "two layers": LSTM_6 | {"layers": 2},
    "tcn": TCN_6,
    "multiscale": MULTISCALE,
    "blend": {"name": "blend", "parts": [MULTISCALE, FCN_6], "weights": [3, 1]},
    **{f"{model['name']} with stores": model | {"water_balance": True} for model in (FCN_6, LSTM_6, TCN_6)},
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


class ArraysOnly(Estimator):
    """A user's model that cannot use a GPU."""

    fit = save = load = None

    def stream(self, x, state=None):
        return np.tanh(self.scaling.features(x)[..., :2]) * self.scaling.y_spread, None


class Doubled(FCN):
    def advance(self, x, state):
        return 2 * super().advance(x, state)[0], None


def untrained(model, device, count=3, kind=None):
    """Members whose weights and scaling differ from each other's, and are the same on any device."""
    kind, members = kind or find_estimator(model["name"]), []
    for seed in range(count):
        torch.manual_seed(seed)
        size = np.float32(1 + seed / 5)
        scaling = Scaling(MEANS * size, size / SPREADS, np.float32([0.05, 0.2]) * size, np.float32([0.08, 3]) / size)
        members.append(kind(model_settings(model), SPEC, TARGETS, scaling, device))
        for part in getattr(members[-1], "parts", members[-1:]):
            getattr(part, "network", None)  # the weights are drawn on first use
    return members


def weather(steps, places=3):
    """At every other place the solar day begins five hours later."""
    x = MEANS + SPREADS * np.random.default_rng(0).uniform(-1, 1, (steps, places, len(MEANS))).astype(np.float32)
    x[..., -1] = (np.arange(steps)[:, None] + 17.5 - 5 * (np.arange(places) % 2)) % 24
    return x


def together(model, device=DEVICE, **options):
    members = untrained(model, device, **options)
    return members[0].ensemble(members)


def one_by_one(model, **options):
    return Ensemble(untrained(model, "cpu", **options))


def saved_and_read(state):
    packed = PackedState.pack(state)
    return packed.unpack(packed.classes, DEVICE)


def assert_close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).cpu(), expected, rtol=1e-4, atol=1e-5)


@each_model
@on_standin
def test_members_together_match_one_by_one_across_cuts_and_a_saved_state(model):
    ensemble, x, water_terms = together(model), weather(36), "water_balance" in model
    expected = one_by_one(model).stream(x, water_terms=water_terms)
    on_device = torch.as_tensor(x, device=DEVICE)
    middle = ensemble.stream(on_device[3:14], saved_and_read(ensemble.spin_up(on_device[:3])), water_terms=water_terms)
    ensemble.stream(on_device[:1], middle.state)  # it must leave the state as it was
    last = ensemble.stream(x[14:], middle.state, water_terms=water_terms)
    assert isinstance(middle.y, torch.Tensor) and isinstance(last.y, np.ndarray)
    assert_close(middle.y, expected.y[:, 3:14])
    assert_close(last.y, expected.y[:, 14:])
    if water_terms:
        assert_close(middle.water, expected.water[3:14])
        assert_close(last.water, expected.water[14:])


@each_model
@on_standin
def test_a_steady_block_never_waits_and_more_members_cost_only_their_calls_of_cudnn(model):
    x, operations = torch.as_tensor(weather(14), device=DEVICE), []
    for count in (2, 4):
        ensemble = together(model, count=count)
        state = ensemble.stream(x[:6]).state
        with counting() as counts:
            ensemble.stream(x[6:], state, water_terms="water_balance" in model)
        assert (counts.waits, counts.uploads, counts.bytes_down) == (0, 0, 0), counts
        operations.append(counts.operations)
    assert operations[1].pop("lstm", 0) == 2 * operations[0].pop("lstm", 0)
    assert operations[0] == operations[1]


@pytest.mark.parametrize("model", [FCN_6, LSTM_6, TCN_6, MULTISCALE], ids=lambda model: model["name"])
@on_standin
def test_a_large_block_is_cut_to_bound_the_memory(model, monkeypatch):
    model, x = model | {"width": 64}, weather(80, places=8)
    ensemble, on_device = together(model), torch.as_tensor(x, device=DEVICE)

    def extra_bytes():
        with counting() as counts:
            held = counts.peak_bytes
            assert_close(ensemble.stream(on_device).y, one_by_one(model).stream(x).y)
        return counts.peak_bytes - held

    in_one_piece = extra_bytes()
    monkeypatch.setattr(network, "_LEAST_GPU_BLOCK_STEPS", 20)
    for module in (network, stacked):
        monkeypatch.setattr(module, "GPU_BLOCK_VALUES", 3 * 4 * 20 * 64)
    assert extra_bytes() < in_one_piece / 2


@on_standin
def test_a_subclass_keeps_its_own_computation():
    x = weather(4)
    assert_close(together(FCN_6, kind=Doubled).stream(x).y, 2 * one_by_one(FCN_6).stream(x).y)


@on_standin
def test_a_blend_with_a_part_that_cannot_use_a_gpu():
    model, x = {"name": "blend", "parts": [LSTM_6, {"name": name_of(ArraysOnly)}]}, weather(9)
    expected, on_device = one_by_one(model).stream(x).y, torch.as_tensor(x, device=DEVICE)
    assert_close(together(model, "cpu").stream(x).y, expected)
    ensemble = together(model)
    assert_close(ensemble.stream(on_device[4:], ensemble.spin_up(on_device[:4])).y, expected[:, 4:])
    assert_close(Ensemble(ensemble.members).stream(on_device).y, expected)


def test_a_blend_asks_for_a_gpu_only_if_every_part_can_use_it():
    class OwnBlend(Blend):
        pass

    of_networks = model_settings(MODELS["blend"])
    assert Blend.kind_for_device(of_networks).uses_gpu and not OwnBlend.kind_for_device(of_networks).uses_gpu
    assert name_of(Blend.kind_for_device(model_settings({"name": "blend"}))) == "xgboost"


@pytest.mark.parametrize(
    ("model", "waits"), [(FCN_6, 4), (TCN_6, 4), (LSTM_6, 2), (MULTISCALE, 3)], ids=["fcn", "tcn", "lstm", "multiscale"]
)
@on_standin
def test_towers_go_up_and_come_down_once_for_all_members(model, waits):
    """Multiscale also waits once to learn when its days begin."""
    sites = [SiteData("", 0, 24, weather(24 + n)[:, 0], np.empty((24 + n, 2)), np.arange(n) != 7) for n in (10, 300)]
    ensemble = together(model)
    with counting() as counts:
        predicted = [y for _, y in predict_members(ensemble, sites)]
    assert counts.waits == waits, counts
    for number, member in enumerate(untrained(model, "cpu")):
        for y, (_, alone) in zip(predicted, predict_sites(member, sites), strict=True):
            assert_close(y[number], alone)
