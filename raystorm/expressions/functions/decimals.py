"""Arithmetic on decimals, whose results keep to 38 digits.

Arrow gives a result every digit that its operands' types allow, and refuses the types if that is
over 38. Here such a result is computed in 76 digits, and only too large a value is an error.
"""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data.codecs import DECIMAL
from raystorm.expressions.functions.coercion import MAX_DIGITS
from raystorm.expressions.functions.signature import Value


def add(kernel: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
    """Or subtract."""
    scale = max(left.type.scale, right.type.scale)
    if max(each.type.precision - each.type.scale for each in (left, right)) + scale < MAX_DIGITS:
        return kernel(left, right)
    return _narrowed(kernel(_wide(left), _wide(right)), scale)


def multiply(left: Value, right: Value) -> Value:
    scales = left.type.scale, right.type.scale
    if left.type.precision + right.type.precision < MAX_DIGITS and sum(scales) <= DECIMAL.scale:
        return pc.multiply_checked(left, right)
    # Arrow allows for one digit more than a product can have.
    product = pc.multiply_checked(_wide(left, MAX_DIGITS - 1), _wide(right))
    return _narrowed(product, min(sum(scales), max(DECIMAL.scale, *scales)))


def divide(left: Value, right: Value) -> Value:
    scale = max(DECIMAL.scale, left.type.scale)
    # Arrow takes the quotient's scale from the divisor's precision. This gives one digit to round.
    digits = max(scale - left.type.scale + right.type.scale, 1)
    return _narrowed(pc.divide_checked(_wide(left), _wide(right, digits)), scale)


def rounded(value: Value, digits: int, mode: str) -> Value:
    """Rounding up can add a digit."""
    wide = pc.round(_wide(value, 2 * MAX_DIGITS), digits, mode)
    return _narrowed(wide, value.type.scale)


def _wide(value: Value, precision: int | None = None) -> Value:
    """The same number in 256 bits. The precision is only a label, and is not checked."""
    target = pa.decimal256(precision or value.type.precision, value.type.scale)
    return pc.cast(value, target, safe=False)


def _narrowed(value: Value, scale: int) -> Value:
    if value.type.scale > scale:
        value = pc.round(_wide(value, 2 * MAX_DIGITS), scale, "half_towards_infinity")
    return pc.cast(value, pa.decimal128(MAX_DIGITS, scale))
