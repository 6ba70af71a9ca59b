// One attention head of one token, across HEAD_LANES lanes. A lane holds 8 channels and their 8 RoPE partners.
// Heads are numbered as in a row of qkv: queries, keys, values. Whole warps must call whatever sums over a head.
#pragma once
#include "prelude.cuh"

constexpr int HEAD_LANES = HEAD_DIM / 16;
constexpr int QKV_HEADS = HEADS + 2 * KV_HEADS;
constexpr int QKV_WIDTH = QKV_HEADS * HEAD_DIM;

DEVICE int first_channel(int side) { return side * (HEAD_DIM / 2) + threadIdx.x % HEAD_LANES * 8; }

struct HeadVector {
    float at[16];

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
        UNROLL for (int i = 0; i < 16; ++i) sum += at[i] * other.at[i];
        return lanes_sum<HEAD_LANES>(sum) / HEAD_DIM;
    }

    // `turn` holds a position's cosines, then its sines. A direction of -1 undoes the rotation.
    DEVICE void rotate(const HeadVector& turn, float direction) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const float cosine = turn.at[i], sine = direction * turn.at[i + 8], first = at[i];
            at[i] = first * cosine - at[i + 8] * sine;
            at[i + 8] = at[i + 8] * cosine + first * sine;
        }
    }
};

DEVICE bool is_value(int head) { return head >= HEADS + KV_HEADS; }

// `cos_sin` is [positions, 2, HEAD_DIM]: a row for the queries, then one for the keys. Either may be scaled.
DEVICE HeadVector read_cos_sin(const float* cos_sin, int position, int head) {
    return HeadVector::read(cos_sin + (2 * position + (head >= HEADS)) * HEAD_DIM);
}

// A head's norm weight or bias. `vectors` is q_norm and k_norm with QK_NORM, and the qkv bias with QKV_BIAS.
DEVICE HeadVector head_weights(const float* vectors, int head) {
    if (!QK_NORM && !QKV_BIAS) return {};
    return HeadVector::read(vectors + (QKV_BIAS ? head : head >= HEADS) * HEAD_DIM);
}

// From a projection's output to what attention reads: bias, norm and RoPE.
DEVICE void prepare_head(HeadVector& vector, int head, const HeadVector& weights, const HeadVector& turn, float eps) {
    if (QKV_BIAS) {
        UNROLL for (int i = 0; i < 16; ++i) vector.at[i] += weights.at[i];
    }
    const float factor = QK_NORM ? rsqrtf(vector.mean_product(vector) + eps) : 1;
    if (is_value(head)) return;
    if (QK_NORM) {
        UNROLL for (int i = 0; i < 16; ++i) vector.at[i] *= factor * weights.at[i];
    }
    vector.rotate(turn, 1);
}
