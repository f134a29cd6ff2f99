"""The functions that `functions.py` needs and OpenCL C lacks.

`T` is the operands' type, and `R` that of its real part. Infinities and NaN follow Annex G of the C
standard, as NumPy's do. A helper may use those before it.
"""

from __future__ import annotations

import re

_HELPERS = """
T whole_power(T a, T b) {
    if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0;
    U result = 1;
    for (U factor = a; b; b >>= 1, factor *= factor)
        if (b & 1) result *= factor;
    return result;
}

U common_divisor(U a, U b) {
    while (b) {
        U rest = a % b;
        a = b, b = rest;
    }
    return a;
}

T floored_remainder(T a, T b) {
    T rest = fmod(a, b);
    return rest == 0 ? copysign(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

T floored_quotient(T a, T b) {
    if (b == 0) return a / b;
    T rest = fmod(a, b), whole = rint((a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)));
    return whole == 0 ? copysign(whole, a / b) : whole;
}

T unit(T a) {
    if (all(isinf(a))) return (T)(NAN);
    if (any(isinf(a))) return isinf(a.x) ? (T)(sign(a.x), 0) : (T)(0, sign(a.y));
    return all(a == 0) ? a : a / hypot(a.x, a.y);
}

T complex_times(T a, T b) {
    return (T)(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

T complex_over(T a, T b) {
    if (all(b == 0)) return a / fabs(b);
    if (!(fabs(b.x) >= fabs(b.y))) a = (T)(a.y, -a.x), b = (T)(b.y, -b.x);
    R ratio = b.y / b.x;
    return (T)(a.x + a.y * ratio, a.y - a.x * ratio) / (b.x + b.y * ratio);
}

T complex_sqrt(T a) {
    if (isinf(a.y)) return (T)(INFINITY, a.y);
    if (all(a == 0)) return (T)(0, a.y);
    R scale = any(fabs(a) > 1) ? 0.5f : 2;
    T b = a * (scale * scale);
    R large = sqrt((fabs(b.x) + hypot(b.x, b.y)) / 2) / scale, small = fabs(a.y) / (2 * large);
    return a.x >= 0 ? (T)(large, copysign(small, a.y)) : (T)(small, copysign(large, a.y));
}

T complex_exp(T a) {
    if (a.y == 0) return (T)(exp(a.x), a.y);
    if (isinf(a.x) && !isfinite(a.y)) return a.x < 0 ? (T)(0) : (T)(a.x, NAN);
    R root = exp(a.x / 2);
    return (T)(cos(a.y), sin(a.y)) * root * root;
}

T complex_log(T a) {
    R size = hypot(a.x, a.y);
    R real = isinf(size) ? log(hypot(a.x / 2, a.y / 2)) + REAL(M_LN2) : log(size);
    return (T)(real, atan2(a.y, a.x));
}

T complex_power(T a, T b) {
    if (all(b == 0)) return (T)(1, 0);
    if (all(a == 0)) return b.x > 0 ? (T)(0) : (T)(NAN);
    if (b.y != 0 || b.x != rint(b.x) || fabs(b.x) >= 100)
        return complex_exp(complex_times(b, complex_log(a)));
    int left = fabs(b.x);
    for (; !(left & 1); left >>= 1) a = complex_times(a, a);
    T result = a;
    while (left >>= 1) {
        a = complex_times(a, a);
        if (left & 1) result = complex_times(result, a);
    }
    return b.x < 0 ? complex_over((T)(1, 0), result) : result;
}

T complex_sinh(T a) {
    if (a.y == 0) return (T)(sinh(a.x), a.y);
    if ((a.x == 0 || isinf(a.x)) && !isfinite(a.y)) return (T)(fabs(a.x), NAN);
    return (T)(sinh(a.x) * cos(a.y), cosh(a.x) * sin(a.y));
}

T complex_cosh(T a) {
    if (a.y == 0 || a.x == 0) return (T)(cosh(a.x) * cos(a.y), 0);
    if (isinf(a.x) && !isfinite(a.y)) return (T)(INFINITY, NAN);
    return (T)(cosh(a.x) * cos(a.y), sinh(a.x) * sin(a.y));
}

T complex_tanh(T a) {
    if (a.y == 0 || isinf(a.x)) return (T)(tanh(a.x), copysign((R)0, a.y));
    if (a.x == 0) return (T)(a.x, tan(a.y));
    R c = cos(a.y), s = sin(a.y), h = sinh(a.x);
    if (fabs(a.x) > 20 && isfinite(a.y)) return (T)(sign(a.x), 4 * s * c * exp(-2 * fabs(a.x)));
    return (T)(h * cosh(a.x), s * c) / (c * c + h * h);
}
"""

_BY_NAME = {re.split(r"\W", text.strip())[1]: text for text in _HELPERS.split("\n\n")}


def needed_by(code: str) -> str:
    """Only those, since a build's time goes by its text."""
    found = ""
    for name, text in reversed(_BY_NAME.items()):
        if f"{name}(" in code or f"{name}(" in found:
            found = f"static {text.strip()}\n{found}"
    return found
