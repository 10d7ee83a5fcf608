// out[columns, rows] from x[rows, columns], in FP16.
#include "tile.h"

KERNEL {
    int rows = call->x_rows, columns = call->x_columns;
    const byte *x = call->x;
    byte *out = call->out;
    for (int row = 0; row < 16 * panels(rows, 16); row++)
        for (int column = 0; column < columns; column++)
            *(uint16_t *)(out + half_at(columns, column, row)) = row < rows ? *(uint16_t *)(x + half_at(rows, row, column)) : 0;
}
