/* The instructions of native/instructions.h in plain C, written from Intel's descriptions of them.
 * A tile that is used against its configuration ends the process, as it would on the processor. */

#include <stdlib.h>

#define HAS_BFLOAT16 1
#define HAS_VNNI 1
#define HAS_AMX AMX_STANDS_IN
#define STAND_IN static __attribute__((noinline, unused))

typedef union {
    words all;
    uint8_t bytes[64];
    uint16_t halves[32];
    int16_t integers[32];
    float reals[16];
} parts;

/* The dot products take a subnormal number as zero. */
STAND_IN float from_bfloat16(uint16_t half) {
    union { uint32_t bits; float real; } value = {half & 0x7F80 ? (uint32_t)half << 16 : 0};
    return value.real;
}

STAND_IN floats dot_bfloat16(floats sums, words a, words b) {
    parts x = {a}, y = {b};
    for (int n = 31; n >= 0; n--) sums[n / 2] += from_bfloat16(x.halves[n]) * from_bfloat16(y.halves[n]);
    return sums;
}

STAND_IN ints dot_int16(ints sums, words a, words b) {
    parts x = {a}, y = {b};
    for (int n = 0; n < 32; n++) sums[n / 2] += (uint32_t)(x.integers[n] * y.integers[n]);
    return sums;
}

STAND_IN words round_to_bfloat16(floats first, floats second) {
    parts rounded;
    for (int n = 0; n < 32; n++) rounded.halves[n] = to_bfloat16(n < 16 ? first[n] : second[n - 16]);
    return rounded.all;
}

STAND_IN words look_up_bytes(words indices, words first, words second) {
    parts found = {indices}, tables[2] = {{first}, {second}};
    for (int n = 0; n < 64; n++) found.bytes[n] = tables[found.bytes[n] >> 6 & 1].bytes[found.bytes[n] & 63];
    return found.all;
}

STAND_IN words look_up_halves(words indices, words table) {
    parts found = {indices}, entries = {table};
    for (int n = 0; n < 32; n++) found.halves[n] = entries.halves[found.halves[n] & 31];
    return found.all;
}

struct tile_unit {
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes;
    parts tiles[8][16];
};
__attribute__((weak)) _Thread_local struct tile_unit tile_unit;

STAND_IN int rows_of(int n) {
    int rows = tile_unit.shapes.rows[n];
    if (tile_unit.shapes.palette != 1 || rows < 1 || rows > 16 || tile_unit.shapes.row_bytes[n] != 64) abort();
    return rows;
}

STAND_IN void tile_load(int n, const void *from, size stride) {
    for (int row = 0; row < rows_of(n); row++) memcpy(&tile_unit.tiles[n][row], (const char *)from + row * stride, 64);
}

STAND_IN void tile_store(int n, void *to, size stride) {
    for (int row = 0; row < rows_of(n); row++) memcpy((char *)to + row * stride, &tile_unit.tiles[n][row], 64);
}

STAND_IN void tile_dot(int sums, int a, int b) {
    if (rows_of(sums) != rows_of(a) || rows_of(b) != 16 || sums == a || sums == b || a == b) abort();
    for (int row = 0; row < rows_of(sums); row++)
        for (int pair = 0; pair < 16; pair++) {
            parts *own = &tile_unit.tiles[sums][row];
            words inputs = tile_unit.tiles[a][row].all[pair] + (words){0};
            own->all = (words)dot_bfloat16((floats)own->all, inputs, tile_unit.tiles[b][pair].all);
        }
}

#define TILE_CONFIGURE(given) memcpy(&tile_unit.shapes, &given, 64)
#define TILE_RELEASE() memset(&tile_unit, 0, sizeof tile_unit)
#define TILE_ZERO(n) memset(tile_unit.tiles[n], 0, 64 * rows_of(n))
#define TILE_LOAD tile_load
#define TILE_STREAM tile_load
#define TILE_STORE tile_store
#define TILE_DOT tile_dot
