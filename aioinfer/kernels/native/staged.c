/* The products of stacked.c, by the processor's dot products.
 *
 * COLUMNS rows of weights are transposed and decoded into the cache, CHUNK inputs at a time, and the
 * tokens pass over them. No weight is rounded, and a token's result does not depend on the others.
 *
 *   bfloat16 and FP8 weights become bfloat16, and so do the inputs.
 *   4-bit weights become int16 for VNNI. So do the inputs, with a scale for each CHUNK of a token's.
 */

#include "block.h"
#include "stack.h"

#if HAS_BFLOAT16 || HAS_VNNI
#define CHUNK 128
#define MIN_GROUP 16
#define TOKENS 96 /* that pass over the decoded weights */

/* CHUNK inputs of one token. The integers come with their scale, and with each group's sum. */
struct chunk {
    words pairs[CHUNK / 2 / LANES];
    float scale, sums[CHUNK / MIN_GROUP];
} __attribute__((aligned(64)));

/* The high and the low byte of each positive e4m3 number in bfloat16. */
struct float8_table {
    words high[2], low[2];
};

INLINE int is_4_bit(const struct stack *m) { return m->kind >= INT4; }
INLINE size group_of(const struct stack *m) { return m->groups > 1 ? min(m->columns / m->groups, CHUNK) : CHUNK; }

static void round_to_int16(const struct stack *m, struct chunk *chunk, const float *x) {
    int32_t top = 0; /* as bits, in which a NaN is larger than any number, so that it reaches the scale */
    for (size i = 0; i < CHUNK; i++) {
        int32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        top = (bits & 0x7FFFFFFF) > top ? bits & 0x7FFFFFFF : top;
    }
    union { int32_t bits; float real; } ceiling = {top};
    chunk->scale = (ceiling.real < 1e-30f ? 1e-30f : ceiling.real) / INT16_MAX;
    float inverse = 1 / chunk->scale;
    int16_t rounded[CHUNK];
    for (size i = 0; i < CHUNK; i++) {
        union { float real; uint32_t bits; } sum = {x[i] * inverse + 0x1.8p23f};
        rounded[i] = sum.bits;
    }
    memcpy(chunk->pairs, rounded, sizeof rounded);
    for (size group = group_of(m), g = 0; has_zeros(m->kind) && g * group < CHUNK; g++) {
        int32_t sum = 0;
        for (size i = g * group; i < (g + 1) * group; i++) sum += rounded[i];
        chunk->sums[g] = sum;
    }
}

static void make_float8_table(struct float8_table *table) {
    for (uint32_t code = 0; code < 128; code++) {
        union { uint32_t bits; float real; } subnormal = {.real = code * 0x1p-9f};
        uint32_t bits = code < 8 ? subnormal.bits >> 16 : code == 127 ? 0x7FC0 : (code << 4) + (120 << 7);
        ((uint8_t *)table->high)[code] = bits >> 8;
        ((uint8_t *)table->low)[code] = bits;
    }
}

/* Decode CHUNK inputs of COLUMNS rows, from input `column` on. Prefetch as many bytes of `ahead`. */
INLINE void decode_as(int kind, const struct stack *m, words (*staged)[VECTORS], const char *const *rows,
                      size column, const struct float8_table *table, const char *ahead) {
    size each = kind == BFLOAT16 ? 1 : kind == FLOAT8 ? 2 : 4; /* the pairs in a word of weights */
    size start = column * 2 / each, end = min(start + CHUNK * 2 / each, m->row_bytes);
    /* Byte n of a word is merged from the nth bytes of the two tables' results. */
    words merge = (words)LANE_INDEX * 0x04040404 + 0x41014000;
    typedef int16_t halves __attribute__((vector_size(sizeof(words))));
    halves doubled_e2m1 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12,
                           0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    for (size at = start; at < end; at += sizeof(words), staged += each * LANES)
        for (size v = 0; v < VECTORS; v++) {
            words block[LANES];
            load_transposed(block, rows + v * LANES, at, m->row_bytes);
#pragma GCC unroll 16
            for (size n = 0; n < LANES; n++, ahead += sizeof(words)) {
                __builtin_prefetch(ahead, 0, 2);
                if (kind == BFLOAT16) {
                    staged[n][v] = block[n];
                } else if (kind == FLOAT8) {
                    words low = look_up_bytes(block[n], table->low[0], table->low[1]);
                    words high = look_up_bytes(block[n], table->high[0], table->high[1]) | (block[n] & 0x80808080);
                    staged[2 * n][v] = look_up_bytes(merge, low, high);
                    staged[2 * n + 1][v] = look_up_bytes(merge + 0x02020202, low, high);
                } else {
#pragma GCC unroll 4
                    for (size i = 0; i < 4; i++) { /* `Int4` in quantized.py has the order of a run's codes */
                        words codes = block[n] >> (uint32_t)(4 * i), *to = &staged[n / 4 * 16 + 4 * i + n % 4][v];
                        if (kind == INT4) *to = codes & 0x000F000F;
                        else *to = look_up_halves(codes, (words)doubled_e2m1);
                    }
                }
            }
        }
}

