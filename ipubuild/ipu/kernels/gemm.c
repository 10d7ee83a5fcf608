// out[rows, columns] = left[rows, inner] x right[columns, inner] transposed, summed in FP32 and rounded once.
// Four lanes each sum every fourth product, and are then added in pairs. So a vector serves LANES / 4 columns.
#include "tile.h"

enum { WIDTH = FP8 ? 32 : 16 };  // The values that a row has in a panel.

// Those widen to FOURS times four lanes. A target may have a closer packing, which its multiply_add understands.
#ifndef FOURS
#define FOURS (WIDTH / 4)
INLINE void widen_cell(Four *to, const byte *cell) {
    UNROLLED for (int i = 0; i < WIDTH; i += LANES)
        *(Floats *)(to + i / 4) = FP8 ? load_f143(cell + i) : load_halves(cell + 2 * i);
}
#endif

#define EVEN(lane) 2 * lane
#define ODD(lane) 2 * lane + 1
#define OF_FOUR(lane) lane % 4
#define shuffle(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#define ALIGNED __attribute__((aligned(sizeof(Floats))))

INLINE Floats pair_sums(Floats a, Floats b) { return shuffle(a, b, EVEN) + shuffle(a, b, ODD); }

// Lays the right operand out as [column / LANES][panel][FOURS][column % LANES].
INLINE void widen_right(Four *to, const byte *from, int columns, int depth) {
    for (int panel = 0; panel < depth; panel++)
        for (int first = 0; first < columns; first += LANES) {
            Four *group = to + (first * depth + panel * LANES) * FOURS, cell[FOURS] ALIGNED;
            ROLLED for (int column = 0; column < LANES; column++, from += 32) {
                widen_cell(cell, from);
                UNROLLED for (int i = 0; i < FOURS; i++) group[i * LANES + column] = cell[i];
            }
        }
}

// Lays `count` rows from `first` on out as [panel][row][FOURS]. Rows past the end repeat the first.
INLINE void widen_left(Four *to, const byte *from, int rows, int depth, int first, int count) {
    from += 32 * first;
    for (int panel = 0; panel < depth; panel++, from += 32 * rows)
        UNROLLED for (int r = 0; r < count; r++, to += FOURS) widen_cell(to, from + 32 * (first + r < rows ? r : 0));
}

// `count` rows by LANES columns.
INNER_LOOP void dot_products(Floats *out, const Four *left, const Floats *right, int depth, int count) {
    Floats sums[BLOCK][4] = {0};
    for (int panel = 0; panel < depth; panel++, left += count * FOURS)
        for (int step = 0; step < FOURS; step++, right += 4)
            UNROLLED for (int i = 0; i < 4; i++)
                UNROLLED for (int r = 0; r < count; r++) {
                    Four x = left[r * FOURS + step];
                    sums[r][i] = multiply_add(sums[r][i], shuffle(x, x, OF_FOUR), right[i]);
                }
    UNROLLED for (int r = 0; r < count; r++)
        out[r] = pair_sums(pair_sums(sums[r][0], sums[r][1]), pair_sums(sums[r][2], sums[r][3]));
}

INLINE void multiply_rows(const Call *call, Four *left, const Four *right, int first, int count) {
    int rows = call->rows, columns = 16 * panels(call->columns, 16), depth = panels(call->left_columns, WIDTH);
    float scale = power_of_two(2 * call->scale);
    widen_left(left, call->left, rows, depth, first, count);
    for (int column = 0; column < columns; column += LANES) {
        byte *out = call->out + half_at(rows, first, column);
        Floats results[BLOCK];
        dot_products(results, left, (Floats *)(right + column * depth * FOURS), depth, count);
        UNROLLED for (int r = 0; r < count; r++)
            if (first + r < rows) store_halves(out + 32 * r, results[r] * scale);
    }
}

KERNEL {
    int rows = call->rows, columns = 16 * panels(call->columns, 16), depth = panels(call->left_columns, WIDTH), row = 0;
    Four left[depth * BLOCK * FOURS] ALIGNED, right[columns * depth * FOURS] ALIGNED;
    widen_right(right, call->right, columns, depth);
    for (; BLOCK > 2 && rows - row >= BLOCK - 1; row += BLOCK) multiply_rows(call, left, right, row, BLOCK);
    for (; row < rows; row += 2) multiply_rows(call, left, right, row, 2);
}
