// The learner's embedding and its backward pass.
#include "prelude.cuh"

// One block a row.
KERNEL(THREADS) lookup(const half* embedding, const u32* tokens, float* residual) {
    for (int column = 4 * threadIdx.x; column < HIDDEN; column += 4 * THREADS) {
        float values[4];
        load<4>(values, embedding + (u64)tokens[blockIdx.x] * HIDDEN + column);
        UNROLL for (int i = 0; i < 4; ++i) values[i] *= MULTIPLIER;
        store<4>(residual + (u64)blockIdx.x * HIDDEN + column, values);
    }
}

// `order` lists the rows by token. The block at the start of each token's run sums it, so that no atomics are needed.
KERNEL(THREADS) lookup_backward(const float* gradient, const u32* tokens, const u32* order, const u32* run_ends,
                                float* embedding_gradient) {
    const int end = run_ends[blockIdx.x];
    if (blockIdx.x > 0 && run_ends[blockIdx.x - 1] == end) return;
    for (int column = 4 * threadIdx.x; column < HIDDEN; column += 4 * THREADS) {
        float* to = embedding_gradient + (u64)tokens[order[blockIdx.x]] * HIDDEN + column;
        float sums[4];
        load<4>(sums, to);
        _Pragma("unroll 8") for (int index = blockIdx.x; index < end; ++index) {
            float values[4];
            load<4>(values, gradient + (u64)order[index] * HIDDEN + column);
            UNROLL for (int i = 0; i < 4; ++i) sums[i] += values[i] * MULTIPLIER;
        }
        store<4>(to, sums);
    }
}
