// One attention head of one token, across HEAD_LANES lanes. RoPE turns the head's first ROTARY_DIM channels. A lane
// holds 8 channels of their first half, and then their partners in the second. Any further runs of ROTARY_DIM channels
// are dealt out in the same way. Whole warps must call whatever sums over a head.
//
//   qkv            [rows, QKV_WIDTH], as in heads.cuh; heads are numbered as there: queries, keys, values
//   cos_sin        [positions, 2, ROTARY_DIM]: for the queries and then the keys, the cosines and then the sines
//   norms_or_bias  with QK_NORM [2, HEAD_DIM], the q and k norms' weights; with QKV_BIAS [QKV_HEADS, HEAD_DIM]
#pragma once
#include "heads.cuh"
#include "norm_weight.cuh"

static_assert(LANE_CHANNELS == 2 * 8 && ROTARY_DIM % LANE_CHANNELS == 0 && HEAD_DIM % ROTARY_DIM == 0);
static_assert(!(GATED && QKV_BIAS), "a gate gets no bias");
constexpr int HEAD_LANES = HEAD_DIM / LANE_CHANNELS, ROTARY_LANES = ROTARY_DIM / LANE_CHANNELS;

DEVICE bool is_rotary_lane() { return threadIdx.x % HEAD_LANES < ROTARY_LANES; }

// Of a lane's 8 in one side, or half, of its run.
DEVICE int first_channel(int side) {
    const u32 run = threadIdx.x % HEAD_LANES / ROTARY_LANES;
    return run * ROTARY_DIM + side * (ROTARY_DIM / 2) + threadIdx.x % ROTARY_LANES * 8;
}

struct HeadVector {
    float at[LANE_CHANNELS];

    template <typename T>
    static DEVICE HeadVector read(const T* head) {
        HeadVector vector;
        UNROLL for (int side = 0; side < 2; ++side) load<8>(vector.at + 8 * side, head + first_channel(side));
        return vector;
    }

    template <typename T>
    DEVICE void write(T* head) const {
        UNROLL for (int side = 0; side < 2; ++side) store<8>(head + first_channel(side), at + 8 * side);
    }

    DEVICE float mean_product(const HeadVector& other) const {
        float sum = 0;
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) sum += at[i] * other.at[i];
        return warp_sum<HEAD_LANES>(sum) / HEAD_DIM;
    }

    // RoPE, in its rotate-half form. A direction of -1 gives the transpose, for the backward pass.
    DEVICE void rotate(const HeadVector& cos_sin, float direction) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const float cosine = cos_sin.at[i], sine = direction * cos_sin.at[i + 8], first = at[i];
            at[i] = first * cosine - at[i + 8] * sine;
            at[i + 8] = at[i + 8] * cosine + first * sine;
        }
    }
};

DEVICE bool is_value(int head) { return head >= HEADS + KV_HEADS; }

// The queries' row may be scaled otherwise than the keys'. Channels that RoPE leaves alone are turned by an angle of 0.
DEVICE HeadVector read_cos_sin(const float* cos_sin, int position, int head) {
    if (!is_rotary_lane()) return {{1, 1, 1, 1, 1, 1, 1, 1}};
    return HeadVector::read(cos_sin + (2 * position + (head >= HEADS)) * ROTARY_DIM);
}

// What a head's norm multiplies by, or its bias.
DEVICE HeadVector head_weights(const float* norms_or_bias, int head) {
    if (!QK_NORM && !QKV_BIAS) return {};
    HeadVector weights = HeadVector::read(norms_or_bias + (QKV_BIAS ? head : head >= HEADS) * HEAD_DIM);
    if (QK_NORM) {
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) weights.at[i] = norm_gain(weights.at[i]);
    }
    return weights;
}

// From a projection's output to what attention reads: bias, norm and RoPE.
DEVICE void prepare_head(HeadVector& vector, int head, const HeadVector& weights, const HeadVector& cos_sin,
                         float eps) {
    if (QKV_BIAS) {
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) vector.at[i] += weights.at[i];
    }
    // Before a value's lanes leave, as they must take part in the sum.
    const float inv_rms = QK_NORM ? rsqrtf(vector.mean_product(vector) + eps) : 1;
    if (is_value(head)) return;
    if (QK_NORM) {
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) vector.at[i] *= inv_rms * weights.at[i];
    }
    vector.rotate(cos_sin, 1);
}
