/* x @ weight.T for weights that lie as quantized.py has them, row after row, and for stacks of
 * experts. The arithmetic is float32.
 *
 * A block is one vector of a row's words. Shifts and masks make it several vectors of weights, in
 * an odd order, so x is put in that order first. One token is multiplied as the block is decoded.
 * For more, a few rows are decoded into the cache, and all tokens pass over them.
 */

#include "common.h"

#define CHUNK 24                    /* rows in a job */
#define ROWS (LANES == 16 ? 4 : 3)  /* by TOKENS sums fit the registers */
#define TOKENS (LANES == 16 ? 6 : 4)
#define CACHED (256 << 10)          /* bytes of x that every job passes over */

enum kind { FLOAT32, BFLOAT16, FLOAT8, INT4, FLOAT4, SMALL_INT4, SMALL_FLOAT4 };
enum scale_type { SINGLE, BRAIN, HALF };

/* Pointers are to the first expert's. What a kind lacks is null. */
struct stack {
    const uint8_t *weights;
    const void *scales;
    const uint32_t *zeros;
    const int32_t *order;
    const float *row_scales, *byte_scales; /* the second has a scale for each value of a byte */
    size kind, experts, outputs, columns, row_bytes, groups, scale_type;
};

/* Of a word. The SMALL kinds have groups that end inside one, after any two of its weights. */
INLINE size weights_in(int kind) { return kind == FLOAT32 ? 1 : kind == BFLOAT16 ? 2 : kind == FLOAT8 ? 4 : 8; }
INLINE size parts_of(int kind) { return kind >= SMALL_INT4 ? 4 : 1; }
INLINE int has_zeros(int kind) { return kind == INT4 || kind == SMALL_INT4; }

INLINE size column_of(int kind, size word, size n) {
    return kind < INT4 ? word * weights_in(kind) + n : word / 4 * 32 + n / 2 * 8 + word % 4 * 2 + n % 2;
}

INLINE floats pick(floats table, ints indices) {
#ifdef __clang__
    floats picked;
    for (size lane = 0; lane < LANES; lane++) picked[lane] = table[indices[lane] & (LANES - 1)];
    return picked;
#else
    return __builtin_shuffle(table, indices);
#endif
}

/* The nth weight of each word. An e4m3 keeps its exponent's bits, and so is 2 ** 120 too small:
 * x makes up for most of that, and the scales for the rest. */
#define FLOAT8_X_GAIN 0x1p96f
#define FLOAT8_SCALE_GAIN 0x1p24f
INLINE floats decode(int kind, words block, size n, ints zeros) {
    if (kind == FLOAT32) return (floats)block;
    if (kind == BFLOAT16) return (floats)(block << 16 * !n & 0xFFFF0000);
    if (kind == FLOAT8) { /* by halves of words, so that two weights share the first shifts */
        typedef int16_t halves __attribute__((vector_size(sizeof(words))));
        words pair = (words)((halves)(block << 8 * !(n % 2)) >> 4);
        return (floats)(pair << 16 * !(n / 2) & 0x87F00000);
    }
    words codes = block >> 4 * (n % 2 * 4 + n / 2);
    if (has_zeros(kind)) return __builtin_convertvector((ints)(codes & 15) - zeros, floats);
    /* e2m1 by table. Each entry is xored with its index, which the sign's shift then undoes. */
    static const float magnitudes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    floats table;
    words own;
    for (size lane = 0; lane < LANES; lane++) table[lane] = magnitudes[lane % 8], own[lane] = lane % 8 << 28;
    return (floats)((words)pick((floats)((words)table ^ own), (ints)codes) ^ codes << 28);
}

/* How each block finds its scales among a row's. */
struct place {
    ints offsets[4]; /* for each part, from `first` */
    int32_t first, is_uniform; /* whether all of them are 0 */
};

struct row {
    const uint8_t *weights;
    const float *scales, *zeros;
};

/* With x, return the row's product with it. Without, write its weights to `dense`. */
INLINE floats pass(int kind, const struct row *row, const struct place *places, size bytes,
                   const floats *x, floats *dense) {
    size each = weights_in(kind), parts = parts_of(kind), blocks = (bytes + sizeof(words) - 1) / sizeof(words);
    floats sum = {0};
    for (size at = 0; at < blocks; at++) {
        words block = {0};
        const uint8_t *from = row->weights + at * sizeof block;
        __builtin_prefetch(from + 2048, 0, 2);
        if (__builtin_expect((at + 1) * sizeof block <= bytes, 1)) block = *(const words *)from;
        else for (size i = 0; i < bytes % sizeof block; i++) ((uint8_t *)&block)[i] = from[i];
#pragma GCC unroll 4
        for (size part = 0; part < parts; part++) {
            floats scale = (floats){0} + 1, partial;
            ints zeros = {0}, offsets = places[at].offsets[part];
            const float *scales = row->scales + places[at].first, *own_zeros = row->zeros + places[at].first;
            if (kind >= FLOAT8 && parts == 1 && places[at].is_uniform) {
                scale *= *scales;
                if (has_zeros(kind)) zeros += *(const int32_t __attribute__((may_alias)) *)own_zeros;
            } else if (kind >= FLOAT8) {
                scale = pick(*(const floats *)scales, offsets);
                if (has_zeros(kind)) zeros = (ints)pick(*(const floats *)own_zeros, offsets);
            }
#pragma GCC unroll 8
            for (size i = 0; i < each / parts; i++) {
                size n = part * each / parts + i;
                floats weights = decode(kind, block, n, zeros);
                if (!x) dense[at * each + n] = weights * (kind == FLOAT8 ? FLOAT8_X_GAIN : 1) * scale;
                else partial = i ? partial + weights * x[at * each + n] : weights * x[at * each + n];
            }
            if (x) sum += partial * scale;
        }
    }
    return sum;
}

