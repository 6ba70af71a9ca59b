// A layer's paged KV cache, as in vLLM, but with each page laid out for decode attention's loads.
//
//   pages         [pages, KV_HEADS, PAGE_HEAD_BYTES]
//   a page head   keys    [TOKEN_BYTES / 64, PAGE_TOKENS, 64] bytes
//                 values  [PAGE_TOKENS, TOKEN_BYTES] bytes
//                 scales  [2, PAGE_TOKENS] f32, of the keys and then the values, in int8 only
#pragma once
#include "head_vector.cuh"

static_assert(PAGE_TOKENS == 16, "a page is the K side of one mma");
constexpr int TOKEN_BYTES = HEAD_DIM * (INT8 ? 1 : 2);
constexpr int VALUES_AT = PAGE_TOKENS * TOKEN_BYTES;
constexpr int SCALES_AT = 2 * VALUES_AT;
static_assert(PAGE_HEAD_BYTES == SCALES_AT + (INT8 ? 2 * PAGE_TOKENS * sizeof(float) : 0));
// In int8 a channel is stored as CODE_BIAS + round(LARGEST_CODE x / scale). The scale is the head's largest magnitude.
constexpr int LARGEST_CODE = 127, CODE_BIAS = 128;

// 64-bit: one layer's pages may pass 4 GiB.
DEVICE u8* page_head(u8* pages, u32 page, int kv_head) {
    return pages + ((u64)page * KV_HEADS + kv_head) * PAGE_HEAD_BYTES;
}

// Keys lie in strips of 64 bytes, so that each load of a warp is one run of memory.
DEVICE int key_offset(int token, int byte) { return (byte / 64 * PAGE_TOKENS + token) * 64 + byte % 64; }
DEVICE int value_offset(int token, int byte) { return VALUES_AT + token * TOKEN_BYTES + byte; }

// A lane's four tokens (2t, 2t + 1, 2t + 8, 2t + 9) have adjacent scales.
DEVICE int scale_offset(int token, bool value) {
    return SCALES_AT + 4 * (value * PAGE_TOKENS + token % 8 / 2 * 4 + token / 8 * 2 + token % 2);
}

// What makes the q and k norms' weights equal, for a channel in which they have these magnitudes.
DEVICE float balancing_scale(int head, float query, float key) {
    const float q = fmaxf(query, 1e-6f), k = fmaxf(key, 1e-6f);
    return fminf(fmaxf((head < HEADS ? k : q) * rsqrtf(q * k), 1.0f / 64), 64.0f);
}

// Moves each channel's magnitude between queries and keys, as SmoothQuant does. A pair that RoPE mixes has one scale.
DEVICE void balance_norm_weights(HeadVector& vector, int head, const float* norms) {
    const HeadVector query = head_weights(norms, 0), key = head_weights(norms, HEADS);
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
        auto magnitude = [i](const HeadVector& weights) {
            const float of_pair = fmaxf(fabsf(weights.at[i % 8]), fabsf(weights.at[i % 8 + 8]));
            return is_rotary_lane() ? of_pair : fabsf(weights.at[i]);
        };
        vector.at[i] *= balancing_scale(head, magnitude(query), magnitude(key));
    }
}

// The Walsh-Hadamard transform, not yet normalised: butterflies within a lane, and then across the head's lanes.
DEVICE void hadamard(HeadVector& vector) {
    UNROLL for (int distance = 1; distance < LANE_CHANNELS; distance *= 2) {
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
            if (i & distance) continue;
            const float first = vector.at[i], second = vector.at[i + distance];
            vector.at[i] = first + second;
            vector.at[i + distance] = first - second;
        }
    }
    UNROLL for (int distance = 1; distance < HEAD_LANES; distance *= 2) {
        const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i)
            vector.at[i] = sign * vector.at[i] + __shfl_xor_sync(FULL_MASK, vector.at[i], distance);
    }
}

// A few large channels would take all of a key's 8 bits. Two changes to queries and keys even them out, and leave each
// of their products as it was. The lanes of a value take part in the shuffles, and keep what they had.
DEVICE void spread_outliers(HeadVector& vector, int head, const float* norms_or_bias) {
    HeadVector spread = vector;
    if (QK_NORM) balance_norm_weights(spread, head, norms_or_bias);
    hadamard(spread);
    if (is_value(head)) return;
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) vector.at[i] = spread.at[i] * rsqrtf(HEAD_DIM);
}

// The whole warp must call.
DEVICE void store_in_page(u8* page, int token, const HeadVector& vector, bool value, bool valid) {
    // A code cannot hold NaN, so the scale does.
    float scale = 0;
    if (INT8) {
        UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) scale = max_or_nan(scale, fabsf(vector.at[i]));
        UNROLL for (int distance = HEAD_LANES / 2; distance; distance /= 2)
            scale = max_or_nan(scale, __shfl_xor_sync(FULL_MASK, scale, distance));
    }
    if (!valid) return;
    UNROLL for (int side = 0; side < 2; ++side) {
        const int byte = first_channel(side) * (INT8 ? 1 : 2);
        u8* to = page + (value ? value_offset(token, byte) : key_offset(token, byte));
        if (INT8) {
            const float factor = __fdividef(LARGEST_CODE, fmaxf(scale, 1e-30f));
            Vector<u32, 2> codes = {};
            UNROLL for (int i = 0; i < 8; ++i)
                codes.at[i / 4] |= (u32)(__float2int_rn(vector.at[8 * side + i] * factor) + CODE_BIAS) << (i % 4 * 8);
            *(Vector<u32, 2>*)to = codes;
        } else {
            store<8>((half*)to, vector.at + 8 * side);
        }
    }
    if (INT8 && threadIdx.x % HEAD_LANES == 0) *(float*)(page + scale_offset(token, value)) = scale;
}
