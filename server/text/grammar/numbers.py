"""Rewrites the numbers in a JSON schema that llguidance refuses or misreads.

A number means what its decimal digits say: 0.21 is a multiple of 0.07, although the nearest doubles disagree.
"""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeGuard

from radixserve.server.text.grammar.probes import schema_compiles

MAX_EXACT_INTEGER = 2**53  # llguidance keeps numeric bounds as doubles.
MAX_COUNT = 2**31
# llguidance nests a regex for each decimal place of a bound, so a much smaller bound overflows its parser.
TINY = 1e-40
MAX_LISTED = 200  # multiples that may be listed one by one
MAX_STEP_DIGITS = 12  # so that a double still holds each listed multiple exactly
MAX_NUMERATOR = 20_000  # llguidance's time for a step grows with the step's digits, taken as an integer.

_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")


def adapt_limits(node: dict[str, Any]) -> None:
    """Rewrite the bounds and counts of one node in place.

    Schema generators write a type's whole range as its bounds, and some write every count as a float.
    """
    for keyword, value in list(node.items()):
        if not _is_number(value):
            continue
        if keyword in _LOWER + _UPPER:
            if abs(value) > MAX_EXACT_INTEGER:
                del node[keyword]
            elif 0 < abs(value) < TINY and not schema_compiles({keyword: value}):
                # The bound moves inward, so that whatever is generated still fits it.
                node[keyword] = TINY * ((value > 0) if keyword in _LOWER else -(value < 0))
        elif keyword in _COUNTS:
            if keyword.startswith("max") and value > MAX_COUNT:
                del node[keyword]
            elif value % 1 == 0:
                node[keyword] = int(value)


def rewrite_multiple(node: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove a `multipleOf` that llguidance gets wrong, and return schemas that enforce it instead."""
    if not _is_number(given := node.get("multipleOf")) or given == 0:
        return []
    step = abs(_exact(given))
    if isinstance(values := [node["const"]] if "const" in node else node.get("enum"), list):
        del node["multipleOf"]
        return [{"enum": [each for each in values if not _is_number(each) or _exact(each) % step == 0]}]
    limits = {keyword: node[keyword] for keyword in ("multipleOf", *_LOWER, *_UPPER) if keyword in node}
    if _readable_double(step) == abs(given) and schema_compiles({"type": "number", **limits}):
        return []
    if len(Decimal(repr(given)).normalize().as_tuple().digits) > MAX_STEP_DIGITS or step < TINY:
        raise ValueError(f"multipleOf {given!r:.40} has too many digits. Round it to {MAX_STEP_DIGITS}")
    if step > MAX_EXACT_INTEGER:
        raise ValueError(f"multipleOf must be at most {MAX_EXACT_INTEGER:,}")
    del node["multipleOf"]
    if node.get("type") == "integer":
        step = Fraction(step.numerator)
    factors, complete = _factors_near_zero(node, step)
    listed = {"enum": [factor * step.numerator / step.denominator for factor in factors]}
    if not complete and step.numerator <= MAX_NUMERATOR:
        if double := _readable_double(step):
            return [{"multipleOf": double}]
        # No double is read as 0.53, for one. Beyond the listed multiples, a coarser step has to do.
        if double := _readable_double(step * 5) or _readable_double(step * 25):
            return [{"anyOf": [listed, {"multipleOf": double}]}]
    return [{"anyOf": [listed, {"type": ["null", "boolean", "string", "array", "object"]}]}]


def _factors_near_zero(node: dict[str, Any], step: Fraction) -> tuple[range, bool]:
    """Return the factors of the multiples in the node's range that are nearest zero, and whether that is all.

    A multiple that equals an exclusive bound is included, because llguidance still applies the bounds.
    """
    lows, highs = (
        [_exact(node[k]) / step for k in side if _is_number(node.get(k))] for side in (_LOWER, _UPPER)
    )
    first = math.ceil(max(lows, default=-MAX_EXACT_INTEGER))
    last = math.floor(min(highs, default=MAX_EXACT_INTEGER))
    start = max(first, min(-MAX_LISTED // 2, last - MAX_LISTED))
    return range(start, min(last, start + MAX_LISTED) + 1), last - first <= MAX_LISTED


def _readable_double(step: Fraction) -> float | None:
    """Return a double that llguidance reads as exactly `step`, if there is one.

    llguidance multiplies a double by ten until it is whole, which turns 0.07 into 7000000000000001. The
    double next to it may fare better. llguidance then computes remainders in 32 bits.
    """
    if not TINY < step < 2**32:
        return None
    for double in (float(step), math.nextafter(step, 0), math.nextafter(step, math.inf)):
        digits, scale = double, 1
        while digits % 1:
            digits, scale = digits * 10, scale * 10
        fits = digits == 1 or 10 * (int(digits) + scale) < 2**32
        if fits and Fraction(int(digits), scale) == step and schema_compiles({"multipleOf": double}):
            return double
    return None


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _exact(value: float) -> Fraction:
    """Return the value that the number's shortest digits stand for."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a number that JSON allows")
    return Fraction(repr(value))
