// out[columns, rows] from x[rows, columns], which have one precision.
#include "tile.h"

#if FP32
typedef uint32_t Element;
#define element_at float_at
#else
typedef uint16_t Element;
#define element_at half_at
#endif
enum { WIDTH = 32 / sizeof(Element) };

KERNEL {
    int rows = call->x_rows, columns = call->x_columns;
    const byte *x = call->x;
    byte *out = call->out;
    for (int row = 0; row < WIDTH * panels(rows, WIDTH); row++)
        for (int column = 0; column < columns; column++)
            *(Element *)(out + element_at(columns, column, row)) = row < rows ? *(Element *)(x + element_at(rows, row, column)) : 0;
}
