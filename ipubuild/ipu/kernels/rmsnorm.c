// Divides each row by its root mean square, and applies a gain.
#include "rows.h"

KERNEL {
    int rows = call->rows, columns = call->columns, vectors = 4 * panels(columns, 16);
    Floats x[vectors];
    for (int row = 0; row < rows; row++) {
        load_row(x, call->x, rows, row, columns);
        Statistics all = row_statistics(call, x, row, columns);
        float scale = 1 / __builtin_sqrtf(all.squares / all.count + all.mean * all.mean + call->epsilon);
        for (int i = 0; i < vectors; i++)
            STORE(out, rows, row, 4 * i, columns, x[i] * scale * LOAD(gain, 1, 0, 4 * i, columns));
    }
}
