/* Paged attention, with an online softmax.
 *
 * A job is up to QUERIES queries that share a KV head. It copies KEYS keys and values at a time into
 * the layout of `multiply_block`, and all of its queries pass over them. Those blocks of keys start
 * at fixed positions, so a query's result is the same in a decode and in any chunk of a prefill.
 */

#include "block.h"

#define KEYS 64
#define QUERIES 96
#define MAX_QUERY_VALUES (96 << 7) /* so that a job with wide heads still fits in the caches */
#define NO_PEAK -1e30f

struct attention {
    const int32_t *rows, *starts, *lengths, *table;
    size sequences, table_stride, block_bits, kv_heads, group, dims;
    size behind, ahead; /* how far a query sees */
    size shard, shards; /* the cache holds the tokens shard, shard + shards and so on */
    size item_bytes;    /* of the cache: 4 for float32 and 2 for bfloat16 */
    size is_rounded;    /* whether queries and softmax weights are rounded to bfloat16 too */
    float scale, soft_cap;
};

/* The state of one query's softmax. `peak` is the same in all lanes, and `total` is their sum. */
struct softmax {
    floats peak, total;
    size first_seen, last_seen;
};

/* How many of a sequence's first `end` tokens the cache holds. Keys are counted among those. */
INLINE size held_below(const struct attention *a, size end) { return (end + a->shards - 1 - a->shard) / a->shards; }

/* The words of a query or a key as `multiply_block` takes it, in whole vectors of the cache. */
INLINE size depth_of(const struct attention *a) {
    return count_of(a->dims * a->item_bytes, sizeof(words)) * LANES * (a->item_bytes == 2 && !a->is_rounded ? 2 : 1);
}

/* Find and prefetch the keys from `base` on. The nearest of `first` to `last` stands in for one
 * outside of them, whose block may be unwritten or freed. */
static void locate_keys(const struct attention *a, const char *keys[KEYS], const char *head, const int32_t *blocks,
                        size base, size first, size last) {
    size row_bytes = a->dims * a->item_bytes, values = a->kv_heads * row_bytes, mask = (1 << a->block_bits) - 1;
    for (size k = 0; k < KEYS; k++) {
        size key = min(max(base + k, first), last);
        keys[k] = head + ((size)blocks[key >> a->block_bits] << a->block_bits | (key & mask)) * 2 * values;
        for (size at = 0; at < row_bytes; at += 64) {
            __builtin_prefetch(keys[k] + at, 0, 2);
            __builtin_prefetch(keys[k] + values + at, 0, 2);
        }
    }
}

/* Lay out the keys as [KEYS / COLUMNS][depth][VECTORS], with a key in each lane. */
static void stage_keys(const struct attention *a, words (*staged)[VECTORS], const char *const keys[KEYS]) {
    size row_bytes = a->dims * a->item_bytes, depth = depth_of(a);
    int widens = a->item_bytes == 2 && !a->is_rounded;
    for (size k = 0; k < KEYS; k += LANES) {
        words(*to)[VECTORS] = staged + k / COLUMNS * depth;
        size v = k % COLUMNS / LANES;
        for (size at = 0; at < row_bytes; at += sizeof(words), to += widens ? 2 * LANES : LANES) {
            words block[LANES];
            load_transposed(block, keys + k, at, row_bytes);
#pragma GCC unroll 16
            for (size n = 0; n < LANES; n++) {
                to[widens ? 2 * n : n][v] = widens ? block[n] << 16 : block[n];
                if (widens) to[2 * n + 1][v] = block[n] & 0xFFFF0000;
            }
        }
    }
}

/* Lay out the values as [dims / COLUMNS][KEYS][VECTORS]. In bfloat16, a word holds two keys' values. */
static void stage_values(const struct attention *a, words (*staged)[KEYS][VECTORS], const char *const keys[KEYS]) {
    size dims = a->dims, offset = a->kv_heads * dims;
    for (size d = 0; d < count_of(dims, COLUMNS) * COLUMNS; d += LANES) {
        words *to = &staged[d / COLUMNS][0][d % COLUMNS / LANES];
        if (d >= dims)
            for (size k = 0; k < KEYS; k++) to[k * VECTORS] = (words){0};
        else if (a->item_bytes == 4)
            for (size k = 0; k < KEYS; k++)
                to[k * VECTORS] = load_bytes((const float *)keys[k] + offset + d, (dims - d) * sizeof(float));
        else if (!a->is_rounded)
            for (size k = 0; k < KEYS; k++)
                to[k * VECTORS] = load_halves((const half_bits *)keys[k] + offset + d, dims - d) << 16;
        else
            for (size k = 0; k < KEYS; k += 2)
                to[k / 2 * VECTORS] = load_halves((const half_bits *)keys[k] + offset + d, dims - d) |
                                      load_halves((const half_bits *)keys[k + 1] + offset + d, dims - d) << 16;
    }
}

