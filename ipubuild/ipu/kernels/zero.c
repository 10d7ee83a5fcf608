// Clears a shard that a copy will not cover.
#include "tile.h"

KERNEL { __builtin_memset(call->out, 0, call->size); }
