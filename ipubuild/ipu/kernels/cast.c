// FP16 to F143. Two panels become one, so this is not elementwise.
#include "tile.h"

KERNEL {
    int rows = call->rows, columns = call->columns;
    float scale = power_of_two(-call->scale);
    for (int column = 0; column < 32 * panels(columns, 32); column += LANES)
        for (int row = 0; row < rows; row++) {
            Floats x = column < columns ? load_halves(call->x + half_at(rows, row, column)) : splat(0);
            store_f143(call->out + f143_at(rows, row, column), choose(inside(column, columns), x * scale, splat(0)));
        }
}
