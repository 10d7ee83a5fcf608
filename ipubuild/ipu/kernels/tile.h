// What every kernel shares: the call record, vector types and the number formats.
//
// The toolchain defines FIELDS from the kernel's description, so `call` has its operands and arguments by name.
// A matrix is stored as [panel][row][32 bytes], and the padding in its last panel is zero.
// Arithmetic is IEEE FP32 in a fixed order, so that every host computes the same bits.
#pragma once
#include <stdint.h>
#include <wasm_simd128.h>

typedef uint8_t byte;
typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef struct { FIELDS } Call;

// FP32 has a bit for each operand that is in FP32. Only kernels that use LOAD and STORE are given any.
#ifndef FP32
#define FP32 0
#endif
#define IS_FP32(name) (FP32 >> __builtin_offsetof(Call, name) / sizeof(byte *) & 1)
#define INFINITY __builtin_inff()
#define INLINE static inline __attribute__((always_inline))
#define QUOTED(name) #name
#define EXPORT(name) __attribute__((export_name(QUOTED(name)))) void name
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
INLINE Floats splat(float x) { return (Floats){x, x, x, x}; }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats maximum(Floats x, Floats y) { return (Floats)wasm_f32x4_max((v128_t)x, (v128_t)y); }  // NaN wins.
INLINE Floats minimum(Floats x, Floats y) { return (Floats)wasm_f32x4_min((v128_t)x, (v128_t)y); }
INLINE Floats absolute(Floats x) { return (Floats)wasm_f32x4_abs((v128_t)x); }
INLINE float total(Floats x) { return (x[0] + x[1]) + (x[2] + x[3]); }
INLINE float from_bits(int32_t bits) { return ((Floats)(Ints){bits})[0]; }
INLINE float power_of_two(int exponent) { return from_bits((127 + exponent) << 23); }
// Which of the four columns from `column` on are not padding.
INLINE Ints inside(int column, int columns) { return (Ints){0, 1, 2, 3} + column < columns; }
// The byte offsets of an element in a matrix of `rows` rows.
INLINE int half_at(int rows, int row, int column) { return (column / 16 * rows + row) * 32 + column % 16 * 2; }
INLINE int f143_at(int rows, int row, int column) { return (column / 32 * rows + row) * 32 + column % 32; }
INLINE int float_at(int rows, int row, int column) { return (column / 8 * rows + row) * 32 + column % 8 * 4; }

INLINE void clear_padding(byte *x, int is_fp32, int rows, int columns) {
    for (int column = columns; column % (is_fp32 ? 8 : 16); column++)
        for (int row = 0; row < rows; row++) {
            if (is_fp32) *(float *)(x + float_at(rows, row, column)) = 0;
            else *(uint16_t *)(x + half_at(rows, row, column)) = 0;
        }
}

// Stops the run, as the chip can. The simulator knows this trap, a float that is no integer, from all others.
INLINE void trap_overflow(Ints overflows) {
    if (__builtin_expect(wasm_v128_any_true((v128_t)overflows), 0))
        __asm__ volatile("f32.const infinity\n i32.trunc_f32_s\n drop");
}

// Widens magnitudes that have `mantissa` bits and an exponent with `bias`. No FP32 subnormal arises.
INLINE Floats widen(Ints magnitude, int mantissa, int bias) {
    Floats normal = (Floats)((magnitude << (23 - mantissa)) + ((127 - bias) << 23));
    Floats small = __builtin_convertvector(magnitude, Floats) * power_of_two(1 - bias - mantissa);
    return choose(magnitude < (1 << mantissa), small, normal);
}

// The inverse of widen, rounding to nearest even.
INLINE Ints narrow(Floats magnitude, int mantissa, int bias) {
    int dropped = 23 - mantissa;
    Ints bits = (Ints)magnitude - ((127 - bias) << 23);
    Ints normal = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped;
    Floats carrier = splat(power_of_two(24 - bias - mantissa));  // Its last place is the smallest subnormal.
    Ints small = (Ints)(magnitude + carrier) - (Ints)carrier;
    return (Ints)choose(magnitude < power_of_two(1 - bias), (Floats)small, (Floats)normal);
}

INLINE Floats load_halves(const byte *at) {
    Ints bits = (Ints)wasm_u32x4_load16x4(at), magnitude = bits & 0x7fff;
    Ints special = (magnitude >= 0x7c00) & 0x7f800000;
    return (Floats)((Ints)widen(magnitude, 10, 15) | special | (bits & 0x8000) << 16);
}

// A finite value that would become infinite traps, unless the kernel leaves that to its reader.
INLINE void store_halves(byte *at, Floats x) {
#if !UNCHECKED
    trap_overflow((absolute(x) >= 65520) & (absolute(x) < INFINITY));
#endif
    Ints magnitude = narrow((Floats)wasm_f32x4_pmin(wasm_f32x4_abs((v128_t)x), (v128_t)splat(65536)), 10, 15);
    Ints bits = (Ints)choose(x == x, (Floats)(magnitude | ((Ints)x >> 16 & 0x8000)), (Floats)((Ints){0} + 0x7e00));
    wasm_v128_store64_lane(at, wasm_u16x8_narrow_i32x4((v128_t)bits, (v128_t)bits), 0);
}

// Stores four columns of a matrix, with zeros for those that are padding.
INLINE void store_columns(byte *matrix, int rows, int row, int column, int columns, Floats x) {
    store_halves(matrix + half_at(rows, row, column), (Floats)(inside(column, columns) & (Ints)x));
}

// Four columns of an operand in FP16 or FP32. Either may be asked for up to a multiple of 16.
#define LOAD(name, ...) load_either(call->name, IS_FP32(name), __VA_ARGS__)
#define STORE(name, ...) store_either(call->name, IS_FP32(name), __VA_ARGS__)

INLINE Floats load_either(const byte *x, int is_fp32, int rows, int row, int column, int columns) {
    if (!is_fp32) return load_halves(x + half_at(rows, row, column));
    return column < columns ? (Floats)wasm_v128_load(x + float_at(rows, row, column)) : splat(0);
}

INLINE void store_either(byte *out, int is_fp32, int rows, int row, int column, int columns, Floats x) {
    if (!is_fp32) store_columns(out, rows, row, column, columns, x);
    else if (column < 8 * panels(columns, 8))
        wasm_v128_store(out + float_at(rows, row, column), (v128_t)(inside(column, columns) & (Ints)x));
}

INLINE Floats load_f143(const byte *at) {
    Ints bits = (Ints)wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(at)));
    return (Floats)((Ints)widen(bits & 0x7f, 3, 8) | (bits & 0x80) << 24 | (bits == 0x80));
}

// Saturates at 240. There is one zero, and 0x80 is NaN.
INLINE void store_f143(byte *at, Floats x) {
    Ints magnitude = narrow((Floats)wasm_f32x4_pmin(wasm_f32x4_abs((v128_t)x), (v128_t)splat(240)), 3, 8);
    Ints code = magnitude | ((Ints)x >> 24 & 0x80 & (magnitude != 0));
    v128_t bits = (v128_t)choose(x == x, (Floats)code, (Floats)((Ints){0} + 0x80));
    bits = wasm_u16x8_narrow_i32x4(bits, bits);
    wasm_v128_store32_lane(at, wasm_u8x16_narrow_i16x8(bits, bits), 0);
}
