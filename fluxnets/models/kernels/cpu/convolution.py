"""The kernel for predicting with a TCN. With gradients or dropout, torch itself does the work.

Four outputs of a convolution with four taps would take 16 matrix products. By the method of Toom and Cook they take 7:
the taps and the outputs are seen as polynomials, which are multiplied point by point (Lavin and Gray 2016). A longer
convolution is cut into pieces of four taps.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from einops import rearrange
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray
from numpy.polynomial.polynomial import polyfromroots
from torch import Tensor

from fluxnets.models.kernels.cpu import matmul
from fluxnets.models.kernels.cpu.feedforward import PackedLayers, is_predicting
from fluxnets.models.kernels.cpu.matmul import LANES, LINEAR, TILE_OUTPUTS, as_array, kernel, load, unload
from fluxnets.models.kernels.cpu.vectors import VECTOR_WIDTH, VectorCode
from fluxnets.models.neural.modules import TCNModule

_TAPS = _OUTPUTS = 4
_POINTS = _TAPS + _OUTPUTS - 1
_FINITE_POINTS = np.array([1, -1, 2, -2, 0.5, -0.5])  # the last point is infinity
_OTHER_POINTS = [np.delete(_FINITE_POINTS, number) for number in range(_POINTS - 1)]
_POWERS = np.vstack([np.vander(_FINITE_POINTS, _TAPS, increasing=True), [0, 0, 0, 1]])  # (point, power)
_DIVISORS = [*np.prod(_FINITE_POINTS[:, None] - _OTHER_POINTS, axis=1), 1]
_FROM_TAPS = _POWERS / np.array(_DIVISORS)[:, None]
_FROM_INPUTS = np.array([*([*polyfromroots(others), 0] for others in _OTHER_POINTS), polyfromroots(_FINITE_POINTS)])
# The sum and the difference of each two opposite points. Going by way of these halves the work.
_PAIRING = np.kron(np.eye(4), [[1, 1], [1, -1]])[:_POINTS, :_POINTS]
_TO_POINTS = (np.linalg.solve(_PAIRING, _FROM_INPUTS), _PAIRING)
_TO_OUTPUTS = (_PAIRING, np.linalg.solve(_PAIRING, _POWERS).T)
_intrinsic: Any = intrinsic  # its functions are called without their first argument


class TCNHistories(NamedTuple):
    """The kernel's state: `(group of places, value)`, each convolution's latest inputs as far back as it reaches."""

    values: ndarray


def run_tcn(module: TCNModule, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
    """As `TCNModule.forward`. With enough places to fill half of the lanes, the state is `TCNHistories`."""
    if not is_predicting(module) or x.shape[1] < LANES / 2:
        return module(x, state)
    middle = _pack_convolutions(module.core)
    layers = PackedLayers(matmul.pack_layer(module.encoder), middle, matmul.pack_layer(module.head))
    dilations, reaches = np.array([(layer.dilation[0], layer.reach) for layer in module.core]).T.copy()
    shape = (math.ceil(x.shape[1] / LANES), reaches.sum() * len(layers.first) * TILE_OUTPUTS * LANES)
    before, after = state.values if state else np.zeros(shape, np.float32), np.empty(shape, np.float32)
    y = torch.empty(*x.shape[:2], module.head.out_features)
    _tcn(as_array(x), layers, dilations, reaches, before, after, y.numpy())
    return y, TCNHistories(after)


def _pack_convolutions(layers: Any) -> ndarray:
    """`(layer, point, ...)`, each as from `matmul.pack`. The inputs are the channels of each piece in turn."""
    taps = np.stack([as_array(layer.weight)[..., 0] for layer in layers])  # (layer, output, input, tap)
    taps = np.pad(taps, [(0, 0), (0, 0), (0, 0), (-taps.shape[3] % _TAPS, 0)])
    by_tap = rearrange(taps, "layer output input (piece tap) -> layer tap (output piece input)", tap=_TAPS)
    weights = torch.from_numpy(_FROM_TAPS @ by_tap).unflatten(2, (taps.shape[1], -1))
    biases = torch.zeros(weights.shape[:3])
    biases[:, 0] = torch.stack([layer.bias for layer in layers])  # every output takes the first point once
    return matmul.pack(weights, biases)


@kernel
def _tcn(
    x: ndarray, layers: PackedLayers, dilations: ndarray, reaches: ndarray, before: ndarray, after: ndarray, y: ndarray
) -> None:
    """`LANES` places at a time go through all layers, from the histories `before` to those `after`.

    A series has a slot `(channel, lane)` for each step. Those of `x` are preceded by room for a history.
    """
    steps, _, features = x.shape
    slot, first = len(layers.first) * TILE_OUTPUTS * LANES, reaches.max()
    outer, inner = matmul.new_buffer((first + steps) * slot), matmul.new_buffer((first + steps) * slot)
    spare = matmul.new_buffer(max(features, len(layers.head) * TILE_OUTPUTS) * LANES)
    width, start, stop = layers.head.shape[1] - 1, first * slot, (first + steps) * slot
    inputs = matmul.list_inputs(max(features, width), LANES)
    for group in range(len(before)):
        left, kept = group * LANES, 0
        for t in range(steps):
            load(x[t, left : left + LANES], spare, 0, LANES)
            matmul.dense(layers.first, spare, 0, inputs, features, outer, start + t * slot, LANES, LINEAR)
        for layer in range(len(layers.middle)):
            ends_block, history = layer % 2 == 1, reaches[layer] * slot
            source, target = (inner, outer) if ends_block else (outer, inner)
            _copy(before[group, kept : kept + history], source[start - history :])
            _copy(source[stop - history :], after[group, kept:])
            kept += history
            weights = layers.middle[layer]
            _convolve(weights, width, dilations[layer], source[start - history :], target[start:], ends_block)
        for t in range(steps):
            matmul.dense(layers.head, outer, start + t * slot, inputs, width, spare, 0, LANES, LINEAR)
            unload(spare, 0, LANES, y[t, left : left + LANES])


@kernel
def _copy(source: ndarray, target: ndarray) -> None:
    for i in range(np.uintp(len(source))):
        target[i] = source[i]


@kernel
def _convolve(weights: ndarray, width: int, dilation: int, x: ndarray, y: ndarray, ends_block: bool) -> None:
    """One convolution with its ReLU, from the series `x`, which begins with its history, to the series `y`.

    If it `ends_block`, `y` holds the block's inputs, and becomes the ReLU of its sum with them.
    """
    slot, pieces = weights.shape[1] * TILE_OUTPUTS * LANES, (weights.shape[2] - 1) // width
    steps, known = len(y) // slot, len(x) // slot
    # After a spare slot, each piece has what `_to_points` gives. To stay in the cache, each point's product overwrites
    # the slot before the first piece's factor.
    points = matmul.new_buffer((1 + pieces * (_POINTS + 1)) * slot)
    inputs, starts = matmul.list_inputs(pieces * width, LANES), np.empty(_POINTS, np.intp)
    for t in range(steps):
        if t // dilation % _OUTPUTS:
            continue  # it was computed along with an earlier step
        oldest, count = known - steps + t - (pieces * _TAPS - 1) * dilation, 0
        for piece in range(pieces):
            for number in range(_POINTS):  # steps outside `x` count for no output, so any other may stand in
                starts[number] = min(max(oldest + (piece * _TAPS + number) * dilation, 0), known - 1) * slot
            to = (1 + piece * (_POINTS + 1)) * slot
            _to_points(x, starts, points, to, slot)
            count = matmul.list_nonzero(points, to + _POINTS * slot, piece * width, width, inputs, count)
        for point in range(_POINTS):
            from_listed = (point - _POINTS) * slot
            matmul.dense(weights[point], points, from_listed, inputs, count, points, point * slot, LANES, LINEAR)
        wanted = min(_OUTPUTS, (steps - 1 - t) // dilation + 1)
        _to_outputs(points, slot, y, t * slot, dilation * slot, wanted, ends_block)


@_intrinsic
def _to_points(_, x, starts, points, to, slot):  # type: ignore[no-untyped-def]
    """From the slots of `x` at `starts` to a slot for each point, from `to` on, and one that is zero where all are."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, starts, points, to, slot = matmul.with_addresses(context, builder, signature, arguments)
        code = VectorCode(builder)
        sources = [builder.gep(x, [builder.load(start)]) for start in code.spaced(starts, slot.type(1), _POINTS)]
        targets = code.spaced(builder.gep(points, [to]), slot, _POINTS + 1)
        with code.loop(slot, VECTOR_WIDTH) as i:
            vectors = _load_each(code, sources, i)
            values = [*_transform(code, _TO_POINTS, vectors), code.merge_bits(vectors)]
            for target, value in zip(targets, values, strict=True):
                code.store([value], builder.gep(target, [i]))

    return numba.void(x, starts, points, numba.intp, numba.intp), build


