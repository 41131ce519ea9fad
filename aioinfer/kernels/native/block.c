#include "block.h"

#define ROWS 6 /* at a time in vector registers */

INLINE void in_registers(enum arithmetic arithmetic, size rows, floats (*sums)[VECTORS], const word *a,
                         size a_stride, const words (*b)[VECTORS], size depth) {
    floats reals[ROWS][VECTORS] = {0};
    ints integers[ROWS][VECTORS] = {0};
    for (size i = 0; i < depth; i++)
#pragma GCC unroll 6
        for (size r = 0; r < rows; r++) {
            words own = a[r * a_stride + i] + (words){0};
#pragma GCC unroll 4
            for (size v = 0; v < VECTORS; v++) {
                if (arithmetic == IN_INT16) integers[r][v] = dot_int16(integers[r][v], own, b[i][v]);
                else if (arithmetic == IN_BFLOAT16) reals[r][v] = dot_bfloat16(reals[r][v], own, b[i][v]);
                else reals[r][v] += (floats)own * (floats)b[i][v];
            }
        }
#pragma GCC unroll 6
    for (size r = 0; r < rows; r++)
#pragma GCC unroll 4
        for (size v = 0; v < VECTORS; v++)
            sums[r][v] = arithmetic == IN_INT16 ? to_floats(integers[r][v]) : reals[r][v];
}

#if HAS_AMX
static void in_tiles(floats (*sums)[VECTORS], const word *a, size a_stride, const words (*b)[VECTORS], size depth) {
    TILE_ZERO(0); TILE_ZERO(1); TILE_ZERO(2); TILE_ZERO(3);
    for (size i = 0; i < depth; i += TILE_ROWS) {
        TILE_LOAD(4, a + i, a_stride * sizeof(word));
        TILE_LOAD(6, &b[i][0], sizeof *b); TILE_DOT(0, 4, 6);
        TILE_LOAD(7, &b[i][1], sizeof *b); TILE_DOT(1, 4, 7);
        TILE_LOAD(6, &b[i][2], sizeof *b); TILE_DOT(2, 4, 6);
        TILE_LOAD(7, &b[i][3], sizeof *b); TILE_DOT(3, 4, 7);
    }
    TILE_STORE(0, &sums[0][0], sizeof *sums); TILE_STORE(1, &sums[0][1], sizeof *sums);
    TILE_STORE(2, &sums[0][2], sizeof *sums); TILE_STORE(3, &sums[0][3], sizeof *sums);
}
#endif

void multiply_block(enum arithmetic arithmetic, size rows, floats (*sums)[VECTORS], const word *a, size a_stride,
                    const words (*b)[VECTORS], size depth) {
#if HAS_AMX
    if (arithmetic == IN_BFLOAT16) return in_tiles(sums, a, a_stride, b, depth);
#endif
    for (; rows > 0; rows -= ROWS, sums += ROWS, a += ROWS * a_stride)
        switch (min(rows, ROWS)) { /* so that each size and arithmetic has a loop of its own */
#define OF(n) \
    case n: \
        if (HAS_VNNI && arithmetic == IN_INT16) in_registers(IN_INT16, n, sums, a, a_stride, b, depth); \
        else if (HAS_BFLOAT16 && arithmetic == IN_BFLOAT16) in_registers(IN_BFLOAT16, n, sums, a, a_stride, b, depth); \
        else in_registers(IN_FLOAT32, n, sums, a, a_stride, b, depth); \
        break;
            OF(1) OF(2) OF(3) OF(4) OF(5) OF(6)
        }
}
