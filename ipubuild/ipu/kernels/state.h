// The FP32 state of flash attention: a row's weighted mean, then a panel with its maximum and denominator.
#include "tile.h"

INLINE byte *state_at(byte *state, int rows, int row, int column) { return state + float_at(rows, row, column); }
