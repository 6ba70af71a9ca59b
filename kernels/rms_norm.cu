// The learner's RMSNorm and its backward pass. A block takes whole rows, and a thread PER_THREAD columns.
#include "norm_weight.cuh"

static_assert(PER_THREAD * THREADS >= HIDDEN);

DEVICE u32 first_column() { return PER_THREAD * threadIdx.x; }
// The last warp may reach past the row's end. Its spare threads hold zeros, and take part in the sums.
DEVICE bool has_columns() { return first_column() < HIDDEN; }

DEVICE float mean_product(const float (&a)[PER_THREAD], const float (&b)[PER_THREAD]) {
    float sum = 0;
    UNROLL for (int i = 0; i < PER_THREAD; ++i) sum += a[i] * b[i];
    return block_sum(sum) / HIDDEN;
}

struct RmsNormParams {
    const float* residual;  // [rows, HIDDEN]
    const float* weight;    // [HIDDEN]
    half* out;              // [rows, HIDDEN]
    float eps;
};

KERNEL(THREADS) rms_norm(const RmsNormParams p) {
    const u64 at = (u64)blockIdx.x * HIDDEN + first_column();
    float x[PER_THREAD] = {}, weight[PER_THREAD] = {};
    if (has_columns()) {
        load<PER_THREAD>(x, p.residual + at);
        load<PER_THREAD>(weight, p.weight + first_column());
    }
    const float inv_rms = rsqrtf(mean_product(x, x) + p.eps);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) x[i] *= inv_rms * norm_gain(weight[i]);
    if (has_columns()) store<PER_THREAD>(p.out + at, x);
}

struct RmsNormBackwardParams {
    const float* residual;  // [rows, HIDDEN]
    const float* weight;    // [HIDDEN]
    const half* d_out;      // [rows, HIDDEN]
    float* d_residual;      // [rows, HIDDEN], added to
    half* d_residual_half;  // [rows, HIDDEN]: a copy of that sum, for the next matrix products
    float eps;
    int rows;
    float* d_weight_partials;  // [blocks, HIDDEN], for sum_rows.cu
};

// With n = x inv_rms and g = d_out weight: d_x = inv_rms (g - n mean(g n)), and d_weight sums d_out n over the rows.
KERNEL(THREADS) rms_norm_backward(const RmsNormBackwardParams p) {
    float weight[PER_THREAD] = {}, d_weight[PER_THREAD] = {};
    if (has_columns()) load<PER_THREAD>(weight, p.weight + first_column());
    for (int row = blockIdx.x; row < p.rows; row += gridDim.x) {
        const u64 at = (u64)row * HIDDEN + first_column();
        float n[PER_THREAD] = {}, g[PER_THREAD] = {}, d_x[PER_THREAD] = {};
        if (has_columns()) {
            load<PER_THREAD>(n, p.residual + at);
            load<PER_THREAD>(g, p.d_out + at);
            load<PER_THREAD>(d_x, p.d_residual + at);
        }
        const float inv_rms = rsqrtf(mean_product(n, n) + p.eps);
        UNROLL for (int i = 0; i < PER_THREAD; ++i) {
            n[i] *= inv_rms;
            d_weight[i] += g[i] * n[i];
            g[i] *= norm_gain(weight[i]);
        }
        const float mean_gn = mean_product(g, n);
        UNROLL for (int i = 0; i < PER_THREAD; ++i) d_x[i] += inv_rms * (g[i] - mean_gn * n[i]);
        if (has_columns()) {
            store<PER_THREAD>(p.d_residual + at, d_x);
            store<PER_THREAD>(p.d_residual_half + at, d_x);
        }
    }
    if (has_columns()) store<PER_THREAD>(p.d_weight_partials + blockIdx.x * HIDDEN + first_column(), d_weight);
}
