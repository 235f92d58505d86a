"""Kernels for predicting with dense layers and convolutions. With gradients or dropout, torch itself does the work."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from numpy import ndarray
from torch import Tensor, nn

from fluxnets.models.kernels.cpu import matmul
from fluxnets.models.kernels.cpu.matmul import LANES, LINEAR, RELU, TILE_OUTPUTS, as_array, kernel, load, unload
from fluxnets.models.neural.modules import FCNModule, TCNModule
from fluxnets.models.neural.multiscale.module import MultiscaleModule

_ZERO: Any = np.float32(0)
_DAY_COLUMNS = 192  # whole days of a few places; a few layers of them fit in the first-level cache
_DAY_STRIDE = _DAY_COLUMNS + 16  # an odd number of cache lines, so that rows do not evict each other


class PackedLayers(NamedTuple):
    """A network's first layer, what comes between, and its head, each as from `matmul.pack`."""

    first: ndarray
    middle: ndarray
    head: ndarray


class TCNRings(NamedTuple):
    """The TCN kernel's state: how many `steps` have passed, and `(group of places, value)` rings of latest inputs."""

    steps: int
    rings: ndarray


def is_predicting(module: nn.Module) -> bool:
    """Whether a call of `module` needs neither gradients nor dropout."""
    return not module.training and not torch.is_grad_enabled()


def run_fcn(module: FCNModule, x: Tensor, state: None = None) -> tuple[Tensor, None]:
    """As `FCNModule.forward`."""
    if not is_predicting(module):
        return module(x, state)
    first, *middle = map(matmul.pack_layer, module.hidden)
    layers = PackedLayers(first, matmul.stack_layers(middle), matmul.pack_layer(module.head))
    rows = rearrange(x, "time place feature -> (time place) feature")
    y = torch.empty(len(rows), module.head.out_features)
    _fcn(as_array(rows), layers, y.numpy())
    return rearrange(y, "(time place) output -> time place output", time=len(x)), None


@kernel
def _fcn(x: ndarray, layers: PackedLayers, y: ndarray) -> None:
    rows = max(x.shape[1], len(layers.first) * TILE_OUTPUTS, len(layers.head) * TILE_OUTPUTS)
    hidden, spare = matmul.new_buffer(rows * LANES), matmul.new_buffer(rows * LANES)
    inputs = matmul.list_inputs(rows, LANES)
    for top in range(0, len(x), LANES):
        load(x[top : top + LANES], spare, 0, LANES)
        matmul.sparse_dense(layers.first, spare, inputs, hidden, 0, RELU)
        for layer in range(len(layers.middle)):
            matmul.sparse_dense(layers.middle[layer], hidden, inputs, spare, 0, RELU)
            hidden, spare = spare, hidden
        matmul.sparse_dense(layers.head, hidden, inputs, spare, 0, LINEAR)
        unload(spare, 0, LANES, y[top : top + LANES])


