"""All members of an ensemble as one network, for predicting on a GPU.

Each module here is made from the members' fitted ones, and does what they do with a further first axis, the member's,
on its inputs, its outputs and its state. Only the layers are written anew: the networks keep their own `forward`.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fluxnets.datasets.scaling import Scaling
from fluxnets.features.backends.cpu import BackendArray
from fluxnets.models.ensemble import Ensemble, EnsembleOutputs
from fluxnets.models.neural.modules import FCNModule, LSTMModule, LSTMState, TCNModule

GPU_BLOCK_VALUES = 2**27
"""The most values in one tensor of a block on a GPU: 512 MiB. A network holds a few such tensors at once."""


class StackedEnsemble(Ensemble):
    """Neural `members` as one estimator, which has their stacked `network` and their stacked scaling.

    Scaling the shared features gives them the axis of members, and the estimator's own `advance` does the rest.
    """

    def __init__(self, members: Sequence[Any], network: nn.Module) -> None:
        super().__init__(members)
        scalings = zip(*(vars(member.device_scaling).values() for member in members), strict=True)
        broadcasting: Any = [torch.stack(tensors)[:, None, None] for tensors in scalings]  # (member, 1, 1, column)
        self.estimator = copy.copy(members[0])
        self.estimator.network, self.estimator.device_scaling = network.eval(), Scaling(*broadcasting)
        self.estimator.member_axis = (len(members),)

    def stream_unlimited(self, x: BackendArray, state: Any = None, *, water_terms: bool = False) -> EnsembleOutputs:
        estimator, count = self.estimator, len(self.estimator.targets)
        if not water_terms:
            y, state = estimator.stream(x, state)
            return EnsembleOutputs(y, None, state)
        columns, state = estimator.stream_water(torch.as_tensor(x, device=estimator.device), state)
        y, water = columns[..., :count].contiguous(), columns[..., count:].mean(dim=0)
        if not isinstance(x, Tensor):
            y, water = y.cpu().numpy(), water.cpu().numpy()
        return EnsembleOutputs(y, water, state)

    def spin_up(self, x: BackendArray, state: Any = None) -> Any:
        return self.estimator.spin_up(x, state)


class StackedLinear(nn.Module):
    """The members' linear `layers` as one batched product, from `(member, ..., input)` to `(member, ..., output)`.

    Attributes:
        weight: `(member, output, input)`.
        bias: `(member, output)`.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.weight = torch.stack([layer.weight.detach() for layer in layers])
        self.bias = torch.stack([layer.bias.detach() for layer in layers])

    def forward(self, x: Tensor) -> Tensor:
        y = torch.baddbmm(self.bias[:, None], x.flatten(1, -2), self.weight.mT)
        return y.unflatten(1, x.shape[1:-1])


class StackedConvolution(nn.Module):
    """The members' `CausalConvolution`s, as a batched product for each tap. The taps' inputs need no copy."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.reach, self.dilation = layers[0].reach, layers[0].dilation[0]
        weight = torch.stack([layer.weight.detach()[..., 0] for layer in layers])
        self.taps = weight.permute(3, 0, 2, 1).contiguous()  # (tap, member, input, output)
        self.bias = torch.stack([layer.bias.detach() for layer in layers])

    def forward(self, x: Tensor) -> Tensor:
        """From `(member, time, place, channel)` to the same without the first `reach` steps."""
        steps = x.shape[1] - self.reach
        inputs = [x.narrow(1, start, steps).flatten(1, 2) for start in range(0, self.reach + 1, self.dilation)]
        y = torch.baddbmm(self.bias[:, None], inputs[0], self.taps[0])
        for rows, tap in zip(inputs[1:], self.taps[1:], strict=True):
            y.baddbmm_(rows, tap)
        return y.relu_().unflatten(1, (steps, -1))


class StackedLSTMCore(nn.Module):
    """The members' `cores`, each an `nn.LSTM`. Where a fused kernel can stand in, that runs all in one launch.

    In stock torch each member is one call of cuDNN, which cannot batch over weights. A loop over time with batched
    products could, but takes seven calls from Python for every step. As its gates are not fused, it also moves half as
    many bytes again, and bytes are what counts once a tile fills the card.
    """

    def __init__(self, cores: Sequence[nn.LSTM]) -> None:
        super().__init__()
        self.cores = tuple(cores)

    def forward(self, x: Tensor, state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
        """The last layer's outputs `(member, time, place, unit)`, and the next state.

        Args:
            x: `(member, time, place, input)`.
            state: None at first. Its tensors are `(member, layer, place, unit)`.
        """
        if state is None:
            zeros = x.new_zeros(len(x), self.cores[0].num_layers, x.shape[2], self.cores[0].hidden_size)
            state = LSTMState(zeros, zeros)
        results = [core(x[n], (state.hidden[n], state.cell[n])) for n, core in enumerate(self.cores)]
        outputs, states = zip(*results, strict=True)
        hidden, cell = zip(*states, strict=True)
        return torch.stack(outputs), LSTMState(torch.stack(hidden), torch.stack(cell))


class StackedLSTM(nn.Module):
    """The `members`' LSTMs with their heads."""

    def __init__(self, members: Sequence[LSTMModule]) -> None:
        super().__init__()
        self.core = StackedLSTMCore([member.core for member in members])
        self.head = StackedLinear([member.head[1] for member in members])

    def forward(self, x: Tensor, state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
        """As `StackedLSTMCore.forward`, from scaled features to the heads' outputs `(member, time, place, output)`.

        A fused kernel keeps the hidden units of no step but the last, so `x` may be too long to hold them for all.
        """
        hidden_per_step = len(x) * x.shape[2] * self.core.cores[0].hidden_size
        outputs = []
        for piece in x.split(max(1, GPU_BLOCK_VALUES // hidden_per_step), dim=1):
            hidden, state = self.core(piece, state)
            outputs.append(self.head(hidden))
        assert state
        return torch.cat(outputs, dim=1), state


class StackedFCN(nn.Module):
    """The `members`' fully connected networks."""

    forward: Any = FCNModule.forward

    def __init__(self, members: Sequence[FCNModule]) -> None:
        super().__init__()
        self.hidden = [StackedLinear(layers) for layers in zip(*(member.hidden for member in members), strict=True)]
        self.dropout = nn.Identity()
        self.head = StackedLinear([member.head for member in members])


class StackedTCN(nn.Module):
    """The `members`' temporal convolutional networks."""

    forward: Any = TCNModule.forward

    def __init__(self, members: Sequence[TCNModule]) -> None:
        super().__init__()
        self.encoder = StackedLinear([member.encoder for member in members])
        self.core = [StackedConvolution(layers) for layers in zip(*(member.core for member in members), strict=True)]
        self.dropout = nn.Identity()
        self.head = StackedLinear([member.head for member in members])
