// What a norm needs of the statistics of one part of each row.
#include "rows.h"

KERNEL {
    Floats x[row_vectors(call->x_columns)];
    for (int row = 0; row < call->rows; row++) {
        load_row(x, call->x, call->rows, row, call->x_columns);
        Statistics part = measured(x, call->x_columns);
        store_eight(call->out + 32 * row, (float[8]){part.count, part.sum, part.mean, part.squares});
    }
}
