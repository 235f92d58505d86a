"""The three networks of Kraft et al. (2025) as plain torch modules: the FCN, the LSTM and the TCN.

Each maps scaled features `(time, place, feature)` and a state, None at first, to its outputs `(time, place, output)`
and the next state. On a CPU, compiled kernels stand in for these classes. After changing a `forward`, change its kernel
too, or run with `FLUXNETS_KERNELS=off`. A subclass always runs its own `forward`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TIME_AXIS = -3
"""Of `(time, place, column)`, counted from the end, since the modules of `stacked` put the member's axis first."""
_LONGEST_INITIAL_TIME_SCALE = 1000  # steps


class FCNModule(nn.Module):
    """A fully connected network, which sees each step on its own and so has no state.

    Args:
        features, outputs: The numbers of columns that go in and come out.
        width: The units in each hidden layer.
        layers: The number of hidden layers.
        dropout: The share of hidden units dropped in training.
    """

    def __init__(self, features: int, outputs: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(width if layer else features, width) for layer in range(layers))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor, state: None = None) -> tuple[Tensor, None]:
        for layer in self.hidden:
            x = self.dropout(layer(x).relu_())
        return self.head(x), None


class LSTMState(NamedTuple):
    """The hidden state and the cell state, each `(layer, place, unit)`."""

    hidden: Tensor
    cell: Tensor


class LSTMCore(nn.LSTM):
    """An LSTM whose units start with time scales from one step upwards, after Tallec and Ollivier (2018).

    With torch's own initial gates they forget within a few steps, and truncated gradients barely lengthen that.

    Args:
        features: The number of inputs.
        width: The units in each layer.
        layers: The number of stacked layers.
        longest_time_scale: That of the slowest unit, in steps.
    """

    def __init__(self, features: int, width: int, layers: int, longest_time_scale: float) -> None:
        super().__init__(features, width, layers)
        with torch.no_grad():
            for layer in range(layers):
                input_bias, forget_bias, _, _ = getattr(self, f"bias_hh_l{layer}").chunk(4)
                forget_bias.copy_(torch.logspace(0, 1, width, base=longest_time_scale).log())
                input_bias.copy_(-forget_bias)


class LSTMModule(nn.Module):
    """A long short-term memory network with a linear head. The arguments are those of `FCNModule`."""

    def __init__(self, features: int, outputs: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.core = LSTMCore(features, width, layers, _LONGEST_INITIAL_TIME_SCALE)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, outputs))

    def forward(self, x: Tensor, state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
        hidden, (last_hidden, last_cell) = self.core(x, state)
        dropout, linear = self.head
        if torch.is_grad_enabled():  # a spin-up takes no gradients, and needs no dropout
            hidden = dropout(hidden)
        return linear(hidden), LSTMState(last_hidden, last_cell)


class TCNState(NamedTuple):
    """For each convolution, its latest inputs `(time, place, channel)`, as far back as it reaches."""

    histories: tuple[Tensor, ...]


class CausalConvolution(nn.Conv2d):
    """A convolution of `width` channels over `kernel` steps that lie `dilation` apart, with a ReLU."""

    def __init__(self, width: int, kernel: int, dilation: int) -> None:
        super().__init__(width, width, (kernel, 1), dilation=(dilation, 1))
        self.reach = (kernel - 1) * dilation

    def forward(self, x: Tensor, spacing_in: int = 1, spacing_out: int = 1) -> Tensor:
        """The outputs for which `x` holds every input, so that the first `reach` steps get none.

        Args:
            x: `(time, place, channel)`.
            spacing_in, spacing_out: The steps between two inputs, and between two outputs. Both end at the same step.
        """
        stride, dilation = spacing_out // spacing_in, self.dilation[0] // spacing_in
        unused = (len(x) - 1 - self.reach // spacing_in) % stride
        # Seen as an image (1, channel, time, place) with its channels last, the block is convolved without being
        # copied. einops would give the first axis a stride that hides this layout from torch.
        image = x[unused:].unsqueeze(0).permute(0, 3, 1, 2)
        y = nn.functional.conv2d(image, self.weight, self.bias, (stride, 1), dilation=(dilation, 1))
        return y.relu_().permute(0, 2, 3, 1).squeeze(0)


class TCNModule(nn.Module):
    """A temporal convolutional network: causal, dilated and residual (Bai et al. 2018).

    Args:
        features, outputs: The numbers of columns that go in and come out.
        width: The channels in each convolution.
        kernel: The taps of each convolution.
        blocks: Residual blocks of two convolutions. Block i, from 0, is dilated by 2^i.
        dropout: The share of channels dropped in training.
    """

    def __init__(self, features: int, outputs: int, width: int, kernel: int, blocks: int, dropout: float) -> None:
        super().__init__()
        self.encoder = nn.Linear(features, width)
        self.core: Any = nn.ModuleList(CausalConvolution(width, kernel, 2 ** (n // 2)) for n in range(2 * blocks))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor, state: TCNState | None = None) -> tuple[Tensor, TCNState]:
        x = skip = self.encoder(x)
        *members, steps, places, width = x.shape
        histories = []
        for number, convolution in enumerate(self.core):
            history = state.histories[number] if state else x.new_zeros(*members, convolution.reach, places, width)
            x = torch.cat([history, x], dim=TIME_AXIS)
            histories.append(x.narrow(TIME_AXIS, steps, convolution.reach).clone())
            x = self.dropout(convolution(x))
            if number % 2 == 1:  # the end of a block
                x = skip = (x + skip).relu_()
        return self.head(x), TCNState(tuple(histories))

    def thinned(self, x: Tensor, spacing: int) -> Tensor:
        """Some of the outputs of `forward`. A dilated layer then needs only some outputs of the layer before.

        Args:
            x: `(time, place, feature)`.
            spacing: The steps between two outputs, a power of two.

        Returns:
            `(time, place, output)`: the outputs whose whole receptive field lies in `x`, up to its last step.
        """
        x = skip = self.encoder(x)
        spacing_in = spacing_of_skip = 1
        for number, convolution in enumerate(self.core):
            is_last = number + 1 == len(self.core)
            spacing_out = spacing if is_last else min(spacing, self.core[number + 1].dilation[0])
            x = self.dropout(convolution(x, spacing_in, spacing_out))
            spacing_in = spacing_out
            if number % 2 == 1:
                x = skip = (x + last_steps(skip, len(x), spacing_out // spacing_of_skip)).relu_()
                spacing_of_skip = spacing_out
        return self.head(x)


def last_steps(x: Tensor, count: int, spacing: int) -> Tensor:
    """`count` steps of `x` `(time, ...)` that lie `spacing` apart and end with its last."""
    return x[len(x) - 1 - (count - 1) * spacing :: spacing]
