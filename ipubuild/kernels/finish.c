// Rounds the state of flash attention to its FP16 result.
#include "state.h"

KERNEL {
    int rows = call->argument[0], columns = 16 * panels(call->argument[1], 16);
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column += 4) {
            Floats mean = (Floats)wasm_v128_load(state_at(call->operand[0], rows, row, column));
            store_halves(call->operand[1] + half_at(rows, row, column), mean);
        }
}
