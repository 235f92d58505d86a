"""The fused LSTM against stock torch, and what it compiles to."""

import pytest
import torch

from fluxnets.models.devices import exact_arithmetic
from fluxnets.models.kernels.backend import accelerated
from fluxnets.models.neural.modules import LSTMModule
from fluxnets.models.neural.stacked import StackedLSTM
from fluxnets.runtime import kernel_check
from tests.gpu_kernels import CARDS, compile_for, interpreted_and_on_a_card, needs_card, needs_triton


def made(device, features, outputs, width, layers=1, *, members=2, steps=7, places=70):
    """Members and their inputs. Training makes weights about three times as large as they start."""
    torch.manual_seed(0)
    networks = [
        LSTMModule(features, outputs, width, layers, 0).to(device).requires_grad_(False) for _ in range(members)
    ]
    for network in networks:
        for name, weights in network.named_parameters():
            weights *= 3 if "weight" in name else 1
    return StackedLSTM(networks), torch.randn(members, steps, places, features, device=device)


def assert_agrees(kernel, module, x):
    with exact_arithmetic(x.device.type):
        torch.testing.assert_close(kernel(module, x), module(x), atol=4e-3, rtol=0, equal_nan=True)


@interpreted_and_on_a_card
@pytest.mark.parametrize("sizes", [(9, 1, 128), (17, 3, 21), (1, 2, 5, 3), (70, 1, 128, 2)], ids=str)
def test_the_kernel_agrees_with_stock_torch(device, sizes):
    from fluxnets.models.kernels.gpu.lstm import run_lstm

    assert_agrees(run_lstm, *made(device, *sizes, steps=4))


@interpreted_and_on_a_card
def test_a_core_without_a_head_agrees(device):
    from fluxnets.models.kernels.gpu.lstm import run_lstm_core

    module, x = made(device, 21, 1, 24, steps=4)
    assert_agrees(run_lstm_core, module.core, x)


@interpreted_and_on_a_card
def test_rounding_does_not_pile_up(device):
    from fluxnets.models.kernels.gpu.lstm import run_lstm

    assert_agrees(run_lstm, *made(device, 9, 1, 128, members=1, steps=60, places=3))


@interpreted_and_on_a_card
def test_cuts_in_time_and_other_places_change_nothing(device, monkeypatch):
    from fluxnets.models.kernels.gpu import lstm

    module, x = made(device, 3, 2, 8, 2, steps=4, places=5)
    y, last = lstm.run_lstm(module, x)
    monkeypatch.setattr(lstm, "_MOST_BETWEEN_LAYERS", 1)
    early, state = lstm.run_lstm(module, x[:, :1, 2:])
    before = [part.clone() for part in state]
    late, after = lstm.run_lstm(module, x[:, 1:, 2:], state)
    torch.testing.assert_close(torch.cat([early, late], dim=1), y[:, :, 2:])
    torch.testing.assert_close(list(after), [part[:, :, 2:] for part in last])
    assert all(map(torch.equal, state, before))


@interpreted_and_on_a_card
def test_inputs_beyond_fp16_and_gaps_give_what_stock_torch_gives(device):
    from fluxnets.models.kernels.gpu.lstm import run_lstm

    module, x = made(device, 3, 1, 8, members=1, steps=3, places=5)
    module.core.cores[0].weight_ih_l0[:8, 0] = 0  # so the input gate still follows the other features
    x[0, 1, 0, 0], x[0, 1, 1, 1], x[0, 1, 2, 2] = 1e6, -1e30, torch.nan
    x[0, 1, 3] = torch.tensor([0, 1e7, -1e5])  # clipping would make these two alike
    assert_agrees(run_lstm, module, x)


@interpreted_and_on_a_card
def test_each_size_of_network_is_checked_and_one_too_wide_is_left_to_stock_torch(device, monkeypatch):
    monkeypatch.setattr(kernel_check, "KERNEL_DEVICES", (device,))
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    for width in (8, 300):
        module, x = made(device, 3, 1, width, members=1, steps=2, places=5)
        assert_agrees(lambda module, x: accelerated(module, "cuda")(x, None), module, x)
    narrow, wide = kernel_check.verdicts()
    assert narrow.outcome in ("used", "slower") and "at most 256" in wide.finding


@needs_triton
@pytest.mark.parametrize(("card", "product"), [("H100", "wgmma.mma_async"), ("A100", "mma.sync"), ("A40", "mma.sync")])
def test_it_compiles_once_to_tensor_cores_and_fits_the_card(card, product, tmp_path):
    from fluxnets.models.kernels.gpu.lstm import run_lstm

    module, x = made("cpu", 9, 2, 128, steps=16, places=32)
    (kernel,) = compile_for(card, lambda: [run_lstm(module, x), run_lstm(module, x[:, :1, :3])], tmp_path)
    assert product in kernel.ptx and "tanh.approx" not in kernel.ptx
    assert kernel.shared <= CARDS[card].shared_memory_per_block_optin and kernel.spilled <= 32
    assert (kernel.shared > 4 * 128 * 128 * 2) == (card != "A40"), "the weights are to stay where they fit"


@needs_triton
@pytest.mark.parametrize("card", ["H100", "A100"])
def test_stacked_layers_without_a_head_compile_and_fit(card, tmp_path):
    from fluxnets.models.kernels.gpu.lstm import run_lstm_core

    module, x = made("cpu", 21, 1, 50, 2)
    first, second = compile_for(card, lambda: run_lstm_core(module.core, x), tmp_path)
    assert max(first.shared, second.shared) <= CARDS[card].shared_memory_per_block_optin
    assert max(first.spilled, second.spilled) <= 32


@needs_triton
@needs_card
def test_on_a_card_it_passes_its_check_and_takes_more_values_than_32_bits_count(monkeypatch):
    from fluxnets.models.kernels.gpu.lstm import run_lstm

    monkeypatch.setattr(kernel_check, "_verdicts", {})
    module, x = made("cuda", 16, 1, 128, steps=65, places=4096)
    with exact_arithmetic("cuda"):
        accelerated(module, "cuda")(x)
    (verdict,) = kernel_check.verdicts()
    assert verdict.outcome in ("used", "slower"), verdict
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("the card has too little memory for 2**31 values")
    many = x.repeat(1, 1, 256, 1)
    assert many.numel() > 2**31
    torch.testing.assert_close(run_lstm(module, many)[0][:, :, -4096:], run_lstm(module, x)[0])
