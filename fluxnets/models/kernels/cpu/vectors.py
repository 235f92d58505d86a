"""This processor's vectors, and LLVM's portable operations on them.

numba's own vectoriser does not keep a tile of sums in registers, so the matrix products are spelt out in these.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils


def _compiles_for(feature: str) -> bool:
    """Whether numba uses this feature of a processor. Its cache is keyed by the same features, which a user may set."""
    chosen = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
    return llvmlite.binding.get_host_cpu_features().get(feature, False) if chosen is None else f"+{feature}" in chosen


VECTOR_WIDTH = 16 if _compiles_for("avx512f") else 8
_PROCESSOR = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()  # type: ignore[attr-defined]
HAS_SPARE_ADDERS = _PROCESSOR == "znver3" and _compiles_for("fma") and VECTOR_WIDTH == 8
"""Whether it pays to trade products for sums. AMD's Zen 3 adds two vectors while it multiplies two others."""
if HAS_SPARE_ADDERS:
    llvmlite.binding.initialize_native_asmparser()  # for `add_product_in_place`
_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)
_OF_THREE = ir.FunctionType(_VECTOR, [_VECTOR] * 3)


class VectorCode:
    """Writes operations on vectors of float32 with a `builder`. Values and addresses are LLVM's, not Python's."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def load(self, address: Any, count: int) -> list:
        """`count` vectors that follow each other from `address` on."""
        return [self.builder.load(each, align=4) for each in self._addresses(address, count)]

    def store(self, vectors: Sequence, address: Any) -> None:
        """The reverse of `load`."""
        for vector, each in zip(vectors, self._addresses(address, len(vectors)), strict=True):
            self.builder.store(vector, each, align=4)

    def broadcast(self, number: Any) -> Any:
        """A vector with `number` in every lane."""
        in_first_lane = self.builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
        return self.builder.shuffle_vector(in_first_lane, in_first_lane, _INTEGERS(None))

    def at_least(self, vector: Any, floor: Any) -> Any:
        """`vector`, raised to the number `floor` where it is lower. NaN stays NaN."""
        least = self.broadcast(floor)
        return self.builder.select(self.builder.fcmp_ordered("<", vector, least), least, vector)

    def merge_bits(self, vectors: Sequence) -> Any:
        """A vector that is zero in just those lanes in which all of `vectors` are."""
        bits = reduce(self.builder.or_, (self.builder.bitcast(vector, _INTEGERS) for vector in vectors))
        return self.builder.bitcast(bits, _VECTOR)

    def any_nonzero(self, vectors: Sequence) -> Any:
        """Whether a lane of one of `vectors` is not zero."""
        builder, mask = self.builder, ir.IntType(VECTOR_WIDTH)
        nonzero = builder.fcmp_unordered("!=", self.merge_bits(vectors), _VECTOR(None))
        return builder.icmp_unsigned("!=", builder.bitcast(nonzero, mask), mask(0))

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        """`left * right + addend`."""
        function = cgutils.get_or_insert_function(self.builder.module, _OF_THREE, f"llvm.fmuladd.v{VECTOR_WIDTH}f32")
        return self.builder.call(function, [left, right, addend])

    def new_sums(self, starts: Iterable[Iterable]) -> list[list]:
        """A tile of variables that begin as the vectors `starts`. LLVM will keep them in registers."""
        return [[cgutils.alloca_once_value(self.builder, vector) for vector in row] for row in starts]

    def add_products(self, sums: Iterable, lefts: Iterable, rights: Iterable) -> None:
        """Add to each of a row of `sums` the product of two vectors."""
        for total, left, right in zip(sums, lefts, rights, strict=True):
            self.builder.store(self.multiply_add(left, right, self.builder.load(total)), total)

    def add_product_in_place(self, total: Any, left: Any, right: Any) -> None:
        """As `add_products` for one sum, on x86 only. With no register to spare, LLVM's own choice would spill."""
        operands = [left, right, self.builder.load(total)]
        self.builder.store(self.builder.asm(_OF_THREE, "vfmadd231ps $1, $2, $0", "=x,x,x,0", operands, False), total)

    @contextmanager
    def loop(self, stop: Any, step: int = 1) -> Iterator:
        """A loop over `range(0, stop, step)`, which must not be empty. It is left rolled up, to spare registers."""
        builder, counter = self.builder, cgutils.alloca_once_value(self.builder, stop.type(0))
        body, after = builder.append_basic_block("loop"), builder.append_basic_block("after")
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.load(counter)
        yield index
        following = builder.add(index, index.type(step), flags=["nsw"])
        builder.store(following, counter)
        back = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
        back.set_metadata("llvm.loop", _not_unrolled(builder.module))
        builder.position_at_end(after)

    def _addresses(self, first: Any, count: int) -> list:
        first = self.builder.bitcast(first, _VECTOR.as_pointer())
        return [self.builder.gep(first, [ir.IntType(32)(number)]) for number in range(count)]


def _not_unrolled(module: ir.Module) -> ir.MDValue:
    """LLVM's hint against unrolling one loop. Such a node must begin with itself."""
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)
    return node
