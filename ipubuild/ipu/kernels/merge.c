// Folds the attention over one block of keys into the state.
// The state is in FP32: a row's weighted mean, then a panel with its maximum and denominator.
#include "exponential.h"

KERNEL {
    int rows = call->rows, columns = 16 * panels(call->x_columns, 16), first = call->first;
    for (int row = 0; row < rows; row++) {
        const float *block = (float *)(call->statistics + 32 * row), empty[2] = {block[0], 0};
        const float *old = first ? empty : (float *)(call->state + float_at(rows, row, columns));
        float highest = old[0] > block[0] ? old[0] : block[0];
        Floats weights = exponential((Floats){old[0], block[0]} - highest) * (Floats){old[1], block[1]};
        float statistics[8] = {highest, weights[0] + weights[1]};
        if (statistics[1]) weights /= statistics[1];  // A mask may have hidden every key so far.
        for (int column = 0; column < columns; column += LANES) {
            Floats mean = weights[1] * load_halves(call->x + half_at(rows, row, column));
            if (!first) mean += weights[0] * load_either(call->state, 1, rows, row, column, columns);
            store_either(call->out, 1, rows, row, column, columns, mean);
        }
        store_eight(call->out + float_at(rows, row, columns), statistics);
    }
}