static void decode(const struct stack *m, words (*staged)[VECTORS], const char *const *rows, size column,
                   const struct float8_table *table, const char *ahead) {
    if (m->kind == BFLOAT16) decode_as(BFLOAT16, m, staged, rows, column, table, ahead);
    else if (m->kind == FLOAT8) decode_as(FLOAT8, m, staged, rows, column, table, ahead);
    else if (has_zeros(m->kind)) decode_as(INT4, m, staged, rows, column, table, ahead);
    else decode_as(FLOAT4, m, staged, rows, column, table, ahead);
}

/* Read one group's scales and zeros for the LANES rows from row `first` on. */
INLINE void read_scales(const struct stack *m, floats *scales, floats *zeros, size expert, size group, size first) {
    size outputs = m->outputs, left = outputs - first;
    if (m->kind == FLOAT8) {
        const float *own = (const float *)m->scales + (expert * outputs + first) * m->groups + group;
        if (m->groups == 1) *scales = (floats)load_bytes(own, left * sizeof(float));
        for (size n = 0; m->groups > 1 && n < min(LANES, left); n++) (*scales)[n] = own[n * m->groups];
    } else if (has_zeros(m->kind)) {
        size at = (expert * m->groups + group) * count_of(outputs, 8) * 8 + first;
        const char *own = (const char *)m->scales + at * (m->scale_type == F32 ? 4 : 2);
        __builtin_prefetch(own + COLUMNS * (m->scale_type == F32 ? 4 : 2), 0, 2);
        __builtin_prefetch(m->zeros + (at + COLUMNS) / 8, 0, 2);
        words halves = load_halves((const half_bits *)own, left);
        if (m->scale_type == F32) *scales = (floats)load_bytes(own, left * sizeof(float));
        else if (m->scale_type == BF16) *scales = (floats)(halves << 16);
        else *scales = (floats)((halves & 0x7FFF) << 13 | halves >> 15 << 31) * 0x1p112f;
        words codes = load_bytes(m->zeros + at / 8, min(count_of(left, 8), 2) * sizeof(word));
        *zeros = to_floats((ints)(shuffle(codes, codes, LANE_INDEX / 8) >> (words)(LANE_INDEX % 8 * 4) & 15));
    } else if (is_4_bit(m)) {
        const word *own = (const word *)m->scales + (expert * count_of(m->groups, 4) + group / 4) * outputs + first;
        __builtin_prefetch(own + COLUMNS, 0, 2);
        words bytes = load_bytes(own, left * sizeof(word)) >> (uint32_t)(group % 4 * 8) & 0xFF;
        /* NVFP4's scales are e4m3, and MXFP4's are exponents. The weights were doubled. */
        if (m->row_scales) *scales = (floats)((bytes & 0x7F) << 20 | bytes >> 7 << 31) * 0x1p119f;
        else *scales = (floats)(bytes << 23) * 0.5f;
    }
}

/* Multiply up to TOKENS tokens by one expert's COLUMNS rows from row `first` on. A token's chunks
 * lie `stride` apart. */
