// The matrix product's pipeline: a ring of STAGES stages in shared memory. One step of the loop over K takes one stage.
//
//   stage  input [SLABS, TILE_TOKENS] slab rows, then the weights of the same columns: WARPS by SLABS units
//
// On Hopper a producer warp fills the stages by TMA, and each stage has a full and an empty mbarrier, as in CUTLASS.
// It loads the first weights while the previous kernel still runs. Elsewhere all warps copy, with cp.async. Whatever
// lies past the matrices' edges arrives as zeros.
#pragma once
#include "matmul_params.cuh"
#include "warpgroup.cuh"
#include "weight_tiles.cuh"

// A consumer is whole warpgroups that cover the block's rows, one band a warp. The CONSUMERS take the steps in turn.
constexpr int WARPS = TILE_ROWS / 16;
constexpr int CONSUMER_THREADS = 32 * WARPS * CONSUMERS;
static_assert(32 * WARPS % WARPGROUP_THREADS == 0 && STAGES % CONSUMERS == 0 && (HOPPER || CONSUMERS == 1));
constexpr int INPUT_BYTES = SLABS * TILE_TOKENS * SLAB_ROW_BYTES;
constexpr int WEIGHT_BYTES = WARPS * SLABS * UNIT_BYTES;
static_assert(INPUT_BYTES + WEIGHT_BYTES <= STAGE_BYTES && STAGE_BYTES % 1024 == 0, "the swizzle repeats each KiB");

DEVICE int consumer() { return CONSUMERS > 1 ? threadIdx.x / 32 / WARPS : 0; }

DEVICE u8* stage_input(int step, int slab) {
    return dynamic_shared() + step % STAGES * STAGE_BYTES + slab * TILE_TOKENS * SLAB_ROW_BYTES;
}

// In the order that one TMA box gives: quantized units lie band by band, and 16-bit rows slab by slab.
DEVICE u8* stage_unit(int step, int warp, int slab) {
    return stage_input(step, SLABS) + (UNIT_BITS < 16 ? warp * SLABS + slab : slab * WARPS + warp) * UNIT_BYTES;
}

// The columns that this block multiplies: one of SPLIT_K runs of whole steps.
struct KRange {
    int first_slab, steps;

    DEVICE KRange() {
        const int all_steps = div_ceil(COLUMNS / SLAB_WIDTH, SLABS), first = all_steps * k_split() / SPLIT_K;
        first_slab = first * SLABS;
        steps = all_steps * (k_split() + 1) / SPLIT_K - first;
    }

    DEVICE int slab_of(int step) const { return first_slab + step * SLABS; }
};

#if HOPPER
static_assert(BARRIERS_AT + sizeof(MBarrier) * (2 * STAGES + CONSUMERS + 1) <= SHARED_BYTES);

struct Pipeline {
    const MatmulParams& p;
    KRange range;

    static DEVICE MBarrier* full(int step) { return (MBarrier*)(dynamic_shared() + BARRIERS_AT) + step % STAGES; }
    static DEVICE MBarrier* empty(int step) { return full(step) + STAGES; }
    // A consumer's first weights have a barrier of their own, so that it can dequantize them before there is any input.
    static DEVICE MBarrier* first_weights_full(int consumer) { return full(0) + 2 * STAGES + consumer; }
    // Counts the partial sums that the cluster sends to this block; see matmul_epilogue.cuh.
    static DEVICE MBarrier* dsmem_full() { return first_weights_full(CONSUMERS); }

    DEVICE void copy_weights(int step) const {
        u8* to = stage_unit(step, 0, 0);
        const int slab = range.slab_of(step), band = row_tile() * WARPS;
        MBarrier* landed = step < CONSUMERS ? first_weights_full(step) : full(step);
        landed->arrive_expecting(WEIGHT_BYTES + (step < CONSUMERS ? 0 : INPUT_BYTES));
        if (UNIT_BITS < 16) tma_load<3>(to, p.weight_map, slab, band, landed, EVICT_FIRST);
        else if (EPILOGUE == SWIGLU) tma_load<5>(to, p.weight_map, band, slab, landed, EVICT_FIRST);
        else tma_load<3>(to, p.weight_map, 16 * band, slab, landed, EVICT_FIRST);
    }

    DEVICE void copy_input(int step) const {
        if (step < CONSUMERS) full(step)->arrive_expecting(INPUT_BYTES);
        tma_load<3>(stage_input(step, 0), p.input_map, token_tile() * TILE_TOKENS, range.slab_of(step), full(step),
                    EVICT_NORMAL);
    }

