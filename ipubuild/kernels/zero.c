// Clears a shard that a copy will not cover.
#include "tile.h"

KERNEL { __builtin_memset(call->operand[0], 0, call->argument[0]); }
