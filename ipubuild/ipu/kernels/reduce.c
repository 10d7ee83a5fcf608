// The sum or the maximum of each row, times a multiplier, as a matrix of one column.
#include "rows.h"

KERNEL {
    int rows = call->rows, columns = call->x_columns;
    Floats x[row_vectors(columns)];
    for (int row = 0; row < rows; row++) {
        load_row(x, call->x, rows, row, columns);
        Statistics all = row_statistics(call, x, row, columns);
        for (int column = 0; column < 16; column += LANES)
            STORE(out, rows, row, column, 1, splat((MAXIMUM ? all.highest : all.sum) * call->multiplier));
    }
}
