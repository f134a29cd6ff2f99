"""Every function that Buffers support, as OpenCL C.

A function has one expression for each kind of its first operand's type, once NumPy has promoted
that: `b`ool, signed `i`nteger, `u`nsigned, `f`loat or `c`omplex. The operands are `a`, `b` and `c`.
Their type is `T`, and `U` is an unsigned type that is wide enough to wrap as NumPy does.
`helpers.py` has the functions that OpenCL C lacks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Forms = dict[str, str]


def _ordering(sign: str) -> Forms:
    """Complex numbers go by their real parts, and then by their imaginary ones."""
    first = f"a.x {sign[0]} b.x && !isnan(a.y) && !isnan(b.y)"
    return {"biuf": f"a {sign} b", "c": f"({first}) || (a.x == b.x && a.y {sign} b.y)"}


def _extreme(sign: str, of_nan: str) -> Forms:
    """The result is `a` if the operand `of_nan` is NaN."""
    return {
        "biu": f"a {sign} b ? a : b",
        "f": f"a {sign} b || isnan({of_nan}) ? a : b",
        "c": f"any(isnan({of_nan})) || {_ordering(sign)['c']} ? a : b",
    }


def _logical(sign: str) -> Forms:
    return {"biuf": f"(a != 0) {sign} (b != 0)", "c": f"any(a != 0) {sign} any(b != 0)"}


def _rounding(name: str) -> Forms:
    return {"biu": "a", "fc": f"{name}(a)"}


_REAL_ONLY = {"fabs": "fabs", "cbrt": "cbrt"} | {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
}
_ALSO_COMPLEX = "sqrt", "exp", "log", "sinh", "cosh", "tanh"
_POWER = {"f": "b == 2 ? a * a : pow(a, b)", "c": "complex_power(a, b)"}
COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}

FUNCTIONS: dict[str, Forms] = {
    "add": {"b": "a | b", "iu": "(U)a + (U)b", "fc": "a + b"},
    "subtract": {"iu": "(U)a - (U)b", "fc": "a - b"},
    "multiply": {"b": "a & b", "iu": "(U)a * (U)b", "f": "a * b", "c": "complex_times(a, b)"},
    "divide": {"f": "a / b", "c": "complex_over(a, b)"},
    # A CPU traps at a division by zero, and at the least integer divided by -1.
    "floor_divide": {
        "i": "!b ? 0 : b == -1 ? (T)-(U)a : a / b - (a % b && (a < 0) != (b < 0))",
        "u": "b ? a / b : 0",
        "f": "floored_quotient(a, b)",
    },
    "remainder": {
        "i": "!b || b == -1 || !(a % b) ? 0 : a % b + ((a < 0) != (b < 0) ? b : 0)",
        "u": "b ? a % b : 0",
        "f": "floored_remainder(a, b)",
    },
    "fmod": {"i": "!b || b == -1 ? 0 : a % b", "u": "b ? a % b : 0", "f": "fmod(a, b)"},
    "power": {"iu": "whole_power(a, b)", **_POWER},
    "float_power": _POWER,
    "square": {"iu": "(U)a * (U)a", "f": "a * a", "c": "complex_times(a, a)"},
    "reciprocal": {
        "i": "a == 1 || a == -1 ? a : 0",
        "u": "a == 1",
        "f": "1 / a",
        "c": "all(a == 0) ? (T)(NAN) : complex_over((T)(1, 0), a)",
    },
    "negative": {"iu": "-(U)a", "fc": "-a"},
    "positive": {"iufc": "a"},
    "absolute": {"bu": "a", "i": "abs(a)", "f": "fabs(a)", "c": "hypot(a.x, a.y)"},
    "sign": {"iu": "(a > 0) - (a < 0)", "f": "isnan(a) ? a : (a > 0) - (a < 0)", "c": "unit(a)"},
    "conjugate": {"iuf": "a", "c": "(T)(a.x, -a.y)"},
    "gcd": {"iu": "common_divisor(abs(a), abs(b))"},
    "lcm": {"iu": "a ? abs(a) / common_divisor(abs(a), abs(b)) * abs(b) : 0"},
    "heaviside": {"f": "isnan(a) ? a : a == 0 ? b : a > 0"},
    "copysign": {"f": "copysign(a, b)"},
    "ldexp": {"f": "ldexp(a, (int)clamp((long)b, -9999L, 9999L))"},
    "hypot": {"f": "hypot(a, b)"},
    "arctan2": {"f": "atan2(a, b)"},
    **{name: {"f": f"{theirs}(a)"} for name, theirs in _REAL_ONLY.items()},
    **{name: {"f": f"{name}(a)", "c": f"complex_{name}(a)"} for name in _ALSO_COMPLEX},
    "sin": {"f": "sin(a)", "c": "complex_sinh(a.yx).yx"},
    "cos": {"f": "cos(a)", "c": "complex_cosh((T)(-a.y, a.x))"},
    "tan": {"f": "tan(a)", "c": "complex_tanh(a.yx).yx"},
    "exp2": {"f": "exp2(a)", "c": "complex_exp(a * REAL(M_LN2))"},
    "expm1": {"f": "expm1(a)"},
    "log2": {"f": "log2(a)", "c": "complex_log(a) * REAL(M_LOG2E)"},
    "log10": {"f": "log10(a)", "c": "complex_log(a) * REAL(M_LOG10E)"},
    "log1p": {"f": "log1p(a)", "c": "complex_log((T)(a.x + 1, a.y))"},
    "logaddexp": {"f": "a == b ? a + REAL(M_LN2) : fmax(a, b) + log1p(exp(-fabs(a - b)))"},
    "logaddexp2": {"f": "a == b ? a + 1 : fmax(a, b) + log1p(exp2(-fabs(a - b))) * REAL(M_LOG2E)"},
    **{name: {"f": "a * (REAL(M_PI) / 180)"} for name in ("deg2rad", "radians")},
    **{name: {"f": "a * (180 / REAL(M_PI))"} for name in ("rad2deg", "degrees")},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    "minimum": _extreme("<=", "a"),
    "maximum": _extreme(">=", "a"),
    "fmin": _extreme("<=", "b"),
    "fmax": _extreme(">=", "b"),
    "isnan": {"biu": "0", "f": "isnan(a)", "c": "any(isnan(a))"},
    "isinf": {"biu": "0", "f": "isinf(a)", "c": "any(isinf(a))"},
    "isfinite": {"biu": "1", "f": "isfinite(a)", "c": "all(isfinite(a))"},
    "signbit": {"f": "signbit(a)"},
    **{name: _ordering(sign) for name, sign in COMPARISONS.items()},
    "equal": {"biuf": "a == b", "c": "all(a == b)"},
    "not_equal": {"biuf": "a != b", "c": "any(a != b)"},
    "logical_and": _logical("&"),
    "logical_or": _logical("|"),
    "logical_xor": _logical("^"),
    "logical_not": {"biuf": "a == 0", "c": "all(a == 0)"},
    "bitwise_and": {"biu": "a & b"},
    "bitwise_or": {"biu": "a | b"},
    "bitwise_xor": {"biu": "a ^ b"},
    "invert": {"b": "!a", "iu": "~a"},
    "bitwise_count": {"iu": "popcount(abs(a))"},
    # OpenCL C takes the count modulo the width, where NumPy shifts everything out.
    "left_shift": {"iu": "(U)b < 8 * sizeof(T) ? (U)a << b : 0"},
    "right_shift": {"iu": "(U)b < 8 * sizeof(T) ? a >> b : -(a < 0)"},
    # These are no ufuncs.
    "astype": {"biufc": "a"},
    "where": {"b": "a ? b : c"},
    "clip": {
        "biu": "min(max(a, b), c)",
        "f": "isnan(a) ? a : isnan(b) ? b : isnan(c) ? c : fmin(fmax(a, b), c)",
    },
}


def expression_for(name: str, operands: tuple[np.dtype[Any], ...]) -> str | None:
    kinds = "".join(dtype.kind for dtype in operands)
    if name in COMPARISONS and kinds in ("iu", "ui"):  # C would take a negative for a large number.
        sign, (signed, settled) = (
            COMPARISONS[name],
            ("a", "0 {} 1") if kinds == "iu" else ("b", "1 {} 0"),
        )
        return f"{signed} < 0 ? {settled.format(sign)} : (ulong)a {sign} (ulong)b"
    return next((text for each, text in FUNCTIONS.get(name, {}).items() if kinds[0] in each), None)