INLINE float as_float(uint32_t bits) { return (union { uint32_t bits; float real; }){bits}.real; }

/* For `count` rows, as floats that lie `stride` apart. Zeros stay integers. */
static void gather_scales(const struct stack *m, size expert, size first, size count, float *scales,
                          float *zeros, size stride) {
    size groups = m->groups, outputs = m->outputs, padded = (outputs + 7) / 8 * 8;
    if (m->kind == FLOAT8) {
        const float *own = (const float *)m->scales + (expert * outputs + first) * groups;
        for (size n = 0; n < count; n++)
            for (size g = 0; g < groups; g++) scales[n * stride + g] = own[n * groups + g] * FLOAT8_SCALE_GAIN;
    } else if (has_zeros(m->kind)) {
        for (size g = 0; g < groups; g++)
            for (size n = 0, at = (expert * groups + g) * padded + first; n < count; n++, at++) {
                uint32_t bits = m->scale_type == SINGLE ? ((const uint32_t *)m->scales)[at] : ((const uint16_t *)m->scales)[at];
                float scale = as_float(m->scale_type == BRAIN ? bits << 16 : bits);
                if (m->scale_type == HALF) scale = as_float((bits & 0x7FFF) << 13 | bits >> 15 << 31) * 0x1p112f;
                scales[n * stride + g] = scale;
                zeros[n * stride + g] = as_float(m->zeros[at / 8] >> at % 8 * 4 & 15);
            }
    } else if (m->byte_scales) {
        size quads = (groups + 3) / 4;
        for (size quad = 0; quad < quads; quad++)
            for (size n = 0; n < count; n++) {
                const uint8_t *bytes = (const uint8_t *)m->scales + 4 * ((expert * quads + quad) * outputs + first + n);
                for (size g = 0; g < 4; g++) scales[n * stride + 4 * quad + g] = m->byte_scales[bytes[g]];
            }
    }
}

static void locate(const struct stack *m, struct place *places, size blocks) {
    size kind = m->kind, group = m->columns / m->groups, each = weights_in(kind), parts = parts_of(kind);
    for (size at = 0; at < blocks && kind >= FLOAT8; at++) {
        size first = places[at].first = at * LANES * each / group;
        for (size part = 0; part < parts; part++)
            for (size lane = 0; lane < LANES; lane++) {
                uint32_t column = least(column_of(kind, at * LANES + lane, part * each / parts), m->columns - 1);
                places[at].offsets[part][lane] = column / (uint32_t)group - first;
            }
        places[at].is_uniform = !places[at].offsets[parts - 1][LANES - 1];
    }
}

INLINE void reorder(int kind, const struct stack *m, size expert, float *to, const float *x,
                    size inputs, size blocks, float gain) {
    const int32_t *order = m->order ? m->order + expert * m->columns : 0;
    for (size at = 0; at < blocks; at++)
        for (size n = 0; n < weights_in(kind); n++)
            for (size lane = 0; lane < LANES; lane++) {
                size column = column_of(kind, at * LANES + lane, n);
                size input = column >= m->columns ? inputs : order ? order[column] : column;
                *to++ = input < inputs ? x[input] * gain : 0;
            }
}

INLINE void multiply_tile(size tokens, float (*sums)[CHUNK], const floats *x, const floats *dense, size vectors) {
    floats tile[TOKENS][ROWS] = {0};
    for (size i = 0; i < vectors; i++)
#pragma GCC unroll 6
        for (size t = 0; t < tokens; t++)
#pragma GCC unroll 4
            for (size n = 0; n < ROWS; n++) tile[t][n] += x[t * vectors + i] * dense[n * vectors + i];
    for (size t = 0; t < tokens; t++)
        for (size n = 0; n < ROWS; n++) sums[t][n] = total(tile[t][n]);
}

