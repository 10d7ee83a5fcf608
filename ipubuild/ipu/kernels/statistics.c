// The statistics of one part of each row.
#include "rows.h"

KERNEL {
    Floats x[4 * panels(call->x_columns, 16)];
    for (int row = 0; row < call->rows; row++) {
        load_row(x, call->x, call->rows, row, call->x_columns);
        ((Statistics *)call->out)[row] = measured(x, call->x_columns);
    }
}
