"""What the CPU kernels are built from: buffers, packed weights, and a matrix product that stays in vector registers.

A matrix library would be called once for each layer and step, and would copy its operands each time. Here the places
lie along the vectors, so that a unit which is zero at all of them can be skipped.
"""

import math
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
from einops import rearrange
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from fluxnets.models.kernels.cpu.vectors import VECTOR_WIDTH, VectorCode
from fluxnets.runtime.jit import compiled

_TILE_VECTORS = 3
TILE_OUTPUTS, LANES = 4, _TILE_VECTORS * VECTOR_WIDTH
"""A tile has this many outputs, each at this many columns: twelve of the sixteen registers of AVX2."""
RELU: Any = np.float32(0)
LINEAR: Any = np.float32(-np.inf)
"""`RELU` and `LINEAR` are the least values that `dense` lets through."""
FAST_MATH = {"contract", "reassoc", "arcp", "nsz", "afn"}
kernel = compiled(fastmath=FAST_MATH, error_model="numpy")
# For kernels that train and call each other. numba optimises a callee again within each caller, and a process that has
# just compiled them runs another copy than one that loads them. With reordered sums, the two would give other weights.
ordered_kernel = compiled(fastmath={"contract"}, error_model="numpy")
_intrinsic: Any = intrinsic  # its functions are called without their first argument
_BUFFER = numba.float32[::1]
_PRODUCT = (numba.float32[:, :, ::1], numba.intp, _BUFFER, numba.intp, numba.intp[:, ::1], numba.intp)  # of `_sum_tile`
_FLAGS = 64  # that fit in an integer
TO_BASE_2 = -1 / math.log(2)
"""The sigmoid of x is `sigmoid_base_2(TO_BASE_2 * x)`. The factor belongs in the weights."""
_GREATEST_EXPONENT: Any = np.float32(30)  # a gate shut further would give numbers so small as to be slow
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # adding it leaves a whole number in the last bits, with float32's bias


def as_array(x: torch.Tensor) -> ndarray:
    """A tensor on the CPU as a contiguous array."""
    return x.detach().contiguous().numpy()


def pack(weight: torch.Tensor, bias: torch.Tensor) -> ndarray:
    """Layers as `dense` takes them, from `weight` `(..., output, input)` and `bias` `(..., output)`.

    Returns:
        `(..., tile, 1 + input, TILE_OUTPUTS)`, the bias first. Zeros fill up the last tile.
    """
    *layers, outputs, inputs = weight.shape
    rows = np.zeros((*layers, outputs + -outputs % TILE_OUTPUTS, 1 + inputs), np.float32)
    rows[..., :outputs, 0], rows[..., :outputs, 1:] = as_array(bias), as_array(weight)
    pattern = "... (tile output) input -> ... tile input output"
    return np.ascontiguousarray(rearrange(rows, pattern, output=TILE_OUTPUTS))


def pack_layer(layer: Any) -> ndarray:
    """`pack` for an `nn.Linear`."""
    return pack(layer.weight, layer.bias)


def stack_layers(layers: list[ndarray]) -> ndarray:
    """Packed layers of one shape as one array, so that no number of layers needs compiling anew."""
    return np.stack(layers) if layers else np.empty((0, 0, 0, TILE_OUTPUTS), np.float32)


