/* x @ weight.T for weights that lie as quantized.py has them, row after row, and for stacks of
 * experts. The arithmetic is float32.
 *
 * A block is one vector of a row's words. Shifts and masks make it several vectors of weights, in
 * an odd order, so x is put in that order first. One token is multiplied as the block is decoded.
 * For more, a few rows are decoded into the cache, and all tokens pass over them.
 */

#include "stack.h"

#define CHUNK 24                    /* rows in a job */
#define ROWS (LANES == 16 ? 4 : 3)  /* so that ROWS * TOKENS sums fit the registers */
#define TOKENS (LANES == 16 ? 6 : 4)
#define ABREAST 2                   /* rows that one token meets at once */
#define AHEAD 4096                  /* bytes of weights that are fetched before their turn */
#define CACHED (256 << 10)          /* bytes of x that every job passes over */

/* The weights in a word. The SMALL kinds have groups that can end after any two of them. */
INLINE size weights_in(int kind) { return kind == FLOAT32 ? 1 : kind == BFLOAT16 ? 2 : kind == FLOAT8 ? 4 : 8; }
INLINE size parts_of(int kind) { return kind >= SMALL_INT4 ? 4 : 1; }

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

INLINE size nibble_of(size n) { return n % 2 * 4 + n / 2; }

/* The factor that `decode` leaves out to save instructions, and that x gets instead. An integer stays where it lies
 * in its word. An e4m3 keeps its exponent's bits, and so is 2 ** 120 too small, which is more than
 * x can take: the scales have the rest. */
#define FLOAT8_SCALE_GAIN 0x1p24f
INLINE float gain_of(int kind, size n) {
    return kind == FLOAT8 ? 0x1p96f : has_zeros(kind) ? 1.0f / (1 << nibble_of(n) % 7 * 4) : 1;
}