static void multiply_panel(const struct stack *m, floats (*sums)[VECTORS], const struct chunk *x, size stride,
                           size tokens, size expert, size first, const struct float8_table *table) {
    const char *rows[COLUMNS], *weights = (const char *)m->weights + expert * m->outputs * m->row_bytes;
    for (size n = 0; n < COLUMNS; n++) /* rows past the last repeat it, and are not stored */
        rows[n] = weights + min(first + n, m->outputs - 1) * m->row_bytes;
    const char *next_panel = weights + (first + COLUMNS) * m->row_bytes;
    size bits = is_4_bit(m) ? 4 : m->kind == FLOAT8 ? 8 : 16, group_size = m->columns / m->groups, step = group_of(m);
    words staged[CHUNK / 2][VECTORS] __attribute__((aligned(64)));
    floats scales[VECTORS], zeros[VECTORS] = {0}, partial[BLOCK_ROWS][VECTORS] __attribute__((aligned(64)));
    for (size v = 0; v < VECTORS; v++) scales[v] = splat(1);
    memset(sums, 0, tokens * sizeof *sums);

    for (size column = 0, group = 0; column < m->columns; column += CHUNK, x += stride) {
        decode(m, staged, rows, column, table, next_panel + column * COLUMNS * bits / 8);
        for (size at = 0, part = 0; at < min(CHUNK, m->columns - column); at += step, part++) {
            if (column + at == group * group_size) {
                for (size v = 0; v < VECTORS; v++) read_scales(m, scales + v, zeros + v, expert, group, first + v * LANES);
                group++;
            }
            size depth = min(step, count_of(m->columns - column - at, 32) * 32) / 2;
            for (size t = 0; t < tokens; t += BLOCK_ROWS) {
                size count = min(BLOCK_ROWS, tokens - t);
                multiply_block(is_4_bit(m) ? IN_INT16 : IN_BFLOAT16, count, partial, (const word *)x[t].pairs + at / 2,
                               sizeof *x / sizeof(word), staged + at / 2, depth);
                for (size r = 0; r < count; r++) {
                    floats input_sum = splat(has_zeros(m->kind) ? x[t + r].sums[part] : 0);
                    floats input_scale = splat(is_4_bit(m) ? x[t + r].scale : 1);
                    for (size v = 0; v < VECTORS; v++)
                        sums[t + r][v] += (partial[r][v] - zeros[v] * input_sum) * input_scale * scales[v];
                }
            }
        }
    }
}

/* The arguments are `multiply_stack`'s. `chunks` has room for the chunks of `lines + BLOCK_ROWS` tokens. */
void multiply_staged(struct worker *worker, const struct stack *m, float *y, const float *x, const int32_t *ids,
                     const float *bias, struct chunk *chunks, size lines, size fanout, size inputs) {
    size outputs = m->outputs;
    int32_t starts[m->experts + 2], sorted[lines + 1];
    struct float8_table table;
    sort_lines(sorted, starts, ids, lines, m->experts);
    if (m->kind == FLOAT8) make_float8_table(&table);
    if (!is_4_bit(m)) configure_tiles(BLOCK_ROWS);

    EACH_JOB(worker, at, lines)
        for (size column = 0; column < m->columns; column += CHUNK) {
            float spare[CHUNK];
            size line = sorted[at];
            const float *own = inputs_of(m, ids ? ids[line] : 0, spare, x + line / fanout * inputs, inputs, column, CHUNK);
            struct chunk *chunk = chunks + column / CHUNK * lines + at;
            if (is_4_bit(m)) round_to_int16(m, chunk, own);
            for (size v = 0; !is_4_bit(m) && v < CHUNK / 2 / LANES; v++)
                chunk->pairs[v] = load_rounded(own + 2 * v * LANES, 2 * LANES);
        }
    finish_jobs(worker);

    for (size expert = 0; expert < m->experts; expert++)
        for (size start = starts[expert], end = starts[expert + 1]; start < end; start += TOKENS)
            EACH_JOB(worker, panel, count_of(outputs, COLUMNS)) {
                size tokens = min(TOKENS, end - start), first = panel * COLUMNS, own = expert * outputs + first;
                size left = outputs - first;
                floats sums[TOKENS][VECTORS] __attribute__((aligned(64)));
                multiply_panel(m, sums, chunks + start, lines, tokens, expert, first, &table);
                for (size t = 0; t < tokens; t++) {
                    for (size v = 0; v < VECTORS; v++) {
                        size bytes = (left - v * LANES) * sizeof(float);
                        if (m->row_scales) sums[t][v] *= (floats)load_bytes(m->row_scales + own + v * LANES, bytes);
                        if (bias) sums[t][v] += (floats)load_bytes(bias + own + v * LANES, bytes);
                    }
                    store_floats(y + sorted[start + t] * outputs + first, sums[t], left, COLUMNS);
                }
            }
}
#endif
