// The FP32 statistics of a row, for kernels that need them. The compiler drops those that a kernel does not use.
#pragma once
#include "exponential.h"

// `squares` is the sum of (x - mean)^2, and `exponentials` that of e^(x - highest). It fills one panel.
typedef struct { float count, sum, mean, squares, highest, exponentials, unused[2]; } Statistics;

INLINE int row_vectors(int columns) { return 16 / LANES * panels(columns, 16); }

// Widens a row into `to`, which needs room for its row_vectors. It is in the first operand's precision.
INLINE void load_row(Floats *to, const byte *x, int rows, int row, int columns) {
    for (int i = 0; i < row_vectors(columns); i++) to[i] = load_either(x, FP32 & 1, rows, row, LANES * i, columns);
}

// e^(x - highest). It is 1 at the highest even if that is infinite, so that a part that is all hidden does no harm.
INLINE Floats relative(Floats x, float highest) { return choose(x == highest, splat(1), exponential(x - highest)); }

INLINE Statistics measured(const Floats *x, int columns) {
    int vectors = panels(columns, LANES);
    Four sum = {0}, excess = {0}, squares = {0}, exponentials = {0};
    Floats lanes = splat(x[0][0]);
    for (int i = 0; i < vectors; i++) {
        Ints is_inside = inside(LANES * i, columns);
        sum = accumulated(sum, choose(is_inside, x[i], splat(0)));
        // The sum's rounding may be larger than the row's spread, so the mean counts from an element.
        excess = accumulated(excess, choose(is_inside, x[i] - x[0][0], splat(0)));
        lanes = maximum(lanes, choose(is_inside, x[i], lanes));
    }
    float mean = x[0][0] + total(excess) / columns, highest = __builtin_reduce_maximum(lanes);
    for (int i = 0; i < vectors; i++) {
        Ints is_inside = inside(LANES * i, columns);
        Floats centred = choose(is_inside, x[i] - mean, splat(0));
        squares = accumulated(squares, centred * centred);
        exponentials = accumulated(exponentials, choose(is_inside, relative(x[i], highest), splat(0)));
    }
    return (Statistics){columns, total(sum), mean, total(squares), highest, total(exponentials)};
}

// Those of a whole row, from those of its parts.
INLINE Statistics merged(const byte *statistics, int rows, int row, int parts) {
    const Statistics *first = (const Statistics *)statistics + row, *end = first + parts * rows;
    Statistics all = {.highest = first->highest};
    float excess = 0;
    for (const Statistics *part = first; part < end; part += rows) {
        all.count += part->count, all.sum += part->sum, excess += part->count * (part->mean - first->mean);
        all.highest = __builtin_elementwise_maximum(all.highest, part->highest);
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