/* The factor from a score, after any soft cap, to its weight's logarithm in bits. */
INLINE float to_bits(const struct attention *a) { return (float)M_LOG2E * (a->soft_cap ? 1 : a->scale); }

/* Turn one query's scores for the keys from `base` on into weights. Return the factor by which its
 * earlier weights shrink. */
INLINE floats weigh(const struct attention *a, struct softmax *softmax, words *weights, floats scores[KEYS / LANES],
                    size base) {
    if (a->soft_cap)
        for (size v = 0; v < KEYS / LANES; v++) {
            floats bits = scores[v] * (2 * (float)M_LOG2E * a->scale / a->soft_cap);
            scores[v] = (1 - 2 / (powers_of_two(-larger(splat(-127), -bits)) + 1)) * a->soft_cap;
        }
    if (base < softmax->first_seen || base + KEYS - 1 > softmax->last_seen)
        for (size v = 0; v < KEYS / LANES; v++) {
            ints keys = LANE_INDEX + (int32_t)(base + v * LANES);
            ints seen = (keys >= (int32_t)softmax->first_seen) & (keys <= (int32_t)softmax->last_seen);
            scores[v] = (floats)((seen & (ints)scores[v]) | (~seen & (ints)splat(-INFINITY)));
        }
    floats peak = softmax->peak, factor = splat(to_bits(a));
    for (size v = 0; v < KEYS / LANES; v++) peak = larger(scores[v], peak);
    peak = largest(peak);
    floats shrink = powers_of_two((softmax->peak - peak) * factor), total = softmax->total * shrink;
    for (size v = 0; v < KEYS / LANES; v += 2) {
        floats first = powers_of_two((scores[v] - peak) * factor);
        floats second = powers_of_two((scores[v + 1] - peak) * factor);
        total += first + second;
        if (HAS_BFLOAT16 && a->is_rounded) {
            weights[v / 2] = round_to_bfloat16(first, second);
        } else {
            weights[v] = (words)first;
            weights[v + 1] = (words)second;
        }
    }
    softmax->peak = peak;
    softmax->total = total;
    return shrink;
}

