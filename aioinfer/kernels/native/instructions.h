/* The dot products of x86, where the processor has them.
 *
 * Each HAS_ macro is 0 or 1. The instructions are written in assembly, which gcc and clang both take,
 * because parsing immintrin.h would double the time to compile. A test defines STAND_INS and gives
 * the same names in plain C, so that any processor can check the code that uses them.
 */

#ifndef STAND_INS
#if defined __AVX512BF16__ && defined __AVX512VBMI__ && LANES == 16
#define HAS_BFLOAT16 1
#else
#define HAS_BFLOAT16 0
#endif
#if defined __AVX512VNNI__ && defined __AVX512BW__ && LANES == 16
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif
#if defined __AMX_BF16__ && HAS_BFLOAT16 && !defined WITHOUT_AMX
#define HAS_AMX 1
#else
#define HAS_AMX 0
#endif

/* Each word of `a` and `b` is a pair of bfloat16 numbers. Add both of their products to `sums`. */
INLINE floats dot_bfloat16(floats sums, words a, words b) {
#if HAS_BFLOAT16
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#endif
    return sums;
}

/* The same for pairs of int16 numbers. */
INLINE ints dot_int16(ints sums, words a, words b) {
#if HAS_VNNI
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#endif
    return sums;
}

/* Round the floats of `first` and then of `second` to bfloat16, in one vector. */
INLINE words round_to_bfloat16(floats first, floats second) {
    words rounded = {0};
#if HAS_BFLOAT16
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(first), "v"(second));
#endif
    return rounded;
}

/* Replace each byte by the entry that its low seven bits name among those of `first` and `second`. */
INLINE words look_up_bytes(words indices, words first, words second) {
#if HAS_BFLOAT16
    __asm__("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(first), "v"(second));
#endif
    return indices;
}

/* Replace each half of a word by the entry of `table` that its low five bits name. */
INLINE words look_up_halves(words indices, words table) {
#if HAS_VNNI
    __asm__("vpermw %1, %0, %0" : "+v"(indices) : "v"(table));
#endif
    return indices;
}

/* AMX has eight tile registers, which instructions name by number. */
#define TILE_CONFIGURE(shapes) __asm__ volatile("ldtilecfg %0" : : "m"(shapes))
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(n) __asm__ volatile("tilezero %%tmm" #n :)
#define TILE_LOAD(n, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #n : : "r"(from), "r"((size)(stride)) : "memory")
#define TILE_STREAM(n, from, stride) \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #n : : "r"(from), "r"((size)(stride)) : "memory")
#define TILE_STORE(n, to, stride) \
    __asm__ volatile("tilestored %%tmm" #n ", (%0,%1,1)" : : "r"(to), "r"((size)(stride)) : "memory")
#define TILE_DOT(sums, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sums :)
#else
#include STAND_INS
#endif

#define TILE_ROWS 16

/* Give AMX's tiles rows of 64 bytes. Tiles 0 to 5 hold `rows` tokens, and 6 and 7 hold weights. */
INLINE void configure_tiles(size rows) {
#if HAS_AMX
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1};
    for (size n = 0; n < 8; n++) {
        shapes.row_bytes[n] = 64;
        shapes.rows[n] = n < 6 ? rows : TILE_ROWS;
    }
    TILE_CONFIGURE(shapes);
#endif
}
