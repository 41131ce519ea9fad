/* x @ weight.T for bfloat16 weights, on Intel's matrix unit.
 *
 * The unit multiplies only bfloat16, so each input goes in as two: its nearest, and what that leaves.
 * Together they keep 16 bits where one keeps 8. The sums are float32.
 */

#include "common.h"

#if defined __AMX_BF16__ && defined __AVX512BF16__
#include <immintrin.h>

#define ROWS 16            /* of a tile: tokens, or pairs of inputs */
#define DEPTH 32           /* inputs in a tile */
#define PANEL 32           /* outputs at a time, in two tiles */
#define CACHED (512 << 10) /* bytes of x that every panel passes over */

typedef uint16_t tile[ROWS][DEPTH];

INLINE size count_of(size values, size each) { return (values + each - 1) / each; }

/* A row of a tile has two inputs' weights for each of 16 outputs. The padding is zeros. */
void pack_tiles(const struct matrix *m, const uint16_t *weight) {
    tile *packed = (tile *)m->packed;
    size outputs = m->outputs, inputs = m->inputs;
    size steps = count_of(inputs, DEPTH);
#pragma omp parallel for
    for (size first = 0; first < outputs; first += PANEL) {
        tile *panel = packed + first / PANEL * steps * 2;
        memset(panel, 0, steps * 2 * sizeof(tile));
        for (size n = 0; n < min(PANEL, outputs - first); n++)
            for (size i = 0; i < inputs; i += 2) {
                const uint16_t *pair = weight + (first + n) * inputs + i;
                uint16_t *to = &panel[i / DEPTH * 2 + n / 16][i % DEPTH / 2][n % 16 * 2];
                if (i + 1 < inputs) memcpy(to, pair, 4);
                else *to = *pair;
            }
    }
}

INLINE __m512 widen(__m256i halves) { return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16); }

/* Split a token's inputs into two bfloat16 parts, each in its row of a tile per DEPTH inputs. */
INLINE void split(tile *parts, size row, const float *x, size inputs) {
    for (size i = 0; i < count_of(inputs, DEPTH) * DEPTH; i += 16) {
        __m512 values = _mm512_maskz_loadu_ps(i < inputs ? (1 << min(16, inputs - i)) - 1 : 0, x + i);
        __m256i nearest = (__m256i)_mm512_cvtneps_pbh(values);
        __m256i rest = (__m256i)_mm512_cvtneps_pbh(values - widen(nearest));
        memcpy(&parts[i / DEPTH * 2][row][i % DEPTH], &nearest, sizeof nearest);
        memcpy(&parts[i / DEPTH * 2 + 1][row][i % DEPTH], &rest, sizeof rest);
    }
}

/* Tiles 0 to 3 are sums, 4 and 5 are tokens, and 6 and 7 are weights. */
INLINE void configure(size tokens) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1};
    for (size n = 0; n < 8; n++) shapes.row_bytes[n] = 64, shapes.rows[n] = n < 6 ? min(tokens, ROWS) : ROWS;
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes)); /* gcc's intrinsic declares only 8 bytes as read */
}

/* Tiles are not renamed, so the unit waits out each load. Prefetch a tile into L1. */
INLINE void fetch(const tile *later) {
    for (size row = 0; row < ROWS; row++) __builtin_prefetch((*later)[row], 0, 3);
}

/* Multiply one or two tiles of tokens by a panel, and prefetch `lines` cache lines per tile. */
INLINE void multiply_panel(float (*sums)[PANEL], const tile *parts, const tile *panel, size steps,
                           int is_double, const char *ahead, size lines) {
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    for (size at = 0; at < 2 * steps; at += 2) {
        _tile_loadd(6, panel + at, 64);
        _tile_loadd(7, panel + at + 1, 64);
        for (size part = at; part < at + 2; part++) {
            for (size line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
            _tile_stream_loadd(4, parts + part, 64);
            if (is_double) fetch(parts + part + 2), fetch(parts + 2 * steps + part + 2);
            _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(1, 4, 7);
            if (!is_double) continue;
            _tile_stream_loadd(5, parts + 2 * steps + part, 64);
            _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
        }
    }
    _tile_stored(0, sums[0], sizeof *sums); _tile_stored(1, sums[0] + 16, sizeof *sums);
    if (is_double) { _tile_stored(2, sums[ROWS], sizeof *sums); _tile_stored(3, sums[ROWS] + 16, sizeof *sums); }
    __asm__ volatile("" : : "r"(sums) : "memory"); /* gcc's tile stores declare no write */
}

/* `parts` has room for x in float32, with its tokens and inputs padded to whole tiles. */
void multiply_tiles(const struct matrix *m, float *y, const float *x, tile *parts, size tokens) {
    if (!tokens) return; /* a tile of no rows is a fault */
    size steps = count_of(m->inputs, DEPTH), stride = 2 * steps, outputs = m->outputs;
    size block = (CACHED / (2 * stride * sizeof(tile)) + 1) * 2 * ROWS;
#pragma omp parallel
    {
        configure(tokens);
#pragma omp for
        for (size t = 0; t < tokens; t++) split(parts + t / ROWS * stride, t % ROWS, x + t * m->inputs, m->inputs);
        for (size start = 0; start < tokens; start += block) {
            size end = min(start + block, tokens), passes = count_of(end - start, 2 * ROWS);
            size lines = count_of(ROWS, passes);
#pragma omp for schedule(guided) nowait
            for (size first = 0; first < outputs; first += PANEL) {
                const tile *panel = (const tile *)m->packed + first / PANEL * stride;
                /* Several passes fetch the next panel between them, and one its own later tiles. */
                const char *ahead = (const char *)(panel + (passes > 1 ? stride : 4));
                for (size t = start; t < end; t += 2 * ROWS, ahead += stride * lines * 64) {
                    float sums[2 * ROWS][PANEL] __attribute__((aligned(64)));
                    float *to = y + t * outputs + first;
                    size rows = min(2 * ROWS, end - t);
                    for (size half = 0; half < 2 * rows; half++) __builtin_prefetch(to + half / 2 * outputs + half % 2 * 16, 1, 2);
                    multiply_panel(sums, parts + t / ROWS * stride, panel, steps, rows > ROWS, ahead, lines);
                    for (size row = 0; row < rows; row++) store_floats(to + row * outputs, sums[row], outputs - first, PANEL);
                }
            }
        }
        _tile_release();
    }
}
#endif
