/* x @ weight.T for bfloat16 or float16 weights, in float32 arithmetic.
 *
 * Weights lie in panels of 2 * LANES outputs, one input after another, so an input's weights fill
 * one vector of words. For bfloat16, a word holds an output of each half of the panel, and a shift
 * and a mask make two vectors of floats. For float16, outputs lie in order, and each half is widened.
 */

#include "common.h"

#define PANEL (2 * LANES)
#define TILE (LANES == 16 ? 12 : 6) /* tokens at a time, whose sums take most of the registers */
#define CACHED (256 << 10)          /* bytes of x that every panel passes over */

/* LANES float16 numbers as float32. gcc's builtins spare parsing immintrin.h, which is slow. */
INLINE floats widen_float16(const half_bits *from) {
    typedef short halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
#if LANES == 16 && defined __AVX512F__ && !defined __clang__
    return __builtin_ia32_vcvtph2ps512_mask(*(const halves *)from, (floats){0}, -1, 4);
#elif LANES == 8 && defined __F16C__ && !defined __clang__
    return __builtin_ia32_vcvtph2ps256(*(const halves *)from);
#elif defined __clang__ || defined __ARM_FP16_FORMAT_IEEE
    typedef __fp16 numbers __attribute__((vector_size(2 * LANES)));
    return __builtin_convertvector((numbers)*(const halves *)from, floats);
#else /* With the exponent's bits kept, a number is 2 ** 112 too small. Infinity and NaN need more. */
    words bits = (words)(__builtin_convertvector(*(const halves *)from, ints) << 13) & 0x8FFFE000;
    return (floats)(bits | ((words)((bits & 0x0F800000) == 0x0F800000) & 0x70000000)) * 0x1p112f;
#endif
}

/* The last panel is padded with copies of the last output, whose results are never stored. */
void pack(struct worker *worker, const struct matrix *m, const uint16_t *weight) {
    size outputs = m->outputs, inputs = m->inputs;
    EACH_JOB(worker, panel, count_of(outputs, PANEL)) {
        size first = panel * PANEL;
        const uint16_t *rows[PANEL];
        for (size n = 0; n < PANEL; n++) {
            size output = m->is_float16 ? n % LANES * 2 + n / LANES : n;
            rows[n] = weight + min(first + output, outputs - 1) * inputs;
        }
        for (size i = 0; i < inputs; i++) {
            words both;
            for (size n = 0; n < LANES; n++) both[n] = rows[n][i] | (uint32_t)rows[LANES + n][i] << 16;
            m->packed[panel * inputs + i] = both;
        }
    }
}

/* Multiply up to TILE tokens by a panel, and prefetch `pace` bytes of `ahead` for each input. */
INLINE void multiply_tile(const struct matrix *m, float *y, const float *x, size first, size tokens,
                          const char *ahead, size pace, int is_float16) {
    size inputs = m->inputs, width = m->outputs - first;
    const words *panel = m->packed + first / PANEL * inputs;
    floats low[TILE] = {0}, high[TILE] = {0};
#pragma GCC unroll 2
    for (size i = 0; i < inputs; i++, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        const half_bits *halves = (const half_bits *)(panel + i);
        floats a = is_float16 ? widen_float16(halves) : (floats)(panel[i] << 16);
        floats b = is_float16 ? widen_float16(halves + LANES) : (floats)(panel[i] & 0xFFFF0000);
        for (size t = 0; t < tokens; t++) low[t] += x[t * inputs + i] * a, high[t] += x[t * inputs + i] * b;
    }
    for (size t = 0; t < tokens; t++) {
        floats both[2] = {low[t], high[t]};
        store_floats(y + t * m->outputs + first, both, width, PANEL);
    }
}

void multiply(struct worker *worker, const struct matrix *m, float *y, const float *x, size tokens) {
    size block = (CACHED / (m->inputs * sizeof(float) * TILE) + 1) * TILE;
    for (size start = 0; start < tokens; start += block) {
        size count = tokens - start < block ? tokens - start : block, tiles = (count + TILE - 1) / TILE;
        size pace = (sizeof(words) + tiles - 1) / tiles;
        EACH_JOB(worker, panel, count_of(m->outputs, PANEL)) {
            size first = panel * PANEL;
            /* Several tiles fetch the next panel between them, and one its own later lines. */
            size lead = tiles > 1 ? m->inputs : 64;
            const char *ahead = (const char *)(m->packed + panel * m->inputs + lead);
            for (size tile = 0; tile < tiles; tile++, ahead += pace * m->inputs) {
                size from = start + count * tile / tiles, end = start + count * (tile + 1) / tiles;
                float *to = y + from * m->outputs;
                switch (end - from) { /* so that each size and type has a loop of its own */
#define OF(n) \
    case n: \
        if (m->is_float16) multiply_tile(m, to, x + from * m->inputs, first, n, ahead, pace, 1); \
        else multiply_tile(m, to, x + from * m->inputs, first, n, ahead, pace, 0); \
        break;
                    OF(1) OF(2) OF(3) OF(4) OF(5) OF(6)
#if LANES == 16
                    OF(7) OF(8) OF(9) OF(10) OF(11) OF(12)
#endif
                }
            }
        }
    }
}
