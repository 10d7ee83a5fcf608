"""The C that native code has besides the kernels' own sources.

It is held in a module so that it is part of the key of every stage that simulates.
"""

# What kernels/target.h is for WebAssembly.
TARGET = r"""
#pragma once
#define EXPORT(name) INLINE void kernel
#define VECTOR(name, type, count) \
    typedef type name __attribute__((vector_size(count * sizeof(type)), aligned(1), may_alias))
#define convert __builtin_convertvector
VECTOR(Halves, _Float16, LANES);
VECTOR(Shorts, int16_t, LANES);
VECTOR(Codes, int8_t, LANES);

static _Thread_local int has_overflowed;

static __attribute__((noinline, cold, preserve_all)) void note_overflow(void) { has_overflowed = 1; }

INLINE void trap_overflow(Ints overflows) {
    if (__builtin_reduce_or(overflows)) note_overflow();
}

// The next call is likely to use the same addresses on the next tile, which is in no cache.
INLINE byte *accessed(const byte *at) {
    __builtin_prefetch(at + TILE_BYTES, 0, 2);
    return (byte *)at;
}

INLINE Floats load_halves(const byte *at) { return convert(*(Halves *)accessed(at), Floats); }
INLINE void store_bytes(byte *at, Ints x) { *(Codes *)accessed(at) = convert(x, Codes); }

INLINE void store_rounded(byte *at, Floats x) {
    *(Halves *)accessed(at) = convert(choose(x == x, x, splat(NAN)), Halves);
}

// It goes by way of FP16, where it is 2^7 too small.
INLINE Floats load_f143(const byte *at) {
    Shorts bits = convert(*(Codes *)accessed(at), Shorts) << 7, is_nan = bits == -0x4000;
    return convert((Halves)((bits & ~0x4000) | (0x7e00 & is_nan)), Floats) * 128;
}

#define INNER_LOOP INLINE
enum { BLOCK = LANES == 16 ? 6 : 3 };  // Their sums and operands just fit the registers.

#if FP8 && __AVX512BF16__
// F143 is exact in BF16. A lane holds two values, and one instruction adds both products, the second first.
#define FOURS 4
#define EIGHT(at) at + 4, at, at + 5, at + 1, at + 6, at + 2, at + 7, at + 3
VECTOR(CellCodes, int8_t, 32);
VECTOR(CellShorts, int16_t, 32);
VECTOR(CellPairs, __bf16, 32);

INLINE void widen_cell(Four *to, const byte *cell) {
    CellCodes codes = *(CellCodes *)accessed(cell);
    codes = __builtin_shufflevector(codes, codes, EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24));
    CellShorts bits = convert(codes, CellShorts), magnitude = bits & 0x7f;
    CellShorts subnormals = {0, 0x3a80, 0x3b00, 0x3b40, 0x3b80, 0x3ba0, 0x3bc0, 0x3be0};
    CellShorts small = __builtin_ia32_permvarhi512(subnormals, magnitude), is_small = magnitude < 8;
    CellShorts widened = (is_small & small) | (~is_small & (magnitude << 4) + (119 << 7));
    *(CellShorts *)to = widened | (bits & INT16_MIN) | (bits == -0x80);
}

INLINE Floats multiply_add(Floats sum, Floats x, Floats y) {
    return __builtin_ia32_dpbf16ps_512(sum, (CellPairs)x, (CellPairs)y);
}
#else
// A product of two FP16 or F143 values is exact in FP32, so fusing changes nothing.
INLINE Floats multiply_add(Floats sum, Floats x, Floats y) { return __builtin_elementwise_fma(x, y, sum); }
#endif
"""

# As dispatch.py lays it out. Its function works on the table's rows from `first` to `end`.
_TASK = r"""
typedef struct Task {
    int (*function)(unsigned char *memory, const struct Task *task);
    const int *table, *strides;
    long first, end, iteration, after, round;
} Task;
"""

# It follows a kernel's source. A row has the addresses of OPERANDS operands, and then ARGUMENTS arguments.
CALLS = (
    _TASK
    + r"""
int NAME(byte *memory, const Task *task) {
    const int words = OPERANDS + ARGUMENTS;
    has_overflowed = 0;
    for (long index = task->first; index < task->end; index++) {
        const int *row = task->table + index * words;
        union { Call call; struct { byte *operands[OPERANDS]; int arguments[ARGUMENTS]; }; } record;
        for (int i = 0; i < OPERANDS; i++)
            record.operands[i] = memory + row[i] + task->iteration * task->strides[i];
        for (int i = 0; i < ARGUMENTS; i++) record.arguments[i] = row[OPERANDS + i];
        if (index + 4 < task->end)  // A short call ends before the next one's bytes have come.
            for (int i = 0; i < OPERANDS; i++) {
                byte *later = memory + row[4 * words + i] + task->iteration * task->strides[i];
                for (int at = 0; at < 512; at += 64) __builtin_prefetch(later + at);
            }
        kernel(&record.call);
    }
    return !has_overflowed;
}
"""
)

RUNNER = (
    _TASK
    + r"""
typedef struct { _Atomic long taken, apart[15], done, is_stopped; } Progress;
int sched_yield(void);

// Takes tasks in order. Each waits until `after` have been done, which are those of the earlier rounds.
// It returns the number of one that has no function, or whose function failed, and -1 at the end.
long work(unsigned char *memory, const Task *tasks, long count, Progress *progress, long done_by_caller) {
    progress->done += done_by_caller;
    for (long next; (next = progress->taken++) < count; progress->done++) {
        const Task *task = tasks + next;
        for (long spins = 0; progress->done < task->after && !progress->is_stopped; spins++)
            if (spins < 200) __builtin_ia32_pause();
            else sched_yield();
        if (progress->is_stopped) break;
        if (!task->function || !task->function(memory, task)) return next;
    }
    return -1;
}

// Copies past the caches, which spares reading the destination first.
static void stream(unsigned char *to, const unsigned char *from, long size) {
    typedef long Line __attribute__((vector_size(64)));
    long at = -(long)to & 63;
    __builtin_memcpy(to, from, at);
    for (Line line; at + 64 <= size; at += 64) {
        __builtin_memcpy(&line, from + at, 64);
        __builtin_nontemporal_store(line, (Line *)(to + at));
    }
    __builtin_memcpy(to + at, from + at, size - at);
}

// As `move` in loops.py. Moves are scattered, so it asks for the memory of later ones.
int move(unsigned char *memory, const Task *task) {
    const int *row = task->table + 4 * task->first, *end = task->table + 4 * task->end;
    for (long iteration = task->iteration; row < end; row += 4) {
        const int *later = row + 4 * 16 < end ? row + 4 * 16 : row;
        for (int at = 0; at < later[3] && at < 512; at += 64) {
            __builtin_prefetch(memory + later[0] + at, 1);
            __builtin_prefetch(memory + later[1] + later[2] * iteration + at);
        }
        unsigned char *to = memory + row[0], *from = memory + row[1] + row[2] * iteration;
        if (row[3] == 32) __builtin_memmove(to, from, 32);
        else if (row[3] < 16384) __builtin_memmove(to, from, row[3]);
        else stream(to, from, row[3]);
    }
    __builtin_ia32_sfence();
    return 1;
}
"""
)
