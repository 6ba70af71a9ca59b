// Between f32 and the 16-bit types.
#include "prelude.cuh"

// Rounds as `dither` in src/model/weights.rs, which gives the reason. `first` is the place of `from` in the model.
KERNEL(THREADS) narrow(const float* from, half* to, u64 elements, u64 first) {
    const u64 at = 8 * global_thread();
    if (at >= elements) return;
    float values[8];
    load<8>(values, from + at);
    constexpr int DROPPED = FP16 ? 13 : 16;
    UNROLL for (int i = 0; i < 8; ++i) {
        const u32 threshold = (u32)(first + at + i) * 0x9e3779b9 >> (32 - DROPPED);
        values[i] = __uint_as_float(__float_as_uint(values[i]) + threshold >> DROPPED << DROPPED);
    }
    store<8>(to + at, values);
}

// A file's 16-bit type need not be the one that the run computes in.
KERNEL(THREADS) widen(const half* from, float* to, u64 elements, int from_fp16) {
    const u64 at = 8 * global_thread();
    if (at >= elements) return;
    float values[8];
    if (from_fp16) load<8, true>(values, from + at);
    else load<8, false>(values, from + at);
    store<8>(to + at, values);
}
