"""A fully connected network: each step on its own."""

from typing import ClassVar

from pydantic import PositiveInt
from torch import Tensor, nn

from fluxnets.models.cpu import feedforward
from fluxnets.models.cpu.buffers import can_replace
from fluxnets.models.network import NetworkEstimator, NetworkSettings


class FCNSettings(NetworkSettings):
    layers: PositiveInt = 3
    """Hidden layers."""
    piece_steps: PositiveInt = 32
    """Each optimiser step takes `batch_size` × `piece_steps` valid steps, drawn singly."""
    max_steps: PositiveInt = 10_000
    """The most optimiser steps."""
    validate_every: PositiveInt = 200
    """Optimiser steps between validations."""


class FCNModule(nn.Module):
    def __init__(self, features: int, targets: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(width if layer else features, width) for layer in range(layers))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, targets)

    def forward(self, x: Tensor, state: None = None) -> tuple[Tensor, None]:
        if not self.training and can_replace(x):
            return feedforward.fcn(self.hidden, self.head, x), None
        for layer in self.hidden:
            x = self.dropout(layer(x).relu_())
        return self.head(x), None


class FCN(NetworkEstimator[FCNSettings]):
    settings_class = FCNSettings
    search_space: ClassVar = {**NetworkEstimator.search_space, "layers": (2, 3, 4)}
    block_places = block_rows = 2**16

    def build(self) -> nn.Module:
        settings = self.settings
        return FCNModule(len(self.spec.names), len(self.targets), settings.width, settings.layers, settings.dropout)
