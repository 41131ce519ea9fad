/* The product of a few rows with a block of columns, from which attention and staged.c are built. */

#pragma once

#include "vectors.h"

/* What a word of either side holds: a float, two bfloat16 numbers, or two int16 numbers. */
enum arithmetic { IN_FLOAT32, IN_BFLOAT16, IN_INT16 };

#define VECTORS (LANES == 16 ? 4 : 2) /* so that the sums of six rows take most of the registers */
#define COLUMNS (VECTORS * LANES)
#define BLOCK_ROWS (HAS_AMX ? TILE_ROWS : 6)

typedef uint32_t word __attribute__((may_alias));

/* `sums[r]` becomes the product of the `depth` words at `a + r * a_stride` with `b`, for up to
 * BLOCK_ROWS rows. A row's result does not depend on the other rows or on their number.
 *
 * AMX needs `configure_tiles(BLOCK_ROWS)` first, and a depth that is a multiple of 16. It reads and
 * writes BLOCK_ROWS rows whatever `rows` is. */
void multiply_block(enum arithmetic arithmetic, size rows, floats (*sums)[VECTORS], const word *a, size a_stride,
                    const words (*b)[VECTORS], size depth);
