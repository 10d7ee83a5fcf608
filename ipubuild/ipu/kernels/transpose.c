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
    for (int first = 0; first < rows; first += WIDTH)
        for (int column = 0; column < columns; column++) {
            const Element *from = (const Element *)(x + element_at(rows, first, column));
            Element *to = (Element *)(out + element_at(columns, column, first));
            if (first + WIDTH <= rows) UNROLLED for (int i = 0; i < WIDTH; i++) to[i] = from[i * WIDTH];
            else ROLLED for (int i = 0; i < WIDTH; i++) to[i] = first + i < rows ? from[i * WIDTH] : 0;
        }
}
