"""The fused hourly networks of the hybrid model against stock torch, and what they compile to."""

import pytest
import torch

from fluxnets.models.kernels.backend import accelerated
from fluxnets.models.neural.hybrid.solar_days import SolarDays
from fluxnets.runtime.kernel_check import verdicts
from tests.gpu_kernels import compile_for, interpreted_and_on_a_card, needs_card, needs_triton
from tests.models.hybrids import random_members


def network_and_arguments(device, steps, places, targets, width):
    """Each place begins its days at another step."""
    members = random_members(targets=targets, device=device, hourly_width=width)
    network, count = members[0].ensemble(members).hours, members[0].output_count
    inputs = 100 * torch.randn(members[0].hour_inputs.count, steps, places, device=device)
    daily = torch.randn(len(members), count + 2 * width, steps // 24 + 3, places, device=device)
    days = SolarDays({}, passed=torch.arange(places, device=device) * 5 % 47, steps_per_day=24, finished=1)
    return network, (inputs, torch.rand(steps, places, device=device), daily, count, days)


@interpreted_and_on_a_card
@pytest.mark.parametrize(("steps", "places", "targets", "width"), [(26, 5, ("NEE", "ET"), 6), (2, 130, ("ET",), 20)])
def test_the_kernel_matches_the_stacked_network(device, steps, places, targets, width):
    from fluxnets.models.kernels.gpu.hybrid import run_hours

    network, arguments = network_and_arguments(device, steps, places, targets, width)
    torch.testing.assert_close(run_hours(network, *arguments), network(*arguments))


@needs_triton
@pytest.mark.parametrize("card", ["H100", "A100"])
def test_the_recommended_size_compiles_without_spills(card, tmp_path):
    from fluxnets.models.kernels.gpu.hybrid import run_hours

    network, arguments = network_and_arguments("cpu", 26, 5, ("ET",), 16)
    (kernel,) = compile_for(card, lambda: run_hours(network, *arguments), tmp_path)
    assert kernel.spilled == 0 and "mma" not in kernel.ptx


@needs_triton
@needs_card
def test_on_a_card_it_passes_its_check():
    network, arguments = network_and_arguments("cuda", 240, 4000, ("ET",), 16)
    accelerated(network, "cuda")(*arguments)
    assert {verdict.outcome for verdict in verdicts() if "hybrid" in verdict.kernel} == {"used"}, verdicts()
