/* Norms, activations, RoPE and adapters. `Kernels` says what each computes.
 *
 * Weights stream through the caches between any two calls, so a small torch operation costs ten
 * times its arithmetic. Each function here replaces five to twenty of them, on torch's own threads.
 */

#include "common.h"

static inline void normalise(float *to, const float *x, const float *weight, size count, float eps) {
    float scale = 1 / sqrtf(dot(x, x, count) / count + eps);
    for (size i = 0; i < count; i++) to[i] = x[i] * scale * weight[i];
}

/* total += x, unless x is null. `normed` may be x. */
void add_rms_norm(struct worker *worker, float *normed, float *total, const float *x, const float *weight,
                  size tokens, size width, float eps) {
    EACH_JOB(worker, token, tokens) {
        size at = token * width;
        if (x)
            for (size i = at; i < at + width; i++) total[i] += x[i];
        normalise(normed + at, total + at, weight, width, eps);
    }
}

/* gate * sigmoid(slope * gate + bend * gate^3) * up, which is SiLU or the tanh form of GELU. */
void gated(struct worker *worker, float *product, const float *gate_up, size tokens, size width, float slope,
           float bend) {
    slope *= -M_LOG2E, bend *= -M_LOG2E;
    EACH_JOB(worker, token, tokens) {
        const float *gate = gate_up + 2 * token * width, *up = gate + width;
#pragma omp simd
        for (size i = 0; i < width; i++) {
            float x = gate[i];
            product[token * width + i] = x / (1 + power_of_two(x * (slope + bend * x * x))) * up[i];
        }
    }
}

/* `item_bytes` is the cache's: 4 for float32 and 2 for bfloat16. */
void rope_and_cache(struct worker *worker, float *queries, float *qkv, char *cache, const int32_t *positions,
                    const int32_t *slots, const float *rotations, const float *qk_norm, size tokens, size heads,
                    size kv_heads, size dims, size pairs, size item_bytes, float eps) {
    size entry_size = 2 * kv_heads * dims;
    EACH_JOB(worker, token, tokens) {
        size cosines = positions[token] * 2 * pairs, sines = cosines + pairs;
        float *x = qkv + token * (heads * dims + entry_size), *entry = x + heads * dims;
        for (size head = 0; head < heads + kv_heads; head++, x += dims) {
            int is_key = head >= heads;
            float *to = is_key ? x : queries + (token * heads + head) * dims;
            if (qk_norm) normalise(x, x, qk_norm + is_key * dims, dims, eps);
#pragma omp simd
            for (size i = 0; i < pairs; i++) {
                float first = x[i], second = x[pairs + i];
                to[i] = first * rotations[cosines + i] - second * rotations[sines + i];
                to[pairs + i] = second * rotations[cosines + i] + first * rotations[sines + i];
            }
            for (size i = 2 * pairs; i < dims; i++) to[i] = x[i];
        }
        if (slots[token] < 0) continue;
        void *slot = cache + slots[token] * entry_size * item_bytes;
        if (item_bytes == sizeof(float)) memcpy(slot, entry, entry_size * sizeof(float));
        else for (size i = 0; i < entry_size; i++) ((uint16_t *)slot)[i] = to_bfloat16(entry[i]);
    }
}

struct adapters {
    const int32_t *order, *slots, *ranks; /* `order` lists the tokens that have a slot, by slot */
    size tokens;
};

/* Add one part of a `LowRank` to y. Tokens go by slot, so that an adapter's weights stay cached. */
void adapt(struct worker *worker, const struct adapters *a, float *y, const float *x, const float *down,
           const float *up, size slot_stride, size line_stride, size inputs, size outputs, size y_stride) {
    EACH_JOB(worker, index, a->tokens) {
        size token = a->order[index], slot = a->slots[token], rank = a->ranks[slot];
        const float *own = x + token * inputs;
        float *sums = y + token * y_stride;
        for (size line = 0; line < rank; line += 4) { /* four at once, with the last repeated */
            size at[4];
            for (size i = 0; i < 4; i++) at[i] = slot * slot_stride + min(line + i, rank - 1) * line_stride;
            float p = 0, q = 0, r = 0, s = 0;
#pragma omp simd reduction(+ : p, q, r, s)
            for (size i = 0; i < inputs; i++) {
                p += own[i] * down[at[0] + i], q += own[i] * down[at[1] + i];
                r += own[i] * down[at[2] + i], s += own[i] * down[at[3] + i];
            }
            if (line + 1 >= rank) q = 0;
            if (line + 2 >= rank) r = 0;
            if (line + 3 >= rank) s = 0;
#pragma omp simd
            for (size i = 0; i < outputs; i++)
                sums[i] += p * up[at[0] + i] + q * up[at[1] + i] + r * up[at[2] + i] + s * up[at[3] + i];
        }
    }
}
