// The learner's embedding, times MULTIPLIER, and its backward pass. One block a row.
#include "prelude.cuh"

struct LookupParams {
    const half* embedding;  // [ids, HIDDEN]: all of the vocabulary, or a slice
    const u32* tokens;      // [rows]
    float* residual;        // [rows, HIDDEN]; rows whose token is outside the slice are left alone
    int first_id;
    int ids;
};

KERNEL(THREADS) lookup(const LookupParams p) {
    const int id = (int)p.tokens[blockIdx.x] - p.first_id;
    if (id < 0 || id >= p.ids) return;
    for (int column = PER_THREAD * threadIdx.x; column < HIDDEN; column += PER_THREAD * THREADS) {
        float values[PER_THREAD];
        load<PER_THREAD>(values, p.embedding + (u64)id * HIDDEN + column);
        UNROLL for (int i = 0; i < PER_THREAD; ++i) values[i] *= MULTIPLIER;
        store<PER_THREAD>(p.residual + (u64)blockIdx.x * HIDDEN + column, values);
    }
}

struct LookupBackwardParams {
    const float* d_residual;  // [rows, HIDDEN]
    const u32* tokens;        // [rows]
    const u32* order;         // [rows]: the rows, sorted by token
    const u32* run_ends;      // [rows]: for each place in `order`, where the run of its token ends
    float* d_embedding;       // [vocab, HIDDEN], added to
};

// The block at the start of each token's run sums all of it, so that no atomics are needed.
KERNEL(THREADS) lookup_backward(const LookupBackwardParams p) {
    const int end = p.run_ends[blockIdx.x];
    if (blockIdx.x > 0 && p.run_ends[blockIdx.x - 1] == end) return;
    for (int column = PER_THREAD * threadIdx.x; column < HIDDEN; column += PER_THREAD * THREADS) {
        float* to = p.d_embedding + (u64)p.tokens[p.order[blockIdx.x]] * HIDDEN + column;
        float sums[PER_THREAD];
        load<PER_THREAD>(sums, to);
        _Pragma("unroll 8") for (int index = blockIdx.x; index < end; ++index) {
            float values[PER_THREAD];
            load<PER_THREAD>(values, p.d_residual + (u64)p.order[index] * HIDDEN + column);
            UNROLL for (int i = 0; i < PER_THREAD; ++i) sums[i] += values[i] * MULTIPLIER;
        }
        store<PER_THREAD>(to, sums);
    }
}
