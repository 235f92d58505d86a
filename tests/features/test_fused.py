"""The fused moving averages and deficits against the loops of the CPU, and what they compile to."""

import pytest
import torch

from fluxnets.features.backends import recurrences
from fluxnets.features.definitions import MovingAverages, WaterDeficits
from fluxnets.runtime import kernel_check
from tests.gpu_kernels import compile_for, interpreted_and_on_a_card, needs_triton

NAMES = ("TA", "P_mean25d", "SW_IN", "DEFICIT_300", "P", "TA_mean1d", "SW_IN_mean5d", "DEFICIT_50")


def weather(steps, places):
    """Features whose rain is sometimes negative, and sometimes fills the buckets."""
    torch.manual_seed(0)
    x = torch.rand(steps, places, len(NAMES))
    x[..., 0], x[..., 2], x[..., 4] = 50 * x[..., 0] - 15, 400 * x[..., 2], 3 * x[..., 4] ** 8 - 0.05
    return x


def use_kernels_unchecked(monkeypatch):
    from fluxnets.features.backends import fused

    monkeypatch.setattr(recurrences, "fastest_moving_averages", fused.moving_averages)
    monkeypatch.setattr(recurrences, "fastest_water_deficits", fused.water_deficits)


@interpreted_and_on_a_card
@pytest.mark.parametrize(("kind", "hours"), [(MovingAverages, 24), (WaterDeficits, 24), (WaterDeficits, 730.5)])
def test_the_kernels_agree_with_the_loops_across_a_cut(device, kind, hours, monkeypatch):
    use_kernels_unchecked(monkeypatch)
    family, expected = kind(NAMES, hours), weather(9, 67)
    x, state = expected.to(device, copy=True), None
    last = family.advance(expected.numpy(), family.initial_state(expected.numpy()))
    for block in x.split([1, 8]):
        state = family.advance_on_device(block, state)
    torch.testing.assert_close(x.cpu(), expected)
    for found, part in zip(state, last, strict=True):
        torch.testing.assert_close(found.cpu(), torch.from_numpy(part), atol=1e-4, rtol=1e-6)


@interpreted_and_on_a_card
def test_their_check_finds_them_right_with_a_gap(device, monkeypatch):
    monkeypatch.setattr(kernel_check, "KERNEL_DEVICES", (device,))
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    x = weather(4, 3).to(device)
    x[2, 0, 0] = x[2, 1, 4] = torch.nan
    for kind in (MovingAverages, WaterDeficits):
        kind(NAMES, 1).advance_on_device(x, None)
    verdicts = kernel_check.verdicts()
    assert len(verdicts) == 2 and {verdict.outcome for verdict in verdicts} <= {"used", "slower"}, verdicts


@needs_triton
@pytest.mark.parametrize("card", ["H100", "A100"])
def test_each_compiles_once_and_without_spills(card, tmp_path, monkeypatch):
    use_kernels_unchecked(monkeypatch)

    def advance():
        for kind in (MovingAverages, WaterDeficits):
            for x in (weather(16, 32), weather(1, 3)):
                kind(NAMES, 24).advance_on_device(x, None)

    assert [kernel.spilled for kernel in compile_for(card, advance, tmp_path)] == [0, 0]