/* Attend from `count` of a sequence's queries for one KV head, starting at its query `first`. */
static void attend_job(const struct attention *a, float *output, float *lse, const float *queries, const char *cache,
                       const float *sinks, size sequence, size kv_head, size first, size count) {
    size dims = a->dims, depth = depth_of(a), panels = count_of(dims, COLUMNS), offsets[count];
    size start = a->starts[sequence], length = a->lengths[sequence];
    size cached = length - (a->starts[sequence + 1] - start);
    enum arithmetic arithmetic = a->is_rounded ? IN_BFLOAT16 : IN_FLOAT32;
    struct softmax softmax[count] __attribute__((aligned(64)));
    words own[count + BLOCK_ROWS][depth / LANES] __attribute__((aligned(64)));
    floats results[count][panels][VECTORS] __attribute__((aligned(64)));
    words staged_keys[KEYS / COLUMNS * depth][VECTORS] __attribute__((aligned(64)));
    words staged_values[panels][KEYS][VECTORS] __attribute__((aligned(64)));

    memset(results, 0, sizeof results);
    for (size q = 0; q < count; q++) {
        size token = (first + q) / a->group, head = kv_head * a->group + (first + q) % a->group;
        offsets[q] = ((start + token) * a->kv_heads * a->group + head) * dims;
        /* A sink is a first key whose value is zero. */
        float sink = sinks ? sinks[head] * (float)M_LOG2E / to_bits(a) : NO_PEAK;
        softmax[q] = (struct softmax){
            .peak = larger(splat(NO_PEAK), splat(sink)),
            .total = {sink > NO_PEAK},
            .first_seen = held_below(a, max(cached + token - a->behind, 0)),
            .last_seen = held_below(a, min(cached + token + a->ahead + 1, length)) - 1,
        };
        const float *query = queries + offsets[q];
        for (size v = 0; v < depth / LANES; v++)
            own[q][v] = a->is_rounded ? load_rounded(query + 2 * v * LANES, dims - 2 * v * LANES)
                                      : load_bytes(query + v * LANES, (dims - v * LANES) * sizeof(float));
    }

    const int32_t *blocks = a->table + a->rows[sequence] * a->table_stride;
    const char *head = cache + kv_head * dims * a->item_bytes, *keys[KEYS];
    size first_key = softmax[0].first_seen, last_key = softmax[count - 1].last_seen;
    if (first_key > last_key) return;
    locate_keys(a, keys, head, blocks, first_key / KEYS * KEYS, first_key, last_key);
    for (size base = first_key / KEYS * KEYS; base <= last_key; base += KEYS) {
        stage_keys(a, staged_keys, keys);
        stage_values(a, staged_values, keys);
        if (base + KEYS <= last_key) locate_keys(a, keys, head, blocks, base + KEYS, first_key, last_key);
        for (size q = 0; q < count; q += BLOCK_ROWS) {
            size rows = min(BLOCK_ROWS, count - q);
            if (base > softmax[q + rows - 1].last_seen || base + KEYS <= softmax[q].first_seen) continue;
            floats sums[KEYS / COLUMNS][BLOCK_ROWS][VECTORS] __attribute__((aligned(64))), shrink[BLOCK_ROWS];
            words weights[BLOCK_ROWS][KEYS / LANES] __attribute__((aligned(64)));
            for (size part = 0; part < KEYS / COLUMNS; part++)
                multiply_block(arithmetic, rows, sums[part], (word *)own[q], depth, staged_keys + part * depth, depth);
            for (size r = 0; r < rows; r++) {
                floats scores[KEYS / LANES];
                for (size v = 0; v < KEYS / LANES; v++) scores[v] = sums[v / VECTORS][r][v % VECTORS];
                shrink[r] = weigh(a, &softmax[q + r], weights[r], scores, base);
            }
            for (size panel = 0; panel < panels; panel++) {
                multiply_block(arithmetic, rows, sums[0], (word *)weights, KEYS, staged_values[panel],
                               a->is_rounded ? KEYS / 2 : KEYS);
                for (size r = 0; r < rows; r++)
                    for (size v = 0; v < VECTORS; v++)
                        results[q + r][panel][v] = results[q + r][panel][v] * shrink[r] + sums[0][r][v];
            }
        }
    }
    for (size q = 0; q < count; q++) {
        float share = 1 / total(softmax[q].total), *result = (float *)results[q];
        for (size d = 0; d < dims; d++) output[offsets[q] + d] = result[d] * share;
        if (lse) lse[offsets[q] / dims] = softmax[q].peak[0] * to_bits(a) - log2f(share);
    }
}

/* `lse` and `sinks` may be null. */
void attend(struct worker *worker, const struct attention *a, float *output, float *lse, const float *queries,
            const char *cache, const float *sinks) {
    size each = min(QUERIES, count_of(MAX_QUERY_VALUES, a->dims * BLOCK_ROWS) * BLOCK_ROWS);
    size first_jobs[a->sequences + 1], sequence = 0;
    first_jobs[0] = 0;
    for (size n = 0; n < a->sequences; n++)
        first_jobs[n + 1] = first_jobs[n] + count_of((a->starts[n + 1] - a->starts[n]) * a->group, each) * a->kv_heads;
    if (a->is_rounded) configure_tiles(BLOCK_ROWS);
    EACH_UNEVEN_JOB(worker, job, first_jobs[a->sequences]) {
        while (job >= first_jobs[sequence + 1]) sequence++;
        size count = (a->starts[sequence + 1] - a->starts[sequence]) * a->group, parts = count_of(count, each);
        /* The last queries see the most keys, so they go first. */
        size own = job - first_jobs[sequence], first = (parts - 1 - own % parts) * each;
        attend_job(a, output, lse, queries, cache, sinks, sequence, own / parts, first, min(each, count - first));
    }
}
