// x + y, where y has the rows of x or just one.
#include "tile.h"

KERNEL {
    int rows = call->argument[0], columns = 16 * panels(call->argument[1], 16), broadcast = call->argument[2];
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column += 4) {
            int at = half_at(rows, row, column);
            Floats y = load_halves(call->operand[1] + (broadcast ? 2 * column : at));
            store_halves(call->operand[2] + at, load_halves(call->operand[0] + at) + y);
        }
}
