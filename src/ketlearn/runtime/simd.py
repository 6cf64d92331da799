"""Explicit vectors for compiled code: LANES float64 values or twice as many float32, real or complex, in registers.

LLVM splits them to fit the processor, so the code is portable. A vector has the precision of the array that it came
from. `+`, `-` and `*` apply between vectors of one precision, and with real or complex scalars. In memory, a complex
vector is its real parts followed by its imaginary parts. Indices count vectors, and nothing is bounds-checked.

Each `@intrinsic` is called from compiled code without its first parameter, `typing`. Its body receives the Numba types
of the arguments, and returns a signature and a function that emits the LLVM instructions.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike, NDArray

VECTOR_BYTES = 64
LANES = VECTOR_BYTES // 8
Vector = Any

_DOUBLE_REGISTER = ir.VectorType(ir.DoubleType(), LANES)
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    """The Numba type of a real or complex SIMD vector whose lanes have the float type `dtype`."""

    def __init__(self, dtype: Any, is_complex: bool) -> None:
        super().__init__(f"{'complex' if is_complex else 'real'}_{dtype}_lanes")
        self.dtype, self.is_complex = dtype, is_complex


_DOUBLE_VECTOR = _VectorType(types.float64, False)


def _get_real_type(like: Any) -> _VectorType:
    """Return the real vector type with the precision of `like`, an array type or a vector type."""
    return _VectorType(like.dtype, False)


def _get_complex_type(like: Any) -> _VectorType:
    """Return the complex vector type with the precision of `like`, an array type or a vector type."""
    return _VectorType(like.dtype, True)


def _get_register_type(like: Any) -> Any:
    """Return the LLVM type of one real vector with the precision of `like`: 8 doubles or 16 floats."""
    return ir.VectorType(ir.FloatType(), 2 * LANES) if like.dtype == types.float32 else _DOUBLE_REGISTER


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a real vector as one LLVM vector, and a complex one as a struct of two."""

    def __init__(self, manager: Any, value_type: _VectorType) -> None:
        real = _get_register_type(value_type)
        super().__init__(manager, value_type, ir.LiteralStructType([real, real]) if value_type.is_complex else real)


def allocate_aligned(n_vectors: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Return an uninitialised real array of `dtype` that fits `n_vectors` complex vectors and is cache-line aligned."""
    size = 2 * VECTOR_BYTES * n_vectors
    raw = np.empty(size + VECTOR_BYTES, np.uint8)
    start = -raw.ctypes.data % VECTOR_BYTES
    return raw[start : start + size].view(dtype)


def pad_to_lanes(count: int) -> int:
    """Return `count` rounded up to a multiple of LANES."""
    return -(-count // LANES) * LANES


def _make_integer_vector(numbers: list[int], bits: int = 32) -> Any:
    """Return `numbers` as a constant LLVM vector of integers that are `bits` wide."""
    return ir.Constant(ir.VectorType(ir.IntType(bits), len(numbers)), numbers)


def _emit_shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    """Emit the vector whose lane k is lane `order[k]` of the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, _make_integer_vector(order))


def _emit_broadcast(builder: Any, scalar: Any, count: int) -> Any:
    """Emit a vector with `scalar` in each of `count` lanes."""
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined), scalar, _INT32(0))
    return _emit_shuffle(builder, vector, vector, [0] * count)


def _split_operand(context: Any, builder: Any, value_type: Any, value: Any, like: Any = None) -> tuple[Any, Any]:
    """Return the real and imaginary LLVM vectors of `value`; the second is None if `value` is real.

    A scalar `value` is broadcast to the precision of the type `like`.
    """
    if isinstance(value_type, _VectorType):
        return (
            (builder.extract_value(value, 0), builder.extract_value(value, 1))
            if value_type.is_complex
            else (value, None)
        )

    def broadcast_part(scalar: Any, source_type: Any) -> Any:
        return _emit_broadcast(
            builder, context.cast(builder, scalar, source_type, like.dtype), _get_register_type(like).count
        )

    if isinstance(value_type, types.Complex):
        number = context.make_complex(builder, value_type, value)
        return broadcast_part(number.real, value_type.underlying_float), broadcast_part(
            number.imag, value_type.underlying_float
        )
    return broadcast_part(value, value_type), None