@_intrinsic
def _to_outputs(_, points, slot, y, to, stride, wanted, ends_block):  # type: ignore[no-untyped-def]
    """From a slot for each point to the first `wanted` outputs, `stride` apart from `to` on, as `_convolve` says."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        points, slot, y, to, stride, wanted, ends_block = matmul.with_addresses(context, builder, signature, arguments)
        code, zero = VectorCode(builder), ir.FloatType()(0)
        sources, targets = code.spaced(points, slot, _POINTS), code.spaced(builder.gep(y, [to]), stride, _OUTPUTS)
        with code.loop(slot, VECTOR_WIDTH) as i:
            for number, value in enumerate(_transform(code, _TO_OUTPUTS, _load_each(code, sources, i))):
                with builder.if_then(builder.icmp_signed("<", wanted.type(number), wanted), likely=True):
                    address = builder.gep(targets[number], [i])
                    output = cgutils.alloca_once(builder, value.type)
                    builder.store(code.at_least(value, zero), output)
                    with builder.if_then(ends_block):
                        total = builder.fadd(builder.load(output), *code.load(address, 1))
                        builder.store(code.at_least(total, zero), output)
                    code.store([builder.load(output)], address)

    return numba.void(points, numba.intp, y, numba.intp, numba.intp, numba.intp, numba.boolean), build


def _load_each(code: VectorCode, sources: list, i: Any) -> list:
    return [code.load(code.builder.gep(source, [i]), 1)[0] for source in sources]


def _transform(code: VectorCode, matrices: Sequence[ndarray], vectors: list) -> list:
    """Emit each of the constant `matrices` in turn, applied to `vectors`."""
    for matrix in matrices:
        vectors = [code.weighted_sum(row.tolist(), vectors) for row in matrix]
    return vectors
