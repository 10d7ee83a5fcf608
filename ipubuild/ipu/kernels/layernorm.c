// Gives each row a mean of 0 and a variance of 1, and then applies a gain and a bias.
#include "rows.h"

KERNEL {
    int rows = call->rows, columns = call->columns, vectors = row_vectors(columns);
    Floats x[vectors];
    for (int row = 0; row < rows; row++) {
        load_row(x, call->x, rows, row, columns);
        Statistics all = row_statistics(call, x, row, columns);
        float scale = 1 / __builtin_sqrtf(all.squares / all.count + call->epsilon);
        for (int i = 0; i < vectors; i++) {
            Floats gain = LOAD(gain, 1, 0, LANES * i, columns), bias = LOAD(bias, 1, 0, LANES * i, columns);
            STORE(out, rows, row, LANES * i, columns, (x[i] - all.mean) * scale * gain + bias);
        }
    }
}
