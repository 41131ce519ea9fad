/* x @ weight.T for bfloat16 weights, in float32 arithmetic.
 *
 * Weights lie in panels of 2 * LANES outputs, one input after another. A 32-bit word holds an
 * output of each half of the panel, so a shift and a mask make two vectors of floats.
 */

#include "common.h"

#define PANEL (2 * LANES)
#define TILE (LANES == 16 ? 12 : 6) /* tokens at a time, whose sums take most of the registers */
#define CACHED (256 << 10)          /* bytes of x that every panel passes over */

const size lanes = LANES;

/* Outputs past the last repeat it, and are never stored. */
void pack(words *packed, const uint16_t *weight, size outputs, size inputs) {
#pragma omp parallel for
    for (size first = 0; first < outputs; first += PANEL) {
        const uint16_t *rows[PANEL];
        for (size n = 0; n < PANEL; n++)
            rows[n] = weight + (first + n < outputs ? first + n : outputs - 1) * inputs;
        for (size i = 0; i < inputs; i++) {
            words both;
            for (size n = 0; n < LANES; n++) both[n] = rows[n][i] | (uint32_t)rows[LANES + n][i] << 16;
            packed[first / PANEL * inputs + i] = both;
        }
    }
}

/* It also fetches `ahead`, by `pace` bytes for each input, so that memory works meanwhile. */
INLINE void multiply_tile(
    const struct matrix *m, float *y, const float *x, size first, size tokens, const char *ahead, size pace) {
    size inputs = m->inputs, width = m->outputs - first;
    const words *panel = m->packed + first / PANEL * inputs;
    floats low[TILE] = {0}, high[TILE] = {0};
#pragma GCC unroll 2
    for (size i = 0; i < inputs; i++, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        floats a = (floats)(panel[i] << 16), b = (floats)(panel[i] & 0xFFFF0000);
        for (size t = 0; t < tokens; t++) low[t] += x[t * inputs + i] * a, high[t] += x[t * inputs + i] * b;
    }
    for (size t = 0; t < tokens; t++) {
        floats both[2] = {low[t], high[t]};
        store_floats(y + t * m->outputs + first, both, width, PANEL);
    }
}

void multiply(const struct matrix *m, float *y, const float *x, size tokens) {
    size block = (CACHED / (m->inputs * sizeof(float) * TILE) + 1) * TILE;
#pragma omp parallel
    for (size start = 0; start < tokens; start += block) {
        size count = tokens - start < block ? tokens - start : block, tiles = (count + TILE - 1) / TILE;
        size pace = (sizeof(words) + tiles - 1) / tiles;
#pragma omp for schedule(guided) nowait
        for (size first = 0; first < m->outputs; first += PANEL) {
            /* Several tiles fetch the next panel between them, and one its own later lines. */
            size lead = tiles > 1 ? m->inputs : 64;
            const char *ahead = (const char *)(m->packed + first / PANEL * m->inputs + lead);
            for (size tile = 0; tile < tiles; tile++, ahead += pace * m->inputs) {
                size from = start + count * tile / tiles, end = start + count * (tile + 1) / tiles;
                switch (end - from) { /* so that each size has a loop of its own */
#define OF(n) \
    case n: multiply_tile(m, y + from * m->outputs, x + from * m->inputs, first, n, ahead, pace); break;
                    OF(1) OF(2) OF(3) OF(4) OF(5) OF(6)
#if LANES == 16
                    OF(7) OF(8) OF(9) OF(10) OF(11) OF(12)
#endif
                }
            }
        }
    }
}