/* The nth weight of each word, over its gain. */
INLINE floats decode(int kind, words block, size n) {
    if (kind == FLOAT32) return (floats)block;
    if (kind == BFLOAT16) return (floats)(block << 16 * !n & 0xFFFF0000);
    if (kind == FLOAT8) { /* by halves of words, so that two weights share the first shifts */
        typedef int16_t halves __attribute__((vector_size(sizeof(words))));
        words pair = (words)((halves)(block << 8 * !(n % 2)) >> 4);
        return (floats)(pair << 16 * !(n / 2) & 0x87F00000);
    }
    size shift = 4 * nibble_of(n);
    if (has_zeros(kind)) { /* the last nibble alone is moved, since it would give a sign */
        size kept = shift % 28;
        return __builtin_convertvector((ints)(block >> (shift - kept)) & 15 << kept, floats);
    }
    words codes = block >> shift;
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

INLINE size blocks_of(const struct stack *m) { return (m->row_bytes + sizeof(words) - 1) / sizeof(words); }

/* The vectors in a block of x. Where weights have zeros, each part is followed by minus its sum. */
INLINE size vectors_in(int kind, int is_alone) {
    return weights_in(kind) + (is_alone && has_zeros(kind) ? parts_of(kind) : 0);
}

__attribute__((noinline)) static words read_end(const uint8_t *from, size bytes) {
    words block = {0};
    memcpy(&block, from, bytes);
    return block;
}

INLINE words read_block(const uint8_t *from, size bytes) {
    __builtin_prefetch(from + AHEAD, 0, 2);
    if (__builtin_expect(bytes >= (size)sizeof(words), 1)) return *(const words *)from;
    return read_end(from, bytes);
}

/* Each lane's scale or zero, from those of its row. */
INLINE floats spread(const float *of_groups, const struct place *place, size part, int is_uniform) {
    if (is_uniform) return of_groups[place->first] - (floats){0};
    return pick(*(const floats *)(of_groups + place->first), place->offsets[part]);
}

INLINE void decode_row(int kind, floats *dense, const struct row *row, const struct place *places, size bytes) {
    size each = weights_in(kind) / parts_of(kind);
    for (size at = 0; at < bytes; at += sizeof(words), places++) {
        words block = read_block(row->weights + at, bytes - at);
#pragma GCC unroll 4
        for (size part = 0; part < parts_of(kind); part++) {
            floats zero = {0}, scale = zero + 1;
            if (kind >= FLOAT8) scale = spread(row->scales, places, part, places->is_uniform);
            if (has_zeros(kind)) zero = spread(row->zeros, places, part, places->is_uniform);
#pragma GCC unroll 8
            for (size n = part * each; n < (part + 1) * each; n++)
                *dense++ = (decode(kind, block, n) * gain_of(kind, n) - zero) * scale;
        }
    }
}

INLINE void add_block(int kind, floats *sums, const struct row *rows, size at, size bytes, const floats *x,
                      const struct place *place, int is_uniform) {
    size each = weights_in(kind) / parts_of(kind);
    words blocks[ABREAST];
    for (size r = 0; r < ABREAST; r++) blocks[r] = read_block(rows[r].weights + at, bytes);
#pragma GCC unroll 4
    for (size part = 0; part < parts_of(kind); part++) {
        floats partial[ABREAST];
#pragma GCC unroll 8
        for (size i = 0; i < each; i++, x++)
#pragma GCC unroll 4
            for (size r = 0; r < ABREAST; r++) {
                floats product = decode(kind, blocks[r], part * each + i) * *x;
                if (i) partial[r] += product;
                else partial[r] = product;
            }
#pragma GCC unroll 4
        for (size r = 0; r < ABREAST; r++) {
            if (has_zeros(kind)) partial[r] += spread(rows[r].zeros, place, part, is_uniform) * *x;
            if (kind >= FLOAT8) partial[r] *= spread(rows[r].scales, place, part, is_uniform);
            sums[r] += partial[r];
        }
        x += has_zeros(kind);
    }
}

/* Multiply one token by ABREAST rows. A single row's additions would each wait for the one before. */
INLINE void multiply_rows(int kind, float *y, const struct row *rows, const struct place *place, size bytes,
                          const floats *x) {
    floats sums[ABREAST] = {0};
    size at = 0;
    for (; at + (size)sizeof(words) <= bytes; at += sizeof(words), place++, x += vectors_in(kind, 1))
        if (parts_of(kind) == 1 && place->is_uniform) add_block(kind, sums, rows, at, sizeof(words), x, place, 1);
        else add_block(kind, sums, rows, at, sizeof(words), x, place, 0);
    if (at < bytes) add_block(kind, sums, rows, at, bytes - at, x, place, 0);
    for (size r = 0; r < ABREAST; r++) y[r] = total(sums[r]);
}

typedef float eight_floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint32_t eight_words __attribute__((vector_size(32)));

/* The scales of eight rows, starting at index `at`. */
INLINE eight_floats int4_scales(const struct stack *m, size at) {
    if (m->scale_type == F32) return *(const eight_floats *)((const float *)m->scales + at);
    eight_words bits;
    for (size n = 0; n < 8; n++) bits[n] = ((const uint16_t *)m->scales)[at + n];
    if (m->scale_type == BF16) return (eight_floats)(bits << 16);
    return (eight_floats)((bits & 0x7FFF) << 13 | bits >> 15 << 31) * 0x1p112f;
}

/* Convert the scales and zeros of `count` rows to floats, with rows `stride` apart. */
static void gather_scales(const struct stack *m, size expert, size first, size count, float *restrict scales,
                          float *restrict zeros, size stride) {
    size groups = m->groups, outputs = m->outputs, padded = (outputs + 7) / 8 * 8;
    if (m->kind == FLOAT8) {
        const float *own = (const float *)m->scales + (expert * outputs + first) * groups;
        for (size n = 0; n < count; n++)
            for (size g = 0; g < groups; g++) scales[n * stride + g] = own[n * groups + g] * FLOAT8_SCALE_GAIN;
    } else if (has_zeros(m->kind)) {
        static const float values[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        for (size g = 0; g < groups; g++) {
            size at = (expert * groups + g) * padded + first;
            __builtin_prefetch((const char *)m->scales + (at + 2 * CHUNK) * (m->scale_type == F32 ? 4 : 2), 0, 2);
            __builtin_prefetch(m->zeros + (at + 2 * CHUNK) / 8, 0, 2);
            for (size n = 0; n < count; n += 8, at += 8) {
                eight_floats scale = int4_scales(m, at);
                uint32_t codes = m->zeros[at >> 3];
                for (size i = 0; i < 8; i++, codes >>= 4)
                    scales[(n + i) * stride + g] = scale[i], zeros[(n + i) * stride + g] = values[codes & 15];
            }
        }
    } else if (m->byte_scales) {
        size quads = (groups + 3) / 4;
        for (size quad = 0; quad < quads; quad++) {
            const uint8_t *bytes = (const uint8_t *)m->scales + 4 * ((expert * quads + quad) * outputs + first);
            __builtin_prefetch(bytes + 4 * CHUNK + 32, 0, 2), __builtin_prefetch(bytes + 8 * CHUNK, 0, 2);
            for (size n = 0; n < count; n++)
                for (size g = 0; g < 4; g++) scales[n * stride + 4 * quad + g] = m->byte_scales[*bytes++];
        }
    }
}

static void locate(const struct stack *m, struct place *places, size blocks) {
    size kind = m->kind, group = m->columns / m->groups, each = weights_in(kind), parts = parts_of(kind);
    for (size at = 0; at < blocks && kind >= FLOAT8; at++) {
        size first = places[at].first = at * LANES * each / group;
        for (size part = 0; part < parts; part++)
            for (size lane = 0; lane < LANES; lane++) {
                uint32_t column = min(column_of(kind, at * LANES + lane, part * each / parts), m->columns - 1);
                places[at].offsets[part][lane] = column / (uint32_t)group - first;
            }
        places[at].is_uniform = !places[at].offsets[parts - 1][LANES - 1];
    }
}

INLINE void reorder(int kind, const struct stack *m, size expert, floats *to, const float *x,
                    size inputs, int is_alone) {
    size each = weights_in(kind) / parts_of(kind), width = weights_in(kind) * LANES;
    for (size first = 0; first < m->columns; first += width) {
        float spare[8 * LANES];
        const float *block = inputs_of(m, expert, spare, x, inputs, first, width);
        for (size part = 0; part < parts_of(kind); part++) {
            floats sum = {0}, values = {0};
            for (size n = part * each; n < (part + 1) * each; n++) {
                for (size lane = 0; lane < LANES; lane++) values[lane] = block[column_of(kind, lane, n)];
                *to++ = values * (is_alone ? gain_of(kind, n) : 1);
                sum += values;
            }
            if (is_alone && has_zeros(kind)) *to++ = -sum;
        }
    }
}

INLINE void multiply_tile(size tokens, float (*sums)[CHUNK], const floats *x, const floats *dense,
                          size vectors, size x_stride) {
    floats tile[TOKENS][ROWS] = {0};
    for (size i = 0; i < vectors; i++)
#pragma GCC unroll 6
        for (size t = 0; t < tokens; t++)
#pragma GCC unroll 4
            for (size n = 0; n < ROWS; n++) tile[t][n] += x[t * x_stride + i] * dense[n * vectors + i];
    for (size t = 0; t < tokens; t++)
        for (size n = 0; n < ROWS; n++) sums[t][n] = total(tile[t][n]);
}

static void multiply_dense(size tokens, float (*sums)[CHUNK], const floats *x, const floats *dense,
                           size vectors, size x_stride) {
    size t = 0;
    for (; t + TOKENS <= tokens; t += TOKENS) multiply_tile(TOKENS, sums + t, x + t * x_stride, dense, vectors, x_stride);
    for (; t + 2 <= tokens; t += 2) multiply_tile(2, sums + t, x + t * x_stride, dense, vectors, x_stride);
    if (t < tokens) multiply_tile(1, sums + t, x + t * x_stride, dense, vectors, x_stride);
}

/* Runs a statement with `kind` as a constant, so that each kind compiles to loops of its own. */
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

/* Multiply up to CHUNK rows of one expert by some of its tokens. */
static void multiply_chunk(const struct stack *m, const struct place *places, size expert, size first,
                           size count, float (*sums)[CHUNK], const floats *restrict x, size tokens,
                           int is_alone, size x_stride) {
    size stride = m->groups + LANES + 3, vectors = blocks_of(m) * weights_in(m->kind);
    float scales[CHUNK * stride], zeros[CHUNK * stride];
    floats dense[is_alone ? 1 : ROWS * vectors] __attribute__((aligned(64)));
    struct row rows[CHUNK];
    gather_scales(m, expert, first, count, scales, zeros, stride);
    for (size n = 0; n < CHUNK; n++) { /* rows past the last repeat it, and are not stored */
        size own = min(n, count - 1);
        rows[n] = (struct row){m->weights + (expert * m->outputs + first + own) * m->row_bytes, scales + own * stride, zeros + own * stride};
    }
    for (size n = 0; n < count && is_alone; n += ABREAST)
        BY_KIND(multiply_rows(kind, sums[0] + n, rows + n, places, m->row_bytes, x))
    for (size n = 0; n < count && !is_alone; n += ROWS) {
#pragma GCC unroll 1
        for (size r = 0; r < ROWS; r++) BY_KIND(decode_row(kind, dense + r * vectors, rows + n + r, places, m->row_bytes))
        multiply_dense(tokens, (float(*)[CHUNK])(sums[0] + n), x, dense, vectors, x_stride);
    }
}

/* Line i of y is expert `ids[i]`'s product with line `i / fanout` of x. `ids` and `bias` may be null.
 * `scratch` has, for each line, three floats for every two columns of whole blocks. */
void multiply_stack(struct worker *worker, const struct stack *m, float *y, const float *x, const int32_t *ids,
                    const float *bias, float *scratch, size lines, size fanout, size inputs) {
    size blocks = blocks_of(m), width = blocks * vectors_in(m->kind, 1) * LANES, outputs = m->outputs;
    size max_tokens = (CACHED / (width * sizeof(float) * TOKENS) + 1) * TOKENS;
    struct place places[blocks];
    int32_t starts[m->experts + 2], sorted[lines + 1];
    sort_lines(sorted, starts, ids, lines, m->experts);
    locate(m, places, blocks);

    EACH_JOB(worker, at, lines) {
        size expert = ids ? ids[sorted[at]] : 0, is_alone = starts[expert + 1] - starts[expert] == 1;
        BY_KIND(reorder(kind, m, expert, (floats *)(scratch + at * width), x + sorted[at] / fanout * inputs, inputs, is_alone))
    }
    finish_jobs(worker);

    for (size expert = 0; expert < m->experts; expert++)
        for (size start = starts[expert], end = starts[expert + 1]; start < end; start += max_tokens)
            EACH_JOB(worker, job, count_of(outputs, CHUNK)) {
                size tokens = min(max_tokens, end - start), first = job * CHUNK;
                size count = min(CHUNK, outputs - first), own = expert * outputs + first;
                float sums[tokens][CHUNK];
                multiply_chunk(m, places, expert, first, count, sums, (const floats *)(scratch + start * width),
                               tokens, end - starts[expert] == 1, width / LANES);
                for (size t = 0; t < tokens; t++)
                    for (size n = 0; n < count; n++)
                        y[sorted[start + t] * outputs + first + n] =
                            sums[t][n] * (m->row_scales ? m->row_scales[own + n] : 1) + (bias ? bias[own + n] : 0);
            }
}
