"""The water stores on a card, where stock torch would take twenty launches for every step."""

import sys
from types import SimpleNamespace

import torch

from fluxnets.models import water
from fluxnets.models.kernels import backend
from fluxnets.runtime import kernel_check
from tests.models.kernels.test_gpu_stores import weather
from tests.standin import DEVICE, counting, on_standin


def checked_stores(monkeypatch, device, module):
    """The stores as a card has them, on `device`, with this `module` in the place of Triton's kernels."""
    monkeypatch.setattr(kernel_check, "KERNEL_DEVICES", (torch.device(device).type,))
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    monkeypatch.setitem(sys.modules, "fluxnets.models.kernels.gpu.stores", module)
    return backend.accelerated(water.draw_from_stores, "cuda")


@on_standin
def test_without_triton_few_places_go_to_the_host_and_many_stay(monkeypatch):
    draw = checked_stores(monkeypatch, DEVICE, None)

    def results(draw, device):
        demand, rain, celsius, stores = weather(device)
        budget = draw(demand, rain, celsius, 24, stores, True)
        return [budget.evaporation, budget.stores, *budget.terms, *torch.autograd.grad(budget[0].sum(), demand)]

    with counting() as few:
        found = results(draw, DEVICE)
    assert few.launches < 24 and {str(part.device) for part in found} == {DEVICE}
    expected = results(water.draw_from_stores, "cpu")
    torch.testing.assert_close([part.cpu() for part in found], expected, rtol=1e-4, atol=1e-4)

    *series, stores = weather(DEVICE, steps=2, places=5000)
    with counting() as many:
        draw(*series, 24, stores, True)
    assert many.waits == 0


def test_a_long_record_is_checked_on_its_first_steps_and_then_drawn_whole(monkeypatch):
    def kernel(demand, *others):
        steps.append(len(demand))
        return water.draw_from_stores(demand, *others)

    steps, draw = [], checked_stores(monkeypatch, "cpu", SimpleNamespace(draw_from_stores=kernel))
    monkeypatch.setattr(backend, "_CHECKED_STEPS", 5)
    monkeypatch.setattr(kernel_check, "_seconds", lambda function, *_: function is not kernel)
    *series, stores = weather("cpu", steps=24)
    draw(*series, 24, stores, False)
    assert steps == [5, 24]