def run_tcn(module: TCNModule, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
    """As `TCNModule.forward`. With enough places to fill half of the lanes, the state is `TCNRings`."""
    if not is_predicting(module) or x.shape[1] < LANES / 2:
        return module(x, state)
    pattern = "output input tap 1 -> output (tap input)"
    middle = matmul.stack_layers([matmul.pack(rearrange(layer.weight, pattern), layer.bias) for layer in module.core])
    layers = PackedLayers(matmul.pack_layer(module.encoder), middle, matmul.pack_layer(module.head))
    dilations = np.array([layer.dilation[0] for layer in module.core])
    starts = np.cumsum([0, *(layer.reach + 1 for layer in module.core)])
    if state is None:
        values = starts[-1] * len(layers.first) * TILE_OUTPUTS * LANES
        state = TCNRings(0, torch.zeros(math.ceil(x.shape[1] / LANES), values).numpy())
    rings = torch.from_numpy(state.rings).clone().numpy()  # unlike numpy, torch aligns it with a cache line
    y = torch.empty(*x.shape[:2], module.head.out_features)
    _tcn(as_array(x), layers, dilations, starts, state.steps, rings, y.numpy())
    return y, TCNRings(state.steps + len(x), rings)


@kernel
def _tcn(
    x: ndarray, layers: PackedLayers, dilations: ndarray, starts: ndarray, passed: int, rings: ndarray, y: ndarray
) -> None:
    """`LANES` places at a time go through all steps, of which `passed` came before `x`.

    Each convolution has a ring with a slot for each step that it reaches. Its first slot has the number in `starts`.
    """
    steps, _, features = x.shape
    width, slot_size = layers.head.shape[1] - 1, len(layers.first) * TILE_OUTPUTS * LANES
    taps, slots = (layers.middle.shape[2] - 1) // width, np.diff(starts)
    last = matmul.new_buffer(slot_size)
    spare = matmul.new_buffer(max(features, len(layers.head) * TILE_OUTPUTS) * LANES)
    inputs = matmul.list_inputs(max(features, taps * width), LANES)
    for group in range(len(rings)):
        ring, left = rings[group], group * LANES
        for t in range(steps):
            load(x[t, left : left + LANES], spare, 0, LANES)
            skip = (passed + t) % slots[0] * slot_size
            matmul.sparse_dense(layers.first, spare, inputs, ring, skip, LINEAR)
            for layer in range(len(layers.middle)):
                count, slot = 0, (passed + t + 1) % slots[layer]  # the oldest
                for tap in range(taps):
                    start = (starts[layer] + slot) * slot_size
                    count = matmul.list_nonzero(ring, start, tap * width, width, inputs, count)
                    slot += dilations[layer]
                    if slot >= slots[layer]:
                        slot -= slots[layer]
                is_last = layer == len(layers.middle) - 1
                to = 0 if is_last else (starts[layer + 1] + (passed + t) % slots[layer + 1]) * slot_size
                out = last if is_last else ring
                matmul.dense(layers.middle[layer], ring, 0, inputs, count, out, to, LANES, RELU)
                if layer % 2 == 1:
                    _add_skip(ring[skip : skip + slot_size], out[to : to + slot_size])
                    skip = to
            matmul.sparse_dense(layers.head, last, inputs, spare, 0, LINEAR)
            unload(spare, 0, LANES, y[t, left : left + LANES])


@kernel
def _add_skip(skip: ndarray, total: ndarray) -> None:
    """The end of a residual block: `total` becomes the ReLU of its sum with `skip`."""
    for i in range(np.uintp(len(total))):
        total[i] = _ZERO if total[i] + skip[i] < 0 else total[i] + skip[i]


def run_multiscale(module: MultiscaleModule, x: Tensor, yesterday: Tensor) -> Tensor:
    """As `MultiscaleModule.forward`. To predict, `x` must be `(day, step, place, feature)`."""
    if not is_predicting(module):
        return module(x, yesterday)
    first = matmul.pack_layer(module.first)
    y = run_modulated(module, first, x, module.hourly_columns, module.modulation(yesterday)[:, 0])
    return module.apply_energy(y, x)


def run_modulated(module: Any, first: ndarray, x: Tensor, columns: Sequence[int], modulation: Tensor) -> Tensor:
    """An hourly network: `head(relu(second(relu(first(x[..., columns]) * (1 + scale) + shift))))`.

    Args:
        module: It has the layers `second` and `head`.
        first: The first layer, packed.
        x, columns: `(day, step, place, feature)`, and the features that the first layer takes.
        modulation: `(day, place, scales then shifts)`.

    Returns:
        `(day, step, place, output)`.
    """
    layers = PackedLayers(first, matmul.pack_layer(module.second), matmul.pack_layer(module.head))
    y = torch.empty(*x.shape[:3], module.head.out_features)
    _modulated(as_array(x), np.array(columns, np.uintp), as_array(modulation), layers, y.numpy())
    return y


@kernel
def _modulated(x: ndarray, columns: ndarray, modulation: ndarray, layers: PackedLayers, y: ndarray) -> None:
    """The steps of one day at a few places lie side by side."""
    days, steps, places, _ = x.shape
    width, places_at_once = modulation.shape[2] // 2, _DAY_COLUMNS // steps
    rows = max(len(columns), len(layers.first) * TILE_OUTPUTS, len(layers.head) * TILE_OUTPUTS)
    spare, hidden = matmul.new_buffer(rows * _DAY_STRIDE), matmul.new_buffer(rows * _DAY_STRIDE)
    inputs = matmul.list_inputs(rows, _DAY_STRIDE)
    for day in range(days):
        for left in range(0, places, places_at_once):
            count = min(places_at_once, places - left)
            for row in range(len(columns)):
                column = columns[row]
                for i in range(count):
                    place, start = np.uintp(left + i), np.uintp(row * _DAY_STRIDE + i * steps)
                    for t in range(np.uintp(steps)):
                        spare[start + t] = x[day, t, place, column]
            _dense_days(layers.first, spare, inputs, hidden, count * steps, LINEAR)
            for unit in range(width):
                for i in range(count):
                    scale = np.float32(1) + modulation[day, left + i, unit]
                    shift, start = modulation[day, left + i, width + unit], np.uintp(unit * _DAY_STRIDE + i * steps)
                    for t in range(np.uintp(steps)):
                        hidden[start + t] = max(hidden[start + t] * scale + shift, _ZERO)
            _dense_days(layers.middle, hidden, inputs, spare, count * steps, RELU)
            _dense_days(layers.head, spare, inputs, hidden, count * steps, LINEAR)
            for i in range(count):
                unload(hidden, i * steps, _DAY_STRIDE, y[day, :, left + i])


@kernel
def _dense_days(layer: ndarray, x: ndarray, inputs: ndarray, y: ndarray, columns: int, floor: float) -> None:
    """`matmul.dense` on the first `columns` of rows that lie `_DAY_STRIDE` apart."""
    for column in range(0, columns, LANES):
        matmul.dense(layer, x, column, inputs, layer.shape[1] - 1, y, column, _DAY_STRIDE, floor)
