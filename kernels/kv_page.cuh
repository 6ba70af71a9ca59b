// A layer's KV pages. A page holds, for each KV head, the keys of 16 tokens, their values and, in int8, their scales.
#pragma once
#include "head_vector.cuh"

constexpr int PAGE_TOKENS = 16;
constexpr int TOKEN_BYTES = HEAD_DIM * (INT8 ? 1 : 2);
constexpr int VALUES_AT = PAGE_TOKENS * TOKEN_BYTES;
constexpr int SCALES_AT = 2 * VALUES_AT;
constexpr int PAGE_HEAD_BYTES = SCALES_AT + (INT8 ? 2 * PAGE_TOKENS * 4 : 0);

DEVICE u8* page_head(u8* pages, u32 page, int kv_head) { return pages + ((u64)page * KV_HEADS + kv_head) * PAGE_HEAD_BYTES; }

// Keys lie in strips of 64 bytes, so that each load of a warp is one run of memory.
DEVICE int key_offset(int token, int byte) { return (byte / 64 * PAGE_TOKENS + token) * 64 + byte % 64; }
DEVICE int value_offset(int token, int byte) { return VALUES_AT + token * TOKEN_BYTES + byte; }

// A lane's four tokens (2t, 2t + 1, 2t + 8, 2t + 9) have adjacent scales.
DEVICE int scale_offset(int token, bool value) {
    return SCALES_AT + 4 * (value * PAGE_TOKENS + token % 8 / 2 * 4 + token / 8 * 2 + token % 2);
}

// A few large channels would take all of a key's 8 bits. Two changes that leave each query-key product as it was even
// them out: a scale that balances the q and k norms' weights, then a Walsh-Hadamard rotation.
DEVICE void spread_outliers(HeadVector& vector, int head, const float* vectors) {
    HeadVector spread = vector;
    if (QK_NORM) {
        const HeadVector query = head_weights(vectors, 0), key = head_weights(vectors, HEADS);
        UNROLL for (int i = 0; i < 8; ++i) {
            const float q = fmaxf(fmaxf(fabsf(query.at[i]), fabsf(query.at[i + 8])), 1e-6f);
            const float k = fmaxf(fmaxf(fabsf(key.at[i]), fabsf(key.at[i + 8])), 1e-6f);
            const float scale = fminf(fmaxf((head < HEADS ? k : q) * rsqrtf(q * k), 1.0f / 64), 64.0f);
            spread.at[i] *= scale;
            spread.at[i + 8] *= scale;
        }
    }
    UNROLL for (int distance = 1; distance < 16; distance *= 2) {
        UNROLL for (int i = 0; i < 16; ++i) {
            if (i & distance) continue;
            const float first = spread.at[i], second = spread.at[i + distance];
            spread.at[i] = first + second;
            spread.at[i + distance] = first - second;
        }
    }
    UNROLL for (int distance = 1; distance < HEAD_LANES; distance *= 2) {
        const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
        UNROLL for (int i = 0; i < 16; ++i)
            spread.at[i] = sign * spread.at[i] + __shfl_xor_sync(WHOLE_WARP, spread.at[i], distance);
    }
    if (is_value(head)) return;
    UNROLL for (int i = 0; i < 16; ++i) vector.at[i] = spread.at[i] * rsqrtf(HEAD_DIM);
}

// In int8 a channel is stored as 128 + round(127 x / scale), where the scale is the head's largest magnitude.
DEVICE void store_in_page(u8* page, int token, const HeadVector& vector, bool value, bool valid) {
    float scale = 0;
    if (INT8) {
        UNROLL for (int i = 0; i < 16; ++i) scale = fmaxf(scale, fabsf(vector.at[i]));
        scale = lanes_max<HEAD_LANES>(scale);
    }
    if (!valid) return;
    UNROLL for (int side = 0; side < 2; ++side) {
        const int byte = first_channel(side) * (INT8 ? 1 : 2);
        u8* to = page + (value ? value_offset(token, byte) : key_offset(token, byte));
        if (INT8) {
            const float factor = __fdividef(127.0f, fmaxf(scale, 1e-30f));
            Vector<u32, 2> codes = {};
            UNROLL for (int i = 0; i < 8; ++i)
                codes.at[i / 4] |= (u32)(__float2int_rn(vector.at[8 * side + i] * factor) + 128) << (i % 4 * 8);
            *(Vector<u32, 2>*)to = codes;
        } else {
            store<8>((half*)to, vector.at + 8 * side);
        }
    }
    if (INT8 && threadIdx.x % HEAD_LANES == 0) *(float*)(page + scale_offset(token, value)) = scale;
}
