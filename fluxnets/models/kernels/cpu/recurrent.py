"""Kernels for the LSTM, forwards and backwards, a layer at a time.

The gates lie in torch's order: input, forget, candidate, output. A tanh is taken as 2 sigmoid(2 x) - 1, with the
doubling done in the packed weights, so that all four need only a sigmoid. Units without weights, which stay zero, fill
up a layer to a multiple of `rowwise.COLUMNS`.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from einops import rearrange
from numpy import ndarray
from torch import Tensor, nn

from fluxnets.models.kernels.cpu.matmul import TO_BASE_2, as_array, new_buffer, ordered_kernel, sigmoid_base_2
from fluxnets.models.kernels.cpu.rowwise import COLUMNS, add_product, pair_products, recurrent_product
from fluxnets.models.neural.modules import LSTMModule, LSTMState

_PLACES_AT_ONCE = 96  # in predicting; their gates and states stay in the cache
_CACHE_LINE = 16  # numbers; rows that lie an odd number of lines apart do not evict each other
_GATE_FACTORS = np.array([1, 1, 2, 1], np.float32) * np.float32(TO_BASE_2)
_ONE, _TWO, _TANH_FACTOR = np.float32(1), np.float32(2), np.float32(2 * TO_BASE_2)
_LEAST_GRADIENT = np.float32(1e-20)  # one that faded further would be slow to compute with
_NO_HEAD = np.empty((0, 0), np.float32)


class LSTMTape(NamedTuple):
    """What a layer computes. Step t lies at t modulo the length, so a short tape holds only the latest steps."""

    gates: ndarray  # (time, gate, place, unit): each gate's sigmoid
    cells: ndarray  # (time, place, unit), before each step
    hiddens: ndarray  # likewise


def run_lstm(module: LSTMModule, x: Tensor, state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
    """As `LSTMModule.forward`. No gradient flows through the states given and returned."""
    if not torch.is_grad_enabled():
        return _predict(module.core, x, state, module.head[1])
    hidden, state = run_with_gradients(module.core, x, state)
    return module.head(hidden), state


def run_lstm_core(core: nn.LSTM, x: Tensor, state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
    """As `nn.LSTM.forward`. No gradient flows through the states given and returned."""
    return run_with_gradients(core, x, state) if torch.is_grad_enabled() else _predict(core, x, state, None)


def run_with_gradients(core: nn.LSTM, x: Tensor, state: LSTMState | None) -> tuple[Tensor, LSTMState]:
    """As `nn.LSTM.forward`, with gradients for `x` and the weights but not for the states."""
    state = _copy_of_state(core, x, state)
    for layer, weights in enumerate(core.all_weights):
        x = _LSTMLayer.apply(x, state.hidden[layer].numpy(), state.cell[layer].numpy(), *weights)
    return x, state


def _predict(core: nn.LSTM, x: Tensor, state: LSTMState | None, head: Any) -> tuple[Tensor, LSTMState]:
    """All layers, and the linear `head` if there is one, without gradients."""
    state = _copy_of_state(core, x, state)
    for layer, weights in enumerate(core.all_weights):
        has_head = head is not None and layer == core.num_layers - 1
        packed_head = as_array(torch.column_stack([head.weight, head.bias])) if has_head else _NO_HEAD
        packed, inputs = _pack_gates(*weights), as_array(x)
        x = torch.empty(*x.shape[:2], len(packed_head) or core.hidden_size)
        tape = _new_tape(1, min(_PLACES_AT_ONCE, x.shape[1]), core.hidden_size)
        hidden, cell, y = state.hidden[layer].numpy(), state.cell[layer].numpy(), x.numpy()
        for top in range(0, len(hidden), _PLACES_AT_ONCE):
            places = slice(top, top + _PLACES_AT_ONCE)
            if len(hidden[places]) < tape.cells.shape[1]:
                tape = _new_tape(1, len(hidden[places]), core.hidden_size)
            _forward(inputs, top, packed, packed_head, hidden[places], cell[places], tape, y)
    return x, state


def _copy_of_state(core: nn.LSTM, x: Tensor, state: LSTMState | None) -> LSTMState:
    """A state that the kernel may overwrite."""
    hidden, cell = state or torch.zeros(2, core.num_layers, x.shape[1], core.hidden_size)
    return LSTMState(*(part.detach().clone(memory_format=torch.contiguous_format) for part in (hidden, cell)))


def _filled_up(width: int) -> int:
    return width + -width % COLUMNS


def _new_tape(steps: int, places: int, width: int) -> LSTMTape:
    """Room for `steps`. Unlike numpy, torch aligns it with a cache line."""
    step = (places, _filled_up(width))
    return LSTMTape(torch.empty(steps, 4, *step).numpy(), *torch.empty(2, steps + 1, *step).numpy())


def _pack_gates(*weights: Any) -> ndarray:
    """For each gate, the weights that `recurrent_product` takes, from the four tensors that torch has for a layer."""
    input_weight, hidden_weight, input_bias, hidden_bias = map(as_array, weights)
    width, units = hidden_weight.shape[1], _filled_up(hidden_weight.shape[1])
    of_inputs = np.column_stack([input_weight, input_bias + hidden_bias])
    by_unit = np.zeros((4, units, units + of_inputs.shape[1]), np.float32)
    by_unit[:, :width, :width] = hidden_weight.reshape(4, width, -1)
    by_unit[:, :width, units:] = of_inputs.reshape(4, width, -1)
    by_unit *= _GATE_FACTORS[:, None, None]
    pairs = np.empty(4 * units, np.float32)
    pair_products(by_unit[..., :units].copy().reshape(-1, units), pairs)
    by_unit[..., -1] -= pairs.reshape(4, units)
    return _with_columns(rearrange(by_unit, "gate (panel unit) input -> gate panel input unit", unit=COLUMNS), COLUMNS)


def _with_columns(values: ndarray, columns: int) -> ndarray:
    """An aligned copy of `values`, with zeros added to its last axis."""
    wider = torch.zeros(*values.shape[:-1], columns).numpy()
    wider[..., : values.shape[-1]] = values
    return wider


class _LSTMLayer(torch.autograd.Function):
    """One layer, which moves the arrays `hidden` and `cell` on."""

    @staticmethod
    def forward(context: Any, x: Tensor, hidden: ndarray, cell: ndarray, *weights: Tensor) -> Tensor:
        tape, y = _new_tape(len(x), *hidden.shape), torch.empty(len(x), *hidden.shape)
        _forward(as_array(x), 0, _pack_gates(*weights), _NO_HEAD, hidden, cell, tape, y.numpy())
        context.save_for_backward(x, *weights[:2], *map(torch.from_numpy, tape))
        return y

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, input_weight, hidden_weight, *tape = map(as_array, context.saved_tensors)
        features, width, units = x.shape[2], hidden_weight.shape[1], tape[0].shape[3]
        to_x = _with_columns(input_weight.reshape(4, width, -1), _filled_up(features))
        to_hidden = _with_columns(hidden_weight.reshape(4, width, -1), units + _CACHE_LINE)
        grad_x = torch.zeros(len(x) if context.needs_input_grad[0] else 0, x.shape[1], _filled_up(features))
        grad_weights = torch.zeros(4, units + features + 1, units)
        grad_y = as_array(grad_outputs[0])
        _backward(x, LSTMTape(*tape), to_x, to_hidden, grad_y, grad_x.numpy(), grad_weights.numpy())
        by_row = rearrange(grad_weights[..., :width], "gate input unit -> (gate unit) input")
        grads = by_row[:, units:-1], by_row[:, :width], by_row[:, -1], by_row[:, -1].clone()
        return grad_x[..., :features] if len(grad_x) else None, None, None, *grads


@ordered_kernel
def _forward(
    x: ndarray, top: int, weights: ndarray, head: ndarray, hidden: ndarray, cell: ndarray, tape: LSTMTape, y: ndarray
) -> None:
    """Some places go through all steps of one layer.

    Args:
        x, top: `(time, place, feature)`, and the first of its places that are computed.
        weights: From `_pack_gates`.
        head: `(output, unit + 1)`, the biases last. If it is empty, the outputs are the hidden states.
        hidden, cell: `(place, unit)`, for the places that are computed. They are moved on.
        tape: For as many places.
        y: `(time, place, output)`, for all places.
    """
    (places, width), length = hidden.shape, len(tape.cells)
    pairs = np.empty(places, np.float32)
    tape.hiddens[0], tape.cells[0] = 0, 0
    _copy(hidden, tape.hiddens[0], width)
    _copy(cell, tape.cells[0], width)
    for t in range(len(x)):
        gates, now, after = tape.gates[t % len(tape.gates)], t % length, (t + 1) % length
        pair_products(tape.hiddens[now], pairs)
        for gate in range(4):
            recurrent_product(x[t, top : top + places], tape.hiddens[now], pairs, weights[gate], gates[gate])
            _apply_sigmoid(gates[gate].ravel())
        _move_on(gates.ravel(), tape.cells[now].ravel(), tape.cells[after].ravel(), tape.hiddens[after].ravel())
        if len(head):
            _apply_head(head, tape.hiddens[after], y[t, top : top + places])
        else:
            _copy(tape.hiddens[after], y[t, top : top + places], width)
    _copy(tape.hiddens[len(x) % length], hidden, width)
    _copy(tape.cells[len(x) % length], cell, width)


@ordered_kernel
def _copy(source: ndarray, target: ndarray, columns: int) -> None:
    for row in range(len(source)):
        for column in range(np.uintp(columns)):
            target[row, column] = source[row, column]


@ordered_kernel
def _apply_sigmoid(gate: ndarray) -> None:
    for i in range(np.uintp(len(gate))):
        gate[i] = sigmoid_base_2(gate[i])


@numba.njit(inline="always")
def _tanh(x: np.float32) -> np.float32:
    return _TWO * sigmoid_base_2(_TANH_FACTOR * x) - _ONE


@ordered_kernel
def _move_on(gates: ndarray, old_cell: ndarray, cell: ndarray, hidden: ndarray) -> None:
    """cell = forget × old cell + input × candidate, and hidden = output × tanh(cell). All arrays are flat."""
    size = len(cell)
    input_gate, forget_gate, candidate, output_gate = gates, gates[size:], gates[2 * size :], gates[3 * size :]
    for i in range(np.uintp(size)):
        cell[i] = forget_gate[i] * old_cell[i] + input_gate[i] * (_TWO * candidate[i] - _ONE)
    for i in range(np.uintp(size)):
        hidden[i] = output_gate[i] * _tanh(cell[i])


@ordered_kernel
def _apply_head(head: ndarray, hidden: ndarray, y: ndarray) -> None:
    """The places are the inner loop, so that no addition waits for the one before."""
    width = np.uintp(head.shape[1] - 1)
    for output in range(len(head)):
        y[:, output] = head[output, width]
        for unit in range(width):
            weight = head[output, unit]
            for place in range(np.uintp(len(y))):
                y[place, output] += weight * hidden[place, unit]


@ordered_kernel
def _backward(
    x: ndarray,
    tape: LSTMTape,
    to_x: ndarray,
    to_hidden: ndarray,
    grad_y: ndarray,
    grad_x: ndarray,
    grad_weights: ndarray,
) -> None:
    """Add up the gradients of a layer's weights, and unless `grad_x` is empty of its inputs, from `grad_y`.

    Args:
        x, tape: What `_forward` was given, and what it left for all steps.
        to_x, to_hidden: The weights as torch has them, `(gate, unit, input)`.
        grad_y, grad_x: `(time, place, column)`.
        grad_weights: `(gate, input, unit)`, with the inputs in the order of `recurrent_product`.
    """
    steps, places, width = grad_y.shape
    units = tape.cells.shape[2]
    grad_gates = new_buffer(4 * places * units).reshape(4, places, units)
    grad_hidden, grad_cell = new_buffer(places * units), new_buffer(places * units)
    by_place, inputs = grad_hidden.reshape(places, units), np.ones((places, grad_weights.shape[1]), np.float32)
    for t in range(steps - 1, -1, -1):
        for place in range(places):
            for unit in range(np.uintp(width)):
                by_place[place, unit] += grad_y[t, place, unit]
            for feature in range(np.uintp(x.shape[2])):
                inputs[place, np.uintp(units) + feature] = x[t, place, feature]
        _copy(tape.hiddens[t], inputs, units)
        cells = tape.cells[t].ravel(), tape.cells[t + 1].ravel()
        _gate_gradients(tape.gates[t].ravel(), *cells, grad_hidden, grad_cell, grad_gates.ravel())
        grad_hidden[:] = 0
        for gate in range(4):
            add_product(inputs.T, grad_gates[gate], grad_weights[gate])
            add_product(grad_gates[gate, :, :width], to_hidden[gate], by_place)
            if len(grad_x):
                add_product(grad_gates[gate, :, :width], to_x[gate], grad_x[t])


@ordered_kernel
def _gate_gradients(
    gates: ndarray, old_cell: ndarray, cell: ndarray, grad_hidden: ndarray, grad_cell: ndarray, grad_gates: ndarray
) -> None:
    """`_move_on` backwards: fill in the gradients of the gates before their activation, and move `grad_cell` back.

    Only loops over few arrays vectorise.
    """
    size = len(cell)
    input_gate, forget_gate, candidate, output_gate = gates, gates[size:], gates[2 * size :], gates[3 * size :]
    grad_input, grad_forget = grad_gates, grad_gates[size:]
    grad_candidate, grad_output = grad_gates[2 * size :], grad_gates[3 * size :]
    for i in range(np.uintp(size)):
        gate, squashed = output_gate[i], _tanh(cell[i])
        grad_output[i] = grad_hidden[i] * squashed * gate * (_ONE - gate)
        total = grad_cell[i] + grad_hidden[i] * gate * (_ONE - squashed * squashed)
        grad_cell[i] = np.float32(0) if abs(total) < _LEAST_GRADIENT else total
    for i in range(np.uintp(size)):
        gate, value, grad = input_gate[i], _TWO * candidate[i] - _ONE, grad_cell[i]
        grad_input[i] = grad * value * gate * (_ONE - gate)
        grad_candidate[i] = grad * gate * (_ONE - value * value)
    for i in range(np.uintp(size)):
        gate, grad = forget_gate[i], grad_cell[i]
        grad_forget[i] = grad * old_cell[i] * gate * (_ONE - gate)
        grad_cell[i] = grad * gate
