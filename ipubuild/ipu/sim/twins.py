"""The C source of the native twins. Each gives the same bits as the WebAssembly kernel of its name.

The source is held in a module so that it is part of the key of every stage that simulates.
"""

from ipubuild.ipu.chip.chip import TILE_BYTES

SCRATCH_BYTES = 6 * TILE_BYTES  # The most is a GEMM's: its right operand in FP32, and six rows of its left.

# The counterpart of kernels/tile.h, for vectors of 8 or 16 floats.
_COMMON = r"""
#ifdef __AVX512F__
enum { LANES = 16 };
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
    f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#else
enum { LANES = 8 };
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#endif

#define VECTOR(name, type, count) \
    typedef type name __attribute__((vector_size(count * sizeof(type)), aligned(1), may_alias))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define convert __builtin_convertvector

// Makes a table's calls in order. It stops at one that `body` declines, and says how many it made.
#define TWIN(name, Call, body, ...) \
    int name(byte *memory, const Call *calls, int count, byte *scratch) { \
        float *aligned = (float *)(scratch + (-(long)scratch & 63)); \
        int made = 0; \
        while (made < count && body(memory, calls[made], aligned, ##__VA_ARGS__)) made++; \
        return made; \
    }

typedef unsigned char byte;
VECTOR(Floats, float, LANES);
VECTOR(Ints, int, LANES);
VECTOR(Halves, _Float16, LANES);
VECTOR(Shorts, short, LANES);
VECTOR(Bytes, byte, LANES);
VECTOR(FourFloats, float, 4);

INLINE long panels(long columns, long width) { return (columns + width - 1) / width; }
INLINE long half_at(long rows, long row, long column) {
    return ((column >> 4) * rows + row) * 32 + (column & 15) * 2;
}
INLINE long f143_at(long rows, long row, long column) {
    return ((column >> 5) * rows + row) * 32 + (column & 31);
}
INLINE float power_of_two(int exponent) { return __builtin_bit_cast(float, (127 + exponent) << 23); }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}
INLINE Ints inside(int column, int columns) { return (Ints){EACH_LANE()} + column < columns; }
INLINE Floats load_halves(const byte *at) { return convert(*(Halves *)at, Floats); }

// It gives the lanes that became infinite. A twin declines such a call, and the kernel then judges it.
INLINE Shorts store_halves(byte *at, Floats x) {
    Shorts bits = (Shorts)convert(x, Halves), is_nan = (bits & 0x7fff) > 0x7c00;
    *(Shorts *)at = (bits & ~is_nan) | (0x7e00 & is_nan);
    return (bits & 0x7fff) == 0x7c00;
}
#define NONE(lanes) !__builtin_reduce_or(lanes)

INLINE void store_f143(byte *at, Floats x) {
    Floats size = __builtin_elementwise_abs(x), carrier = splat(0x1p13f);
    size = choose(size > 240, splat(240), size);
    Ints bits = (Ints)size - (119 << 23), normal = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    Ints small = (Ints)(size + carrier) - (Ints)carrier;
    Ints magnitude = (Ints)choose(size < 0x1p-7f, (Floats)small, (Floats)normal);
    Ints code = magnitude | ((Ints)x >> 24 & 0x80 & (magnitude != 0)), is_nan = x != x;
    *(Bytes *)at = convert((code & ~is_nan) | (0x80 & is_nan), Bytes);
}

INLINE Floats exponential(Floats x) {
    x = choose(x < -80, splat(-80), x);
    x = choose(x > 80, splat(80), x);
    Floats shifted = x * 1.44269504f + 0x1.8p23f, power = shifted - 0x1.8p23f;
    Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
    Floats tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    return series * (Floats)((((Ints)shifted + 127) & 0xff) << 23);
}
"""

