/* The step between two blocks that hyper_connection.py describes. In torch it is over 100 operations. */

#include "common.h"

struct hyper_weights {
    const float *projection, *scale, *bias, *norm;
    size streams, width, sinkhorn_iterations;
    float eps, norm_eps;
};

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* Divide each line of a square matrix by its sum plus eps. `along` is the stride within a line. */
static void normalise_lines(float *matrix, size count, size across, size along, float eps) {
    for (size line = 0; line < count; line++, matrix += across) {
        float sum = 0;
        for (size i = 0; i < count; i++) sum += matrix[i * along];
        for (size i = 0; i < count; i++) matrix[i * along] /= sum + eps;
    }
}

static void sinkhorn(float *comb, const float *logits, const struct hyper_weights *w) {
    size count = w->streams;
    for (size row = 0; row < count * count; row += count) {
        float largest = -INFINITY;
        for (size i = row; i < row + count; i++) largest = fmaxf(largest, logits[i]);
        for (size i = row; i < row + count; i++) comb[i] = expf(logits[i] - largest);
    }
    normalise_lines(comb, count, count, 1, 0);
    for (size i = 0; i < count * count; i++) comb[i] += w->eps;
    for (size round = 0; round < w->sinkhorn_iterations; round++) {
        if (round) normalise_lines(comb, count, count, 1, w->eps);
        normalise_lines(comb, count, 1, count, w->eps);
    }
}

/* Without a block's `output`, `values` holds the streams already. */
void hyper_connect(struct worker *worker, const struct hyper_weights *w, float *normed, float *values, float *gates,
                   const float *output, const float *earlier_values, const float *earlier_gates, size tokens) {
    EACH_JOB(worker, token, tokens) {
        size count = w->streams, width = w->width, all = count * width, first_gate = token * (1 + count) * count;
        float *streams = values + token * all, *collapsed = normed + token * width;
        for (size to = 0; output && to < count; to++) {
            const float *factors = earlier_gates + first_gate + to;
            float *stream = streams + to * width;
            for (size i = 0; i < width; i++) stream[i] = factors[0] * output[token * width + i];
            for (size from = 0; from < count; from++) {
                const float *earlier = earlier_values + token * all + from * width;
                for (size i = 0; i < width; i++) stream[i] += factors[(1 + from) * count] * earlier[i];
            }
        }

        float logits[(2 + count) * count];
        float inverse_rms = 1 / sqrtf(dot(streams, streams, all) / all + w->norm_eps);
        for (size gate = 0; gate < (2 + count) * count; gate++)
            logits[gate] = dot(w->projection + gate * all, streams, all) * inverse_rms * w->scale[gate] + w->bias[gate];
        sinkhorn(gates + first_gate + count, logits + 2 * count, w);

        memset(collapsed, 0, width * sizeof(float));
        for (size stream = 0; stream < count; stream++) {
            gates[first_gate + stream] = 2 * sigmoid(logits[count + stream]);
            float pre = sigmoid(logits[stream]) + w->eps;
            for (size i = 0; i < width; i++) collapsed[i] += pre * streams[stream * width + i];
        }
        inverse_rms = 1 / sqrtf(dot(collapsed, collapsed, width) / width + w->norm_eps);
        for (size i = 0; i < width; i++) collapsed[i] *= inverse_rms * w->norm[i];
    }
}
