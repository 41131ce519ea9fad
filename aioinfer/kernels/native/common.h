/* What the kernels for a CPU share. They are compiled for the processor at hand. */

#pragma once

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
#define INLINE static inline __attribute__((always_inline))

typedef int64_t size;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

typedef uint16_t half_bits __attribute__((may_alias));

struct matrix {
    words *packed;
    size outputs, inputs, is_float16;
};

/* One thread's view of the team that runs the kernels (team.c). Every thread enters every kernel,
 * and does the jobs that it claims in `EACH_JOB`. A thread may enter long after the others have left,
 * so outside of a job it writes nothing shared, and reads nothing that a later kernel overwrites. */
struct worker;
size first_job(struct worker *worker, size count, int are_even);
size next_job(struct worker *worker);
/* Whether this thread has claimed the job after its current one, and so may prefetch for it. */
int has_following_job(const struct worker *worker);
/* Wait until all jobs of the earlier loops are done. The end of a kernel does this too. */
void finish_jobs(struct worker *worker);
#define EACH_JOB(worker, job, count) for (size job = first_job(worker, count, 1); job >= 0; job = next_job(worker))
#define EACH_UNEVEN_JOB(worker, job, count) \
    for (size job = first_job(worker, count, 0); job >= 0; job = next_job(worker))

INLINE size min(size a, size b) { return a < b ? a : b; }
INLINE size max(size a, size b) { return a > b ? a : b; }
INLINE size count_of(size values, size each) { return (values + each - 1) / each; }

/* Round to the nearest bfloat16, in a form that vectorises. */
INLINE uint16_t to_bfloat16(float x) {
    union { float real; uint32_t bits; } value = {x};
    return x != x ? 0x7FC0 : (value.bits + 0x7FFF + (value.bits >> 16 & 1)) >> 16;
}

/* Store `count` floats, or `room` if fewer. A constant count makes the usual case a few moves. */
INLINE void store_floats(float *to, const void *from, size room, size count) {
    if (room >= count) memcpy(to, from, count * sizeof(float));
    else memcpy(to, from, room * sizeof(float));
}

/* 2 ** f for f from -0.5 to 0.5, as the Taylor series of exp(f ln 2). f is a float or a vector. */
#define POWER_SERIES(f) \
    (((((((1.5252734e-5f * f + 1.5403530e-4f) * f + 1.3333558e-3f) * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + \
       2.4022651e-1f) * f + 6.9314718e-1f) * f + 1)

/* 2 ** x to one unit in the last place, in a form that vectorises. The result is 0 from -127 down. */
INLINE float power_of_two(float x) {
    x = x < -127 ? -127 : x > 127 ? 127 : x;
    union { float real; uint32_t bits; } scale = {x + 0x1.8p23f};
    float f = x - (scale.real - 0x1.8p23f);
    scale.bits = (scale.bits + 127) << 23;
    return POWER_SERIES(f) * scale.real;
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
