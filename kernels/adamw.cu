// The gradient's norm, and AdamW in one pass over flat f32 arrays. A thread takes PER_THREAD elements at a time.
#include "prelude.cuh"

struct SumSquaresParams {
    const float* gradient;  // [elements]
    u64 elements;
    float* partials;  // [blocks]
};

KERNEL(THREADS) sum_squares(const SumSquaresParams p) {
    const u64 grid_stride = (u64)PER_THREAD * THREADS * gridDim.x;
    float sum = 0;
    _Pragma("unroll 4") for (u64 at = PER_THREAD * global_thread(); at < p.elements; at += grid_stride) {
        float values[PER_THREAD];
        load<PER_THREAD>(values, p.gradient + at);
        UNROLL for (int i = 0; i < PER_THREAD; ++i) sum += values[i] * values[i];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) p.partials[blockIdx.x] = sum;
}

struct AdamWParams {
    float* weights;         // [elements]
    const float* gradient;  // [elements]
    float* first_moment;    // [elements]
    float* second_moment;   // [elements]
    u64 elements;
    u64 decayed;  // the weights before this index are multiplied by `decay`
    float gradient_scale;
    float one_minus_beta1;
    float one_minus_beta2;
    float step_size;              // lr / (1 - beta1^step)
    float bias_correction2_sqrt;  // sqrt(1 - beta2^step)
    float eps;
    float decay;  // 1 - lr weight_decay
};

KERNEL(THREADS) adamw(const AdamWParams p) {
    const u64 at = PER_THREAD * global_thread();
    if (at >= p.elements) return;
    float weight[PER_THREAD], gradient[PER_THREAD], m[PER_THREAD], v[PER_THREAD];
    load<PER_THREAD>(weight, p.weights + at);
    load<PER_THREAD>(gradient, p.gradient + at);
    load<PER_THREAD>(m, p.first_moment + at);
    load<PER_THREAD>(v, p.second_moment + at);
    const float decay = at < p.decayed ? p.decay : 1;
    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        const float scaled = gradient[i] * p.gradient_scale;
        m[i] += p.one_minus_beta1 * (scaled - m[i]);
        v[i] += p.one_minus_beta2 * (scaled * scaled - v[i]);
        weight[i] = weight[i] * decay - p.step_size * m[i] / (sqrtf(v[i]) / p.bias_correction2_sqrt + p.eps);
    }
    store<PER_THREAD>(p.weights + at, weight);
    store<PER_THREAD>(p.first_moment + at, m);
    store<PER_THREAD>(p.second_moment + at, v);
}
