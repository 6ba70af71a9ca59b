// The learner's RMSNorm and its backward pass. A block takes whole rows, a thread 8 columns.
#include "prelude.cuh"

static_assert(8 * THREADS >= HIDDEN);

DEVICE bool has_columns() { return 8 * threadIdx.x < HIDDEN; }

DEVICE float mean_product(const float (&a)[8], const float (&b)[8]) {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; ++i) sum += a[i] * b[i];
    return block_sum(sum) / HIDDEN;
}

KERNEL(THREADS) rms_norm(const float* residual, const float* weight, half* normed, float eps) {
    const u64 at = (u64)blockIdx.x * HIDDEN + 8 * threadIdx.x;
    float values[8] = {}, weights[8] = {};
    if (has_columns()) {
        load<8>(values, residual + at);
        load<8>(weights, weight + 8 * threadIdx.x);
    }
    const float factor = rsqrtf(mean_product(values, values) + eps);
    UNROLL for (int i = 0; i < 8; ++i) values[i] *= factor * weights[i];
    if (has_columns()) store<8>(normed + at, values);
}

// Adds to the residual stream's gradient, and copies the sum in 16 bits for the next products. Each block leaves its
// part of the weight's gradient in one row of `partials`.
KERNEL(THREADS) rms_norm_backward(const float* residual, const float* weight, const half* normed_gradient, float* gradient,
                                  half* narrow_gradient, float eps, int rows, float* partials) {
    float weights[8] = {}, total[8] = {};
    if (has_columns()) load<8>(weights, weight + 8 * threadIdx.x);
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        const u64 at = (u64)row * HIDDEN + 8 * threadIdx.x;
        float values[8] = {}, slopes[8] = {}, sums[8] = {};
        if (has_columns()) {
            load<8>(values, residual + at);
            load<8>(slopes, normed_gradient + at);
            load<8>(sums, gradient + at);
        }
        const float factor = rsqrtf(mean_product(values, values) + eps);
        UNROLL for (int i = 0; i < 8; ++i) {
            values[i] *= factor;
            total[i] += slopes[i] * values[i];
            slopes[i] *= weights[i];
        }
        const float along = mean_product(slopes, values);
        UNROLL for (int i = 0; i < 8; ++i) sums[i] += factor * (slopes[i] - along * values[i]);
        if (has_columns()) {
            store<8>(gradient + at, sums);
            store<8>(narrow_gradient + at, sums);
        }
    }
    if (has_columns()) store<8>(partials + blockIdx.x * HIDDEN + 8 * threadIdx.x, total);
}
