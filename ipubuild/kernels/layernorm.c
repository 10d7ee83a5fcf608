// Normalises each row, with FP32 statistics. Zero padding in the gain and bias keeps the result's zero.
#include "tile.h"

KERNEL {
    int rows = call->argument[0], columns = call->argument[1], vectors = 4 * panels(columns, 16);
    Floats x[vectors];
    for (int row = 0; row < rows; row++) {
        Floats sum = {0}, squares = {0};
        for (int i = 0; i < vectors; i++) sum += x[i] = load_halves(call->operand[0] + half_at(rows, row, 4 * i));
        float mean = total(sum) / columns;
        for (int i = 0; i < vectors; i++) {
            x[i] = choose(inside(4 * i, columns), x[i] - mean, splat(0));
            squares += x[i] * x[i];
        }
        float scale = 1 / __builtin_sqrtf(total(squares) / columns + from_bits(call->argument[2]));
        for (int i = 0; i < vectors; i++) {
            Floats gain = load_halves(call->operand[1] + 8 * i), bias = load_halves(call->operand[2] + 8 * i);
            store_halves(call->operand[3] + half_at(rows, row, 4 * i), x[i] * scale * gain + bias);
        }
    }
}
