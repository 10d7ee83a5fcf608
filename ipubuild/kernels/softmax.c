// The softmax of each row times a multiplier. Its maximum and denominator go to an FP32 matrix of their own.
#include "exponential.h"

KERNEL {
    int rows = call->argument[0], columns = call->argument[1];
    int vectors = FP8 ? 8 * panels(columns, 32) : 4 * panels(columns, 16), used = panels(columns, 4);
    float multiplier = from_bits(call->argument[2]);
    Floats x[vectors];
    for (int row = 0; row < rows; row++) {
        Floats lowest = splat(-__builtin_inff()), highest = lowest, sum = {0};
        for (int i = 0; i < used; i++) {
            Floats scores = load_halves(call->operand[0] + half_at(rows, row, 4 * i));
            x[i] = choose(inside(4 * i, columns), scores * multiplier, lowest);
            highest = choose(x[i] > highest, x[i], highest);
        }
        float maximum = highest[0];
        for (int lane = 1; lane < 4; lane++) maximum = highest[lane] > maximum ? highest[lane] : maximum;
        for (int i = 0; i < used; i++) sum += x[i] = choose(inside(4 * i, columns), exponential(x[i] - maximum), splat(0));
        float denominator = total(sum), scale = power_of_two(-call->argument[3]) / denominator;
        for (int i = 0; i < vectors; i++) {
            Floats probabilities = i < used ? x[i] * scale : splat(0);
            if (FP8) store_f143(call->operand[1] + f143_at(rows, row, 4 * i), probabilities);
            else store_halves(call->operand[1] + half_at(rows, row, 4 * i), probabilities);
        }
        float statistics[8] = {maximum, denominator};
        __builtin_memcpy(call->operand[2] + 32 * row, statistics, 32);
    }
}
