"""What the hybrid's members cost a device, and that it gives what a CPU does."""

import numpy as np
import pytest
import torch

from tests.models.hybrids import random_members, random_weather
from tests.standin import DEVICE, counting, on_standin


def second_block(step, count, places, device):
    """The outputs of a steady block, and the counts of it and of a spin-up."""
    members = random_members(step, targets=("NEE", "ET"), count=count, device=device)
    ensemble = members[0].ensemble(members)
    first, second = torch.from_numpy(random_weather(members[0], 52, places)).to(device).chunk(2)
    state = ensemble.spin_up(first)
    with counting() as counts:
        outputs = ensemble.stream(second, state, water_terms=True)
        ensemble.spin_up(second, state)
    return outputs, counts


@pytest.mark.parametrize("step", ["1h", "1D"])
@on_standin
def test_a_steady_block_neither_waits_nor_grows_with_members_or_solar_days(step):
    found, counts = second_block(step, 3, 5, DEVICE)
    expected, _ = second_block(step, 3, 5, "cpu")
    np.testing.assert_allclose(found.y.cpu(), expected.y, rtol=1e-4, atol=2e-5)
    np.testing.assert_allclose(found.water.cpu(), expected.water, rtol=1e-4, atol=2e-5)
    assert (counts.waits, counts.uploads, counts.bytes_down) == (0, 0, 0), counts
    assert counts.launches == second_block(step, 2, 2, DEVICE)[1].launches
