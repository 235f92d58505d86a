"""Each CPU kernel against the torch module that it stands for."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from fluxnets.models.kernels.cpu import feedforward, matmul, recurrent
from fluxnets.models.neural.modules import FCNModule, LSTMModule, TCNModule

LSTMS = [(5, 64, 1, 1, 70), (30, 21, 3, 1, 13), (5, 32, 1, 50, 48), (1, 1, 2, 1, 1)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("features", "width", "layers", "gain", "places"), LSTMS)
def test_the_lstm(features, width, layers, gain, places):
    module, x = LSTMModule(features, 5, width, layers, 0.0).eval(), gain * torch.randn(300, places, features)
    module.core.reset_parameters()
    state = tuple(torch.randn(2, layers, places, width))
    with torch.no_grad():
        torch.testing.assert_close(recurrent.run_lstm(module, x, state), module(x, state), atol=3e-5, rtol=1e-5)
        found = recurrent.run_lstm_core(module.core, x, state)
        torch.testing.assert_close(found, module.core(x, state), atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize(("features", "width", "layers", "gain", "places"), LSTMS)
def test_the_lstm_s_gradients(features, width, layers, gain, places):
    module, x = torch.nn.LSTM(features, width, layers), (gain * torch.randn(80, places, features)).requires_grad_()
    state, weights = tuple(torch.randn(2, layers, places, width)), torch.randn(80, places, width)
    (y, after), (expected, expected_after) = recurrent.run_with_gradients(module, x, state), module(x, state)
    torch.testing.assert_close(after, expected_after, atol=3e-5, rtol=1e-5)
    both = (torch.autograd.grad((weights * one).sum(), [x, *module.parameters()]) for one in (y, expected))
    for ours, theirs in zip(*both, strict=True):
        torch.testing.assert_close(ours, theirs, atol=3e-5 * float(theirs.abs().max()), rtol=0)


def test_the_sigmoid():
    x = np.concatenate([np.linspace(-40, 40, 4001), [-np.inf, -1e30, 1e30, np.inf, np.nan]]).astype(np.float32)
    expected = torch.sigmoid(torch.tensor(x).double() / matmul.TO_BASE_2)
    np.testing.assert_allclose(list(map(matmul.sigmoid_base_2, x)), expected, atol=2e-7, rtol=0)


def neighbours(steps, places, features):
    """Places so alike that a ReLU shuts many units for all of them."""
    return torch.randn(steps, 1, features) + 0.02 * torch.randn(steps, places, features)


@pytest.mark.parametrize(("features", "targets", "width", "layers"), [(5, 2, 70, 3), (40, 9, 7, 1), (1, 1, 1, 2)])
@pytest.mark.parametrize("make", [torch.randn, neighbours])
def test_the_fcn(features, targets, width, layers, make):
    module, x = FCNModule(features, targets, width, layers, 0.0).eval(), make(31, 71, features)
    x[3, 4, 0] = torch.nan
    expected = module(x)[0].detach()
    with torch.no_grad():
        torch.testing.assert_close(feedforward.run_fcn(module, x)[0], expected, equal_nan=True)


@pytest.mark.parametrize(
    ("features", "targets", "width", "kernel", "blocks"),
    [(5, 2, 32, 4, 5), (40, 9, 7, 2, 1), (3, 1, 10, 16, 2), (3, 1, 5, 7, 2)],
)
@pytest.mark.parametrize("make", [torch.randn, neighbours])
def test_the_tcn(features, targets, width, kernel, blocks, make):
    module, x = TCNModule(features, targets, width, kernel, blocks, 0.0).eval(), make(250, 53, features)
    expected = module(x)[0].detach()
    with torch.no_grad():
        first, state = feedforward.run_tcn(module, x[:76])
        single, state = feedforward.run_tcn(module, x[76:77], state)
        for _ in range(2):  # a state can be used again
            rest = feedforward.run_tcn(module, x[77:], state)[0]
            torch.testing.assert_close(torch.cat([first, single, rest]), expected)


@pytest.mark.parametrize(("kernel", "blocks", "every"), [(4, 5, 4), (4, 5, 1), (2, 1, 4), (3, 2, 8), (5, 3, 2)])
@pytest.mark.parametrize("steps", [250, 253])
def test_the_tcn_s_thinned_outputs_and_their_gradients(kernel, blocks, every, steps):
    module, x = TCNModule(5, 2, 6, kernel, blocks, 0.0), torch.randn(steps, 3, 5)
    reach = 2 * (kernel - 1) * (2**blocks - 1)
    both = module.thinned(x, every), module(x)[0][reach:].flip(0)[::every].flip(0)
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().mean(), list(module.parameters())) for y in both))


def test_the_kernels_at_the_vector_width_that_this_processor_lacks(pytestconfig):
    """LLVM splits or joins the vectors, so AVX-512's tiles are checked anywhere, and AVX2's too.

    numba's cache does not tell the two widths apart, so the other one has a cache of its own.
    """
    options = ["-q", "-p", "no:cacheprovider", "--noconftest", "-k", "not (width or thinned)", __file__]
    script = (
        "import llvmlite.binding as b, numba, pytest, sys; numba.njit(lambda: 0)(); real = b.get_host_cpu_features;"
        "b.get_host_cpu_features = lambda: {'avx512f': not real().get('avx512f')};"
        "import fluxnets.models.kernels.cpu.matmul; b.get_host_cpu_features = real;"
        f"sys.exit(pytest.main({options!r}))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        env={
            **os.environ,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "NUMBA_CACHE_DIR": str(pytestconfig.cache.mkdir("other-vector-width")),
        },
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout


GRADIENT = """
import torch
from fluxnets.models.kernels.cpu import recurrent
from fluxnets.models.neural.modules import LSTMModule
torch.manual_seed(0)
module = LSTMModule(5, 2, 8, 1, 0.0)
recurrent.run_lstm(module, torch.randn(200, 6, 5))[0].square().sum().backward()
print(module.core.weight_hh_l0.grad.tolist())
"""


def test_the_lstm_s_gradient_is_the_same_whether_its_kernel_was_just_compiled_or_loaded(tmp_path):
    command, environment = [sys.executable, "-c", GRADIENT], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled, loaded = (subprocess.check_output(command, env=environment) for _ in range(2))
    assert compiled == loaded
