// All that depends on the instruction set, for WebAssembly. The simulator has a version of this file for x86.
#pragma once
#include <wasm_simd128.h>

#define QUOTED(name) #name
#define EXPORT(name) __attribute__((export_name(QUOTED(name)))) void name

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

INLINE Floats load_halves(const byte *at) {
    Ints bits = (Ints)wasm_u32x4_load16x4(at), magnitude = bits & 0x7fff;
    Ints special = (magnitude >= 0x7c00) & 0x7f800000;
    return (Floats)((Ints)widen(magnitude, 10, 15) | special | (bits & 0x8000) << 16);
}

INLINE Floats load_f143(const byte *at) {
    Ints bits = (Ints)wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(at)));
    return (Floats)((Ints)widen(bits & 0x7f, 3, 8) | (bits & 0x80) << 24 | (bits == 0x80));
}

// A value that is too large becomes infinite, and every NaN becomes 0x7e00.
INLINE void store_rounded(byte *at, Floats x) {
    Ints magnitude = narrow(at_most(absolute(x), 65536), 10, 15);
    Ints bits = (Ints)choose(x == x, (Floats)(magnitude | ((Ints)x >> 16 & 0x8000)), (Floats)((Ints){0} + 0x7e00));
    wasm_v128_store64_lane(at, wasm_u16x8_narrow_i32x4((v128_t)bits, (v128_t)bits), 0);
}

INLINE void store_bytes(byte *at, Ints x) {
    v128_t shorts = wasm_u16x8_narrow_i32x4((v128_t)x, (v128_t)x);
    wasm_v128_store32_lane(at, wasm_u8x16_narrow_i16x8(shorts, shorts), 0);
}

// The rest is for gemm.c. In a function of its own, the host keeps its sums in registers.
#define INNER_LOOP static __attribute__((noinline))
enum { BLOCK = 2 };  // Rows of four accumulators: what the host's registers hold without spilling.

INLINE Floats multiply_add(Floats sum, Floats x, Floats y) { return sum + x * y; }
