/* Weights that lie as quantized.py has them, row after row, and stacks of experts. */

#pragma once

#include "vectors.h"

enum kind { FLOAT32, BFLOAT16, FLOAT8, INT4, FLOAT4, SMALL_INT4, SMALL_FLOAT4 };
enum scale_type { F32, BF16, F16 };

/* Pointers are to the first expert's tensors. A tensor that a kind lacks is null. */
struct stack {
    const uint8_t *weights;
    const void *scales;
    const uint32_t *zeros;
    const int32_t *order;
    const float *row_scales, *byte_scales; /* byte_scales maps a scale's byte to its value */
    size kind, experts, outputs, columns, row_bytes, groups, scale_type;
};

INLINE int has_zeros(int kind) { return kind == INT4 || kind == SMALL_INT4; }

/* List the lines by expert in `sorted`, where an expert's begin at `starts[expert]`. `starts` has room
 * for two more than the experts. With no `ids`, all lines are the first expert's. */
INLINE void sort_lines(int32_t *sorted, int32_t *starts, const int32_t *ids, size lines, size experts) {
    memset(starts, 0, (experts + 2) * sizeof *starts);
    for (size line = 0; line < lines; line++) starts[(ids ? ids[line] : 0) + 2]++;
    for (size expert = 0; expert < experts; expert++) starts[expert + 2] += starts[expert + 1];
    for (size line = 0; line < lines; line++) sorted[starts[(ids ? ids[line] : 0) + 1]++] = line;
}

/* The inputs of `count` columns from column `first` on: in x itself, or else gathered in `spare`,
 * where padding gets zeros. */
__attribute__((noinline)) static const float *inputs_of(const struct stack *m, size expert, float *spare,
                                                        const float *x, size inputs, size first, size count) {
    if (!m->order && first + count <= min(inputs, m->columns)) return x + first;
    for (size n = 0, column = first; n < count; n++, column++) {
        size input = column >= m->columns ? inputs : m->order ? m->order[expert * m->columns + column] : column;
        spare[n] = input < inputs ? x[input] : 0;
    }
    return spare;
}
