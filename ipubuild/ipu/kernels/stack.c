// The sum or the maximum of matrices that lie one after another, times a multiplier.
#include "tile.h"

KERNEL {
    int size = call->rows * panels(call->columns, 16) * 32;
    for (int at = 0; at < size; at += 8) {
        Floats all = load_halves(call->x + at);
        for (int next = 1; next < call->count; next++) {
            Floats x = load_halves(call->x + next * size + at);
            all = MAXIMUM ? maximum(all, x) : all + x;
        }
        store_halves(call->out + at, all * call->multiplier);
    }
}
