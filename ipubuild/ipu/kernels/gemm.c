// out[rows, columns] = left[rows, inner] x right[columns, inner] transposed, summed in FP32 and rounded once.
#include "tile.h"

#if FP8
enum { WIDTH = 32 };
#define load load_f143
#else
enum { WIDTH = 16 };
#define load load_halves
#endif
enum { BLOCK = 2 };  // Rows of four accumulators: what the host's registers hold without spilling.

INLINE Floats pair_sums(Floats a, Floats b) {
    return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
}

// Widens `count` rows from `first` on, interleaved four values at a time. Rows past the end repeat the last.
static void widen_rows(Floats *to, const byte *from, int rows, int depth, int first, int count) {
    for (int r = 0; r < count; r++)
        for (int panel = 0; panel < depth; panel++) {
            const byte *cell = from + (panel * rows + (first + r < rows ? first + r : rows - 1)) * 32;
            for (int i = 0; i < WIDTH / 4; i++) to[(panel * WIDTH / 4 + i) * count + r] = load(cell + i * 128 / WIDTH);
        }
}

// BLOCK rows by four columns. In a function of its own, the host keeps the sums in registers.
static __attribute__((noinline)) void dot_products(Floats *out, const Floats *left, const Floats *right, int steps) {
    Floats sums[BLOCK][4] = {0};
    const Floats *end = right + 4 * steps;
#pragma clang loop unroll(disable)
    do {
#pragma clang loop unroll(full)
        for (int i = 0; i < 4 * BLOCK; i++) sums[i / 4][i % 4] += left[i / 4] * right[i % 4];
        left += BLOCK;
    } while ((right += 4) != end);
#pragma clang loop unroll(full)
    for (int r = 0; r < BLOCK; r++) out[r] = pair_sums(pair_sums(sums[r][0], sums[r][1]), pair_sums(sums[r][2], sums[r][3]));
}

KERNEL {
    int rows = call->rows, columns = 16 * panels(call->columns, 16);
    int depth = panels(call->left_columns, WIDTH), steps = depth * WIDTH / 4;
    float scale = power_of_two(2 * call->scale);
    byte *out = call->out;
    Floats left[steps][BLOCK], right[columns / 4][steps][4], results[columns / 4][BLOCK];
    for (int group = 0; group < columns / 4; group++)
        widen_rows(right[group][0], call->right, columns, depth, 4 * group, 4);

    for (int row = 0; row < rows; row += BLOCK) {
        widen_rows(left[0], call->left, rows, depth, row, BLOCK);
        for (int group = 0; group < columns / 4; group++)
            dot_products(results[group], left[0], right[group][0], steps);
        for (int r = 0; r < BLOCK && row + r < rows; r++)
            for (int group = 0; group < columns / 4; group++)
                store_halves(out + half_at(rows, row + r, 4 * group), results[group][r] * scale);
    }
}
