// The gradient's norm, and AdamW in one pass over flat f32 arrays.
#include "prelude.cuh"

KERNEL(THREADS) sum_squares(const float* gradient, u64 elements, float* partials) {
    float sum = 0;
    _Pragma("unroll 4") for (u64 at = 4 * global_thread(); at < elements; at += 4ull * THREADS * gridDim.x) {
        float values[4];
        load<4>(values, gradient + at);
        UNROLL for (int i = 0; i < 4; ++i) sum += values[i] * values[i];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// The first `decayed` elements are multiplied by `decay`. The rates are 1 - beta.
KERNEL(THREADS) adamw(float* weights, const float* gradient, float* first_moment, float* second_moment, u64 elements,
                      u64 decayed, float gradient_scale, float first_rate, float second_rate, float step_size,
                      float root_correction, float eps, float decay) {
    const u64 at = 4 * global_thread();
    if (at >= elements) return;
    float weight[4], slope[4], first[4], second[4];
    load<4>(weight, weights + at);
    load<4>(slope, gradient + at);
    load<4>(first, first_moment + at);
    load<4>(second, second_moment + at);
    UNROLL for (int i = 0; i < 4; ++i) {
        const float scaled = slope[i] * gradient_scale;
        first[i] += first_rate * (scaled - first[i]);
        second[i] += second_rate * (scaled * scaled - second[i]);
        weight[i] = weight[i] * (at < decayed ? decay : 1) - step_size * first[i] / (sqrtf(second[i]) / root_correction + eps);
    }
    store<4>(weights + at, weight);
    store<4>(first_moment + at, first);
    store<4>(second_moment + at, second);
}
