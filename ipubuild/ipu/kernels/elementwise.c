// Every generated kernel. EXPRESSION loads its operands with the macros below, and works in FP32.
#include "functions.h"

#define MATRIX(name) LOAD(name, rows, row, column, columns)
#define ROW(name) LOAD(name, 1, 0, column, columns)
#define COLUMN(name) splat(LOAD(name, rows, row, 0, 1)[0])
#define ELEMENT(name) splat(LOAD(name, 1, 0, 0, 1)[0])
#define NUMBER(name) splat(call->name)
#define TILED(name) load_halves(call->name + half_at(call->name##_rows, row, column))
#define DOWN(name) splat(load_halves(call->name + (call->first_row + row) / LANES * 2 * LANES)[(call->first_row + row) % LANES])
#define PARTIALS(name) summed(call->name + half_at(rows, row, column), rows * panels(columns, 16) * 32, call->count)

INLINE Floats summed(const byte *first, int stride, int count) {
    Floats sum = {0};
    for (int partial = 0; partial < count; partial++) sum += load_halves(first + partial * stride);
    return sum;
}

KERNEL {
    int rows = call->rows, columns = call->columns;
    for (int column = 0; column < 16 * panels(columns, 16); column += LANES)
        for (int row = 0; row < rows; row++)
            STORE(out, rows, row, column, columns, EXPRESSION);
}
