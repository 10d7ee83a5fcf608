// Copies rows of bytes between two strided places.
#include "tile.h"

KERNEL {
    for (int row = 0; row < call->argument[1]; row++)
        __builtin_memcpy(call->operand[1] + row * call->argument[3], call->operand[0] + row * call->argument[2], call->argument[0]);
}
