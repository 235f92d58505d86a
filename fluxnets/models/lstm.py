"""A long short-term memory network."""

from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fluxnets.models import kernels
from fluxnets.models.network import NetworkEstimator, NetworkSettings

_KERNEL_PLACES = 256  # with fewer places, a Python call per step costs more than the kernel saves
_LONGEST_INITIAL_MEMORY = 1000  # steps


class LSTMSettings(NetworkSettings):
    layers: PositiveInt = 1
    """Stacked LSTM layers."""


class LSTMCore(nn.LSTM):
    """Its units start with memories from one step to `longest`, after Tallec and Ollivier (2018).

    With torch's own initial gates they forget within a few steps, and truncated gradients barely lengthen that.
    """

    def __init__(self, features: int, width: int, layers: int, longest: float) -> None:
        super().__init__(features, width, layers)
        with torch.no_grad():
            for layer in range(layers):
                admit, forget, _, _ = getattr(self, f"bias_hh_l{layer}").chunk(4)
                forget.copy_(torch.logspace(0, 1, width, base=longest).log())
                admit.copy_(-forget)

    def advance(self, x: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if x.shape[1] >= _KERNEL_PLACES and kernels.can_replace(self, x):
            return kernels.lstm(self, x, state)
        return self(x, state)


class LSTMModule(nn.Module):
    def __init__(self, features: int, targets: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.core = LSTMCore(features, width, layers, _LONGEST_INITIAL_MEMORY)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, targets))

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        hidden, state = self.core.advance(x, state)
        return self.head(hidden), state


class LSTM(NetworkEstimator[LSTMSettings]):
    settings_class = LSTMSettings
    search_space: ClassVar = {**NetworkEstimator.search_space, "layers": (1, 2)}
    block_places = 800
    block_rows = 32768

    @property
    def memory(self) -> None:
        return None

    def build(self) -> nn.Module:
        settings = self.settings
        return LSTMModule(len(self.spec.names), len(self.targets), settings.width, settings.layers, settings.dropout)
