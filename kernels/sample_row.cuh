// How one row chooses its tokens.
#pragma once
#include "decode_row.cuh"

struct alignas(16) SampleRow {
    u64 seed;
    int first_draw;  // tokens sampled before this burst
    int produced;    // tokens sampled in it
    float temperature;
    int greedy;
    int top_k;    // 0 keeps all tokens
    float top_p;  // 1 keeps all tokens

    DEVICE float scale_log2() const { return LOG2_E / temperature; }
};

struct alignas(8) SampledToken {
    u32 token;
    float logprob;
};
