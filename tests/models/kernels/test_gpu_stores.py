"""The fused water stores against their equations, and what they compile to."""

import pytest
import torch

from fluxnets.models import water
from fluxnets.models.kernels.backend import accelerated
from fluxnets.models.neural import cohorts
from fluxnets.runtime import kernel_check
from tests.gpu_kernels import compile_for, interpreted_and_on_a_card, needs_card, needs_triton


def weather(device, steps=24, places=37):
    """Demand, rain, temperature and stores, with places that run dry, overflow, freeze and thaw."""
    torch.manual_seed(0)
    demand = torch.rand(steps, places) ** 4
    rain = torch.rand(steps, places) ** 4 * torch.logspace(-2, 1, places)
    celsius = 6 * torch.arange(steps).div(3).sin()[:, None] + 6 * torch.randn(places)
    stores = torch.tensor([[water.SOIL_CAPACITY], [water.SNOW_CAPACITY]]).double() * (torch.arange(places) % 3 / 2)
    return demand.to(device).requires_grad_(), rain.to(device), celsius.to(device), stores.to(device)


@interpreted_and_on_a_card
@pytest.mark.parametrize("hours", [24, 730.5])
def test_the_kernel_and_its_gradient_follow_the_equations(device, hours):
    from fluxnets.models.kernels.gpu.stores import draw_from_stores

    demand, rain, celsius, stores = weather(device)
    found, expected = (
        draw(demand, rain, celsius, hours, stores, True) for draw in (draw_from_stores, water.draw_from_stores)
    )
    soil, snow, _, _ = expected.terms
    assert soil.min() < 1e-6 and soil.max() == water.SOIL_CAPACITY and snow.max() == water.SNOW_CAPACITY
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(demand)
    torch.testing.assert_close(*(torch.autograd.grad(part.evaporation, demand, weights) for part in (found, expected)))


@interpreted_and_on_a_card
def test_blocks_go_on_from_each_other_and_a_gap_stays_a_gap(device):
    from fluxnets.models.kernels.gpu.stores import draw_from_stores

    *series, stores = (part.detach() for part in weather(device, 6, 5))
    for place, values in enumerate(series):
        values[2, place] = torch.nan
    expected = water.draw_from_stores(*series, 1, stores, False)
    early = draw_from_stores(*(values[:1] for values in series), 1, stores.cpu(), False)
    late = draw_from_stores(*(values[1:].T.contiguous().T for values in series), 1, early.stores, False)
    found = late._replace(evaporation=torch.cat([early.evaporation, late.evaporation]))
    torch.testing.assert_close(found, expected, equal_nan=True)


@interpreted_and_on_a_card
def test_fits_that_train_together_check_and_use_the_kernel(device, monkeypatch):
    monkeypatch.setattr(kernel_check, "KERNEL_DEVICES", (device,))
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    monkeypatch.setattr(kernel_check, "_seconds", lambda function, *_: function is water.draw_from_stores)
    demand, rain, celsius, stores = weather(device, 5, 6)

    def of_one_fit(demand, rain, celsius, stores):
        draw = accelerated(water.draw_from_stores, "cuda")
        return cohorts._draw_from_stores_of_all_fits(draw, demand, rain, celsius, 24, stores, False).evaporation

    by_fit = (values.unflatten(1, (2, 3)) for values in (demand, rain, celsius, stores))
    found = torch.vmap(of_one_fit, in_dims=1, out_dims=1)(*by_fit).flatten(1)
    expected = water.draw_from_stores(demand, rain, celsius, 24, stores, False).evaporation
    assert [verdict.outcome for verdict in kernel_check.verdicts()] == ["used"], kernel_check.verdicts()
    torch.testing.assert_close(*((part, torch.autograd.grad(part.sum(), demand)) for part in (found, expected)))


@needs_triton
@pytest.mark.parametrize("card", ["H100", "A100"])
def test_they_compile_without_spills(card, tmp_path):
    from fluxnets.models.kernels.gpu.stores import draw_from_stores

    demand, rain, celsius, stores = weather("cpu")

    def train_and_predict():
        draw_from_stores(demand, rain, celsius, 24, stores, False).evaporation.sum().backward()
        draw_from_stores(demand.detach(), rain, celsius, 24, stores, True)

    assert [kernel.spilled for kernel in compile_for(card, train_and_predict, tmp_path)] == [0, 0, 0]


@needs_triton
@needs_card
def test_on_a_card_they_pass_their_check(monkeypatch):
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    demand, rain, celsius, stores = weather("cuda", 730, 288)
    accelerated(water.draw_from_stores, "cuda")(demand, rain, celsius, 24, stores, False)
    (verdict,) = kernel_check.verdicts()
    assert verdict.outcome in ("used", "slower"), verdict
