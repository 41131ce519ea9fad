/* x @ weight.T for bfloat16 weights, by AVX-512's bfloat16 dot product or by Intel's AMX.
 *
 * The inputs are rounded to bfloat16, and the sums are float32. Both sides lie in AMX's tiles, whose
 * rows are AVX-512's vectors too. A token's result does not depend on the other tokens.
 */

#include "vectors.h"

#if HAS_BFLOAT16
#define DEPTH 32                  /* inputs in a tile */
#define PANEL 32                  /* outputs at a time, in two tiles */
#define PASS (HAS_AMX ? 32 : 8)   /* tokens at a time */
#define CACHED ((HAS_AMX ? 512 : 256) << 10) /* bytes of x that every panel passes over */
#define LEAD 4                    /* tiles that a single pass fetches before their turn */

/* A row of x's tiles is a token. A row of the weights' has two inputs' weights for 16 outputs. */
typedef words tile[TILE_ROWS];

/* Inputs are padded with zeros, and outputs with copies of the last, whose results are never stored. */
void pack_tiles(struct worker *worker, const struct matrix *m, const uint16_t *weight) {
    size steps = count_of(m->inputs, DEPTH);
    EACH_JOB(worker, panel, count_of(m->outputs, PANEL))
        for (size half = 0; half < 2; half++) {
            const char *rows[LANES];
            for (size n = 0; n < LANES; n++)
                rows[n] = (const char *)(weight + min(panel * PANEL + half * LANES + n, m->outputs - 1) * m->inputs);
            for (size step = 0; step < steps; step++) {
                tile block;
                load_transposed(block, rows, step * sizeof(words), m->inputs * sizeof *weight);
                memcpy((tile *)m->packed + (panel * steps + step) * 2 + half, block, sizeof block);
            }
        }
}

INLINE void fetch_lines(const char *ahead, size lines) {
    for (size line = 0; line < lines; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
}

#if HAS_AMX
/* Tiles are not renamed, so the unit waits out each load. Prefetch a tile into L1. */
INLINE void fetch_tile(const words *later) {
    for (size row = 0; row < TILE_ROWS; row++) __builtin_prefetch(later + row, 0, 3);
}

/* Multiply up to PASS tokens by a panel, and prefetch `lines` cache lines of `ahead` for each step.
 * Tiles 0 to 3 are sums, 4 and 5 are tokens, and 6 and 7 are weights. */
INLINE void multiply_pass(size tokens, floats (*sums)[2], const words *x, const tile *panel, size steps,
                          const char *ahead, size lines) {
    int is_double = tokens > TILE_ROWS;
    TILE_ZERO(0); TILE_ZERO(1); TILE_ZERO(2); TILE_ZERO(3);
    for (size step = 0; step < steps; step++, x += TILE_ROWS, panel += 2, ahead += 64 * lines) {
        fetch_lines(ahead, lines);
        TILE_LOAD(6, panel, 64); TILE_LOAD(7, panel + 1, 64);
        TILE_STREAM(4, x, 64);
        TILE_DOT(0, 4, 6); TILE_DOT(1, 4, 7);
        if (!is_double) continue;
        fetch_tile(x + 2 * TILE_ROWS);
        fetch_tile(x + (steps + 2) * TILE_ROWS);
        TILE_STREAM(5, x + steps * TILE_ROWS, 64);
        TILE_DOT(2, 5, 6); TILE_DOT(3, 5, 7);
    }
    TILE_STORE(0, &sums[0][0], sizeof *sums); TILE_STORE(1, &sums[0][1], sizeof *sums);
    if (!is_double) return;
    TILE_STORE(2, &sums[TILE_ROWS][0], sizeof *sums); TILE_STORE(3, &sums[TILE_ROWS][1], sizeof *sums);
}
#else
INLINE void multiply_tokens(size tokens, floats (*sums)[2], const words *x, const tile *panel, size steps,
                            const char *ahead, size lines) {
    floats low[PASS] = {0}, high[PASS] = {0};
    for (size step = 0; step < steps; step++, x += TILE_ROWS, panel += 2, ahead += 64 * lines) {
        fetch_lines(ahead, lines);
#pragma GCC unroll 2
        for (size pair = 0; pair < TILE_ROWS; pair++)
#pragma GCC unroll 8
            for (size t = 0; t < tokens; t++) {
                words own = x[t][pair] + (words){0};
                low[t] = dot_bfloat16(low[t], own, panel[0][pair]);
                high[t] = dot_bfloat16(high[t], own, panel[1][pair]);
            }
    }
#pragma GCC unroll 8
    for (size t = 0; t < tokens; t++) {
        sums[t][0] = low[t];
        sums[t][1] = high[t];
    }
}

/* Multiply up to PASS tokens by a panel, and prefetch `lines` cache lines of `ahead` for each step. */
INLINE void multiply_pass(size tokens, floats (*sums)[2], const words *x, const tile *panel, size steps,
                          const char *ahead, size lines) {
    switch (tokens) { /* so that each size has a loop of its own */
#define OF(n) case n: return multiply_tokens(n, sums, x, panel, steps, ahead, lines);
        OF(1) OF(2) OF(3) OF(4) OF(5) OF(6) OF(7) OF(8)
    }
}
#endif

/* `rounded` has room for x in bfloat16, with its tokens and inputs padded to whole tiles. */
void multiply_tiles(struct worker *worker, const struct matrix *m, float *y, const float *x, tile *rounded,
                    size tokens) {
    if (!tokens) return; /* a tile of no rows is a fault */
    size steps = count_of(m->inputs, DEPTH), outputs = m->outputs;
    size block = (CACHED / (2 * steps * sizeof(tile)) + 1) * 2 * TILE_ROWS;
    configure_tiles(min(tokens, TILE_ROWS));
    EACH_JOB(worker, t, tokens)
        for (size step = 0; step < steps; step++)
            rounded[t / TILE_ROWS * steps + step][t % TILE_ROWS] =
                load_rounded(x + t * m->inputs + step * DEPTH, m->inputs - step * DEPTH);
    finish_jobs(worker);

    for (size start = 0; start < tokens; start += block) {
        size end = min(start + block, tokens), passes = count_of(end - start, PASS);
        size lines = count_of(2 * TILE_ROWS, passes);
        EACH_JOB(worker, job, count_of(outputs, PANEL)) {
            const tile *panel = (const tile *)m->packed + job * steps * 2;
            /* Several passes fetch the next panel between them, and one its own later tiles. */
            const char *ahead = (const char *)(panel + (passes > 1 && has_following_job(worker) ? 2 * steps : LEAD));
            for (size t = start; t < end; t += PASS, ahead += steps * lines * 64) {
                floats sums[PASS][2] __attribute__((aligned(64)));
                float *to = y + t * outputs + job * PANEL;
                size rows = min(PASS, end - t);
                for (size half = 0; half < 2 * rows; half++)
                    __builtin_prefetch(to + half / 2 * outputs + half % 2 * LANES, 1, 2);
                multiply_pass(rows, sums, rounded[t / TILE_ROWS * steps] + t % TILE_ROWS, panel, steps, ahead, lines);
                for (size row = 0; row < rows; row++)
                    store_floats(to + row * outputs, sums[row], outputs - job * PANEL, PANEL);
            }
        }
    }
}
#endif
