// The engine has no RMSNorm kernel. Whatever writes the residual stream also writes it times the next norm's weight, in
// 16 bits, and the sum of squares of each 64 columns. The matrix product that reads it then divides by the root.
#pragma once
#include "prelude.cuh"

// Keeps a stream that is not yet normalised within fp16's range.
constexpr float FOLDED_SCALE = 1.0f / 16;

struct FoldedStream {
    float* residual;  // [tokens, width]
    half* weighted;   // [tokens, width]
    float* squares;   // [tokens, width / 64]
    int width;

    // Each 16 lanes write 64 columns of one token. The whole warp must call.
    DEVICE void write(int token, int column, const float (&values)[4], const float (&norm)[4], bool valid) const {
        float scaled[4], sum = 0;
        UNROLL for (int i = 0; i < 4; ++i) {
            scaled[i] = values[i] * norm[i] * FOLDED_SCALE;
            sum += values[i] * values[i];
        }
        sum = lanes_sum<16>(sum);
        if (!valid) return;
        const u64 at = (u64)token * width + column;
        store<4>(residual + at, values);
        store<4>(weighted + at, scaled);
        if (column % 64 == 0) squares[at / 64] = sum;
    }
};
