// The engine's matrix product, input[tokens, COLUMNS] x weights[rows, COLUMNS]', for every weight format and epilogue.
//
// Weights are the tensor cores' A operand, so they are dequantized in registers, and a small batch, as the narrow N
// side, wastes little. A block takes TILE_ROWS rows, TILE_TOKENS tokens and one of SPLIT_K runs of the columns. On
// Hopper its warps are specialised: the consumers multiply, one warp produces, and one completes the norm. For the
// widest tile those two stand in a warpgroup of their own, which lends most of its registers to the consumers' two.
//
// `Tiling` on the host chooses the sizes, and lays out shared memory:
//
//   0            the pipeline's stages (matmul_pipeline.cuh), and later the partial tiles (matmul_epilogue.cuh)
//   DSMEM_AT     with split-K, the partial sums from the cluster
//   INV_RMS_AT   [TILE_TOKENS] f32
//   BARRIERS_AT  the mbarriers
#include "matmul_epilogue.cuh"
#include "matmul_lora.cuh"
#include "matmul_prefetch.cuh"

// Three warpgroups start with 168 registers a thread.
constexpr int LENDER_REGISTERS = 72, BORROWER_REGISTERS = 216;
static_assert(LENDER_REGISTERS + 2 * BORROWER_REGISTERS == 3 * 168);

DEVICE void load_weights(u32 (&a)[4][4], const u8* unit) {
#if UNIT_BITS < 16
    dequantize_unit(a, unit);
#else
    UNROLL for (int k_step = 0; k_step < 4; ++k_step) load_fragment<16>(a[k_step], unit, 0, k_step);
#endif
}

// TMA reads its tensor maps where they lie, which __grid_constant__ allows.
KERNEL(THREADS, 1) matmul(const __grid_constant__ MatmulParams p) {
    const Pipeline pipeline = {p, KRange()};
    pipeline.start();
    TileWriter writer = {p};
#if HOPPER
    if (threadIdx.x >= CONSUMER_THREADS) {
        if constexpr (LENDS_REGISTERS) {
            lower_registers<LENDER_REGISTERS>();
            if (threadIdx.x >= BUSY_THREADS) return;
        }
        if (threadIdx.x == CONSUMER_THREADS) pipeline.produce();
        __syncwarp();  // the product's own loads go first
        if (threadIdx.x < CONSUMER_THREADS + 32) return prefetch_pages(p);
        await_previous_kernel();
        writer.find_inv_rms<32>();
        return await_mainloop();
    }
    if constexpr (LENDS_REGISTERS) raise_registers<BORROWER_REGISTERS>();
#else
    // It waits for loads of its own, while the first stages are on their way.
    if (EPILOGUE != RESIDUAL) writer.find_inv_rms<THREADS>();
#endif
    if (EPILOGUE == RESIDUAL) writer.load_next_norm();

    // The first weights are in registers before the previous kernel ends.
    const int warp = threadIdx.x / 32 % WARPS;
    int step = consumer();
    float acc[TILE_TOKENS / 2];
    u32 a[SLABS][4][4];
    clear(acc);
    pipeline.acquire_first_weights(step);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) load_weights(a[slab], stage_unit(step, warp, slab));
    fence_registers(a);

    await_previous_kernel();
    let_next_kernel_start();
    if (EPILOGUE == RESIDUAL && EARLY_RESIDUAL) writer.load_residual();
    if constexpr (RANK > 0) {
        if (k_split() == 0 && threadIdx.x < 32 * WARPS) add_low_rank_term(acc, p);
        fence_registers(acc);
    }
    auto consume_step = [&](bool has_weights) {
        pipeline.acquire(step);
        UNROLL for (int slab = 0; slab < SLABS; ++slab) {
            if (!has_weights) load_weights(a[slab], stage_unit(step, warp, slab));
            gemm_rs<TILE_TOKENS, false>(acc, a[slab], stage_input(step, slab));
        }
        await_gemms(acc);
        pipeline.release(step);
        step += CONSUMERS;
    };
    consume_step(true);
    _Pragma("unroll 1") while (step < pipeline.range.steps) consume_step(false);
    if (writer.gather_partials(acc)) writer.write_outputs();
}
