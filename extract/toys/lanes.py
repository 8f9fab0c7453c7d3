"""Sixteen floats that numba computes on at once, in whatever vectors the processor has.

numba's own vectoriser keeps a loop's sums in memory, where these stay in registers.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
FLOAT, INTEGER = ir.FloatType(), ir.IntType(32)
FLOATS, INTEGERS = ir.VectorType(FLOAT, LANES), ir.VectorType(INTEGER, LANES)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


lanes = Lanes()


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def aligned(lines: int) -> np.ndarray:
    """An array for `at`."""
    spare = np.zeros((lines + 1) * LANES, np.float32)
    return spare[-spare.ctypes.data % (4 * LANES) // 4 :][: lines * LANES].reshape(lines, LANES)


def _widened(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == lanes:
        return value
    first = builder.insert_element(
        FLOATS(ir.Undefined), context.cast(builder, value, kind, types.float32), INTEGER(0)
    )
    return builder.shuffle_vector(first, first, INTEGERS([0] * LANES))


def _of_two(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """A function of two operands, either of which may be one number for all the lanes."""

    @intrinsic
    def function(_: Any, one: Any, other: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(
                builder,
                *(_widened(context, builder, *each) for each in zip(values, signature.args, strict=True)),
            )

        return lanes(one, other), generate

    return function


def _teach(operation: Any, instruction: str) -> None:
    function = _of_two(lambda builder, *both: getattr(builder, instruction)(*both, flags=["contract"]))
    overload(operation)(
        lambda one, other: (lambda one, other: function(one, other)) if lanes in (one, other) else None
    )


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _teach(getattr(operator, _name), _instruction)
    _teach(getattr(operator, f"i{_name}"), _instruction)


def _copysign(builder: Any, size: Any, sign: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS, FLOATS])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.copysign.v{LANES}f32"), [size, sign]
    )


def _shifted(builder: Any, value: Any, power: Any) -> Any:
    exponent = builder.shl(builder.bitcast(power, INTEGERS), INTEGERS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, INTEGERS), exponent), FLOATS)


larger: Any = _of_two(
    lambda builder, one, other: builder.select(builder.fcmp_ordered(">", one, other), one, other)
)
"""The second, if either is NaN."""
with_sign: Any = _of_two(_copysign)
shifted: Any = _of_two(_shifted)
"""The first, times two to the whole number that is in the low bits of the second."""


@intrinsic
def _same(_: Any, value: Any) -> Any:
    return lanes(value), lambda context, builder, signature, values: _widened(
        context, builder, values[0], value
    )


@intrinsic
def _at(_: Any, array: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.gep(builder.bitcast(data, FLOATS.as_pointer()), [values[1]])

    return types.CPointer(lanes)(array, types.intp), generate


@intrinsic
def _unchecked(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic(prefer_literal=True)
def _registers(_: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, FLOATS, count.literal_value)

    return (types.CPointer(lanes)(count), generate) if isinstance(count, types.IntegerLiteral) else None


same: Any = _same
"""One number in every lane."""
at: Any = _at
"""A pointer into an `aligned` array, at one of its lines."""
unchecked: Any = _unchecked
"""A pointer to an array's numbers, which spares each reading the test for a negative index."""
registers: Any = _registers
"""Room for so many, which lasts for the call."""
