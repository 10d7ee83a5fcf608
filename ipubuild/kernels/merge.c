// Folds the attention over one block of keys into the state.
#include "exponential.h"
#include "state.h"

KERNEL {
    int rows = call->argument[0], columns = 16 * panels(call->argument[1], 16), first = call->argument[2];
    for (int row = 0; row < rows; row++) {
        const float *block = (float *)(call->operand[1] + 32 * row), empty[2] = {block[0], 0};
        const float *old = first ? empty : (float *)state_at(call->operand[2], rows, row, columns);
        float maximum = old[0] > block[0] ? old[0] : block[0];
        Floats weights = exponential((Floats){old[0], block[0]} - maximum) * (Floats){old[1], block[1]};
        float statistics[8] = {maximum, weights[0] + weights[1]};
        weights /= statistics[1];
        for (int column = 0; column < columns; column += 4) {
            Floats mean = weights[1] * load_halves(call->operand[0] + half_at(rows, row, column));
            if (!first) mean += weights[0] * (Floats)wasm_v128_load(state_at(call->operand[2], rows, row, column));
            wasm_v128_store(state_at(call->operand[3], rows, row, column), (v128_t)mean);
        }
        __builtin_memcpy(state_at(call->operand[3], rows, row, columns), statistics, 32);
    }
}
