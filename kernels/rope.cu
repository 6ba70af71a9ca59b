// Bias, q/k norm and RoPE over packed rows, and their backward pass. A block takes whole rows, and a thread a part of
// one head; head_vector.cuh has the layouts. Output gates and their gradients pass unchanged.
#include "head_vector.cuh"

static_assert(THREADS >= QKV_HEADS * HEAD_LANES);

// The last warp's spare threads repeat the last head, so that they can take part in its sums.
DEVICE int own_head() { return min((int)threadIdx.x / HEAD_LANES, QKV_HEADS - 1); }
DEVICE bool has_head() { return threadIdx.x < QKV_HEADS * HEAD_LANES; }

template <typename T>
struct RopeParams {
    const T* projected;    // [rows, QKV_WIDTH]
    half* out;             // [rows, QKV_WIDTH]
    const u32* positions;  // [rows]
    const float* cos_sin;
    const float* norms_or_bias;
    float eps;
};
using RopeHalfParams = RopeParams<half>;
using RopeF32Params = RopeParams<float>;

template <typename T>
DEVICE void prepare_row(const RopeParams<T>& p) {
    const int head = own_head();
    const u64 at = (u64)blockIdx.x * QKV_WIDTH + head_start(head);
    HeadVector vector = HeadVector::read(p.projected + at);
    const HeadVector cos_sin = read_cos_sin(p.cos_sin, p.positions[blockIdx.x], head);
    prepare_head(vector, head, head_weights(p.norms_or_bias, head), cos_sin, p.eps);
    if (has_head()) vector.write(p.out + at);
    if (GATED && head < HEADS) HeadVector::read(p.projected + at + HEAD_DIM).write(p.out + at + HEAD_DIM);
}

KERNEL(THREADS) rope_half(const RopeHalfParams p) { prepare_row(p); }
KERNEL(THREADS) rope_f32(const RopeF32Params p) { prepare_row(p); }

// Takes `gradient` back through a head's RMSNorm, as rms_norm.cu does, and adds to `d_weights`.
DEVICE void norm_backward(HeadVector& gradient, HeadVector& d_weights, HeadVector input, const HeadVector& weights,
                          float eps) {
    const float inv_rms = rsqrtf(input.mean_product(input) + eps);
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
        input.at[i] *= inv_rms;
        d_weights.at[i] += gradient.at[i] * input.at[i];
        gradient.at[i] *= weights.at[i];
    }
    const float mean = gradient.mean_product(input);
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) gradient.at[i] = inv_rms * (gradient.at[i] - mean * input.at[i]);
}

// All queries share one norm, and all keys another, so their heads' gradients are summed into [2, HEAD_DIM].
DEVICE void write_norm_gradients(float* to, const HeadVector& d_weights, int head) {
    __shared__ __align__(16) float of_heads[HEADS + KV_HEADS][HEAD_DIM];
    if (!is_value(head)) d_weights.write(of_heads[head]);
    __syncthreads();  // a thread now reads one channel of every head
    for (int channel = threadIdx.x; channel < 2 * HEAD_DIM; channel += THREADS) {
        const bool key = channel >= HEAD_DIM;
        float sum = 0;
        for (int i = 0; i < (key ? KV_HEADS : HEADS); ++i) sum += of_heads[key * HEADS + i][channel % HEAD_DIM];
        to[channel] = sum;
    }
}

struct RopeBackwardParams {
    const half* projected;  // [rows, QKV_WIDTH]
    half* d_qkv;            // [rows, QKV_WIDTH]: the gradient of the output, overwritten with that of `projected`
    const u32* positions;   // [rows]
    const float* cos_sin;
    const float* norms_or_bias;
    float eps;
    int rows;
    float* d_weight_partials;  // [blocks, the length of norms_or_bias], for sum_rows.cu
};

KERNEL(THREADS) rope_backward(const RopeBackwardParams p) {
    const int head = own_head();
    const HeadVector weights = head_weights(p.norms_or_bias, head);
    HeadVector d_weights = {};
    for (int row = blockIdx.x; row < p.rows; row += gridDim.x) {
        const u64 at = (u64)row * QKV_WIDTH + head_start(head);
        // A value's gradient passes unchanged, and only a bias needs it.
        const bool is_rotated = has_head() && !is_value(head);
        HeadVector gradient = {}, input = {};
        if (is_rotated || QKV_BIAS && has_head()) gradient = HeadVector::read(p.d_qkv + at);
        if (QK_NORM && is_rotated) input = HeadVector::read(p.projected + at);
        if (is_rotated) gradient.rotate(read_cos_sin(p.cos_sin, p.positions[row], head), -1);
        if (QK_NORM) {
            norm_backward(gradient, d_weights, input, weights, p.eps);
        } else {
            UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) d_weights.at[i] += gradient.at[i];
        }
        if (is_rotated) gradient.write(p.d_qkv + at);
    }
    if (QKV_BIAS && has_head()) d_weights.write(p.d_weight_partials + blockIdx.x * QKV_WIDTH + head * HEAD_DIM);
    if constexpr (QK_NORM) write_norm_gradients(p.d_weight_partials + blockIdx.x * 2 * HEAD_DIM, d_weights, head);
}
