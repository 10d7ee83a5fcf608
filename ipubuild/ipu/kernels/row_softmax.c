// The softmax of each row.
#include "rows.h"

KERNEL {
    int rows = call->rows, columns = call->columns, vectors = row_vectors(columns);
    Floats x[vectors];
    for (int row = 0; row < rows; row++) {
        load_row(x, call->x, rows, row, columns);
        Statistics all = row_statistics(call, x, row, columns);
        for (int i = 0; i < vectors; i++)
            STORE(out, rows, row, LANES * i, columns, natural_exp(x[i] - all.highest) / all.exponentials);
    }
}
