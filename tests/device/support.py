"""What whole jobs need to run on the stand-in, and the counts of each block of an upscaling."""

from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from fluxnets.models import water
from fluxnets.models.kernels import backend
from fluxnets.upscaling.diagnostics import TileDiagnostics
from tests.standin import DEVICE, DeviceTensor, count_launch, counting
from tests.support import upscale


def teach_lightning(monkeypatch):
    """Let Lightning, which knows devices by name, train on the stand-in."""
    import lightning
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    def trainer(**options):
        if options.get("accelerator") == "standin":
            options |= {"accelerator": Accelerator(), "strategy": SingleDeviceStrategy(DEVICE)}
        return stock_trainer(**options)

    stock_trainer = lightning.Trainer
    monkeypatch.setattr(lightning, "Trainer", trainer)


def fuse_stores(monkeypatch):
    """Give the stand-in a kernel for the water stores, as a card has. The plain loop has 20 launches a step."""

    def draw(demand, rain, celsius, hours, stores, with_terms):
        assert all(isinstance(each, DeviceTensor) for each in (demand, rain, celsius)), "the kernel reads the device"
        count_launch("stores")
        *series, before = map(_Unseen.apply, (demand, rain, celsius, stores.to(DEVICE)))
        evaporation, after, terms = backend.BACKENDS["cpu"][water.draw_from_stores](*series, hours, before, with_terms)
        return water.WaterBudget(_Unseen.apply(evaporation), _Unseen.apply(after), [*map(_Unseen.apply, terms)])

    monkeypatch.setitem(backend.BACKENDS, "standin", {water.draw_from_stores: draw})


class _Unseen(torch.autograd.Function):
    """Moves a tensor from the stand-in to the host, or back, without being counted."""

    @staticmethod
    def forward(context, tensor):
        with _disable_current_modes():
            return tensor.held.clone() if isinstance(tensor, DeviceTensor) else DeviceTensor(tensor.detach().clone())

    backward = forward


def counts_by_block(run, forcing, out, **options):
    """Upscale one tile on the stand-in. Gives the `Counts` from each block's predictions to those of the next."""
    blocks, add = [], TileDiagnostics.add
    with pytest.MonkeyPatch.context() as patch, ExitStack() as this_block:

        def begin_block(*arguments):
            this_block.close()
            blocks.append(this_block.enter_context(counting()))
            add(*arguments)

        patch.setattr(TileDiagnostics, "add", begin_block)
        upscale(run, forcing, out, device="cuda", **options)
    return blocks[:-1]  # after the last block, the tile is finished off