def _join_parts(builder: Any, real: Any, imag: Any) -> Any:
    """Return the complex LLVM value with the parts `real` and `imag`, or just `real` if `imag` is None."""
    return real if imag is None else cgutils.make_anonymous_struct(builder, [real, imag])


def _emit_arithmetic(builder: Any, op: Any, left: tuple[Any, Any], right: tuple[Any, Any]) -> Any:
    """Emit `op(left, right)` for +, - or *. Each operand is a pair (real, imag), in which None stands for zero."""
    (a, b), (c, d) = left, right
    # Real arithmetic keeps its order, on which range reduction depends.
    flags = ("contract",) if b is None and d is None else ("contract", "reassoc", "nsz")

    def emit_add(x: Any, y: Any) -> Any:
        return x if y is None else y if x is None else builder.fadd(x, y, flags=flags)

    def emit_subtract(x: Any, y: Any) -> Any:
        return x if y is None else builder.fneg(y) if x is None else builder.fsub(x, y, flags=flags)

    def emit_multiply(x: Any, y: Any) -> Any:
        return None if x is None or y is None else builder.fmul(x, y, flags=flags)

    if op is operator.mul:
        return _join_parts(
            builder,
            emit_subtract(emit_multiply(a, c), emit_multiply(b, d)),
            emit_add(emit_multiply(a, d), emit_multiply(b, c)),
        )
    combine = emit_add if op is operator.add else emit_subtract
    return _join_parts(builder, combine(a, c), combine(b, d))


def _define_operator(op: Any, in_place_op: Any) -> None:
    """Register the binary operator `op`, and its in-place form `in_place_op`, for vector operands with Numba."""

    def infer_result_type(left: Any, right: Any) -> Any:
        vectors = [value_type for value_type in (left, right) if isinstance(value_type, _VectorType)]
        if not vectors or vectors[0].dtype != vectors[-1].dtype:
            return None
        is_complex = any(v.is_complex for v in vectors) or any(isinstance(k, types.Complex) for k in (left, right))
        return _VectorType(vectors[0].dtype, is_complex)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = zip(signature.args, args, strict=True)
        left, right = (
            _split_operand(context, builder, value_type, value, signature.return_type) for value_type, value in operands
        )
        return _emit_arithmetic(builder, op, left, right)

    for name in (op, in_place_op):
        type_callable(name)(lambda context: infer_result_type)
        for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(name, *operand_types)(emit_ir)


_define_operator(operator.add, operator.iadd)
_define_operator(operator.sub, operator.isub)
_define_operator(operator.mul, operator.imul)


def _emit_vector_pointer(context: Any, builder: Any, value_type: Any, array: Any, offset: Any) -> Any:
    """Emit a pointer to the real vector that starts at scalar `offset` of `array`."""
    data = context.make_array(value_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _get_register_type(value_type).as_pointer())


def _emit_part_pointers(context: Any, builder: Any, signature: Any, args: Any, count: int) -> list[Any]:
    """Emit pointers to the `count` real vectors that make up element `args[1]` of the array `args[0]`."""
    lanes = _get_register_type(signature.args[0]).count
    first = builder.mul(args[1], args[1].type(count * lanes))
    offsets = (builder.add(first, first.type(part * lanes)) for part in range(count))
    return [_emit_vector_pointer(context, builder, signature.args[0], args[0], offset) for offset in offsets]


@intrinsic
def load_complex(typing: Any, array: Any, index: Any) -> Any:
    """Return complex vector `index` of the contiguous real `array`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _emit_part_pointers(context, builder, signature, args, 2)
        return _join_parts(
            builder, *(builder.load(pointer, align=4, typ=_get_register_type(array)) for pointer in pointers)
        )

    return _get_complex_type(array)(array, types.intp), emit_ir


@intrinsic
def load_real(typing: Any, array: Any, index: Any) -> Any:
    """Return real vector `index` of the contiguous real `array`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(
            _emit_part_pointers(context, builder, signature, args, 1)[0], align=4, typ=_get_register_type(array)
        )

    return _get_real_type(array)(array, types.intp), emit_ir


