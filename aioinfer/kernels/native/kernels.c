/* Float32 kernels for a CPU, compiled for the one at hand. `Kernels` says what each computes.
 *
 * Weights stream through the caches between any two calls, so a small torch operation costs ten
 * times its arithmetic. Each function here replaces five to twenty of them, on torch's own threads.
 */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define LANES 8
#define KEYS 64      /* taken at a time by the softmax */
#define SERIAL 16384 /* values, below which waking a thread costs more than it saves */

typedef int64_t size;
typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));

static inline size least(size a, size b) { return a < b ? a : b; }

/* To one unit in the last place, in a form that vectorises. It is 0 from -127 down. */
static inline float power_of_two(float x) {
    x = x < -127 ? -127 : x > 127 ? 127 : x;
    union { float real; uint32_t bits; } scale = {x + 0x1.8p23f};
    float f = x - (scale.real - 0x1.8p23f);
    scale.bits = (scale.bits + 127) << 23;
    float series = 1.5252734e-5f; /* Taylor's, of exp(f ln 2) */
    series = series * f + 1.5403530e-4f;
    series = series * f + 1.3333558e-3f;
    series = series * f + 9.6181291e-3f;
    series = series * f + 5.5504109e-2f;
    series = series * f + 2.4022651e-1f;
    series = series * f + 6.9314718e-1f;
    return (series * f + 1) * scale.real;
}

