// What every kernel shares: the call record, vector types and the number formats.
//
// The toolchain defines FIELDS from the kernel's description, so `call` has its operands and arguments by name.
// A matrix is stored as [panel][row][32 bytes], and the padding in its last panel is zero.
// Arithmetic is IEEE FP32 in a fixed order, so that every host computes the same bits.
//
// A vector has LANES values: 4 in WebAssembly, and 8 or 16 in the simulator's native code. No result may depend on that.
#pragma once
#include <stdint.h>

#if LANES == 16
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

typedef uint8_t byte;
typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16), may_alias));
typedef struct { FIELDS } Call;

// FP32 has a bit for each operand that is in FP32. Only kernels that use LOAD and STORE are given any.
#ifndef FP32
#define FP32 0
#endif
#define IS_FP32(name) (FP32 >> __builtin_offsetof(Call, name) / sizeof(byte *) & 1)
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#ifdef CLEARED
#define KERNEL \
    INLINE void body(const Call *call); \
    EXPORT(NAME)(const Call *call) { \
        body(call), clear_padding(call->CLEARED, IS_FP32(CLEARED), call->rows, call->columns); \
    } \
    INLINE void body(const Call *call)
#else
#define KERNEL EXPORT(NAME)(const Call *call)
#endif

INLINE int panels(int columns, int width) { return (columns + width - 1) / width; }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats maximum(Floats x, Floats y) { return __builtin_elementwise_maximum(x, y); }  // NaN wins.
INLINE Floats minimum(Floats x, Floats y) { return __builtin_elementwise_minimum(x, y); }
INLINE Floats at_least(Floats x, float low) { return choose(x < low, splat(low), x); }  // NaN stays NaN.
INLINE Floats at_most(Floats x, float high) { return choose(high < x, splat(high), x); }
INLINE Floats absolute(Floats x) { return __builtin_elementwise_abs(x); }
INLINE float power_of_two(int exponent) { return __builtin_bit_cast(float, (127 + exponent) << 23); }
// Which of the columns from `column` on are not padding.
INLINE Ints inside(int column, int columns) { return (Ints){EACH_LANE()} + column < columns; }
// The byte offsets of an element in a matrix of `rows` rows.
INLINE int half_at(int rows, int row, int column) { return ((column >> 4) * rows + row) * 32 + (column & 15) * 2; }
INLINE int f143_at(int rows, int row, int column) { return ((column >> 5) * rows + row) * 32 + (column & 31); }
INLINE int float_at(int rows, int row, int column) { return ((column >> 3) * rows + row) * 32 + (column & 7) * 4; }

// A sum along a row has four parts, each of every fourth value, however long a vector is.
INLINE Four accumulated(Four sum, Floats x) {
    UNROLLED for (int i = 0; i < LANES / 4; i++) sum += ((Four *)&x)[i];
    return sum;
}
INLINE float total(Four x) { return (x[0] + x[1]) + (x[2] + x[3]); }

// Rounds magnitudes to nearest even, in a format that has `mantissa` bits and an exponent with `bias`.
INLINE Ints narrow(Floats magnitude, int mantissa, int bias) {
    int dropped = 23 - mantissa;
    Ints bits = (Ints)magnitude - ((127 - bias) << 23);
    Ints normal = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped;
    Floats carrier = splat(power_of_two(24 - bias - mantissa));  // Its last place is the smallest subnormal.
    Ints small = (Ints)(magnitude + carrier) - (Ints)carrier;
    return (Ints)choose(magnitude < power_of_two(1 - bias), (Floats)small, (Floats)normal);
}

#include "target.h"

INLINE void clear_padding(byte *x, int is_fp32, int rows, int columns) {
    for (int column = columns; column % (is_fp32 ? 8 : 16); column++)
        for (int row = 0; row < rows; row++) {
            if (is_fp32) *(float *)(x + float_at(rows, row, column)) = 0;
            else *(uint16_t *)(x + half_at(rows, row, column)) = 0;
        }
}

// A finite value that would become infinite traps, unless the kernel leaves that to its reader.
INLINE void store_halves(byte *at, Floats x) {
#if !UNCHECKED
    trap_overflow((absolute(x) >= 65520) & (absolute(x) < INFINITY));
#endif
    store_rounded(at, x);
}

// Saturates at 240. There is one zero, and 0x80 is NaN.
INLINE void store_f143(byte *at, Floats x) {
    Ints magnitude = narrow(at_most(absolute(x), 240), 3, 8);
    Ints code = magnitude | ((Ints)x >> 24 & 0x80 & (magnitude != 0));
    store_bytes(at, (Ints)choose(x == x, (Floats)code, (Floats)((Ints){0} + 0x80)));
}

// Stores one row of an FP32 panel. Which NaN an operation gives depends on the host, so only one is ever stored.
INLINE void store_eight(byte *at, const float *x) {
    for (int i = 0; i < 8; i++) ((float *)at)[i] = x[i] == x[i] ? x[i] : NAN;
}

// A vector of an operand's columns, in FP16 or FP32. Either may be asked for up to a multiple of 16.
#define LOAD(name, ...) load_either(call->name, IS_FP32(name), __VA_ARGS__)
#define STORE(name, ...) store_either(call->name, IS_FP32(name), __VA_ARGS__)

enum { PIECE = LANES < 8 ? LANES : 8 };  // The part of a vector that lies in one FP32 panel.

INLINE Floats load_either(const byte *from, int is_fp32, int rows, int row, int column, int columns) {
    if (!is_fp32) return load_halves(from + half_at(rows, row, column));
    Floats x = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane += PIECE)
        if (column + lane < columns)
            __builtin_memcpy((float *)&x + lane, from + float_at(rows, row, column + lane), 4 * PIECE);
    return x;
}

// It stores zeros in the padding.
INLINE void store_either(byte *to, int is_fp32, int rows, int row, int column, int columns, Floats x) {
    x = choose(inside(column, columns), x, splat(0));
    if (!is_fp32) return store_halves(to + half_at(rows, row, column), x);
    x = choose(x == x, x, splat(NAN));
    UNROLLED for (int lane = 0; lane < LANES; lane += PIECE)
        if (column + lane < 8 * panels(columns, 8))
            __builtin_memcpy(to + float_at(rows, row, column + lane), (float *)&x + lane, 4 * PIECE);
}
