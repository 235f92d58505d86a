"""Fast CPU inference for the networks. Each kernel has a parity test against the torch module that it stands for."""

from collections.abc import Callable, Sequence
from typing import Literal

import numba
import numpy as np
import torch
from torch import Tensor, nn

_FAST_MATH = {"contract", "reassoc", "arcp", "nsz", "afn"}
# oneDNN uses AVX-512 on every processor that has it, and MKL, behind `torch.mm`, on Intel's alone. Without AVX-512,
# oneDNN gains nothing and spends 0.2 ms on each call.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_NO_FLOOR = np.float32(-3e38)
_LANES = 192  # rows computed side by side; a few layers of them fit in the first-level cache


def can_replace(module: nn.Module, x: Tensor) -> bool:
    """Whether a kernel may stand in for `module`: at inference on a CPU."""
    return not module.training and not torch.is_grad_enabled() and x.device.type == "cpu"


def affine(
    weight: Tensor, bias: Tensor, rows: int, activation: Literal["none", "relu"] = "none"
) -> Callable[[Tensor], Tensor]:
    """A function for `activation(x @ weight.T + bias)`, tuned for inputs of `rows` rows."""
    if not _ONEDNN:
        finish = torch.relu_ if activation == "relu" else lambda y: y
        return lambda x: finish(nn.functional.linear(x, weight, bias))
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, activation, [], "")


def lstm(module: nn.LSTM, x: Tensor, state: tuple[Tensor, ...] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """`module(x, state)`, as one matrix product and one fused gate kernel per step and layer."""
    steps, places, _ = x.shape
    width = module.hidden_size
    hidden, cell = (part.clone() for part in state) if state else torch.zeros(2, module.num_layers, places, width)
    for layer, (input_weight, hidden_weight, input_bias, hidden_bias) in enumerate(module.all_weights):
        multiply = affine(torch.cat([hidden_weight, input_weight], dim=1), input_bias + hidden_bias, places)
        joined = torch.cat([hidden[layer], x[0]], dim=1)
        out = torch.empty(steps, places, width)
        arrays = (cell[layer].numpy(), joined.numpy(), x.contiguous().numpy(), out.numpy())
        for t in range(steps):
            _gates(multiply(joined).numpy(), *arrays, t)
        hidden[layer], x = out[-1], out
    return x, (hidden, cell)


def modulated(x: Tensor, columns: Sequence[int], modulation: Tensor, layers: Sequence[nn.Linear]) -> Tensor:
    """`head(relu(second(relu(first(x[..., columns]) * (1 + scale) + shift))))`, for three layers too narrow for a
    matrix library. `x` is `(day, step, place, feature)`, and `modulation` `(day, place, scales then shifts)`."""
    # Each has its bias as the first column, and zeros up to a multiple of four inputs.
    first, second, head = (
        nn.functional.pad(torch.cat([one.bias[:, None], one.weight], dim=1), (0, -one.in_features % 4)).numpy()
        for one in layers
    )
    rows, daily = (part.contiguous().numpy() for part in (x, modulation))
    return torch.from_numpy(_modulated(rows, np.array(columns, np.uintp), daily, first, second, head))


@numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
def _modulated(
    x: np.ndarray, columns: np.ndarray, daily: np.ndarray, first: np.ndarray, second: np.ndarray, head: np.ndarray
) -> np.ndarray:
    """The steps of one day at a few places lie side by side, so that every loop vectorises."""
    days, steps, places, _ = x.shape
    width, abreast, zero = len(first), _LANES // steps, np.float32(0)
    y = np.empty((days, steps, places, len(head)), np.float32)
    inputs, out = np.zeros((first.shape[1], _LANES), np.float32), np.zeros((len(head), _LANES), np.float32)
    hidden, mixed = np.zeros((width + 3, _LANES), np.float32), np.zeros((width + 3, _LANES), np.float32)
    for day in range(days):
        for left in range(0, places, abreast):
            count = min(abreast, places - left)
            for k in range(np.uintp(len(columns))):
                column = columns[k]
                for i in range(np.uintp(count)):
                    place, lane = np.uintp(left) + i, i * np.uintp(steps)
                    for t in range(np.uintp(steps)):
                        inputs[k, lane + t] = x[day, t, place, column]
            _dense(first, inputs, hidden, _NO_FLOOR)
            for j in range(width):
                for i in range(count):
                    scale, shift = np.float32(1) + daily[day, left + i, j], daily[day, left + i, width + j]
                    lane = np.uintp(i * steps)
                    for t in range(np.uintp(steps)):
                        hidden[j, lane + t] = max(hidden[j, lane + t] * scale + shift, zero)
            _dense(second, hidden, mixed, zero)
            _dense(head, mixed, out, _NO_FLOOR)
            for k in range(len(head)):
                for i in range(count):
                    for t in range(steps):
                        y[day, t, left + i, k] = out[k, i * steps + t]
    return y


@numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
def _dense(weight: np.ndarray, x: np.ndarray, y: np.ndarray, least: np.float32) -> None:
    """`y = max(weight @ (1, x), least)`, four inputs at a time."""
    last = weight.shape[1] - 5
    for j in range(np.uintp(len(weight))):
        for i in range(_LANES):
            y[j, i] = weight[j, 0]
        for start in range(0, last + 1, 4):
            k0, k1, k2, k3 = np.uintp(start), np.uintp(start + 1), np.uintp(start + 2), np.uintp(start + 3)
            a, b, c, d = weight[j, k1], weight[j, k2], weight[j, k3], weight[j, start + 4]
            floor = least if start == last else _NO_FLOOR
            for i in range(_LANES):
                total = y[j, i] + (a * x[k0, i] + b * x[k1, i]) + (c * x[k2, i] + d * x[k3, i])
                y[j, i] = floor if total < floor else total


@numba.njit(inline="always", fastmath=_FAST_MATH, error_model="numpy")
def _tanh(x: np.float32) -> np.float32:
    """A minimax rational fit on ±8, within 1e-6 everywhere. Unlike the library's tanh, it vectorises."""
    f = np.float32
    x = min(max(x, f(-8)), f(8))
    s = x * x
    above = f(1) + s * (f(0.12924958) + s * (f(0.00295026207) + s * f(1.14205326e-05)))
    below = f(1) + s * (f(0.462581874) + s * (f(0.0238124291) + s * (f(0.000238563145) + s * f(2.45677856e-07))))
    return x * above / below


@numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
def _gates(gates: np.ndarray, cell: np.ndarray, joined: np.ndarray, x: np.ndarray, out: np.ndarray, t: int) -> None:
    """Advance `cell`, write the hidden state to `out[t]`, and lay out the next step's input in `joined`."""
    places, width = cell.shape
    half, following = np.float32(0.5), min(t + 1, len(x) - 1)
    one, two, three = np.uintp(width), np.uintp(2 * width), np.uintp(3 * width)  # unsigned indices need no wrapping
    for i in range(places):
        for j in range(one):
            kept = (half + half * _tanh(half * gates[i, one + j])) * cell[i, j]
            cell[i, j] = kept + (half + half * _tanh(half * gates[i, j])) * _tanh(gates[i, two + j])
    for i in range(places):
        for j in range(one):
            out[t, i, j] = joined[i, j] = (half + half * _tanh(half * gates[i, three + j])) * _tanh(cell[i, j])
        for j in range(np.uintp(x.shape[2])):
            joined[i, one + j] = x[following, i, j]