@compiled
def new_buffer(size: int) -> ndarray:
    """`size` zeros that start on a cache line, so that no vector straddles two."""
    spare = np.zeros(size + 16, np.float32)
    return spare[-(spare.ctypes.data // 4) % 16 :][:size]


@kernel
def load(values: ndarray, buffer: ndarray, start: int, stride: int) -> None:
    """Copy `values` `(column, unit)` into the rows of `buffer` that begin at `start` and lie `stride` apart."""
    for unit in range(np.uintp(values.shape[1])):
        row = np.uintp(start) + unit * np.uintp(stride)
        for column in range(np.uintp(values.shape[0])):
            buffer[row + column] = values[column, unit]


@kernel
def unload(buffer: ndarray, start: int, stride: int, values: ndarray) -> None:
    """The reverse of `load`."""
    for unit in range(np.uintp(values.shape[1])):
        row = np.uintp(start) + unit * np.uintp(stride)
        for column in range(np.uintp(values.shape[0])):
            values[column, unit] = buffer[row + column]


@compiled
def list_inputs(count: int, stride: int) -> ndarray:
    """For `dense`, `count` inputs whose rows lie `stride` apart: where each row begins, and where its weights do."""
    return np.column_stack((np.arange(count) * stride, (1 + np.arange(count)) * TILE_OUTPUTS))


@numba.njit(inline="always")
def list_nonzero(x: ndarray, start: int, first_input: int, count: int, inputs: ndarray, listed: int) -> int:
    """List only the inputs that are not all zero. Neighbouring cells' weather shuts much the same ReLUs.

    Args:
        x, start, count: A buffer, where its rows of `LANES` begin, and how many they are.
        first_input: The number, among the layer's inputs, of the first row.
        inputs, listed: As from `list_inputs`, and how many of its entries are to be kept.

    Returns:
        How many entries `inputs` now has.
    """
    for top in range(0, count, _FLAGS):
        # All are tested before any is listed, or each test would wait to learn where the last entry went.
        flags, rows = 0, range(top, min(top + _FLAGS, count))
        for row in rows:
            flags |= _is_nonzero(x, start + row * LANES) << (row - top)
        for row in rows:
            inputs[np.uintp(listed), 0] = start + row * LANES
            inputs[np.uintp(listed), 1] = (1 + first_input + row) * TILE_OUTPUTS
            listed += flags & 1
            flags >>= 1
    return listed


@numba.njit(inline="always")
def dense(
    layer: ndarray, x: ndarray, start: int, inputs: ndarray, count: int, y: ndarray, to: int, stride: int, floor: float
) -> None:
    """One layer at `LANES` columns. Nothing checks bounds.

    Args:
        layer: As from `pack`.
        x, start: The buffer of inputs, and where they begin.
        inputs, count: As from `list_inputs`, and how many of its entries take part.
        y, to, stride: The buffer of outputs, where they begin, and how far apart its rows lie. It needs rows for whole
            tiles.
        floor: `RELU` or `LINEAR`.
    """
    for tile in range(len(layer)):
        weights = tile * layer.shape[1] * TILE_OUTPUTS
        _tile(layer, weights, x, start, inputs, count, y, to + tile * TILE_OUTPUTS * stride, stride, floor)


@numba.njit(inline="always")
def sparse_dense(layer: ndarray, x: ndarray, inputs: ndarray, y: ndarray, to: int, floor: float) -> None:
    """`dense` on the rows of `LANES` at the start of `x`, skipping those that are zero. `inputs` is scratch space."""
    count = list_nonzero(x, 0, 0, layer.shape[1] - 1, inputs, 0)
    dense(layer, x, 0, inputs, count, y, to, LANES, floor)


@numba.njit(inline="always")
def modulated_dense(
    layer: ndarray, x: ndarray, inputs: ndarray, modulation: ndarray, scales: int, shifts: int, y: ndarray
) -> None:
    """`relu(layer(x) * scale + shift)`, on rows of `LANES` at the start of `x` and of `y`.

    `inputs` lists all inputs. The buffer `modulation` has rows for whole tiles, from `scales` and from `shifts` on.
    """
    for tile in range(len(layer)):
        weights, to, count = tile * layer.shape[1] * TILE_OUTPUTS, tile * TILE_OUTPUTS * LANES, layer.shape[1] - 1
        _modulated_tile(layer, weights, x, 0, inputs, count, y, to, modulation, scales + to, shifts + to)


@numba.njit(fastmath={"contract"}, error_model="numpy")  # other liberties would undo the rounding
def sigmoid_base_2(x: np.float32) -> np.float32:
    """1 / (1 + 2^x), within 2e-7. That is the sigmoid of `x / TO_BASE_2`. A loop that calls it still vectorises."""
    x = min(max(x, -_GREATEST_EXPONENT), _GREATEST_EXPONENT)
    whole_in_last_bits = np.float32(x + _ROUNDER)
    rest = x - (whole_in_last_bits - _ROUNDER)
    power_of_whole = np.int32(whole_in_last_bits.view(np.int32) << 23).view(np.float32)
    even, odd = np.float32(25.039107) + rest * rest, np.float32(8.677839)
    above, below = even + odd * rest, even - odd * rest  # a minimax fit of 2^rest, as a fraction
    return below / (below + power_of_whole * above)


@_intrinsic
def copy_lanes(_: Any, x: Any, start: Any, y: Any, to: Any) -> Any:
    """Copy the row of `LANES` at `start` in the buffer `x` to `to` in the buffer `y`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, start, y, to = with_addresses(context, builder, signature, arguments)
        code = VectorCode(builder)
        code.store(code.load(builder.gep(x, [start]), _TILE_VECTORS), builder.gep(y, [to]))

    return numba.void(_BUFFER, numba.intp, _BUFFER, numba.intp), build


@_intrinsic
def _is_nonzero(_: Any, x: Any, start: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, start = with_addresses(context, builder, signature, arguments)
        code = VectorCode(builder)
        return code.any_nonzero(code.load(builder.gep(x, [start]), _TILE_VECTORS))

    return numba.boolean(_BUFFER, numba.intp), build


@_intrinsic
def _tile(_, layer, first, x, start, inputs, count, y, to, stride, floor):  # type: ignore[no-untyped-def]
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *product, y, to, stride, floor = with_addresses(context, builder, signature, arguments)
        code = VectorCode(builder)
        for output, totals in enumerate(_sum_tile(code, *product)):
            row = builder.add(to, builder.mul(stride, stride.type(output)))
            code.store([code.at_least(total, floor) for total in totals], builder.gep(y, [row]))

    return numba.void(*_PRODUCT, _BUFFER, numba.intp, numba.intp, numba.float32), build


@_intrinsic
def _modulated_tile(_, layer, first, x, start, inputs, count, y, to, modulation, scales, shifts):  # type: ignore[no-untyped-def]
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *product, y, to, modulation, scales, shifts = with_addresses(context, builder, signature, arguments)
        code = VectorCode(builder)
        for output, totals in enumerate(_sum_tile(code, *product)):
            row = [to.type(output * LANES)]
            scale, shift = (
                code.load(builder.gep(builder.gep(modulation, [at]), row), _TILE_VECTORS) for at in (scales, shifts)
            )
            values = [code.at_least(value, ir.FloatType()(0)) for value in map(code.multiply_add, totals, scale, shift)]
            code.store(values, builder.gep(builder.gep(y, [to]), row))

    return numba.void(*_PRODUCT, _BUFFER, numba.intp, _BUFFER, numba.intp, numba.intp), build


def with_addresses(context: Any, builder: Any, signature: Any, arguments: Any) -> list:
    """The arguments, with each array as the address of its data."""
    return [
        context.make_array(kind)(context, builder, value).data if isinstance(kind, numba.types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _sum_tile(code: VectorCode, layer: Any, first: Any, x: Any, start: Any, inputs: Any, count: Any) -> list[list]:
    """Emit one tile of `dense`: the biases, plus each input times its weights. Gives a row for each output."""
    builder, index = code.builder, first.type
    layer, x = builder.gep(layer, [first]), builder.gep(x, [start])

    def for_each_output(weights: Any) -> Iterator:
        return (code.broadcast(builder.load(builder.gep(weights, [index(n)]))) for n in range(TILE_OUTPUTS))

    sums = code.new_sums([[bias] * _TILE_VECTORS for bias in for_each_output(layer)])
    with cgutils.for_range(builder, count) as loop:
        entry = builder.gep(inputs, [builder.mul(loop.index, index(2))])
        row, weights = builder.load(entry), builder.load(builder.gep(entry, [index(1)]))
        columns = code.load(builder.gep(x, [row]), _TILE_VECTORS)
        for totals, weight in zip(sums, for_each_output(builder.gep(layer, [weights])), strict=True):
            code.add_products(totals, [weight] * _TILE_VECTORS, columns)
    return [list(map(builder.load, totals)) for totals in sums]