    DEVICE void start() const {
        if (threadIdx.x == CONSUMER_THREADS) {
            prefetch_tensor_map(p.weight_map);
            prefetch_tensor_map(p.input_map);
            for (int stage = 0; stage < STAGES; ++stage) {
                full(stage)->init(1);
                empty(stage)->init(WARPS);
            }
            for (int consumer = 0; consumer < CONSUMERS; ++consumer) first_weights_full(consumer)->init(1);
            dsmem_full()->init(1);
            dsmem_full()->arrive_expecting(sizeof(float) * TILE_TOKENS * TILE_ROWS);
        }
        __syncthreads();  // no warp may wait on a barrier that is not yet initialised
        // Nor may another block send to one. The epilogue has the matching wait.
        if (SPLIT_K > 1) cluster_arrive();
    }

    // The producer's whole work, for one thread. Only the input depends on the previous kernel.
    DEVICE void produce() const {
        const int first_round = min(range.steps, STAGES);
        for (int step = 0; step < first_round; ++step) copy_weights(step);
        await_previous_kernel();
        for (int step = 0; step < first_round; ++step) copy_input(step);
        for (int step = STAGES; step < range.steps; ++step) {
            empty(step)->await(step / STAGES - 1);
            copy_weights(step);
            copy_input(step);
        }
    }

    DEVICE void acquire_first_weights(int step) const { first_weights_full(step)->await(0); }
    DEVICE void acquire(int step) const { full(step)->await(step / STAGES); }

    DEVICE void release(int step) const {
        if (threadIdx.x % 32 == 0) empty(step)->arrive();
    }
};
#else
struct Pipeline {
    const MatmulParams& p;
    KRange range;

    // Each warp copies its own band. Bands and rows past the matrix's end repeat its last.
    DEVICE void copy_weights(int step, int slab, int slabs_left) const {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        const int band = min((int)row_tile() * WARPS + warp, (p.rows - 1) / 16);
        if (UNIT_BITS < 16) {
            const u8* units = p.weights + ((u64)band * (COLUMNS / SLAB_WIDTH) + slab) * UNIT_BYTES;
            UNROLL for (int at = 0; at < SLABS * UNIT_BYTES; at += 32 * 16)
                if (const int byte = at + 16 * lane; byte < SLABS * UNIT_BYTES)
                    copy_async<16>(stage_unit(step, warp, 0) + byte, units + byte, byte < slabs_left * UNIT_BYTES);
        } else {
            // A warp moves 4 slab rows at a time, so a unit takes 4 copies.
            UNROLL for (int i = 0; i < 4 * SLABS; ++i) {
                const int unit = i / 4, row = lane / 8 + i % 4 * 4, chunk = lane % 8;
                const int source = min(matrix_row(band, row, p.rows, EPILOGUE == SWIGLU), p.rows - 1);
                copy_async<16>(stage_unit(step, warp, unit) + chunk_offset<16>(row, chunk),
                               (const half*)p.weights + (u64)source * COLUMNS + (slab + unit) * SLAB_WIDTH + chunk * 8,
                               unit < slabs_left);
            }
        }
    }

    // Past the last step the group is empty, so that `await_copies` can always count the same number of them.
    DEVICE void copy(int step) const {
        const int slab = range.slab_of(step), slabs_left = COLUMNS / SLAB_WIDTH - slab;
        if (step >= range.steps) return commit_copies();
        copy_weights(step, slab, slabs_left);
        const half* input = p.input + (u64)token_tile() * TILE_TOKENS * COLUMNS + slab * SLAB_WIDTH;
        const int tokens_left = p.tokens - token_tile() * TILE_TOKENS;
        copy_tile<TILE_TOKENS, SLABS, THREADS>(stage_input(step, 0), input, COLUMNS, tokens_left, slabs_left);
        commit_copies();
    }

    DEVICE void start() const {
        for (int step = 0; step < STAGES - 1; ++step) copy(step);
    }

    DEVICE void acquire_first_weights(int step) const { await_copies<STAGES - 2>(); }

    DEVICE void acquire(int step) const {
        // Its barrier also ends the last step's reads of the stage that the next copy overwrites.
        await_copies<STAGES - 2>();
        copy(step + STAGES - 1);
    }

    DEVICE void release(int step) const {}
};
#endif
