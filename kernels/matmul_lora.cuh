// The product's low-rank term, B times the shrunk input (lora.cuh). It starts the accumulators, so the epilogue
// completes its norm and applies SwiGLU or the residual to the whole sum.
//
// The operands are too small to stage, so each lane loads its mma fragments from memory while the pipeline's first
// input is on its way. Of each 16 ranks a lane takes four neighbours, in both operands alike.
#pragma once
#include "lora.cuh"
#include "matmul_pipeline.cuh"

// Two of a row's entries in B, or zeros for a row of another adapter.
DEVICE u32 load_b_pair(const half* b_row, int rank, bool owned) {
    const u32 low = owned && rank < RANK ? b_row[rank] : 0, high = owned && rank + 1 < RANK ? b_row[rank + 1] : 0;
    return low | high << 16;
}

// For one consumer in one block of each tile. mma.sync and wgmma lay their accumulators out alike.
DEVICE void add_low_rank_term(float (&acc)[TILE_TOKENS / 2], const MatmulParams& p) {
    const int lane = threadIdx.x % 32, band = row_tile() * WARPS + threadIdx.x / 32;
    UNROLL for (int adapter = 0; adapter < MAX_ADAPTERS; ++adapter) {
        // A lane's upper and lower row. In a gated band they have different adapters.
        const half* b_rows[2];
        bool owned[2];
        UNROLL for (int lower = 0; lower < 2; ++lower) {
            const int row = matrix_row(band, lane / 4 + 8 * lower, p.rows, EPILOGUE == SWIGLU);
            owned[lower] = row >= adapter_first_row(p.adapter_ends, adapter) && row < p.adapter_ends[adapter];
            b_rows[lower] = factor_b_row(p.factors, adapter, row, COLUMNS);
        }
        if (!__any_sync(FULL_MASK, owned[0] || owned[1])) continue;
        _Pragma("unroll 1") for (int first_rank = 0; first_rank < PADDED_RANK; first_rank += 16) {
            const int rank = first_rank + lane % 4 * 4;
            u32 a[4];
            UNROLL for (int i = 0; i < 4; ++i) a[i] = load_b_pair(b_rows[i % 2], rank + i / 2 * 2, owned[i % 2]);
            UNROLL for (int run = 0; run < TILE_TOKENS / 8; ++run) {
                const int token = min((int)token_tile() * TILE_TOKENS + 8 * run + lane / 4, p.tokens - 1);
                const auto shrunk = *(const Vector<u32, 2>*)(p.shrunk + shrunk_offset(token, adapter) + rank);
                mma(acc + 4 * run, a, shrunk.at[0], shrunk.at[1]);
            }
        }
    }
}
