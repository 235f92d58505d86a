"""A temporal convolutional network: causal, dilated and residual (Bai et al. 2018)."""

from typing import ClassVar

import torch
from einops import rearrange
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from fluxnets.models.cpu import feedforward
from fluxnets.models.cpu.buffers import can_replace
from fluxnets.models.cpu.matmul import LANES
from fluxnets.models.network import NetworkEstimator, NetworkSettings


class TCNSettings(NetworkSettings):
    width: PositiveInt = 32
    """Channels in each convolution."""
    kernel: int = Field(4, ge=2)
    """Taps of each convolution."""
    blocks: int = Field(5, ge=1, le=14)
    """Residual blocks; block i, from 0, is dilated by 2^i."""
    batch_size: PositiveInt = 16
    """Sequences in each optimiser step."""


class CausalConvolution(nn.Conv2d):
    """A convolution over past steps that hands on the inputs it will need again."""

    def __init__(self, width: int, kernel: int, dilation: int) -> None:
        super().__init__(width, width, (kernel, 1), dilation=(dilation, 1))
        self.reach = (kernel - 1) * dilation

    def advance(self, x: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor]:
        joined = torch.cat([x.new_zeros(self.reach, *x.shape[1:]) if history is None else history, x])
        # Seen as an image with its channels last, the block is convolved without being copied.
        y = self(rearrange(joined[None], "1 time place channel -> 1 channel time place"))
        return rearrange(y, "1 channel time place -> time place channel"), joined[-self.reach :].clone()


class TCNModule(nn.Module):
    def __init__(self, features: int, targets: int, width: int, kernel: int, blocks: int, dropout: float) -> None:
        super().__init__()
        self.encoder = nn.Linear(features, width)
        self.core = nn.ModuleList(CausalConvolution(width, kernel, 2 ** (n // 2)) for n in range(2 * blocks))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, targets)

    def forward(self, x: Tensor, state: tuple[Tensor, ...] | None = None) -> tuple[Tensor, tuple[Tensor, ...]]:
        if not self.training and x.shape[1] >= LANES / 2 and can_replace(x):
            return feedforward.tcn(self.encoder, self.core, self.head, x, state)
        x = skip = self.encoder(x)
        histories = []
        for number, convolution in enumerate(self.core):
            assert isinstance(convolution, CausalConvolution)
            x, history = convolution.advance(x, state[number] if state else None)
            histories.append(history)
            x = self.dropout(x.relu_())
            if number % 2:
                x = skip = (x + skip).relu_()
        return self.head(x), tuple(histories)


class TCN(NetworkEstimator[TCNSettings]):
    settings_class = TCNSettings
    search_space: ClassVar = {**NetworkEstimator.search_space, "kernel": (4, 8, 16), "blocks": (3, 4, 5)}
    block_places = 240
    block_rows = 2**18

    @property
    def receptive_field(self) -> int:
        """The steps that one output sees, its own included."""
        return 1 + 2 * (self.settings.kernel - 1) * (2**self.settings.blocks - 1)

    @property
    def memory(self) -> int:
        return self.receptive_field - 1

    def build(self) -> nn.Module:
        own = self.settings
        return TCNModule(len(self.spec.names), len(self.targets), own.width, own.kernel, own.blocks, own.dropout)
