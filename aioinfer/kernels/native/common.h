/* What the float32 kernels for a CPU share. They are compiled for the processor at hand. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif
#define SERIAL 16384 /* values, below which waking a thread costs more than it saves */
#define INLINE static inline __attribute__((always_inline))

typedef int64_t size;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

struct matrix {
    words *packed;
    size outputs, inputs, is_float16;
};

INLINE size min(size a, size b) { return a < b ? a : b; }

/* Store `count` floats, or `room` if fewer. A constant count makes the usual case a few moves. */
INLINE void store_floats(float *to, const void *from, size room, size count) {
    if (room >= count) memcpy(to, from, count * sizeof(float));
    else memcpy(to, from, room * sizeof(float));
}

/* 2 ** x to one unit in the last place, in a form that vectorises. The result is 0 from -127 down. */
INLINE float power_of_two(float x) {
    x = x < -127 ? -127 : x > 127 ? 127 : x;
    union { float real; uint32_t bits; } scale = {x + 0x1.8p23f};
    float f = x - (scale.real - 0x1.8p23f);
    scale.bits = (scale.bits + 127) << 23;
    float series = 1.5252734e-5f; /* the Taylor series of exp(f ln 2) */
    series = series * f + 1.5403530e-4f;
    series = series * f + 1.3333558e-3f;
    series = series * f + 9.6181291e-3f;
    series = series * f + 5.5504109e-2f;
    series = series * f + 2.4022651e-1f;
    series = series * f + 6.9314718e-1f;
    return (series * f + 1) * scale.real;
}

INLINE float total(floats sums) {
    typedef float four __attribute__((vector_size(16)));
    union { floats all; four parts[LANES / 4]; } each = {sums};
    four sum = each.parts[0];
    for (size part = 1; part < LANES / 4; part++) sum += each.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float dot(const float *a, const float *b, size count) {
    floats sums = {0};
    size i = 0;
    for (; i + LANES <= count; i += LANES) sums += *(const floats *)(a + i) * *(const floats *)(b + i);
    float sum = total(sums);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}