_GEMM = r"""
typedef struct { int left, right, out, spare, rows, columns, left_columns, scale; } Gemm;
enum { BLOCK = LANES == 16 ? 6 : 3 };  // Rows at a time. Their sums and operands just fit the registers.
VECTOR(PanelCodes, signed char, 32);
VECTOR(PanelShorts, short, 32);
VECTOR(PanelHalves, _Float16, 32);
VECTOR(PanelFloats, float, 32);

#define EVEN(lane) 2 * lane
#define ODD(lane) 2 * lane + 1
#define OF_FOUR(lane) lane % 4
#define shuffle(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))

INLINE Floats pair_sums(Floats a, Floats b) { return shuffle(a, b, EVEN) + shuffle(a, b, ODD); }

// Widens the `width` values that a row has in a panel. F143 goes by way of FP16, and comes out 2^7 too small.
INLINE void widen(float *to, const byte *from, int width) {
    if (width == 32) {
        PanelShorts bits = convert(*(PanelCodes *)from, PanelShorts) << 7, is_nan = bits == -0x4000;
        *(PanelFloats *)to = convert((PanelHalves)((bits & ~0x4000) | (0x7e00 & is_nan)), PanelFloats);
    } else {
        UNROLLED for (int i = 0; i < 16; i += LANES) *(Floats *)(to + i) = load_halves(from + 2 * i);
    }
}

// Lays the right operand out as [column / LANES][k / 4][column % LANES][k % 4].
INLINE void widen_right(float *to, const byte *from, long columns, long depth, int width) {
    for (long panel = 0; panel < depth; panel++)
        for (long column = 0; column < columns; column++, from += 32) {
            FourFloats *group = (FourFloats *)(to + (column / LANES * depth + panel) * width * LANES), row[8];
            __builtin_prefetch(from + 2048, 0, 2);
            widen((float *)row, from, width);
            UNROLLED for (int i = 0; i < width / 4; i++) group[i * LANES + column % LANES] = row[i];
        }
}

// Lays BLOCK rows out as [panel][row][width]. Those past `count` repeat the first.
INLINE void widen_left(float *to, const byte *from, long rows, long count, long depth, int width) {
    for (long panel = 0; panel < depth; panel++, from += 32 * rows)
        UNROLLED for (int r = 0; r < BLOCK; r++, to += width) {
            if (r % 2 == 0) __builtin_prefetch(from + 32 * (r + 2 * BLOCK), 0, 2);
            widen(to, from + 32 * (r < count ? r : 0), width);
        }
}

// BLOCK rows by LANES columns. As in the kernel, four lanes each sum every fourth product, and are then added
// in pairs. Products are exact in FP32, so a fused multiply-add changes nothing.
INLINE void dot_products(Floats *out, const float *left, const Floats *right, long depth, int width) {
    Floats s[BLOCK][4] = {0};
    for (long panel = 0; panel < depth; panel++, left += BLOCK * width, right += width)
        UNROLLED for (int k = 0; k < width; k += 4)
            UNROLLED for (int i = 0; i < 4; i++)
                UNROLLED for (int r = 0; r < BLOCK; r++) {
                    FourFloats x = *(FourFloats *)(left + r * width + k);
                    s[r][i] = __builtin_elementwise_fma(shuffle(x, x, OF_FOUR), right[k + i], s[r][i]);
                }
    UNROLLED for (int r = 0; r < BLOCK; r++)
        out[r] = pair_sums(pair_sums(s[r][0], s[r][1]), pair_sums(s[r][2], s[r][3]));
}

INLINE int multiply(byte *memory, Gemm call, float *scratch, int width) {
    long rows = call.rows, columns = 16 * panels(call.columns, 16), depth = panels(call.left_columns, width);
    float scale = power_of_two(2 * call.scale + (width == 32 ? 14 : 0));
    float *right = scratch, *left = right + columns * depth * width;
    Shorts infinite = {0};
    widen_right(right, memory + call.right, columns, depth, width);
    for (long row = 0; row < rows; row += BLOCK) {
        widen_left(left, memory + call.left + 32 * row, rows, rows - row, depth, width);
        for (long column = 0; column < columns; column += LANES) {
            byte *out = memory + call.out + half_at(rows, row, column);
            UNROLLED for (int r = 0; r < BLOCK; r += 2) __builtin_prefetch(out + 32 * (r + 2 * BLOCK), 1);
            Floats results[BLOCK];
            dot_products(results, left, (Floats *)(right + column * depth * width), depth, width);
            UNROLLED for (int r = 0; r < BLOCK; r++)
                if (row + r < rows) infinite |= store_halves(out + 32 * r, results[r] * scale);
        }
    }
    return NONE(infinite);
}

TWIN(gemm, Gemm, multiply, 16)
TWIN(gemm_fp8, Gemm, multiply, 32)
TWIN(gemm_unchecked, Gemm, multiply, 16)
"""

