// Rounds the state of flash attention to its FP16 result.
#include "tile.h"

KERNEL {
    int rows = call->rows, columns = 16 * panels(call->columns, 16);
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column += LANES)
            store_halves(call->out + half_at(rows, row, column), load_either(call->state, 1, rows, row, column, columns));
}
