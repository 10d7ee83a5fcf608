// GELU in its exact or its tanh form, of x or of x plus a row of biases.
#include "exponential.h"

INLINE Floats gelu(Floats x) {
#if EXACT
    // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun (error below 1.5e-7).
    Floats z = (Floats)wasm_f32x4_abs((v128_t)x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    Floats series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    Floats tail = 0.5f * series * exponential(-z * z);
    return x * choose(x < 0, tail, 1 - tail);
#else
    return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
#endif
}

KERNEL {
    int rows = call->argument[0], columns = 16 * panels(call->argument[1], 16);
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column += 4) {
            int at = half_at(rows, row, column);
            Floats x = load_halves(call->operand[0] + at);
            if (BIAS) x += load_halves(call->operand[1] + 2 * column);
            store_halves(call->operand[1 + BIAS] + at, gelu(x));
        }
}