_SUM = r"""
typedef struct { int x, out, spare[2], rows, columns, count, unused; } Sum;

INLINE int add_partials(byte *memory, Sum call, float *scratch) {
    long size = call.rows * panels(call.columns, 16) * 32;
    Shorts infinite = {0};
    for (long at = 0; at < size; at += 2 * LANES) {
        Floats total = {0};
        for (long i = 0; i < call.count; i++) total += load_halves(memory + call.x + i * size + at);
        infinite |= store_halves(memory + call.out + at, total);
    }
    return NONE(infinite);
}

TWIN(sum, Sum, add_partials)
"""

_CAST = r"""
typedef struct { int x, out, spare[2], rows, columns, scale, in_place; } Cast;

INLINE int narrow(byte *memory, Cast call, float *scratch) {
    long rows = call.rows, read = 4 * panels(call.columns, 4);  // The kernel reads four columns at a time.
    float scale = power_of_two(-call.scale);
    for (long column = 0; column < 32 * panels(read, 32); column += LANES)
        for (long row = 0; row < rows; row++) {
            Floats x = column < read ? load_halves(memory + call.x + half_at(rows, row, column)) : splat(0);
            x = choose(inside(column, read), x, splat(0));
            store_f143(memory + call.out + f143_at(rows, row, column), x * scale);
        }
    return 1;
}

TWIN(cast, Cast, narrow)
"""

# The generated kernels of elementwise.c. Each adds its second operand to its first, and may have a third.
_CHAINS = r"""
typedef struct { int operands[4], rows, columns, others[2]; } Chain;
typedef struct { int operands[4], rows, columns, others[3]; } LongChain;
enum { ABSENT, MATRIX, ROW, PARTIALS, TILED, DOWN };

INLINE Floats tanh_gelu(Floats x) {
    return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
}
INLINE Floats unchanged(Floats sum, Floats z) { return sum; }
INLINE Floats plus(Floats sum, Floats z) { return sum + z; }
INLINE Floats gelu(Floats sum, Floats z) { return tanh_gelu(sum); }
INLINE Floats gelu_less(Floats sum, Floats z) { return tanh_gelu(sum) - z; }

// `own` points to the operand's own arguments: `count`, or its rows, or its columns and `first_row`.
INLINE int own_count(int extent) { return extent == DOWN ? 2 : extent == PARTIALS || extent == TILED; }
INLINE int has_rows(int extent, const int *own, long rows) {
    return extent == TILED ? own[0] >= rows : extent != DOWN || (own[1] >= 0 && own[1] + rows <= own[0]);
}

INLINE Floats load(const byte *x, int extent, const int *own, long rows, long size, long row, long column) {
    if (extent == ABSENT) return splat(0);
    if (extent == ROW) return load_halves(x + 2 * column);
    if (extent == DOWN) return splat(((const _Float16 *)x)[own[1] + row]);
    x += half_at(extent == TILED ? own[0] : rows, row, column);
    if (extent != PARTIALS) return load_halves(x);
    Floats total = {0};
    for (long i = 0; i < own[0]; i++) total += load_halves(x + i * size);
    return total;
}

// It declines a call that would read past the rows of an operand.
INLINE int chain(byte *memory, const int *operands, long rows, long columns, const int *of_x,
                 int x, int y, int z, Floats (*function)(Floats, Floats)) {
    const int *of_y = of_x + own_count(x), *of_z = of_y + own_count(y);
    if (!has_rows(y, of_y, rows) || !has_rows(z, of_z, rows)) return 0;
    long size = rows * panels(columns, 16) * 32;
    byte *out = memory + operands[z == ABSENT ? 2 : 3];
    Shorts infinite = {0};
    for (long panel = 0; panel < columns; panel += 16)
        for (long row = 0; row < rows; row++)
            UNROLLED for (long column = panel; column < panel + 16; column += LANES) {
#define LOAD(name, index) load(memory + operands[index], name, of_##name, rows, size, row, column)
                Floats result = function(LOAD(x, 0) + LOAD(y, 1), LOAD(z, 2));
                result = choose(inside(column, columns), result, splat(0));
                infinite |= store_halves(out + half_at(rows, row, column), result);
            }
    return NONE(infinite);
}

#define OF_CHAIN(memory, call, scratch, ...) \
    chain(memory, call.operands, call.rows, call.columns, call.others, __VA_ARGS__)
TWIN(add, Chain, OF_CHAIN, MATRIX, MATRIX, ABSENT, unchanged)
TWIN(add_mr, Chain, OF_CHAIN, MATRIX, ROW, ABSENT, unchanged)
TWIN(add_mt, Chain, OF_CHAIN, MATRIX, TILED, ABSENT, unchanged)
TWIN(add_pt, Chain, OF_CHAIN, PARTIALS, TILED, ABSENT, unchanged)
TWIN(add_pd, LongChain, OF_CHAIN, PARTIALS, DOWN, ABSENT, unchanged)
TWIN(add_add_54dbd9, Chain, OF_CHAIN, MATRIX, ROW, MATRIX, plus)
TWIN(add_add_70053d, Chain, OF_CHAIN, PARTIALS, ROW, MATRIX, plus)
TWIN(add_add_b5a455, Chain, OF_CHAIN, PARTIALS, TILED, MATRIX, plus)
TWIN(bias_gelu_mr, Chain, OF_CHAIN, MATRIX, ROW, ABSENT, gelu)
TWIN(bias_gelu_mt, Chain, OF_CHAIN, MATRIX, TILED, ABSENT, gelu)
TWIN(bias_gelu_subtract_e259b2, LongChain, OF_CHAIN, PARTIALS, TILED, TILED, gelu_less)
"""

