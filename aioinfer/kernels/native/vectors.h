/* Loads, shuffles and arithmetic on whole vectors, which compilers would not find in plain loops. */

#pragma once

#include "common.h"

#include "instructions.h"

#if LANES == 16 && defined __AVX512BW__
#define HAS_MASKS 1
#else
#define HAS_MASKS 0
#endif

#if LANES == 16
#define LANE_INDEX ((ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#else
#define LANE_INDEX ((ints){0, 1, 2, 3, 4, 5, 6, 7})
#endif

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

/* Each lane takes the lane that `indices` names, among those of `a` and then of `b`. */
INLINE words shuffle(words a, words b, ints indices) {
#ifdef __clang__
    words picked;
#pragma unroll
    for (size lane = 0; lane < LANES; lane++) picked[lane] = (indices[lane] < LANES ? a : b)[indices[lane] % LANES];
    return picked;
#else
    return __builtin_shuffle(a, b, indices);
#endif
}

/* The larger of each pair of lanes, or `b`'s if either is NaN. */
INLINE floats larger(floats a, floats b) {
#if HAS_MASKS || (LANES == 8 && defined __AVX2__)
    floats result;
    __asm__("vmaxps %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
    return result;
#else
    return (floats)(((a > b) & (ints)a) | (~(a > b) & (ints)b));
#endif
}

/* The largest of a vector's lanes, in every lane. */
INLINE floats largest(floats x) {
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance; distance /= 2)
        x = larger(x, (floats)shuffle((words)x, (words)x, LANE_INDEX ^ distance));
    return x;
}

/* `power_of_two` of each lane, for x up to 127. */
INLINE floats powers_of_two(floats x) {
    x = larger(splat(-127), x);
    floats rounded = x + 0x1.8p23f, f = x - (rounded - 0x1.8p23f);
    return POWER_SERIES(f) * (floats)(((words)rounded + 127) << 23);
}

/* Load a vector, of which only the first `bytes` are read. The rest is zeros. */
INLINE words load_bytes(const void *from, size bytes) {
    words loaded = {0};
#if HAS_MASKS
    uint64_t mask = bytes >= 64 ? ~0ull : (1ull << max(bytes, 0)) - 1;
    __asm__("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(loaded) : "m"(*(const words *)from), "Yk"(mask));
#else
    if (__builtin_expect(bytes >= (size)sizeof(words), 1)) return *(const words *)from;
    words part = {0};
    memcpy(&part, from, max(bytes, 0));
    loaded = part;
#endif
    return loaded;
}

/* Load up to LANES numbers of 16 bits, each into the low half of a word. The rest is zeros. */
INLINE words load_halves(const half_bits *from, size count) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
#if HAS_MASKS
    words loaded;
    uint16_t mask = (1 << min(max(count, 0), LANES)) - 1;
    __asm__("vpmovzxwd %1, %0%{%2%}%{z%}" : "=v"(loaded) : "m"(*(const halves *)from), "Yk"(mask));
    return loaded;
#else
    if (__builtin_expect(count >= LANES, 1)) return __builtin_convertvector(*(const halves *)from, words);
    halves part = {0};
    memcpy(&part, from, 2 * max(count, 0));
    return __builtin_convertvector(part, words);
#endif
}

/* Round up to 2 * LANES floats to bfloat16, and pad them with zeros. */
INLINE words load_rounded(const float *from, size count) {
    size bytes = count * sizeof(float);
    return round_to_bfloat16((floats)load_bytes(from, bytes), (floats)load_bytes(from + LANES, bytes - sizeof(floats)));
}

/* Transpose LANES vectors of words. Each round is a shuffle that x86 does in one instruction. */
INLINE void transpose(words block[LANES]) {
    ints lane = LANE_INDEX, zip = (lane & ~3) + (lane & 3) / 2 + (lane & 1) * LANES;
#pragma GCC unroll 4
    for (size n = 0; n < LANES; n += 4) { /* squares of four words */
        words a = shuffle(block[n], block[n + 2], zip), b = shuffle(block[n], block[n + 2], zip + 2);
        words c = shuffle(block[n + 1], block[n + 3], zip), d = shuffle(block[n + 1], block[n + 3], zip + 2);
        block[n] = shuffle(a, c, zip);
        block[n + 1] = shuffle(a, c, zip + 2);
        block[n + 2] = shuffle(b, d, zip);
        block[n + 3] = shuffle(b, d, zip + 2);
    }
    ints evens = lane / 4 * 8 + (lane & 3);
#pragma GCC unroll 16
    for (size n = 0; n < (LANES == 16 ? 16 : 4); n++) { /* the squares among each other, in rounds of 8 */
        size distance = n < 8 ? 4 : 8, first = n < 8 ? n / 4 * 8 + n % 4 : n - 8;
        words a = block[first], b = block[first + distance];
        block[first] = shuffle(a, b, evens);
        block[first + distance] = shuffle(a, b, evens + 4);
    }
}

/* Load a vector from byte `at` of each of LANES rows, so that `block[n]` has every row's nth word. */
INLINE void load_transposed(words block[LANES], const char *const *rows, size at, size row_bytes) {
    if (HAS_MASKS || row_bytes - at >= (size)sizeof(words)) {
#pragma GCC unroll 16
        for (size n = 0; n < LANES; n++) block[n] = load_bytes(rows[n] + at, row_bytes - at);
    } else {
        words ends[LANES];
#pragma GCC unroll 1
        for (size n = 0; n < LANES; n++) ends[n] = load_bytes(rows[n] + at, row_bytes - at);
#pragma GCC unroll 16
        for (size n = 0; n < LANES; n++) block[n] = ends[n];
    }
    transpose(block);
}
