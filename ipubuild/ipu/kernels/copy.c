// Copies rows of bytes between two strided places.
#include "tile.h"

KERNEL {
    for (int row = 0; row < call->count; row++)
        __builtin_memcpy(call->out + row * call->out_stride, call->x + row * call->x_stride, call->size);
}
