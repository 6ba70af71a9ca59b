// Brings a block's weights and input into a ring of STAGES stages of shared memory, each SLABS slabs deep. On Hopper
// one more warp drives the copy engine, and loads the first weights while the kernel before still runs. Elsewhere all
// warps copy. Whatever lies past the matrices' edges arrives as zeros.
#pragma once
#include "warpgroup.cuh"
#include "weight_tiles.cuh"

enum Epilogue { ACCUMULATE, RESIDUAL, SWIGLU };

// A team of WARPS warps covers the block's rows. The TEAMS teams take the steps in turn.
constexpr int WARPS = ROWS_PER_BLOCK / 16;
constexpr int MULTIPLIERS = 32 * WARPS * TEAMS;
static_assert(STAGES % TEAMS == 0 && (HOPPER || TEAMS == 1));
constexpr int INPUT_BYTES = SLABS * TOKENS * SLAB_ROW_BYTES;
constexpr int WEIGHT_BYTES = WARPS * SLABS * UNIT_BYTES;
constexpr int STAGE_BYTES = div_ceil(INPUT_BYTES + WEIGHT_BYTES, 1024) * 1024;
// The end of shared memory holds the barriers.
constexpr int BARRIERS_AT = SHARED_BYTES - 256;
static_assert(8 * (2 * STAGES + TEAMS + 1) <= 256);

DEVICE u8* stage_input(int step, int slab) {
    return dynamic_shared() + step % STAGES * STAGE_BYTES + slab * TOKENS * SLAB_ROW_BYTES;
}

DEVICE u8* stage_unit(int step, int warp, int slab) {
    return stage_input(step, SLABS) + (BITS < 16 ? warp * SLABS + slab : slab * WARPS + warp) * UNIT_BYTES;
}

// The block's share of the columns.
struct Share {
    int first_slab, steps;

    DEVICE Share() {
        const int all_steps = div_ceil(COLUMNS / SLAB_WIDTH, SLABS), first = all_steps * blockIdx.x / SHARES;
        first_slab = first * SLABS;
        steps = all_steps * (blockIdx.x + 1) / SHARES - first;
    }
};

#if HOPPER
struct Feed {
    const TensorMap &weights, &input;
    Share share;

    static DEVICE Barrier* filled(int step) { return (Barrier*)(dynamic_shared() + BARRIERS_AT) + step % STAGES; }
    static DEVICE Barrier* emptied(int step) { return filled(step) + STAGES; }

    // A team's first weights have a barrier of their own, so that it can decode them before there is any input.
    static DEVICE Barrier* first_weights(int team) { return filled(0) + 2 * STAGES + team; }
    static DEVICE Barrier* inbox_filled() { return first_weights(TEAMS); }

    DEVICE int slab_of(int step) const { return share.first_slab + step * SLABS; }

    DEVICE void copy_weights(int step) const {
        u8* to = stage_unit(step, 0, 0);
        const int slab = slab_of(step), band = blockIdx.z * WARPS;
        Barrier* landed = step < TEAMS ? first_weights(step) : filled(step);
        landed->arrive_expecting(WEIGHT_BYTES + (step < TEAMS ? 0 : INPUT_BYTES));
        if (BITS < 16) copy_box<3>(to, weights, slab, band, landed);
        else if (EPILOGUE == SWIGLU) copy_box<5>(to, weights, band, slab, landed);
        else copy_box<3>(to, weights, 16 * band, slab, landed);
    }

    DEVICE void copy_input(int step) const {
        if (step < TEAMS) filled(step)->arrive_expecting(INPUT_BYTES);
        copy_box<3>(stage_input(step, 0), input, blockIdx.y * TOKENS, slab_of(step), filled(step));
    }

    DEVICE void start() const {
        if (threadIdx.x == MULTIPLIERS) {
            prefetch_map(weights);
            prefetch_map(input);
            for (int stage = 0; stage < STAGES; ++stage) {
                filled(stage)->start(1);
                emptied(stage)->start(WARPS);
            }
            for (int team = 0; team < TEAMS; ++team) first_weights(team)->start(1);
            inbox_filled()->start(1);
            inbox_filled()->arrive_expecting(4 * TOKENS * ROWS_PER_BLOCK);
        }
        __syncthreads();
        if (SHARES > 1) cluster_arrive();
    }

    // All that one thread does.
    DEVICE void drive() const {
        const int early = min(share.steps, STAGES);
        for (int step = 0; step < early; ++step) copy_weights(step);
        await_previous_kernel();
        for (int step = 0; step < early; ++step) copy_input(step);
        for (int step = STAGES; step < share.steps; ++step) {
            emptied(step)->await(step / STAGES - 1);
            copy_weights(step);
            copy_input(step);
        }
    }

    DEVICE void acquire_first_weights(int step) const { first_weights(step)->await(0); }
    DEVICE void acquire(int step) const { filled(step)->await(step / STAGES); }

    DEVICE void release(int step) const {
        if (threadIdx.x % 32 == 0) emptied(step)->arrive();
    }
};
#else
struct Feed {
    const u8* weights;
    const half* input;
    int rows, tokens;
    Share share;

    DEVICE void copy(int step) const {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, band = min((int)blockIdx.z * WARPS + warp, (rows - 1) / 16);
        const int slab = share.first_slab + step * SLABS, slabs_left = COLUMNS / SLAB_WIDTH - slab;
        if (step >= share.steps) return commit_copies();
        if (BITS < 16) {
            const u8* units = weights + ((u64)band * (COLUMNS / SLAB_WIDTH) + slab) * UNIT_BYTES;
            UNROLL for (int at = 0; at < SLABS * UNIT_BYTES; at += 512)
                if (const int byte = at + 16 * lane; byte < SLABS * UNIT_BYTES)
                    copy_async<16>(stage_unit(step, warp, 0) + byte, units + byte, byte < slabs_left * UNIT_BYTES);
        } else {
            UNROLL for (int i = 0; i < 4 * SLABS; ++i) {
                const int row = lane / 8 + i % 4 * 4, source = min(matrix_row(band, row, rows, EPILOGUE == SWIGLU), rows - 1);
                copy_async<16>(stage_unit(step, warp, i / 4) + chunk_offset<16>(row, lane % 8),
                               (const half*)weights + (u64)source * COLUMNS + (slab + i / 4) * SLAB_WIDTH + lane % 8 * 8,
                               i / 4 < slabs_left);
            }
        }
        copy_tile<TOKENS, SLABS, THREADS>(stage_input(step, 0), input + (u64)blockIdx.y * TOKENS * COLUMNS + slab * SLAB_WIDTH,
                                          COLUMNS, tokens - blockIdx.y * TOKENS, slabs_left);
        commit_copies();
    }

    DEVICE void start() const {
        for (int step = 0; step < STAGES - 1; ++step) copy(step);
    }

    DEVICE void acquire_first_weights(int step) const { await_copies<STAGES - 2>(); }

    DEVICE void acquire(int step) const {
        await_copies<STAGES - 2>();
        copy(step + STAGES - 1);
    }

    DEVICE void release(int step) const {}
};
#endif
