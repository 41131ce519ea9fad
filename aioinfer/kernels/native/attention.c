/* Paged attention, with an online softmax. */

#include "common.h"

#define KEYS 64  /* taken at a time by the softmax */
#define UNROLL 8 /* keys, or values of a head, whose sums are in registers */

struct attention {
    const int32_t *rows, *starts, *lengths, *table;
    size sequences, table_stride, block_bits, kv_heads, group, dims;
    size behind, ahead; /* how far a query sees */
    float scale, soft_cap;
};

/* A decode has too few queries to fill a wider vector. */
#define QUERIES 8
#define ATTEND_TILE attend_narrow
#include "attention_tile.h"
#if LANES > 8
#define QUERIES LANES
#define ATTEND_TILE attend_wide
#include "attention_tile.h"
#else
#define attend_wide attend_narrow
#endif

/* `dims` is a multiple of UNROLL. `sinks` may be null. */
void attend(const struct attention *a, float *output, const float *queries, const float *cache,
            const float *sinks) {
#pragma omp parallel
    for (size sequence = 0; sequence < a->sequences; sequence++) {
        size rows = (a->starts[sequence + 1] - a->starts[sequence]) * a->group;
        size width = rows > 8 ? LANES : 8, tiles = (rows + width - 1) / width;
        if (!tiles) continue;
#pragma omp for schedule(dynamic) nowait
        for (size job = 0; job < tiles * a->kv_heads; job++) {
            size first = job % tiles * width;
            (width > 8 ? attend_wide : attend_narrow)(a, output, queries, cache, sinks, sequence,
                                                      job / tiles, first, min(width, rows - first));
        }
    }
}
