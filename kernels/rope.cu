// Bias, q/k norm and RoPE over packed rows, and their backward pass. A block takes whole rows, a thread one head's part.
#include "head_vector.cuh"

static_assert(THREADS >= QKV_HEADS * HEAD_LANES);

DEVICE int own_head() { return min((int)threadIdx.x / HEAD_LANES, QKV_HEADS - 1); }
DEVICE bool has_head() { return threadIdx.x < QKV_HEADS * HEAD_LANES; }

template <typename T>
DEVICE void prepare_row(const T* projected, half* prepared, const u32* positions, const float* cos_sin,
                        const float* vectors, float eps) {
    const int head = own_head();
    const u64 at = (u64)blockIdx.x * QKV_WIDTH + head * HEAD_DIM;
    HeadVector vector = HeadVector::read(projected + at);
    const HeadVector turn = read_cos_sin(cos_sin, positions[blockIdx.x], head);
    prepare_head(vector, head, head_weights(vectors, head), turn, eps);
    if (has_head()) vector.write(prepared + at);
}

KERNEL(THREADS) rope_narrow(const half* projected, half* prepared, const u32* positions, const float* cos_sin,
                            const float* vectors, float eps) {
    prepare_row(projected, prepared, positions, cos_sin, vectors, eps);
}

KERNEL(THREADS) rope_wide(const float* projected, half* prepared, const u32* positions, const float* cos_sin,
                          const float* vectors, float eps) {
    prepare_row(projected, prepared, positions, cos_sin, vectors, eps);
}

// Turns `gradient` from the prepared heads' into the projection's. Each block leaves its part of the gradient of
// `vectors` in one row of `partials`.
KERNEL(THREADS) rope_backward(const half* projected, half* gradient, const u32* positions, const float* cos_sin,
                              const float* vectors, float eps, int rows, float* partials) {
    const int head = own_head();
    const HeadVector weights = head_weights(vectors, head);
    HeadVector total = {};
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        const u64 at = (u64)row * QKV_WIDTH + head * HEAD_DIM;
        HeadVector slope = {}, input = {};
        const bool changes = has_head() && !is_value(head);
        if (changes || QKV_BIAS && has_head()) slope = HeadVector::read(gradient + at);
        if (QK_NORM && changes) input = HeadVector::read(projected + at);
        if (changes) slope.rotate(read_cos_sin(cos_sin, positions[row], head), -1);
        if (QK_NORM) {
            const float factor = rsqrtf(input.mean_product(input) + eps);
            UNROLL for (int i = 0; i < 16; ++i) {
                input.at[i] *= factor;
                total.at[i] += slope.at[i] * input.at[i];
                slope.at[i] *= weights.at[i];
            }
            const float along = slope.mean_product(input);
            UNROLL for (int i = 0; i < 16; ++i) slope.at[i] = factor * (slope.at[i] - along * input.at[i]);
        } else {
            UNROLL for (int i = 0; i < 16; ++i) total.at[i] += slope.at[i];
        }
        if (changes) slope.write(gradient + at);
    }
    if (QKV_BIAS && has_head()) total.write(partials + blockIdx.x * QKV_WIDTH + head * HEAD_DIM);
    if constexpr (QK_NORM) {
        __shared__ __align__(16) float totals[HEADS + KV_HEADS][HEAD_DIM];
        if (!is_value(head)) total.write(totals[head]);
        __syncthreads();
        for (int channel = threadIdx.x; channel < 2 * HEAD_DIM; channel += THREADS) {
            const bool key = channel >= HEAD_DIM;
            float sum = 0;
            for (int i = 0; i < (key ? KV_HEADS : HEADS); ++i) sum += totals[key * HEADS + i][channel % HEAD_DIM];
            partials[blockIdx.x * 2 * HEAD_DIM + channel] = sum;
        }
    }
}
