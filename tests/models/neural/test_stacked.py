"""The stacked networks against their members, one by one."""

import pytest
import torch

from fluxnets.models.neural.modules import FCNModule, LSTMModule, TCNModule
from fluxnets.models.neural.stacked import StackedFCN, StackedLSTM, StackedTCN


@pytest.mark.parametrize(
    ("stacked", "module", "sizes"),
    [
        (StackedFCN, FCNModule, {"layers": 2}),
        (StackedLSTM, LSTMModule, {"layers": 1}),
        (StackedLSTM, LSTMModule, {"layers": 3}),
        (StackedTCN, TCNModule, {"kernel": 3, "blocks": 2}),
    ],
)
def test_a_stacked_network_gives_what_each_member_does(stacked, module, sizes):
    torch.manual_seed(0)
    members = [module(features=4, outputs=2, width=6, dropout=0.5, **sizes).eval() for _ in range(3)]
    x, together = torch.randn(3, 20, 5, 4), stacked(members)
    with torch.inference_mode():
        first, state = together(x[:, :1])
        y = torch.cat([first, together(x[:, 1:], state)[0]], dim=1)
        torch.testing.assert_close(y, torch.stack([member(own)[0] for member, own in zip(members, x, strict=True)]))
