"""Matrix products for the LSTM, with a row for each place and the units along the vectors.

Unlike those of `matmul`, they take torch's own layout and are as fast for four places as for many, but skip no zeros.
All are float32. Nothing checks bounds. The columns of a result must be a multiple of `COLUMNS`, and no matrix may be
empty.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from fluxnets.models.kernels.cpu.matmul import ordered_kernel
from fluxnets.models.kernels.cpu.vectors import HAS_SPARE_ADDERS, VECTOR_WIDTH, VectorCode

_TILE_ROWS, _TILE_VECTORS = 4, 2
COLUMNS = _TILE_VECTORS * VECTOR_WIDTH
_intrinsic: Any = intrinsic  # its functions are called without their first argument


@ordered_kernel
def add_product(left: ndarray, right: ndarray, total: ndarray) -> None:
    """`total += left @ right`. `left` may be transposed or sliced, and `right` may have columns to spare."""
    _add_product(left, right, total)


@ordered_kernel
def pair_products(rows: ndarray, products: ndarray) -> None:
    """What `recurrent_product` must take off again for each of `rows`, as `products` `(row,)`.

    With spare adders it does half of its work by Winograd's (1968) identity, which trades a product for two sums:
    h0 w0 + h1 w1 = (h0 + w1) (h1 + w0) - h0 h1 - w0 w1. It does so for the first two of every four units. That is as
    exact as the plain sum while h and w are of like size, as a hidden state and its weights are.
    """
    for row in range(len(rows)):
        total = numba.float32(0)
        for four in range(numba.uintp(rows.shape[1] // 4 if HAS_SPARE_ADDERS else 0)):
            first = numba.uintp(4) * four
            total += rows[row, first] * rows[row, first + numba.uintp(1)]
        products[row] = total


@ordered_kernel
def recurrent_product(x: ndarray, hidden: ndarray, hidden_pairs: ndarray, weights: ndarray, y: ndarray) -> None:
    """`y = [hidden, x, 1] @ weights`.

    Args:
        x: `(place, feature)`.
        hidden, hidden_pairs: `(place, unit)`, and its `pair_products`.
        weights: `(unit + feature + 1, column)`, cut into panels of `COLUMNS`, as `(panel, row, column)`. The biases in
            the last row are less the `pair_products` of each column's weights for `hidden`.
        y: `(place, column)`.
    """
    _recurrent_product(x, hidden, hidden_pairs, weights, y)


@_intrinsic
def _add_product(_: Any, left: Any, right: Any, total: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = VectorCode(builder)
        left, right, total = _Matrix.of_arguments(context, code, signature, arguments)
        with _each_tile(code, total) as (rows, column):
            sums = code.new_sums(total.vectors(row, column) for row in rows)
            with code.loop(left.shape[1]) as inner:
                _add_term(code, sums, left.down(rows, inner), right.vectors(inner, column))
            total.store(sums, rows, column)

    return numba.void(left, right, total), build


@_intrinsic
def _recurrent_product(_: Any, x: Any, hidden: Any, hidden_pairs: Any, weights: Any, y: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = VectorCode(builder)
        x, hidden, hidden_pairs, weights, y = _Matrix.of_arguments(context, code, signature, arguments)
        width, features, index = hidden.shape[1], x.shape[1], x.shape[1].type
        with _each_tile(code, y) as (rows, column):
            panel = partial(weights.vectors_of_panel, column)
            biases = panel(builder.add(width, features))
            sums = code.new_sums([builder.fsub(bias, pairs) for bias in biases] for pairs in hidden_pairs.down(rows))
            with code.loop(features) as feature:
                _add_term(code, sums, x.down(rows, feature), panel(builder.add(width, feature)))
            with code.loop(width, 4) as first:
                units = [builder.add(first, index(number)) for number in range(4)]
                terms = ((hidden.down(rows, unit), panel(unit)) for unit in units)
                if HAS_SPARE_ADDERS:
                    _add_two_terms(code, sums, *next(terms), *next(terms))
                for term in terms:
                    _add_term(code, sums, *term)
            y.store(sums, rows, column)

    return numba.void(x, hidden, hidden_pairs, weights, y), build


class _Matrix:
    """An array among the arguments of an intrinsic. Its methods emit code."""

    def __init__(self, context: Any, code: VectorCode, kind: Any, value: Any) -> None:
        self.context, self.code, self.kind = context, code, kind
        self.array = context.make_array(kind)(context, code.builder, value)
        self.shape = cgutils.unpack_tuple(code.builder, self.array.shape)

    @classmethod
    def of_arguments(cls, context: Any, code: VectorCode, signature: Any, arguments: Any) -> list["_Matrix"]:
        return [cls(context, code, kind, value) for kind, value in zip(signature.args, arguments, strict=True)]

    def down(self, rows: list, *column: Any) -> Iterator:
        """The number in each of `rows`, broadcast."""
        return (self.code.broadcast(self.code.builder.load(self._address(row, *column))) for row in rows)

    def vectors(self, row: Any, column: Any) -> list:
        """The `COLUMNS` numbers of a `row` from `column` on."""
        return self.code.load(self._address(row, column), _TILE_VECTORS)

    def vectors_of_panel(self, column: Any, row: Any) -> list:
        """`vectors`, for a matrix that is cut into panels."""
        builder = self.code.builder
        panel = builder.gep(self.array.data, [builder.mul(column, self.shape[1])])
        return self.code.load(builder.gep(panel, [builder.mul(row, row.type(COLUMNS))]), _TILE_VECTORS)

    def store(self, sums: list[list], rows: list, column: Any) -> None:
        for row, totals in zip(rows, sums, strict=True):
            self.code.store(list(map(self.code.builder.load, totals)), self._address(row, column))

    def _address(self, *indices: Any) -> Any:
        return cgutils.get_item_pointer(self.context, self.code.builder, self.kind, self.array, indices)


@contextmanager
def _each_tile(code: VectorCode, result: _Matrix) -> Iterator[tuple[list, Any]]:
    """Emit loops over the tiles of `result`, giving their rows and first column. The last row fills up its tile."""
    builder, (height, width) = code.builder, result.shape
    index = height.type
    last = builder.sub(height, index(1))
    with cgutils.for_range_slice(builder, index(0), height, index(_TILE_ROWS)) as (top, _):
        rows = [builder.add(top, index(number)) for number in range(_TILE_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        with code.loop(width, COLUMNS) as column:
            yield rows, column


def _add_term(code: VectorCode, sums: list[list], of_rows: Iterator, of_columns: list) -> None:
    for totals, number in zip(sums, of_rows, strict=True):
        code.add_products(totals, [number] * _TILE_VECTORS, of_columns)


def _add_two_terms(code: VectorCode, sums: list[list], h0: Iterator, w0: list, h1: Iterator, w1: list) -> None:
    """Two terms in one product, as `pair_products` explains."""
    add = code.builder.fadd
    for totals, first, second in zip(sums, h0, h1, strict=True):
        for total, of_first, of_second in zip(totals, w0, w1, strict=True):
            code.add_product_in_place(total, add(first, of_second), add(second, of_first))
