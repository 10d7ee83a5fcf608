// FP16 to F143. Two panels become one, so this is not elementwise.
#include "tile.h"

KERNEL {
    int rows = call->argument[0], columns = call->argument[1];
    float scale = power_of_two(-call->argument[2]);
    for (int column = 0; column < 32 * panels(columns, 32); column += 4)
        for (int row = 0; row < rows; row++) {
            Floats x = column < columns ? load_halves(call->operand[0] + half_at(rows, row, column)) : splat(0);
            store_f143(call->operand[1] + f143_at(rows, row, column), x * scale);
        }
}
