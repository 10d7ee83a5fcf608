#pragma once
#include "tile.h"

// e^x to about one part in a million, with x held to [-80, 80]. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    x = at_most(at_least(x, -80), 80);
    Floats shifted = x * 1.44269504f + 0x1.8p23f;  // Its low bits are the nearest power of two.
    Floats power = shifted - 0x1.8p23f;
    Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * (Floats)((((Ints)shifted & 0xff) + 127 & 0xff) << 23);
}

// e^x over all of FP32's range, with infinity above it and zero below.
INLINE Floats natural_exp(Floats x) {
    Floats root = exponential(0.5f * x);
    return root * root;
}
