// Functions of vectors of FP32 values, for elementwise expressions. There is no libm, and so no host's own.
#pragma once
#include "exponential.h"

INLINE Floats square_root(Floats x) { return __builtin_elementwise_sqrt(x); }
INLINE Floats whole_part(Floats x) { return __builtin_elementwise_trunc(x); }
INLINE Floats rounded_down(Floats x) { return __builtin_elementwise_floor(x); }
INLINE Floats with_sign(Floats magnitude, Floats x) { return (Floats)((Ints)magnitude | ((Ints)x & INT32_MIN)); }

INLINE Floats sigmoid(Floats x) { return 1 / (1 + natural_exp(-x)); }

INLINE Floats natural_log(Floats x) {
    Ints is_subnormal = x < 0x1p-126f, bits = (Ints)choose(is_subnormal, x * 0x1p24f, x);
    Ints exponent = (bits - 0x3f3504f3) >> 23;  // It leaves a mantissa between the roots of 1/2 and 2.
    Floats mantissa = (Floats)(bits - (exponent << 23)), s = (mantissa - 1) / (mantissa + 1), z = s * s;
    Floats series = 2 * s * (1 + z * (1.f / 3 + z * (1.f / 5 + z * (1.f / 7 + z * (1.f / 9)))));
    Floats finite = series + __builtin_convertvector(exponent - (is_subnormal & 24), Floats) * 0.69314718f;
    return choose(x > 0, choose(x == INFINITY, x, finite), choose(x == 0, splat(-INFINITY), splat(NAN)));
}

// log(1 + x), which keeps the digits of a small x.
INLINE Floats log_one_plus(Floats x) {
    Floats sum = 1 + x;
    return choose(sum == 1, x, natural_log(sum) * (x / (sum - 1)));
}

// sin(x + half_turns * pi). Whole half turns come off in double precision, which tells them apart up to 2^40.
INLINE Floats sine(Floats x, double half_turns) {
    Floats r;
    for (int lane = 0; lane < LANES; lane++) {
        double all = x[lane] * 0.31830988618379067 + half_turns, whole = __builtin_rint(all);
        r[lane] = (all - whole) * (__builtin_rint(whole / 2) == whole / 2 ? 3.141592653589793 : -3.141592653589793);
    }
    Floats z = r * r, tail = 1.f / 5040 - z * (1.f / 362880 - z * (1.f / 39916800));
    return choose(absolute(x) < 0x1p40f, r * (1 - z * (1.f / 6 - z * (1.f / 120 - z * tail))), splat(NAN));
}

INLINE Floats hyperbolic_tangent(Floats x) {
    Floats z = x * x, near_zero = x * (1 - z * (1.f / 3 - z * (2.f / 15 - z * (17.f / 315))));
    return choose(z < 0.04f, near_zero, 2 * sigmoid(2 * x) - 1);
}

// 1 - erf(z) for z >= 0, by formula 7.1.26 of Abramowitz and Stegun (error below 1.5e-7).
INLINE Floats error_tail(Floats z) {
    Floats t = 1 / (1 + 0.3275911f * z);
    Floats series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return series * exponential(-z * z);
}

INLINE Floats error_function(Floats x) {
    Floats z = x * x, near_zero = 1.12837917f * x * (1 - z * (1.f / 3 - z * (1.f / 10 - z * (1.f / 42))));
    return choose(z < 0.04f, near_zero, with_sign(1 - error_tail(absolute(x)), x));
}

INLINE Floats exact_gelu(Floats x) {
    Floats tail = 0.5f * error_tail(absolute(x) * 0.70710678f);
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE Floats tanh_gelu(Floats x) { return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x))); }

// As C's pow: a negative x needs a whole y.
INLINE Floats power(Floats x, Floats y) {
    Floats size = choose((y == 0) | (absolute(x) == 1), splat(1), natural_exp(y * natural_log(absolute(x))));
    Ints is_whole = whole_part(y) == y, is_odd = is_whole & (whole_part(0.5f * y) != 0.5f * y);
    return choose((x < 0) & (x > -INFINITY) & ~is_whole, splat(NAN), choose(is_odd, with_sign(size, x), size));
}
