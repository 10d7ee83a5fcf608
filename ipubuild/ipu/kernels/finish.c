// Rounds the state of flash attention to its FP16 result.
#include "state.h"

KERNEL {
    int rows = call->rows, columns = 16 * panels(call->columns, 16);
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column += 4) {
            Floats mean = (Floats)wasm_v128_load(state_at(call->state, rows, row, column));
            store_halves(call->out + half_at(rows, row, column), mean);
        }
}
