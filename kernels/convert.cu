// Between f32 and the 16-bit types. A thread takes PER_THREAD elements.
#include "prelude.cuh"

// As `dither` in src/model/weights.rs, which gives the reason.
DEVICE float dither(float value, u64 place) {
    constexpr int DROPPED_BITS = FP16 ? 13 : 16;
    const u32 threshold = (u32)place * 0x9e3779b9 >> (32 - DROPPED_BITS);
    const float rounded = __uint_as_float(__float_as_uint(value) + threshold >> DROPPED_BITS << DROPPED_BITS);
    // The card's NaN has every mantissa bit set, so the carry would run into the sign and leave -0.
    return isnan(value) ? value : rounded;
}

struct ToHalfParams {
    const float* input;  // [elements]
    half* output;        // [elements]
    u64 elements;
    u64 first_place;  // of `input` in the model
};

KERNEL(THREADS) to_half(const ToHalfParams p) {
    const u64 at = PER_THREAD * global_thread();
    if (at >= p.elements) return;
    float values[PER_THREAD];
    load<PER_THREAD>(values, p.input + at);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) values[i] = dither(values[i], p.first_place + at + i);
    store<PER_THREAD>(p.output + at, values);
}

struct ToNearestHalfParams {
    const float* input;  // [elements]
    half* output;        // [elements]
    u64 elements;
};

KERNEL(THREADS) to_nearest_half(const ToNearestHalfParams p) {
    const u64 at = PER_THREAD * global_thread();
    if (at >= p.elements) return;
    float values[PER_THREAD];
    load<PER_THREAD>(values, p.input + at);
    store<PER_THREAD>(p.output + at, values);
}

struct ToF32Params {
    const half* input;  // [elements]
    float* output;      // [elements]
    u64 elements;
    bool input_is_fp16;  // a file's 16-bit type need not be the one that the run computes in
};

KERNEL(THREADS) to_f32(const ToF32Params p) {
    const u64 at = PER_THREAD * global_thread();
    if (at >= p.elements) return;
    float values[PER_THREAD];
    if (p.input_is_fp16) load<PER_THREAD, true>(values, p.input + at);
    else load<PER_THREAD, false>(values, p.input + at);
    store<PER_THREAD>(p.output + at, values);
}
