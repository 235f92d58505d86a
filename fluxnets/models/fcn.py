"""A fully connected network: each step on its own."""

from typing import ClassVar

from pydantic import PositiveInt
from torch import Tensor, nn

from fluxnets.models import kernels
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
        for layer in self.hidden:
            if kernels.can_replace(self, x):
                x = kernels.affine(layer.weight, layer.bias, x.shape[0] * x.shape[1], "relu")(x)  # type: ignore[arg-type]
            else:
                x = self.dropout(layer(x).relu())
        return self.head(x), None


class FCN(NetworkEstimator[FCNSettings]):
    settings_class = FCNSettings
    search_space: ClassVar = {**NetworkEstimator.search_space, "layers": (2, 3, 4)}

    def build(self) -> nn.Module:
        settings = self.settings
        return FCNModule(len(self.spec.names), len(self.targets), settings.width, settings.layers, settings.dropout)
