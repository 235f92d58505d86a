"""The three networks in stock torch modules, on `(batch, time, feature)`. Nothing here comes from fluxnets."""

import torch
from torch import Tensor, nn


class LSTM(nn.Module):
    def __init__(self, features: int, width: int = 64, layers: int = 1) -> None:
        super().__init__()
        self.core, self.head = nn.LSTM(features, width, layers, batch_first=True), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.core(x)[0])


class TCN(nn.Module):
    def __init__(self, features: int, width: int = 32, kernel: int = 4, blocks: int = 5) -> None:
        super().__init__()
        self.encoder, self.head = nn.Linear(features, width), nn.Linear(width, 1)
        self.core = nn.ModuleList(nn.Conv1d(width, width, kernel, dilation=2 ** (n // 2)) for n in range(2 * blocks))

    def forward(self, x: Tensor) -> Tensor:
        x = skip = self.encoder(x).transpose(1, 2).contiguous()
        for number, layer in enumerate(self.core):
            x = torch.relu_(layer(nn.functional.pad(x, ((layer.kernel_size[0] - 1) * layer.dilation[0], 0))))
            if number % 2:
                x = skip = torch.relu_(x + skip)
        return self.head(x.transpose(1, 2))


class FCN(nn.Module):
    def __init__(self, features: int, width: int = 64, layers: int = 3) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(width if layer else features, width) for layer in range(layers))
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = torch.relu_(layer(x))
        return self.head(x)


NETWORKS = {"lstm": LSTM, "tcn": TCN, "fcn": FCN}
