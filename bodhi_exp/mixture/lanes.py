"""One processor register of float32 values, as a type for compiled code.

Left to itself, the compiler checks for overlapping arrays before every short loop, which costs as much as the loop:
the same kernels in plain Numba take four to five times as long, and are slower than BLAS.
"""

import operator
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


class _Lanes(types.Type):  # type: ignore[misc]
    pass


@register_model(_Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _Lanes("lanes")


def _address(context: Any, builder: Any, kind: Any, array: Any, *index: Any) -> Any:
    held = context.make_array(kind)(context, builder, array)
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, kind, held, index), _VECTOR.as_pointer()
    )


@intrinsic
def load(_typing: Any, array: Any, row: Any, column: Any) -> Any:
    """Return `array[row, column : column + WIDTH]`. The bounds are not checked."""

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        return builder.load(_address(context, builder, array, *given), align=4)

    return _LANES(array, types.intp, types.intp), emit


@intrinsic
def store(_typing: Any, value: Any, array: Any, row: Any, column: Any) -> Any:
    """Write where `load` reads."""

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        builder.store(given[0], _address(context, builder, array, *given[1:]), align=4)
        return context.get_dummy_value()

    return types.void(_LANES, array, types.intp, types.intp), emit


@intrinsic
def prefetch(_typing: Any, array: Any, row: Any, column: Any) -> Any:
    """Start fetching what `load` will read. An address beyond the array is harmless."""

    def emit(context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        address, number = _address(context, builder, array, *given), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # The three numbers ask for a read, into the second cache, of data.
        builder.call(fetch, [address, number(0), number(2), number(1)])
        return context.get_dummy_value()

    return types.void(array, types.intp, types.intp), emit


@intrinsic
def repeated(_typing: Any, value: Any) -> Any:
    """Return one number in every lane."""

    def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), given[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _LANES(types.float32), emit


@intrinsic
def total(_typing: Any, value: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        add_up = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{WIDTH}f32")
        return builder.call(add_up, [ir.FloatType()(-0.0), given[0]], fastmath=("reassoc",))

    return types.float32(_LANES), emit


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(_typing: Any, left: Any, right: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, given: Any) -> Any:
            return getattr(builder, instruction)(*given, flags=("contract",))

        return _LANES(_LANES, _LANES), emit

    @overload(operation)
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba wants the same signature twice
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None


_define(operator.add, "fadd")
_define(operator.mul, "fmul")
