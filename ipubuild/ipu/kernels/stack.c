// The sum or the maximum of matrices that lie one after another, times a multiplier.
#include "tile.h"

KERNEL {
    int rows = call->rows, columns = call->columns, size = rows * panels(columns, IS_FP32(x) ? 8 : 16) * 32;
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < 16 * panels(columns, 16); column += LANES) {
            Floats all = LOAD(x, rows, row, column, columns);
            for (int next = 1; next < call->count; next++) {
                Floats x = load_either(call->x + next * size, IS_FP32(x), rows, row, column, columns);
                all = MAXIMUM ? maximum(all, x) : all + x;
            }
            STORE(out, rows, row, column, columns, all * call->multiplier);
        }
}
