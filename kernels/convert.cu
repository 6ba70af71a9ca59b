// Between f32 and the 16-bit types.
#include "prelude.cuh"

KERNEL(THREADS) narrow(const float* from, half* to, u64 elements) {
    const u64 at = 8 * global_thread();
    if (at >= elements) return;
    float values[8];
    load<8>(values, from + at);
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
