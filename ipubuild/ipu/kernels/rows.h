// The FP32 statistics of a row, for kernels that need them. The compiler drops those that a kernel does not use.
#pragma once
#include "exponential.h"

// `squares` is the sum of (x - mean)^2, and `exponentials` that of e^(x - highest). It fills one panel.
typedef struct { float count, sum, mean, squares, highest, exponentials, unused[2]; } Statistics;

// Widens a row into `to`, which needs room for a multiple of 16 columns. It is in the first operand's precision.
INLINE void load_row(Floats *to, const byte *x, int rows, int row, int columns) {
    for (int i = 0; i < 4 * panels(columns, 16); i++) to[i] = load_either(x, FP32 & 1, rows, row, 4 * i, columns);
}

// e^(x - highest). It is 1 at the highest even if that is infinite, so that a part that is all hidden does no harm.
INLINE Floats relative(Floats x, float highest) { return choose(x == highest, splat(1), exponential(x - highest)); }

INLINE Statistics measured(const Floats *x, int columns) {
    int vectors = panels(columns, 4);
    Floats sum = {0}, excess = {0}, squares = {0}, exponentials = {0}, lanes = splat(x[0][0]);
    for (int i = 0; i < vectors; i++) sum += x[i];
    // The sum's rounding may be larger than the row's spread, so the mean counts from an element.
    for (int i = 0; i < vectors; i++) excess += choose(inside(4 * i, columns), x[i] - x[0][0], splat(0));
    float mean = x[0][0] + total(excess) / columns;
    for (int i = 0; i < vectors; i++) {
        Floats centred = choose(inside(4 * i, columns), x[i] - mean, splat(0));
        squares += centred * centred;
    }
    for (int i = 0; i < vectors; i++) lanes = maximum(lanes, choose(inside(4 * i, columns), x[i], lanes));
    lanes = maximum(lanes, __builtin_shufflevector(lanes, lanes, 2, 3, 0, 1));
    float highest = maximum(lanes, splat(lanes[1]))[0];
    for (int i = 0; i < vectors; i++) exponentials += choose(inside(4 * i, columns), relative(x[i], highest), splat(0));
    return (Statistics){columns, total(sum), mean, total(squares), highest, total(exponentials)};
}

// Those of a whole row, from those of its parts.
INLINE Statistics merged(const byte *statistics, int rows, int row, int parts) {
    const Statistics *first = (const Statistics *)statistics + row, *end = first + parts * rows;
    Statistics all = {.highest = first->highest};
    float excess = 0;
    for (const Statistics *part = first; part < end; part += rows) {
        all.count += part->count, all.sum += part->sum, excess += part->count * (part->mean - first->mean);
        all.highest = maximum(splat(all.highest), splat(part->highest))[0];
    }
    all.mean = first->mean + excess / all.count;
    for (const Statistics *part = first; part < end; part += rows) {
        all.squares += part->squares + part->count * (part->mean - all.mean) * (part->mean - all.mean);
        all.exponentials += part->exponentials * relative(splat(part->highest), all.highest)[0];
    }
    return all;
}

// Those of the whole row of which this shard has `x`.
INLINE Statistics row_statistics(const Call *call, const Floats *x, int row, int columns) {
#if PARTS
    return merged(call->statistics, call->rows, row, call->parts);
#else
    return measured(x, columns);
#endif
}