_SOFTMAX = r"""
typedef struct { int x, out, statistics, spare, rows, columns; float multiplier; int scale; } Softmax;
#define HIDDEN (-__builtin_inff())

// It declines a call in which a row has a NaN, or a maximum that is zero or infinite. The bits of the
// statistics would then depend on the order of comparisons and operands.
INLINE int normalise(byte *memory, Softmax call, float *scratch, int width) {
    long rows = call.rows, used = panels(call.columns, LANES);
    Floats *x = (Floats *)scratch;
    for (long row = 0; row < rows; row++) {
        Floats lanes = splat(-0x1.fffffep127f);
        for (long i = 0; i < used; i++) {
            Floats score = load_halves(memory + call.x + half_at(rows, row, i * LANES)) * call.multiplier;
            x[i] = choose(inside(i * LANES, call.columns), score, splat(HIDDEN));
            lanes = choose(x[i] > lanes, x[i], lanes);
        }
        float highest = __builtin_reduce_max(lanes);
        FourFloats sum = {0};
        for (long i = 0; i < used; i++) {
            x[i] = choose(x[i] != HIDDEN, exponential(x[i] - highest), splat(0));
            UNROLLED for (int four = 0; four < LANES / 4; four++) sum += ((FourFloats *)(x + i))[four];
        }
        float denominator = (sum[0] + sum[1]) + (sum[2] + sum[3]);
        if (highest == 0 || !(denominator >= 1)) return 0;
        float scale = power_of_two(-call.scale) / denominator;
        for (long column = 0; column < width * panels(call.columns, width); column += LANES) {
            Floats probabilities = column < call.columns ? x[column / LANES] * scale : splat(0);
            if (width == 32) store_f143(memory + call.out + f143_at(rows, row, column), probabilities);
            else store_halves(memory + call.out + half_at(rows, row, column), probabilities);
        }
        FourFloats *statistics = (FourFloats *)(memory + call.statistics + 32 * row);
        statistics[0] = (FourFloats){highest, denominator}, statistics[1] = (FourFloats){0};
    }
    return 1;
}

TWIN(softmax, Softmax, normalise, 16)
TWIN(softmax_fp8, Softmax, normalise, 32)
"""

SOURCE = "".join([_COMMON, _GEMM, _SUM, _CAST, _CHAINS, _SOFTMAX])