@intrinsic
def store_vector(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write `value` to `array` at `index`, which counts real vectors if `value` is real and complex ones otherwise."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        parts = [part for part in _split_operand(context, builder, value, args[2]) if part is not None]
        for part, pointer in zip(
            parts, _emit_part_pointers(context, builder, signature, args, len(parts)), strict=True
        ):
            builder.store(part, pointer, align=4)

    return (types.void(array, types.intp, value), emit_ir) if value.dtype == array.dtype else None


@intrinsic
def store_transposed(typing: Any, array: Any, offset: Any, stride: Any, source: Any, index: Any) -> Any:
    """Write LANES real float64 vectors, from vector `index` of `source` on, transposed into `array`.

    The values of lane l are written contiguously from `array[offset + l * stride]` on.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, start, step, origin, first = args
        rows = []
        for k in range(LANES):
            position = builder.mul(builder.add(first, first.type(k)), first.type(LANES))
            rows.append(
                builder.load(
                    _emit_vector_pointer(context, builder, source, origin, position), align=8, typ=_DOUBLE_REGISTER
                )
            )
        half = LANES // 2
        low = [k // 2 + k % 2 * LANES for k in range(LANES)]
        orders = (low, [k + half for k in low])
        for _ in range(LANES.bit_length() - 1):  # Repeated perfect shuffles transpose.
            rows = [_emit_shuffle(builder, rows[k], rows[k + half], o) for k in range(half) for o in orders]
        for lane, row in enumerate(rows):
            position = builder.add(start, builder.mul(step, step.type(lane)))
            builder.store(row, _emit_vector_pointer(context, builder, array, target, position), align=8)

    return types.void(array, types.intp, types.intp, source, types.intp), emit_ir


def _define_broadcast(scalar: Any, like: Any) -> tuple[_VectorType, Any]:
    """Return (Numba vector type, code generator) that copy a number of type `scalar` to each lane of a SIMD vector.

    The vector has the precision of `like`.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _join_parts(builder, *_split_operand(context, builder, scalar, args[0], like))

    return _VectorType(like.dtype, isinstance(scalar, types.Complex)), emit_ir


@intrinsic
def broadcast_scalar(typing: Any, scalar: Any) -> Any:
    """Return a double-precision vector with the real or complex `scalar` in every lane."""
    value_type, emit_ir = _define_broadcast(scalar, _DOUBLE_VECTOR)
    return value_type(scalar), emit_ir


@intrinsic
def broadcast_like(typing: Any, scalar: Any, like: Any) -> Any:
    """Return a vector with the real or complex `scalar` in every lane, in the precision of `like`."""
    value_type, emit_ir = _define_broadcast(scalar, like)
    return value_type(scalar, like), emit_ir


@intrinsic
def count_lane_bits(typing: Any, like: Any) -> Any:
    """Return log2 of the lane count (3 or 4) in the precision of the array or vector `like`, as a compile-time
    constant.
    """
    bits = _get_register_type(like).count.bit_length() - 1
    return types.int64(like), lambda context, builder, signature, args: ir.IntType(64)(bits)


@intrinsic
def make_complex(typing: Any, real: Any, imag: Any) -> Any:
    """Return the complex vector `real + 1j * imag`, from two real vectors."""
    return _get_complex_type(real)(real, real), lambda context, builder, signature, args: _join_parts(builder, *args)


@intrinsic
def get_real(typing: Any, value: Any) -> Any:
    """Return the real part of the vector `value`."""
    return _get_real_type(value)(value), lambda context, builder, signature, args: _split_operand(
        context, builder, value, args[0]
    )[0]


@intrinsic
def get_imag(typing: Any, value: Any) -> Any:
    """Return the imaginary part of the complex vector `value`."""
    return _get_real_type(value)(
        _get_complex_type(value)
    ), lambda context, builder, signature, args: builder.extract_value(args[0], 1)


@intrinsic
def conj(typing: Any, value: Any) -> Any:
    """Return the complex conjugate of the vector `value`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real, imag = _split_operand(context, builder, value, args[0])
        return _join_parts(builder, real, None if imag is None else builder.fneg(imag))

    return value(value), emit_ir


def _emit_call(builder: Any, name: str, *args: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`, whose result has the type of `args[0]`."""
    value_type = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), args)


