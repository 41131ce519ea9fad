/* The products of stacked.c, by the processor's dot products.
 *
 * COLUMNS rows of weights are transposed into the cache, CHUNK inputs at a time, so that each lane has
 * a row. One token is multiplied as they are decoded. For more, they are decoded into the cache, and the
 * tokens pass over them. Both add in the same order, so a token's result does not depend on the others.
 * No weight is rounded:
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

INLINE int is_4_bit(int kind) { return kind >= INT4; }
INLINE size pairs_in_word(int kind) { return kind == BFLOAT16 ? 1 : kind == FLOAT8 ? 2 : 4; }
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

/* Transpose up to `bytes` of COLUMNS rows, from byte `start` on. Prefetch half as many of `ahead`. */
__attribute__((noinline)) static void transpose_rows(words (*raw)[VECTORS], const char *const *rows, size start,
                                                     size bytes, size row_bytes, const char *ahead) {
    for (size at = start; at < min(start + bytes, row_bytes); at += sizeof(words), raw += LANES)
        for (size v = 0; v < VECTORS; v++) {
            words block[LANES];
            load_transposed(block, rows + v * LANES, at, row_bytes);
#pragma GCC unroll 16
            for (size n = 0; n < LANES; n++) raw[n][v] = block[n];
#pragma GCC unroll 8
            for (size n = 0; n < LANES / 2; n++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
        }
}

/* The weights of vector `v` for the pair of inputs `first + n`, where `first` is a multiple of 8. */
INLINE words decode(int kind, const words (*raw)[VECTORS], size first, size n, size v, struct float8_table table) {
    if (kind == BFLOAT16) return raw[first + n][v];
    if (kind == FLOAT8) {
        words codes = raw[first / 2 + n / 2][v];
        words low = look_up_bytes(codes, table.low[0], table.low[1]);
        words high = look_up_bytes(codes, table.high[0], table.high[1]) | (codes & 0x80808080);
        /* The bytes of two weights, from `low` and from `high` in turn. */
        return look_up_bytes((words)LANE_INDEX * 0x04040404 + (n % 2 ? 0x43034202 : 0x41014000), low, high);
    }
    /* `Int4` in quantized.py has the order of a run's codes. */
    words codes = raw[(first >> 4) * 4 + n % 4][v] >> (uint32_t)(first & 8) >> (uint32_t)(n & 4);
    if (kind == INT4) return codes & 0x000F000F;
    typedef int16_t halves __attribute__((vector_size(sizeof(words))));
    halves doubled_e2m1 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12,
                           0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return look_up_halves(codes, (words)doubled_e2m1);
}

/* Prefetch half as many bytes of `ahead` as eight pairs of inputs take, and return what follows them. */
INLINE const char *fetch_for_eight(int kind, const char *ahead) {
#pragma GCC unroll 16
    for (size n = 0; n < 4 * VECTORS / pairs_in_word(kind); n++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
    return ahead;
}

/* `multiply_block` for one token, with the pairs of inputs from `first` to `end`. */
INLINE void multiply_raw(int kind, floats sums[VECTORS], const word *x, const words (*raw)[VECTORS], size first,
                         size end, struct float8_table table, const char **ahead) {
    floats reals[VECTORS] = {0};
    ints integers[2][VECTORS] = {0}; /* two sums need not wait for each other, and are exact in any order */
    for (; first < end; first += 8) {
        *ahead = fetch_for_eight(kind, *ahead);
#pragma GCC unroll 8
        for (size i = 0; i < 8; i++) {
            size n = is_4_bit(kind) ? i / 2 + i % 2 * 4 : i; /* a word's pairs follow each other */
#pragma GCC unroll 4
            for (size v = 0; v < VECTORS; v++) {
                words own = x[first + n] + (words){0}, weights = decode(kind, raw, first, n, v, table);
                if (is_4_bit(kind)) integers[i % 2][v] = dot_int16(integers[i % 2][v], own, weights);
                else reals[v] = dot_bfloat16(reals[v], own, weights);
            }
        }
    }
#pragma GCC unroll 4
    for (size v = 0; v < VECTORS; v++) sums[v] = is_4_bit(kind) ? to_floats(integers[0][v] + integers[1][v]) : reals[v];
}

/* One group's scales and zeros for COLUMNS rows. */
struct group {
    floats scales[VECTORS], zeros[VECTORS];
};

/* Read them for the rows from row `first` on. Reads stop after `left` rows. */
INLINE void read_group(int kind, const struct stack *m, struct group *to, size expert, size group, size first,
                       size left) {
    size outputs = m->outputs;
    if (kind == FLOAT8) {
        const float *own = (const float *)m->scales + (expert * outputs + first) * m->groups + group;
        float gathered[COLUMNS] = {0};
        for (size n = 0; n < left; n++) gathered[n] = own[n * m->groups];
        memcpy(to->scales, gathered, sizeof gathered);
    } else if (kind == INT4) {
        size at = (expert * m->groups + group) * count_of(outputs, 8) * 8 + first, width = m->scale_type == F32 ? 4 : 2;
        const char *own = (const char *)m->scales + at * width;
        words codes = load_bytes(m->zeros + at / 8, count_of(left, 8) * sizeof(word));
        __builtin_prefetch(m->zeros + (at + 2 * COLUMNS) / 8, 0, 2);
#pragma GCC unroll 4
        for (size v = 0; v < VECTORS; v++, own += LANES * width, left -= LANES) {
            __builtin_prefetch(own + COLUMNS * width, 0, 2);
            words halves = load_halves((const half_bits *)own, left);
            if (m->scale_type == F32) to->scales[v] = (floats)load_bytes(own, left * sizeof(float));
            else if (m->scale_type == BF16) to->scales[v] = (floats)(halves << 16);
            else to->scales[v] = (floats)((halves & 0x7FFF) << 13 | halves >> 15 << 31) * 0x1p112f;
            words own_codes = shuffle(codes, codes, LANE_INDEX / 8 + (int32_t)(2 * v));
            to->zeros[v] = to_floats((ints)(own_codes >> (words)(LANE_INDEX % 8 * 4) & 15));
        }
    } else if (kind == FLOAT4) {
        const word *own = (const word *)m->scales + (expert * count_of(m->groups, 4) + (group >> 2)) * outputs + first;
#pragma GCC unroll 4
        for (size v = 0; v < VECTORS; v++, own += LANES, left -= LANES) {
            __builtin_prefetch(own + COLUMNS, 0, 2);
            words bytes = load_bytes(own, left * sizeof(word)) >> (uint32_t)((group & 3) * 8) & 0xFF;
            /* NVFP4's scales are e4m3, and MXFP4's are exponents. The weights were doubled. */
            if (m->row_scales) to->scales[v] = (floats)((bytes & 0x7F) << 20 | bytes >> 7 << 31) * 0x1p119f;
            else to->scales[v] = (floats)(bytes << 23) * 0.5f;
        }
    }
}

/* Add the product of a token's inputs in one `part` of a chunk, which share their weights' `group`. */
INLINE void add_scaled(int kind, floats sums[VECTORS], const floats partial[VECTORS], const struct chunk *x,
                       size part, const struct group *group) {
    floats input_sum = splat(kind == INT4 ? x->sums[part] : 0), input_scale = splat(is_4_bit(kind) ? x->scale : 1);
#pragma GCC unroll 4
    for (size v = 0; v < VECTORS; v++) {
        floats product = partial[v];
        if (kind == INT4) product -= group->zeros[v] * input_sum;
        if (kind == BFLOAT16) sums[v] += product;
        else sums[v] += product * (group->scales[v] * input_scale);
    }
}

/* Multiply up to TOKENS tokens by one expert's COLUMNS rows from row `first` on. A token's chunks
 * lie `stride` apart. */
INLINE void multiply_panel(int kind, const struct stack *m, floats (*sums)[VECTORS], const struct chunk *x,
                           size stride, size tokens, size expert, size first, struct float8_table table,
                           int has_next_panel) {
    size columns = m->columns, row_bytes = m->row_bytes, left = m->outputs - first;
    size group_size = columns / m->groups, step = group_of(m), bytes = 2 * CHUNK / pairs_in_word(kind);
    const char *rows[COLUMNS], *weights = (const char *)m->weights + (expert * m->outputs + first) * row_bytes;
    for (size n = 0; n < COLUMNS; n++) rows[n] = weights + min(n, left - 1) * row_bytes; /* the last repeats */
    int is_alone = tokens == 1 && (is_4_bit(kind) || !HAS_AMX); /* AMX adds in an order of its own */
    words raw[CHUNK / 2][VECTORS] __attribute__((aligned(64))), decoded[CHUNK / 2][VECTORS] __attribute__((aligned(64)));
    struct group group = {0};
    memset(sums, 0, tokens * sizeof *sums);

    for (size column = 0, groups_read = 0; column < columns; column += CHUNK, x += stride) {
        size start = column / CHUNK * bytes, pairs = min(CHUNK, count_of(columns - column, 32) * 32) / 2;
        const char *ahead = weights + COLUMNS * (has_next_panel * row_bytes + start);
        transpose_rows(raw, rows, start, bytes, row_bytes, ahead);
        ahead += COLUMNS / 2 * min(bytes, row_bytes - start);
        for (size pair = 0; !is_alone && pair < pairs; pair += 8) {
            ahead = fetch_for_eight(kind, ahead);
            for (size v = 0; kind != BFLOAT16 && v < VECTORS; v++)
#pragma GCC unroll 8
                for (size n = 0; n < 8; n++) decoded[pair + n][v] = decode(kind, raw, pair, n, v, table);
        }
        for (size pair = 0, part = 0; pair < pairs; pair += step / 2, part++) {
            size end = min(pair + step / 2, pairs);
            if (column + 2 * pair == groups_read * group_size && groups_read < m->groups) {
                if (left >= COLUMNS) read_group(kind, m, &group, expert, groups_read++, first, COLUMNS);
                else read_group(kind, m, &group, expert, groups_read++, first, left);
            }
            if (is_alone) {
                floats partial[VECTORS];
                multiply_raw(kind, partial, (const word *)x->pairs, raw, pair, end, table, &ahead);
                add_scaled(kind, sums[0], partial, x, part, &group);
            }
            for (size t = 0; !is_alone && t < tokens; t += BLOCK_ROWS) {
                floats partial[BLOCK_ROWS][VECTORS] __attribute__((aligned(64)));
                size count = min(BLOCK_ROWS, tokens - t);
                multiply_block(is_4_bit(kind) ? IN_INT16 : IN_BFLOAT16, count, partial, (const word *)x[t].pairs + pair,
                               sizeof *x / sizeof(word), (kind == BFLOAT16 ? raw : decoded) + pair, end - pair);
                for (size r = 0; r < count; r++) add_scaled(kind, sums[t + r], partial[r], x + t + r, part, &group);
            }
        }
    }
}

/* The arguments are `multiply_stack`'s. `chunks` has room for the chunks of `lines + BLOCK_ROWS` tokens. */
void multiply_staged(struct worker *worker, const struct stack *m, float *y, const float *x, const int32_t *ids,
                     const float *bias, struct chunk *chunks, size lines, size fanout, size inputs) {
    size outputs = m->outputs;
    int32_t starts[m->experts + 2], sorted[lines + 1];
    struct float8_table table = {0};
    sort_lines(sorted, starts, ids, lines, m->experts);
    if (m->kind == FLOAT8) make_float8_table(&table);
    if (!is_4_bit(m->kind)) configure_tiles(BLOCK_ROWS);

    EACH_JOB(worker, at, lines)
        for (size column = 0; column < m->columns; column += CHUNK) {
            float spare[CHUNK];
            size line = sorted[at];
            const float *own = inputs_of(m, ids ? ids[line] : 0, spare, x + line / fanout * inputs, inputs, column, CHUNK);
            struct chunk *chunk = chunks + column / CHUNK * lines + at;
            if (is_4_bit(m->kind)) round_to_int16(m, chunk, own);
            for (size v = 0; !is_4_bit(m->kind) && v < CHUNK / 2 / LANES; v++)
                chunk->pairs[v] = load_rounded(own + 2 * v * LANES, 2 * LANES);
        }
    finish_jobs(worker);

    int is_fetched = 0; /* by the job before */
    for (size expert = 0; expert < m->experts; expert++)
        for (size start = starts[expert], end = starts[expert + 1]; start < end; start += TOKENS)
            EACH_JOB(worker, panel, count_of(outputs, COLUMNS)) {
                size tokens = min(TOKENS, end - start), first = panel * COLUMNS, own = expert * outputs + first;
                size left = outputs - first;
                floats sums[TOKENS][VECTORS] __attribute__((aligned(64)));
                for (size line = 0; line < tokens * VECTORS; line++)
                    __builtin_prefetch(y + sorted[start + line / VECTORS] * outputs + first + line % VECTORS * LANES, 1, 2);
                /* Memory gives a panel several times as fast in order as by its columns. */
                for (size at = 0; !is_fetched && at < min(COLUMNS, left) * m->row_bytes; at += 64)
                    __builtin_prefetch(m->weights + own * m->row_bytes + at, 0, 2);
                is_fetched = has_following_job(worker);
#define AS(kind) multiply_panel(kind, m, sums, chunks + start, lines, tokens, expert, first, table, is_fetched)
                if (m->kind == BFLOAT16) AS(BFLOAT16); /* so that each kind has loops of its own */
                else if (m->kind == FLOAT8) AS(FLOAT8);
                else if (has_zeros(m->kind)) AS(INT4);
                else AS(FLOAT4);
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