static inline float dot(const float *a, const float *b, size count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static inline void normalise(float *to, const float *x, const float *weight, size count, float eps) {
    float scale = 1 / sqrtf(dot(x, x, count) / count + eps);
    for (size i = 0; i < count; i++) to[i] = x[i] * scale * weight[i];
}

/* total += x, unless x is null. `normed` may be x. */
void add_rms_norm(float *normed, float *total, const float *x, const float *weight, size tokens,
                  size width, float eps) {
#pragma omp parallel for if (tokens * width > SERIAL)
    for (size token = 0; token < tokens; token++) {
        size at = token * width;
        if (x)
            for (size i = at; i < at + width; i++) total[i] += x[i];
        normalise(normed + at, total + at, weight, width, eps);
    }
}

/* gate * sigmoid(slope * gate + bend * gate^3) * up, which is SiLU or the tanh form of GELU. */
void gated(float *product, const float *gate_up, size tokens, size width, float slope, float bend) {
    slope *= -M_LOG2E, bend *= -M_LOG2E;
#pragma omp parallel for if (tokens * width > SERIAL / 2)
    for (size token = 0; token < tokens; token++) {
        const float *gate = gate_up + 2 * token * width, *up = gate + width;
#pragma omp simd
        for (size i = 0; i < width; i++) {
            float x = gate[i];
            product[token * width + i] = x / (1 + power_of_two(x * (slope + bend * x * x))) * up[i];
        }
    }
}

void rope_and_cache(float *queries, float *qkv, float *cache, const int32_t *positions,
                    const int32_t *slots, const float *rotations, const float *qk_norm,
                    size tokens, size heads, size kv_heads, size dims, size pairs, float eps) {
    size all = heads + 2 * kv_heads;
#pragma omp parallel for if (tokens * all * dims > SERIAL)
    for (size token = 0; token < tokens; token++) {
        if (slots[token] < 0) continue;
        size cosines = positions[token] * 2 * pairs, sines = cosines + pairs;
        float *entry = cache + slots[token] * 2 * kv_heads * dims, *x = qkv + token * all * dims;
        for (size head = 0; head < heads + kv_heads; head++, x += dims) {
            int is_key = head >= heads;
            float *to = is_key ? entry + (head - heads) * dims : queries + (token * heads + head) * dims;
            if (qk_norm) normalise(x, x, qk_norm + is_key * dims, dims, eps);
#pragma omp simd
            for (size i = 0; i < pairs; i++) {
                to[i] = x[i] * rotations[cosines + i] - x[pairs + i] * rotations[sines + i];
                to[pairs + i] = x[pairs + i] * rotations[cosines + i] + x[i] * rotations[sines + i];
            }
            for (size i = 2 * pairs; i < dims; i++) to[i] = x[i];
        }
        memcpy(entry + kv_heads * dims, x, kv_heads * dims * sizeof(float));
    }
}

struct attention {
    const int32_t *rows, *starts, *lengths, *table;
    size sequences, table_stride, block_bits, kv_heads, group, dims;
    size behind, ahead; /* how far a query sees */
    float scale, soft_cap;
};

/* Up to LANES queries that share a KV head, one in each lane, against all the keys that they see.
 * Keys and values are then only ever broadcast, so they are read where they lie. */
static void attend_tile(const struct attention *a, float *output, const float *queries,
                        const float *cache, const float *sinks, size sequence, size kv_head,
                        size first, size count) {
    size dims = a->dims, start = a->starts[sequence], length = a->lengths[sequence];
    size cached = length - (a->starts[sequence + 1] - start), offsets[LANES];
    const int32_t *blocks = a->table + a->rows[sequence] * a->table_stride;
    int32_t first_seen[LANES], last_seen[LANES];
    lanes query[dims], result[dims], total = {0};
    float peak[LANES], to_bits = M_LOG2E * (a->soft_cap ? 2 * a->scale / a->soft_cap : a->scale);

    for (size lane = 0; lane < LANES; lane++) {
        size row = first + least(lane, count - 1), token = row / a->group;
        offsets[lane] = (((start + token) * a->kv_heads + kv_head) * a->group + row % a->group) * dims;
        first_seen[lane] = cached + token - least(a->behind, cached + token);
        last_seen[lane] = least(cached + token + a->ahead, length - 1);
        /* A sink is a first key whose value is zero. */
        peak[lane] = sinks ? sinks[kv_head * a->group + row % a->group] * M_LOG2E : -1e30f;
        if (peak[lane] > -1e30f) total[lane] = 1;
        else peak[lane] = -1e30f;
        for (size d = 0; d < dims; d++) query[d][lane] = queries[offsets[lane] + d] * to_bits;
    }
    memset(result, 0, sizeof result);

    for (size base = first_seen[0], end = last_seen[LANES - 1] + 1; base < end; base += KEYS) {
        size keys = least(KEYS, end - base);
        const float *entries[KEYS];
        union { lanes all; float each[LANES]; } scores[KEYS], shrink;
        for (size k = 0; k < KEYS; k++) { /* the last key stands in for those past it */
            size key = base + least(k, keys - 1), mask = (1 << a->block_bits) - 1;
            size slot = (size)blocks[key >> a->block_bits] << a->block_bits | (key & mask);
            entries[k] = cache + (slot * 2 * a->kv_heads + kv_head) * dims;
            for (size d = 0; first == 0 && d < dims; d += 16) { /* later tiles find them cached */
                __builtin_prefetch(entries[k] + d, 0, 2);
                __builtin_prefetch(entries[k] + a->kv_heads * dims + d, 0, 2);
            }
        }
        for (size k = 0; k < keys; k += LANES) {
            lanes sums[LANES] = {0};
            for (size d = 0; d < dims; d++)
                for (size i = 0; i < LANES; i++) sums[i] += entries[k + i][d] * query[d];
            for (size i = 0; i < LANES; i++) scores[k + i].all = sums[i];
        }

        if (a->soft_cap)
            for (size k = 0; k < keys; k++)
                for (size lane = 0; lane < LANES; lane++) {
                    float tanh = 1 - 2 / (power_of_two(scores[k].each[lane]) + 1);
                    scores[k].each[lane] = tanh * a->soft_cap * (float)M_LOG2E;
                }
        memcpy(shrink.each, peak, sizeof peak);
        for (int32_t k = 0, key = base; k < keys; k++, key++)
#pragma omp simd
            for (size lane = 0; lane < LANES; lane++) {
                int seen = (key >= first_seen[lane]) & (key <= last_seen[lane]);
                float score = scores[k].each[lane] = seen ? scores[k].each[lane] : -INFINITY;
                peak[lane] = score > peak[lane] ? score : peak[lane];
            }
#pragma omp simd
        for (size lane = 0; lane < LANES; lane++)
            shrink.each[lane] = power_of_two(shrink.each[lane] - peak[lane]);
        total *= shrink.all;
        for (size k = 0; k < keys; k++) {
#pragma omp simd
            for (size lane = 0; lane < LANES; lane++)
                scores[k].each[lane] = power_of_two(scores[k].each[lane] - peak[lane]);
            total += scores[k].all;
        }

        for (size d = 0, value = a->kv_heads * dims; d < dims; d += LANES, value += LANES) {
            lanes sums[LANES];
            for (size i = 0; i < LANES; i++) sums[i] = result[d + i] * shrink.all;
            for (size k = 0; k < keys; k++)
                for (size i = 0; i < LANES; i++) sums[i] += entries[k][value + i] * scores[k].all;
            for (size i = 0; i < LANES; i++) result[d + i] = sums[i];
        }
    }
    for (size d = 0; d < dims; d++) result[d] /= total;
    for (size lane = 0; lane < count; lane++)
        for (size d = 0; d < dims; d++) output[offsets[lane] + d] = result[d][lane];
}

/* `dims` is a multiple of LANES. `sinks` may be null. */
void attend(const struct attention *a, float *output, const float *queries, const float *cache,
            const float *sinks) {
#pragma omp parallel
    for (size sequence = 0; sequence < a->sequences; sequence++) {
        size rows = (a->starts[sequence + 1] - a->starts[sequence]) * a->group;
        size tiles = (rows + LANES - 1) / LANES;
        if (!tiles) continue;
#pragma omp for schedule(dynamic) nowait
        for (size job = 0; job < tiles * a->kv_heads; job++) {
            size first = job % tiles * LANES;
            attend_tile(a, output, queries, cache, sinks, sequence, job / tiles, first,
                        least(LANES, rows - first));
        }
    }
}

struct adapters {
    const int32_t *order, *slots, *ranks; /* `order` lists the tokens that have a slot, by slot */
    size tokens;
};

/* One part of a `LowRank`. Neighbours in the order share weights, which thus stay in the cache. */
void adapt(const struct adapters *a, float *y, const float *x, const float *down, const float *up,
           size slot_stride, size line_stride, size inputs, size outputs, size y_stride) {
#pragma omp parallel for schedule(static)
    for (size index = 0; index < a->tokens; index++) {
        size token = a->order[index], slot = a->slots[token], rank = a->ranks[slot];
        const float *own = x + token * inputs;
        float *sums = y + token * y_stride;
        for (size line = 0; line < rank; line += 4) { /* four at once, with the last repeated */
            size at[4];
            for (size i = 0; i < 4; i++) at[i] = slot * slot_stride + least(line + i, rank - 1) * line_stride;
            float p = 0, q = 0, r = 0, s = 0;
#pragma omp simd reduction(+ : p, q, r, s)
            for (size i = 0; i < inputs; i++) {
                p += own[i] * down[at[0] + i], q += own[i] * down[at[1] + i];
                r += own[i] * down[at[2] + i], s += own[i] * down[at[3] + i];
            }
            q *= line + 1 < rank, r *= line + 2 < rank, s *= line + 3 < rank;
#pragma omp simd
            for (size i = 0; i < outputs; i++)
                sums[i] += p * up[at[0] + i] + q * up[at[1] + i] + r * up[at[2] + i] + s * up[at[3] + i];
        }
    }
}