def _make_llvm_emitter(name: str) -> Any:
    """Return an emitter that applies the elementwise LLVM intrinsic `llvm.<name>` to real vectors."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value_type = signature.return_type
        return _emit_call(
            builder, f"llvm.{name}.v{_get_register_type(value_type).count}f{value_type.dtype.bitwidth}", *args
        )

    return emit_ir


@intrinsic
def rint(typing: Any, value: Any) -> Any:
    """Round each lane of the real vector `value` to the nearest integer."""
    return value(_get_real_type(value)), _make_llvm_emitter("rint")


@intrinsic
def sqrt(typing: Any, value: Any) -> Any:
    """Return the square root of each lane of the float64 vector `value`."""
    return _DOUBLE_VECTOR(_DOUBLE_VECTOR), _make_llvm_emitter("sqrt")


@intrinsic
def copysign(typing: Any, magnitude: Any, sign: Any) -> Any:
    """Return, in each lane, the absolute value of `magnitude` with the sign of `sign`."""
    return _DOUBLE_VECTOR(_DOUBLE_VECTOR, _DOUBLE_VECTOR), _make_llvm_emitter("copysign")


@intrinsic
def reciprocal(typing: Any, value: Any) -> Any:
    """Return `1 / value` in each lane of a float64 vector."""
    one = ir.Constant(_DOUBLE_REGISTER, 1.0)
    return _DOUBLE_VECTOR(_DOUBLE_VECTOR), lambda context, builder, signature, args: builder.fdiv(one, args[0])


@intrinsic
def select_above(typing: Any, value: Any, limit: Any, above: Any, otherwise: Any) -> Any:
    """Return `above` in the lanes where `value > limit`, and `otherwise` in the other lanes."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return _DOUBLE_VECTOR(_DOUBLE_VECTOR, _DOUBLE_VECTOR, _DOUBLE_VECTOR, _DOUBLE_VECTOR), emit_ir


@intrinsic
def is_any_above(typing: Any, value: Any, limit: Any) -> Any:
    """Return whether `value > limit` in at least one lane."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(_DOUBLE_VECTOR, _DOUBLE_VECTOR), emit_ir


def _emit_element_pointers(context: Any, builder: Any, array: Any, args: Any) -> list[Any]:
    """Emit pointers to the parts of vector `args[1]` of `args[0]`: two if the type `array` is complex, else one."""
    first = builder.mul(args[1], args[1].type(LANES))
    pointer = _emit_vector_pointer(context, builder, array, args[0], first)
    return [builder.gep(pointer, [_INT32(part)]) for part in range(1 + isinstance(array.dtype, types.Complex))]


@intrinsic
def load_element(typing: Any, array: Any, index: Any) -> Any:
    """Return vector `index` of `array`, real or complex according to its dtype, so that one caller can serve both."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real, *imag = (
            builder.load(pointer, align=8, typ=_DOUBLE_REGISTER)
            for pointer in _emit_element_pointers(context, builder, array, args)
        )
        return _join_parts(builder, real, imag[0] if imag else None)

    return _VectorType(types.float64, isinstance(array.dtype, types.Complex))(array, types.intp), emit_ir


