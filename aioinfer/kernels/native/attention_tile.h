/* Up to QUERIES queries that share a KV head, one in each lane, against all the keys that they see.
 * Keys and values are then only ever broadcast, so they are read where they lie. */
static void ATTEND_TILE(const struct attention *a, float *output, const float *queries,
                        const float *cache, const float *sinks, size sequence, size kv_head,
                        size first, size count) {
    typedef float lanes __attribute__((vector_size(QUERIES * sizeof(float))));
    size dims = a->dims, start = a->starts[sequence], length = a->lengths[sequence];
    size cached = length - (a->starts[sequence + 1] - start), offsets[QUERIES];
    const int32_t *blocks = a->table + a->rows[sequence] * a->table_stride;
    int32_t first_seen[QUERIES], last_seen[QUERIES];
    lanes query[dims], result[dims], total = {0};
    float peak[QUERIES], to_bits = M_LOG2E * (a->soft_cap ? 2 * a->scale / a->soft_cap : a->scale);

    for (size lane = 0; lane < QUERIES; lane++) {
        size row = first + min(lane, count - 1), token = row / a->group;
        offsets[lane] = (((start + token) * a->kv_heads + kv_head) * a->group + row % a->group) * dims;
        first_seen[lane] = cached + token - min(a->behind, cached + token);
        last_seen[lane] = min(cached + token + a->ahead, length - 1);
        /* A sink is a first key whose value is zero. */
        peak[lane] = sinks ? sinks[kv_head * a->group + row % a->group] * M_LOG2E : -1e30f;
        if (peak[lane] > -1e30f) total[lane] = 1;
        else peak[lane] = -1e30f;
        for (size d = 0; d < dims; d++) query[d][lane] = queries[offsets[lane] + d] * to_bits;
    }
    memset(result, 0, sizeof result);

    for (size base = first_seen[0], end = last_seen[QUERIES - 1] + 1; base < end; base += KEYS) {
        size keys = min(KEYS, end - base);
        const float *entries[KEYS];
        union { lanes all; float each[QUERIES]; } scores[KEYS], shrink;
        for (size k = 0; k < KEYS; k++) { /* the last key stands in for those past it */
            size key = base + min(k, keys - 1), mask = (1 << a->block_bits) - 1;
            size slot = (size)blocks[key >> a->block_bits] << a->block_bits | (key & mask);
            entries[k] = cache + (slot * 2 * a->kv_heads + kv_head) * dims;
            for (size d = 0; first == 0 && d < dims; d += 16) { /* later tiles find them cached */
                __builtin_prefetch(entries[k] + d, 0, 2);
                __builtin_prefetch(entries[k] + a->kv_heads * dims + d, 0, 2);
            }
        }
        for (size k = 0; k < keys; k += UNROLL) {
            lanes sums[UNROLL] = {0};
            for (size d = 0; d < dims; d++)
                for (size i = 0; i < UNROLL; i++) sums[i] += entries[k + i][d] * query[d];
            for (size i = 0; i < UNROLL; i++) scores[k + i].all = sums[i];
        }

        if (a->soft_cap)
            for (size k = 0; k < keys; k++)
                for (size lane = 0; lane < QUERIES; lane++) {
                    float tanh = 1 - 2 / (power_of_two(scores[k].each[lane]) + 1);
                    scores[k].each[lane] = tanh * a->soft_cap * (float)M_LOG2E;
                }
        memcpy(shrink.each, peak, sizeof peak);
        for (int32_t k = 0, key = base; k < keys; k++, key++)
#pragma omp simd
            for (size lane = 0; lane < QUERIES; lane++) {
                int seen = (key >= first_seen[lane]) & (key <= last_seen[lane]);
                float score = scores[k].each[lane] = seen ? scores[k].each[lane] : -INFINITY;
                peak[lane] = score > peak[lane] ? score : peak[lane];
            }
#pragma omp simd
        for (size lane = 0; lane < QUERIES; lane++)
            shrink.each[lane] = power_of_two(shrink.each[lane] - peak[lane]);
        total *= shrink.all;
        for (size k = 0; k < keys; k++) {
#pragma omp simd
            for (size lane = 0; lane < QUERIES; lane++)
                scores[k].each[lane] = power_of_two(scores[k].each[lane] - peak[lane]);
            total += scores[k].all;
        }

        for (size d = 0, value = a->kv_heads * dims; d < dims; d += UNROLL, value += UNROLL) {
            lanes sums[UNROLL];
            for (size i = 0; i < UNROLL; i++) sums[i] = result[d + i] * shrink.all;
            for (size k = 0; k < keys; k++)
                for (size i = 0; i < UNROLL; i++) sums[i] += entries[k][value + i] * scores[k].all;
            for (size i = 0; i < UNROLL; i++) result[d + i] = sums[i];
        }
    }
    for (size d = 0; d < dims; d++) result[d] /= total;
    for (size lane = 0; lane < count; lane++)
        for (size d = 0; d < dims; d++) output[offsets[lane] + d] = result[d][lane];
}

#undef QUERIES
#undef ATTEND_TILE
