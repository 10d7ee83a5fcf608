// Divides each row by its root mean square, and applies a gain.
#include "rows.h"

KERNEL {
    int rows = call->rows, columns = call->columns, vectors = row_vectors(columns);
    Floats x[vectors];
    for (int row = 0; row < rows; row++) {
        load_row(x, call->x, rows, row, columns);
        Statistics all = row_statistics(call, x, row, columns);
        float scale = 1 / __builtin_sqrtf(all.squares / all.count + all.mean * all.mean + call->epsilon);
        for (int i = 0; i < vectors; i++)
            STORE(out, rows, row, LANES * i, columns, x[i] * scale * LOAD(gain, 1, 0, LANES * i, columns));
    }
}
