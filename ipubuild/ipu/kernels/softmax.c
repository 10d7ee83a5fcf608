// The softmax of each row of attention's scores times a multiplier, less the keys that a mask hides.
// Its maximum and denominator go to an FP32 matrix of their own. A row with every key hidden becomes zeros.
#include "exponential.h"

#define HIDDEN (-INFINITY)

// A mask in FP16 hides a key from -65504 down. One in FP32 is just added, and the sum may be finite.
INLINE Floats score(const Call *call, int row, int column) {
    Floats product = load_halves(call->x + half_at(call->rows, row, column)), x = product * call->multiplier;
    Ints seen = inside(column, call->columns), overflows = absolute(product) == INFINITY;
#if MASKED
    Floats mask = LOAD(mask, BY_ROW ? 1 : call->rows, BY_ROW ? 0 : row, column, call->columns);
    Ints is_swamped = (mask <= -0x1p41f) | (overflows & (mask <= -0x1p24f));
    x = choose(is_swamped, mask, x + mask), overflows &= ~is_swamped;
    if (!IS_FP32(mask)) seen &= ~(mask <= -65504);
#endif
#if PADDED
    seen &= load_halves(call->padding + 2 * column) != 0;
#endif
#if CAUSAL
    seen &= inside(column, call->first_row + row + call->diagonal + 1);
#endif
#if MASKED || PADDED || CAUSAL
    trap_overflow(overflows & seen);  // The product did not, as it cannot tell which scores are hidden.
#endif
    return choose(seen, x, splat(HIDDEN));
}

KERNEL {
    int rows = call->rows, columns = call->columns, used = panels(columns, LANES), width = FP8 ? 32 : 16;
    Floats x[used];
    for (int row = 0; row < rows; row++) {
        Floats lanes = splat(-0x1.fffffep127f);
        for (int i = 0; i < used; i++) {
            x[i] = score(call, row, LANES * i);
            lanes = choose(x[i] > lanes, x[i], lanes);
        }
        float highest = __builtin_reduce_maximum(lanes) + 0.f;  // Whichever zero came first, this is the positive one.
        Four sum = {0};
        for (int i = 0; i < used; i++) {
            x[i] = choose(x[i] != HIDDEN, exponential(x[i] - highest), splat(0));
            sum = accumulated(sum, x[i]);
        }
        float denominator = total(sum), scale = denominator == 0 ? 0 : power_of_two(-call->scale) / denominator;
        for (int column = 0; column < width * panels(columns, width); column += LANES) {
            Floats probabilities = column < columns ? x[column / LANES] * scale : splat(0);
            probabilities = choose(inside(column, columns), probabilities, splat(0));
            if (FP8) store_f143(call->out + f143_at(rows, row, column), probabilities);
            else store_halves(call->out + half_at(rows, row, column), probabilities);
        }
        store_eight(call->statistics + 32 * row, (float[8]){highest, denominator});
    }
}
