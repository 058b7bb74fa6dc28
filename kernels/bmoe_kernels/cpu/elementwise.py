"""Elementwise kernels and reductions over one row. They are loops without calls, which LLVM vectorizes on any CPU."""

import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import float32, int32

from ..layout import ACTIVATION_MAX
from ..operands import ACTIVATIONS, Activation
from ._compat import BaseContext, Signature, TypingContext
from .jit import Arguments, Array, Intrinsic, jit_inline, jit_kernel, jit_reduction

_SILU = ACTIVATIONS.index("silu")
_GELU = ACTIVATIONS.index("gelu")
_GELU_TANH = ACTIVATIONS.index("gelu_tanh")
_RELU = ACTIVATIONS.index("relu")
_RELU2 = ACTIVATIONS.index("relu2")
# The elements of an encoded activation.
_FUNCTION_INDEX, _SLOPE, _LIMIT, _SHIFT = range(4)
ENCODED_ACTIVATION_SIZE = 4

#: The bits of a float32 other than its sign.
_MAGNITUDE_MASK = 0x7FFFFFFF
_INT64_MIN = -(2**63)
_INT64_MAX = 2**63 - 1
#: Softmax flushes probabilities below exp of this to zero, because their products would be denormal and slow.
_MIN_LOG_PROBABILITY = float32(-60)
# Taylor coefficients, from the highest degree to the lowest.
_EXP_COEFFICIENTS = tuple(float32(1 / math.factorial(n)) for n in range(7, -1, -1))
_COS_COEFFICIENTS = tuple(float32((-1) ** n / math.factorial(2 * n)) for n in range(4, -1, -1))
_SIN_COEFFICIENTS = tuple(float32((-1) ** n / math.factorial(2 * n + 1)) for n in range(4, -1, -1))
# Abramowitz and Stegun 7.1.26, which is within 1.5e-7 of erf.
_ERF_COEFFICIENTS = tuple(map(float32, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)))