static void multiply_dense(size tokens, float (*sums)[CHUNK], const floats *x, const floats *dense, size vectors) {
    size t = 0;
    for (; t + TOKENS <= tokens; t += TOKENS) multiply_tile(TOKENS, sums + t, x + t * vectors, dense, vectors);
    for (; t + 2 <= tokens; t += 2) multiply_tile(2, sums + t, x + t * vectors, dense, vectors);
    if (t < tokens) multiply_tile(1, sums + t, x + t * vectors, dense, vectors);
}

/* So that each kind has loops of its own. */
#define BY_KIND(statement) \
    switch (m->kind) { \
    case FLOAT32: { enum { kind = FLOAT32 }; statement; } break; \
    case BFLOAT16: { enum { kind = BFLOAT16 }; statement; } break; \
    case FLOAT8: { enum { kind = FLOAT8 }; statement; } break; \
    case INT4: { enum { kind = INT4 }; statement; } break; \
    case FLOAT4: { enum { kind = FLOAT4 }; statement; } break; \
    case SMALL_INT4: { enum { kind = SMALL_INT4 }; statement; } break; \
    case SMALL_FLOAT4: { enum { kind = SMALL_FLOAT4 }; statement; } break; \
    }

/* Some rows of one expert by some of its tokens. */
static void multiply_chunk(const struct stack *m, const struct place *places, size expert, size first,
                           size count, float (*sums)[CHUNK], const floats *restrict x, size tokens,
                           int is_alone, size vectors) {
    size stride = m->groups + LANES + 3;
    float scales[CHUNK * stride], zeros[CHUNK * stride];
    floats dense[is_alone ? 1 : ROWS * vectors] __attribute__((aligned(64)));
    if (!x) __builtin_unreachable();
    gather_scales(m, expert, first, count, scales, zeros, stride);
    for (size n = 0; n < count; n++) {
        struct row row = {m->weights + (expert * m->outputs + first + n) * m->row_bytes, scales + n * stride, zeros + n * stride};
        if (is_alone) {
            BY_KIND(sums[0][n] = total(pass(kind, &row, places, m->row_bytes, x, 0)))
            continue;
        }
        BY_KIND(pass(kind, &row, places, m->row_bytes, 0, dense + n % ROWS * vectors))
        if (n % ROWS == ROWS - 1 || n == count - 1) /* rows past the last are stale, and not stored */
            multiply_dense(tokens, (float(*)[CHUNK])(sums[0] + n / ROWS * ROWS), x, dense, vectors);
    }
}

/* The floats of scratch memory that a line takes. */
static size scratch_size(const struct stack *m) {
    return (m->row_bytes + sizeof(words) - 1) / sizeof(words) * weights_in(m->kind) * LANES;
}

/* Line i of y is expert `ids[i]`'s product with line `i / fanout` of x. `ids` and `bias` may be null.
 * `scratch` has, for each line, a float for each column of whole blocks, and one more. */
void multiply_stack(const struct stack *m, float *y, const float *x, const int32_t *ids,
                    const float *bias, float *scratch, size lines, size fanout, size inputs) {
    size width = scratch_size(m), blocks = width / LANES / weights_in(m->kind), outputs = m->outputs;
    size most = (CACHED / (width * sizeof(float) * TOKENS) + 1) * TOKENS;
    struct place places[blocks];
    int32_t starts[m->experts + 2], *sorted = (int32_t *)(scratch + lines * width);
    memset(starts, 0, sizeof starts);
    for (size line = 0; line < lines; line++) starts[(ids ? ids[line] : 0) + 2]++;
    for (size expert = 0; expert < m->experts; expert++) starts[expert + 2] += starts[expert + 1];
    for (size line = 0; line < lines; line++) sorted[starts[(ids ? ids[line] : 0) + 1]++] = line;
    locate(m, places, blocks);

#pragma omp parallel
    {
#pragma omp for
        for (size at = 0; at < lines; at++) {
            size expert = ids ? ids[sorted[at]] : 0, is_alone = starts[expert + 1] - starts[expert] == 1;
            float gain = is_alone && m->kind == FLOAT8 ? FLOAT8_X_GAIN : 1;
            BY_KIND(reorder(kind, m, expert, scratch + at * width, x + sorted[at] / fanout * inputs, inputs, blocks, gain))
        }
        for (size expert = 0; expert < m->experts; expert++)
            for (size start = starts[expert], end = starts[expert + 1]; start < end; start += most) {
                size tokens = least(most, end - start);
#pragma omp for schedule(guided) nowait
                for (size first = 0; first < outputs; first += CHUNK) {
                    size count = least(CHUNK, outputs - first), own = expert * outputs + first;
                    float sums[tokens][CHUNK];
                    multiply_chunk(m, places, expert, first, count, sums, (const floats *)(scratch + start * width),
                                   tokens, end - starts[expert] == 1, width / LANES);
                    for (size t = 0; t < tokens; t++)
                        for (size n = 0; n < count; n++)
                            y[sorted[start + t] * outputs + first + n] =
                                sums[t][n] * (m->row_scales ? m->row_scales[own + n] : 1) + (bias ? bias[own + n] : 0);
                }
            }
    }
}
