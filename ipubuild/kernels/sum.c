// Adds matrices that lie one after another.
#include "tile.h"

KERNEL {
    int size = call->argument[0] * panels(call->argument[1], 16) * 32, partials = call->argument[2];
    const byte *x = call->operand[0];
    byte *out = call->operand[1];
    for (int at = 0; at < size; at += 8) {
        Floats sum = {0};
        for (int partial = 0; partial < partials; partial++) sum += load_halves(x + partial * size + at);
        store_halves(out + at, sum);
    }
}
