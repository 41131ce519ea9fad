/* The convolution and the scan of recurrence.py, token by token. A head's state stays in the cache. */

#include "common.h"

#define MAX_HISTORY 9
#define CHANNELS 256 /* channels in one thread's job */

struct sequences {
    const int32_t *starts, *initial, *slots;
    size count;
};

void convolve(struct worker *worker, const struct sequences *s, float *y, const float *x, const float *weight,
              const float *bias, float *state, size channels, size history, size x_stride,
              size state_stride, size silu) {
    size parts = count_of(channels, CHANNELS);
    EACH_UNEVEN_JOB(worker, job, s->count * parts) {
        size sequence = job / parts, first = job % parts * CHANNELS;
        size count = min(CHANNELS, channels - first), initial = s->initial[sequence];
        float seen[MAX_HISTORY][CHANNELS] = {0};
        for (size i = 0; i < history && initial >= 0; i++)
            memcpy(seen[i], state + initial * state_stride + i * channels + first, count * sizeof(float));
        for (size token = s->starts[sequence]; token < s->starts[sequence + 1]; token++) {
            const float *own = x + token * x_stride + first, *taps = weight + first;
            float *to = y + token * channels + first;
            for (size c = 0; c < count; c++) to[c] = bias ? bias[first + c] : 0;
            for (size i = 0; i < history; i++, taps += channels) {
                const float *next = i + 1 < history ? seen[i + 1] : own;
#pragma omp simd
                for (size c = 0; c < count; c++) to[c] += seen[i][c] * taps[c], seen[i][c] = next[c];
            }
#pragma omp simd
            for (size c = 0; c < count; c++) {
                float sum = to[c] + own[c] * taps[c];
                to[c] = silu ? sum / (1 + power_of_two(sum * (float)-M_LOG2E)) : sum;
            }
            for (size i = 0, slot = s->slots[token]; i < history && slot >= 0; i++)
                memcpy(state + slot * state_stride + i * channels + first, seen[i], count * sizeof(float));
        }
    }
}

/* The fields of `ScanInputs`, with the strides from one token to the next. */
struct scan {
    const float *queries, *keys, *values, *dt, *dt_bias, *A, *D, *beta;
    size query_stride, key_stride, value_stride, dt_stride, beta_stride, state_stride;
    size heads, key_heads, key_dim, value_dim;
    float l2_eps, min_log_decay; /* only KDA has a min_log_decay, which is negative */
};

static void decay_channels(const struct scan *a, float *state, const float *dt, size head) {
    size dims = a->key_dim;
    float decay[dims];
    for (size d = 0; d < dims; d++)
        decay[d] = expf(a->min_log_decay / (1 + expf(a->A[head] * (dt[d] + a->dt_bias[head * dims + d]))));
    for (size v = 0; v < a->value_dim; v++, state += dims)
        for (size d = 0; d < dims; d++) state[d] *= decay[d];
}

static void scan_token(const struct scan *a, float *output, float *state, size token, size head) {
    size dims = a->key_dim, shared = head / (a->heads / a->key_heads) * dims;
    const float *query = a->queries + token * a->query_stride + shared;
    const float *key = a->keys + token * a->key_stride + shared;
    const float *value = a->values + token * a->value_stride + head * a->value_dim;
    const float *dt = a->dt + token * a->dt_stride;
    float query_scale = 1, key_scale = 1, decay = 1, gain = 0;
    if (a->min_log_decay) {
        decay_channels(a, state, dt + head * dims, head);
    } else {
        gain = dt[head] + a->dt_bias[head];
        gain = gain > 20 ? gain : log1pf(expf(gain));
        decay = expf(a->A[head] * gain);
    }
    if (a->beta) {
        gain = 1 / (1 + expf(-a->beta[token * a->beta_stride + head]));
        query_scale = 1 / sqrtf((dot(query, query, dims) + a->l2_eps) * dims);
        key_scale = 1 / sqrtf(dot(key, key, dims) + a->l2_eps);
    }
    for (size v = 0; v < a->value_dim; v++, state += dims) {
        float predicted = a->beta ? decay * key_scale * dot(state, key, dims) : 0;
        float update = gain * (value[v] - predicted) * key_scale;
        for (size d = 0; d < dims; d++) state[d] = decay * state[d] + update * key[d];
        output[v] = query_scale * dot(state, query, dims) + (a->D ? a->D[head] * value[v] : 0);
    }
}

void scan(struct worker *worker, const struct sequences *s, const struct scan *a, float *output, float *states) {
    size values = a->value_dim * a->key_dim;
    EACH_UNEVEN_JOB(worker, job, s->count * a->heads) {
        size sequence = job / a->heads, head = job % a->heads;
        float state[values], *own = states + head * values;
        if (s->initial[sequence] < 0) memset(state, 0, sizeof state);
        else memcpy(state, own + s->initial[sequence] * a->state_stride, sizeof state);
        for (size token = s->starts[sequence]; token < s->starts[sequence + 1]; token++) {
            scan_token(a, output + (token * a->heads + head) * a->value_dim, state, token, head);
            if (s->slots[token] >= 0) memcpy(own + s->slots[token] * a->state_stride, state, sizeof state);
        }
    }
}
