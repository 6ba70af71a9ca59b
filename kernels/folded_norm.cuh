// RMSNorm, folded into the kernels around it. Whatever writes the residual stream also writes it times the next norm's
// weight, in 16 bits, and the sum of squares of each SQUARES_WIDTH columns. The matrix product that reads it then
// divides its result by the root mean square. The host defines SQUARES_WIDTH and FOLDED_SCALE.
#pragma once
#include "norm_weight.cuh"

struct FoldedStream {
    float* residual;  // [tokens, width]
    half* weighted;   // [tokens, width], times FOLDED_SCALE
    float* squares;   // [tokens, width / SQUARES_WIDTH]
    int width;

    // Neighbouring lanes hold neighbouring columns of one token. The whole warp must call.
    DEVICE void write(int token, int column, const float (&values)[4], const float (&norm)[4], bool valid) const {
        float scaled[4], sum = 0;
        UNROLL for (int i = 0; i < 4; ++i) {
            scaled[i] = values[i] * norm_gain(norm[i]) * FOLDED_SCALE;
            sum += values[i] * values[i];
        }
        sum = warp_sum<SQUARES_WIDTH / 4>(sum);
        if (!valid) return;
        const u64 at = (u64)token * width + column;
        store<4>(residual + at, values);
        store<4>(weighted + at, scaled);
        if (column % SQUARES_WIDTH == 0) squares[at / SQUARES_WIDTH] = sum;
    }
};
