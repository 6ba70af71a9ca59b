// The engine's matrix product, input[tokens, columns] x weights[rows, columns]', for every weight format and epilogue.
//
// Weights are the tensor cores' left operand, so they are dequantized in registers and a small batch wastes nothing.
// A block takes ROWS_PER_BLOCK rows, TOKENS tokens and one of SHARES shares of the columns.
#include "matmul_epilogue.cuh"

DEVICE void load_weights(u32 (&a)[4][4], const u8* unit) {
#if BITS < 16
    decode_unit(a, unit);
#else
    UNROLL for (int step = 0; step < 4; ++step) load_fragment<16>(a[step], unit, 0, step);
#endif
}

// ACCUMULATE: wide[tokens, rows rounded up to 64] = the product, with its input's norm completed.
// SWIGLU: narrow[tokens, rows / 2] = silu(gate) * up, likewise.
// RESIDUAL: adds the product to the folded stream (wide, narrow, squares), for the norm that comes next.
KERNEL(THREADS, 1) matmul(
#if HOPPER
    const __grid_constant__ TensorMap weight_map, const __grid_constant__ TensorMap input_map,
#endif
    const u8* weights, const half* input, float* wide, half* narrow, float* squares, const float* next_norm, int rows,
    int tokens, float eps, float* spill, u32* arrivals) {
#if HOPPER
    const Feed feed = {weight_map, input_map, Share()};
#else
    const Feed feed = {weights, input, rows, tokens, Share()};
#endif
    feed.start();
    Outputs outputs = {wide, narrow, squares, rows, tokens, spill};
#if HOPPER
    if (threadIdx.x >= MULTIPLIERS) {
        if (threadIdx.x == MULTIPLIERS) feed.drive();
        if (threadIdx.x < MULTIPLIERS + 32) return;
        await_previous_kernel();
        outputs.find_factors<32>(eps);
        return outputs.meet();
    }
#endif
    if (EPILOGUE == RESIDUAL && outputs.column() < rows) load<4>(outputs.norm, next_norm + outputs.column());

    const int warp = threadIdx.x / 32 % WARPS;
    int step = threadIdx.x / 32 / WARPS;
    float sums[TOKENS / 2];
    u32 a[SLABS][4][4];
    clear(sums);
    feed.acquire_first_weights(step);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) load_weights(a[slab], stage_unit(step, warp, slab));
    settle(a);

    await_previous_kernel();
    let_next_kernel_start();
    if (EPILOGUE == RESIDUAL && EARLY_RESIDUAL) outputs.load_residual();
    if (EPILOGUE != RESIDUAL && !HOPPER) outputs.find_factors<THREADS>(eps);
    auto multiply_step = [&](bool decoded) {
        feed.acquire(step);
        UNROLL for (int slab = 0; slab < SLABS; ++slab) {
            if (!decoded) load_weights(a[slab], stage_unit(step, warp, slab));
            multiply<TOKENS, false>(sums, a[slab], stage_input(step, slab));
        }
        await_products(sums);
        feed.release(step);
        step += TEAMS;
    };
    multiply_step(true);
    _Pragma("unroll 1") while (step < feed.share.steps) multiply_step(false);
    if (outputs.exchange(sums, arrivals)) outputs.finish();
}
