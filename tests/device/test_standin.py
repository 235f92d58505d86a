"""The counts of the other tests are worth only as much as the stand-in is strict."""

import numpy as np
import pytest
import torch

from tests.standin import DEVICE, counting, on_standin


@on_standin
def test_all_that_would_stall_a_card_is_a_wait_and_nothing_else_is():
    x, pinned = torch.ones(4, device=DEVICE), torch.ones(4).pin_memory()
    stalling = [
        lambda: torch.ones(4).to(DEVICE, non_blocking=True),
        lambda: pinned.to(DEVICE),
        lambda: torch.tensor([1.0], device=DEVICE),
        lambda: x[[0, 2]],
        lambda: x[np.arange(2)],
        lambda: x[x > 0],
        lambda: bool(x.any()),
        x.nonzero,
        x.tolist,
    ]
    for number, call in enumerate(stalling):
        with counting() as counts:
            call()
        assert counts.waits == 1, (number, counts)
    with counting() as counts:
        x.copy_(pinned, non_blocking=True)
        x[x > 1] = 0
        x[:2] = 3
    assert (counts.waits, counts.uploads, counts.bytes_up, counts.launches) == (0, 1, 16, 3), counts
    assert x.tolist() == [3, 3, 1, 1]


@on_standin
def test_what_a_card_refuses_is_refused():
    x, pinned = torch.ones(4, device=DEVICE), torch.zeros(4, pin_memory=True)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(x)
    with pytest.raises(RuntimeError, match="NOT_SUPPORTED"):
        torch.nn.LSTM(1, 1).to(DEVICE)(torch.ones(2**16, 1, 1, device=DEVICE))
    pinned.to(DEVICE, non_blocking=True)
    pinned += 1
    with pytest.raises(RuntimeError, match="overwritten"):
        x.cpu()


@on_standin
def test_a_seed_gives_other_numbers_than_on_the_cpu():
    def draw(device):
        torch.manual_seed(0)
        return torch.randn(3, device=device).tolist()

    assert draw(DEVICE) == draw(DEVICE) != draw("cpu")


@on_standin
def test_the_peak_of_memory_is_counted():
    with counting() as counts:
        before = counts.peak_bytes
        for _ in range(3):
            torch.ones(1000, device=DEVICE)
    assert counts.peak_bytes - before == 4000