@intrinsic
def _evaluate_polynomial(typing_context: TypingContext, coefficients: types.UniTuple, x: types.Float) -> Intrinsic:
    """Evaluate by Horner's method, unrolled."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        coefficient_values, x = arguments
        result = builder.extract_value(coefficient_values, 0)
        for index in range(1, len(coefficients)):
            product = builder.fmul(result, x, flags=["contract"])
            result = builder.fadd(product, builder.extract_value(coefficient_values, index), flags=["contract"])
        return result

    return x(coefficients, x), codegen


@jit_inline
def _compute_exp(x: float32) -> float32:
    """Return exp(x), with `x` clamped to [-87, 87], as `exp(remainder) * 2 ** exponent`."""
    x = float32(-87) if x < float32(-87) else float32(87) if x > float32(87) else x
    exponent = np.rint(x * float32(1 / math.log(2)))
    # Cody-Waite reduction: the product with the first constant is exact.
    remainder = x - exponent * float32(0.693359375) + exponent * float32(0.693359375 - math.log(2))
    polynomial = _evaluate_polynomial(_EXP_COEFFICIENTS, remainder)
    return polynomial * int32((int32(exponent) + int32(127)) << int32(23)).view(float32)


@jit_inline
def compute_sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + _compute_exp(-x))


@jit_inline
def _compute_gelu(x: float32) -> float32:
    z = abs(x) * float32(math.sqrt(0.5))
    t = float32(1) / (float32(1) + float32(0.3275911) * z)
    tail_probability = float32(0.5) * _evaluate_polynomial(_ERF_COEFFICIENTS, t) * _compute_exp(-z * z)
    return x * (tail_probability if x < float32(0) else float32(1) - tail_probability)


@jit_inline
def compute_cos_sin(angle: float32) -> tuple[float32, float32]:
    quotient = np.rint(angle * float32(2 / math.pi))
    # Cody-Waite reduction: the product with the first constant is exact.
    remainder = angle - quotient * float32(1.5703125) - quotient * float32(math.pi / 2 - 1.5703125)
    cos = _evaluate_polynomial(_COS_COEFFICIENTS, remainder * remainder)
    sin = remainder * _evaluate_polynomial(_SIN_COEFFICIENTS, remainder * remainder)
    quadrant = int32(quotient)
    if int32(quadrant & 1):
        cos, sin = -sin, cos
    return (-cos, -sin) if int32(quadrant & 2) else (cos, sin)


@jit_kernel
def copy_row(source: Array, destination: Array) -> None:
    """Copy `source` to the start of `destination`, which may be longer."""
    for i in range(len(source)):
        destination[i] = source[i]


@jit_kernel
def fill_row(destination: Array, value: float) -> None:
    for i in range(len(destination)):
        destination[i] = value


@jit_kernel
def add_scaled_row(source: Array, factor: float32, destination: Array) -> None:
    for i in range(len(source)):
        destination[i] += factor * source[i]


@jit_kernel
def scale_row(row: Array, factors: Array) -> None:
    for i in range(len(factors)):
        row[i] *= factors[i]


@jit_reduction
def sum_row(x: Array) -> float32:
    total = float32(0)
    for i in range(len(x)):
        total += x[i]
    return total


@jit_inline
def _compute_sort_key(value: float32) -> int32:
    """Return an integer with the ordering of the float, and NaN largest. Unlike a float maximum, theirs vectorizes."""
    bits = float32(value).view(int32)
    return int32(bits ^ ((bits >> 31) & _MAGNITUDE_MASK) if value == value else _MAGNITUDE_MASK)


@jit_kernel
def apply_softmax(x: Array) -> None:
    """Compute softmax in place. A row that is all minus infinity becomes zeros, as masked attention requires."""
    max_key = _compute_sort_key(float32(-math.inf))
    for i in range(len(x)):
        max_key = max(max_key, _compute_sort_key(x[i]))
    maximum = int32(max_key ^ ((max_key >> 31) & _MAGNITUDE_MASK)).view(float32)
    if maximum == -math.inf:
        fill_row(x, float32(0))
        return
    for i in range(len(x)):
        x[i] = float32(0) if x[i] - maximum < _MIN_LOG_PROBABILITY else _compute_exp(x[i] - maximum)
    factor = float32(1) / sum_row(x)
    for i in range(len(x)):
        x[i] *= factor


@jit_kernel
def select_top_k(x: Array, values: Array, indices: Array) -> None:
    """Write the result of `torch.topk(x, k)` to `values` (k,) and `indices` (k,). Ties go to the lower index."""
    previous_key = _INT64_MAX
    for rank in range(len(values)):
        max_key = _INT64_MIN
        for i in range(len(x)):
            # The low 32 bits make each key unique, and encode its index.
            key = (int(_compute_sort_key(x[i])) << 32) + len(x) - i
            max_key = max(max_key, key if key < previous_key else _INT64_MIN)
        previous_key = max_key
        indices[rank] = len(x) - (max_key & 0xFFFFFFFF)
        values[rank] = x[indices[rank]]


@jit_kernel
def quantize_row(x: Array, codes: Array, group_sums: Array) -> float32:
    """Quantize a row to int8 with an absmax scale.

    Args:
        x: Shape (columns,), float32.
        codes: The output, int8, with at least as many elements as `x`. The rest are set to zero.
        group_sums: Shape (groups,). Receives the sum of the codes in each group of columns.

    Returns:
        The scale, such that `x` is approximately `scale * codes`. It is NaN if `x` contains a NaN.
    """
    # Magnitudes have the ordering of their bits, with NaN largest, and an integer maximum vectorizes.
    max_bits = int32(0)
    for i in range(len(x)):
        max_bits = max(max_bits, int32(float32(x[i]).view(int32) & _MAGNITUDE_MASK))
    absmax = int32(max_bits).view(float32)
    absmax = float32(1e-30) if absmax < float32(1e-30) else absmax
    inverse_scale = float32(ACTIVATION_MAX) / absmax
    group_size = len(x) // len(group_sums)
    for group in range(len(group_sums)):
        group_values = x[group * group_size : (group + 1) * group_size]
        group_codes = codes[group * group_size :]
        code_sum = int32(0)
        for i in range(len(group_values)):
            value = np.rint(group_values[i] * inverse_scale)
            code = int32(value if value == value else float32(0))
            group_codes[i] = code
            code_sum = int32(code_sum + code)
        group_sums[group] = code_sum
    fill_row(codes[len(x) :], 0)
    return absmax / float32(ACTIVATION_MAX)


def encode_activation(activation: Activation) -> Array:
    """Return `activation` as the float32 array that `apply_activation` takes."""
    name, slope, limit, shift = activation
    return np.array([ACTIVATIONS.index(name), slope, math.inf if limit is None else limit, shift], float32)


@jit_kernel
def apply_activation(activation: Array, x: Array, up: Array) -> None:
    """Compute an expert's hidden states in place.

    Args:
        activation: The result of `encode_activation`.
        x: Shape (F,). The output of the gate projection, or of the up projection if there is no gate.
        up: Shape (F,). The output of the up projection, or an empty array if there is no gate.
    """
    function_index = int(activation[_FUNCTION_INDEX])
    slope = activation[_SLOPE]
    limit = activation[_LIMIT]
    shift = activation[_SHIFT]
    if limit < math.inf:
        for i in range(len(x)):
            x[i] = limit if x[i] > limit else x[i]
    if function_index == _SILU:
        for i in range(len(x)):
            x[i] *= compute_sigmoid(slope * x[i])
    elif function_index == _GELU:
        for i in range(len(x)):
            x[i] = _compute_gelu(x[i])
    elif function_index == _GELU_TANH:
        for i in range(len(x)):
            logit = float32(math.sqrt(8 / math.pi)) * x[i] * (float32(1) + float32(0.044715) * x[i] * x[i])
            x[i] *= compute_sigmoid(logit)
    elif function_index == _RELU or function_index == _RELU2:  # noqa: SIM109
        for i in range(len(x)):
            rectified = float32(0) if x[i] < float32(0) else x[i]
            x[i] = rectified * rectified if function_index == _RELU2 else rectified
    for i in range(len(up)):
        clamped = limit if up[i] > limit else -limit if up[i] < -limit else up[i]
        x[i] *= clamped + shift
