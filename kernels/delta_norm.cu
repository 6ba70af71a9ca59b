// DeltaNet's output norm, RMSNorm(o) SiLU(z) for each value head, and its backward pass. A block takes whole rows, and
// a warp every WARPS-th head.
#include "delta_net.cuh"

static_assert(VALUE_HEADS % WARPS == 0);
constexpr int WARP_HEADS = VALUE_HEADS / WARPS;

DEVICE int own_column(int i) { return (i * WARPS + warp_id()) * HEAD_DIM; }

struct DeltaNormParams {
    const half* out;        // [rows, VALUE_WIDTH]
    const half* projected;  // [rows, stride]
    const float* weight;    // [HEAD_DIM]
    half* gated;            // [rows, VALUE_WIDTH]
    int stride;
    float eps;
};

KERNEL(THREADS) delta_norm(const DeltaNormParams p) {
    const u64 row = blockIdx.x;
    const Channels weight = Channels::read(p.weight);
    Channels out[WARP_HEADS], z[WARP_HEADS];
    UNROLL for (int i = 0; i < WARP_HEADS; ++i) {
        out[i] = Channels::read(p.out + row * VALUE_WIDTH + own_column(i));
        z[i] = Channels::read(p.projected + row * p.stride + Z_AT + own_column(i));
    }
    UNROLL for (int i = 0; i < WARP_HEADS; ++i)
        (out[i] * out[i].inverse_rms(p.eps) * weight * z[i].silu()).write(p.gated + row * VALUE_WIDTH + own_column(i));
}

struct DeltaNormBackwardParams {
    const half* out;           // [rows, VALUE_WIDTH]
    half* projected;           // [rows, stride]: z is overwritten with its gradient
    const float* weight;       // [HEAD_DIM]
    half* d_gated;             // [rows, VALUE_WIDTH], overwritten with the gradient by `out`
    float* d_weight_partials;  // [blocks, HEAD_DIM], for sum_rows.cu
    int stride;
    int rows;
    float eps;
};

KERNEL(THREADS) delta_norm_backward(const DeltaNormBackwardParams p) {
    const Channels weight = Channels::read(p.weight);
    Channels d_weight = {};
    for (u64 row = blockIdx.x; row < p.rows; row += gridDim.x) {
        UNROLL for (int i = 0; i < WARP_HEADS; ++i) {
            half* z_at = p.projected + row * p.stride + Z_AT + own_column(i);
            half* gradient_at = p.d_gated + row * VALUE_WIDTH + own_column(i);
            const Channels out = Channels::read(p.out + row * VALUE_WIDTH + own_column(i));
            const Channels z = Channels::read(z_at), d_gated = Channels::read(gradient_at);
            const float inverse_rms = out.inverse_rms(p.eps);
            const Channels normed = out * inverse_rms, d_weighted = d_gated * z.silu(), d_normed = d_weighted * weight;
            d_weight = d_weight + d_weighted * normed;
            (d_gated * normed * weight * z.silu_derivative()).write(z_at);
            ((d_normed + normed * (-d_normed.dot(normed) / HEAD_DIM)) * inverse_rms).write(gradient_at);
        }
    }
    __shared__ __align__(16) float of_warps[WARPS][HEAD_DIM];
    d_weight.write(of_warps[warp_id()]);
    __syncthreads();  // the first warp reads every other's sums
    if (warp_id() > 0) return;
    for (int warp = 1; warp < WARPS; ++warp) d_weight = d_weight + Channels::read(of_warps[warp]);
    d_weight.write(p.d_weight_partials + blockIdx.x * HEAD_DIM);
}
