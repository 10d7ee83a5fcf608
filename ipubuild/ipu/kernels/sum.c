// Adds matrices that lie one after another.
#include "tile.h"

KERNEL {
    int size = call->rows * panels(call->columns, 16) * 32, partials = call->count;
    const byte *x = call->x;
    byte *out = call->out;
    for (int at = 0; at < size; at += 2 * LANES) {
        Floats sum = {0};
        for (int partial = 0; partial < partials; partial++) sum += load_halves(x + partial * size + at);
        store_halves(out + at, sum);
    }
}
