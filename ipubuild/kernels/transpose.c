// out[columns, rows] from x[rows, columns], in FP16.
#include "tile.h"

KERNEL {
    int rows = call->argument[0], columns = call->argument[1];
    const byte *x = call->operand[0];
    byte *out = call->operand[1];
    for (int row = 0; row < 16 * panels(rows, 16); row++)
        for (int column = 0; column < columns; column++)
            *(uint16_t *)(out + half_at(columns, column, row)) = row < rows ? *(uint16_t *)(x + half_at(rows, row, column)) : 0;
}