@intrinsic
def store_element(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the vector or scalar `value` as vector `index` of `array`, in the layout that `load_element` reads."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        parts = _split_operand(context, builder, value, args[2], _DOUBLE_VECTOR)
        for part, pointer in zip(parts, _emit_element_pointers(context, builder, array, args), strict=False):
            builder.store(ir.Constant(_DOUBLE_REGISTER, 0.0) if part is None else part, pointer, align=8)

    return types.void(array, types.intp, value), emit_ir


@intrinsic
def make_zero_vector(typing: Any, array: Any) -> Any:
    """Return a zero vector that is real or complex according to the dtype of `array`."""
    is_complex, zeros = isinstance(array.dtype, types.Complex), ir.Constant(_DOUBLE_REGISTER, 0.0)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _join_parts(builder, zeros, zeros if is_complex else None)

    return _VectorType(types.float64, is_complex)(array), emit_ir


@intrinsic
def flip_lanes(typing: Any, value: Any, mask: Any) -> Any:
    """Return the vector whose lane l is lane `l ^ mask` of `value`. Bits of `mask` above the lane bits are ignored."""
    lanes, bits = list(range(_get_register_type(value).count)), value.dtype.bitwidth

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [part for part in _split_operand(context, builder, value, args[0]) if part is not None]
        # LLVM has no portable shuffle by an order that is known only at run time.
        if "+avx512f" in context.codegen().magic_tuple()[2].split(","):
            flips = _emit_broadcast(builder, builder.trunc(args[1], ir.IntType(bits)), len(lanes))
            name = f"llvm.x86.avx512.permvar.{'d' if bits == 64 else 's'}f.512"
            parts = [
                _emit_call(builder, name, part, builder.xor(flips, _make_integer_vector(lanes, bits))) for part in parts
            ]
        else:
            for bit in range(len(lanes).bit_length() - 1):
                is_set = builder.trunc(builder.lshr(args[1], args[1].type(bit)), ir.IntType(1))
                order = [lane ^ 1 << bit for lane in lanes]
                parts = [builder.select(is_set, _emit_shuffle(builder, part, part, order), part) for part in parts]
        return _join_parts(builder, parts[0], parts[1] if value.is_complex else None)

    return value(value, types.int64), emit_ir


@intrinsic
def multiply_by_signs(typing: Any, value: Any, signs: Any) -> Any:
    """Return `value * signs`, where each lane of `signs` is 1 or -1. It flips sign bits, without multiplying."""
    real, bits = _get_register_type(value), value.dtype.bitwidth
    sign_bit = _make_integer_vector([1 << bits - 1] * real.count, bits)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flips = builder.and_(builder.bitcast(args[1], sign_bit.type), sign_bit)
        parts = (
            None if part is None else builder.bitcast(builder.xor(builder.bitcast(part, sign_bit.type), flips), real)
            for part in _split_operand(context, builder, value, args[0])
        )
        return _join_parts(builder, *parts)

    return value(value, _get_real_type(value)), emit_ir


@intrinsic
def add_conjugate_product(typing: Any, total: Any, left: Any, right: Any) -> Any:
    """Return `total + conj(left) * right`, in four fused multiply-adds that LLVM may not reassociate."""
    name = f"llvm.fmuladd.v{_get_register_type(total).count}f{total.dtype.bitwidth}"

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (real, imag), (a, b), (c, d) = (_split_operand(context, builder, total, value) for value in args)
        real = _emit_call(builder, name, b, d, _emit_call(builder, name, a, c, real))
        return _join_parts(
            builder, real, _emit_call(builder, name, builder.fneg(b), c, _emit_call(builder, name, a, d, imag))
        )

    return total(*[_get_complex_type(total)] * 3), emit_ir


@intrinsic
def interleave_parts(typing: Any, value: Any) -> Any:
    """Permute the complex vector `value` so that, once stored, real and imaginary parts alternate as in NumPy."""
    count = _get_register_type(value).count
    order = [k // 2 + k % 2 * count for k in range(2 * count)]

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = _split_operand(context, builder, value, args[0])
        return _join_parts(
            builder, _emit_shuffle(builder, *parts, order[:count]), _emit_shuffle(builder, *parts, order[count:])
        )

    return value(_get_complex_type(value)), emit_ir


@intrinsic
def sum_lanes(typing: Any, value: Any) -> Any:
    """Return the sum of the lanes of the real vector `value`, as a float64."""
    count = _get_register_type(value).count

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        for bit in range(count.bit_length() - 1):
            total = builder.fadd(
                total, _emit_shuffle(builder, total, total, [lane ^ 1 << bit for lane in range(count)])
            )
        return context.cast(builder, builder.extract_element(total, _INT32(0)), value.dtype, types.float64)

    return types.float64(_get_real_type(value)), emit_ir


@intrinsic
def popcount(typing: Any, value: Any) -> Any:
    """Return the number of set bits of the integer `value`."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])
