// Memory is idle for much of a small product, so the product asks L2 for KV pages that attention will read next.
#pragma once
#include "matmul_params.cuh"

// For one warp of each block, which takes a run of the lines.
DEVICE void prefetch_pages(const MatmulParams& p) {
    const int blocks = gridDim.x * gridDim.y * gridDim.z;
    const int block = (row_tile() * gridDim.y + token_tile()) * gridDim.x + k_split();
    const int lines = p.prefetch_pages * p.page_lines, run = div_ceil(lines, blocks);
    const int end = min(lines, run * (block + 1));
    _Pragma("unroll 4") for (int line = run * block + threadIdx.x % 32; line < end; line += 32) {
        // A graph reads as many numbers for every batch, so past the batch's tables they may be anything.
        const u32 page = __ldg(p.page_numbers + line / p.page_lines);
        if (page < p.pool_pages) prefetch_line(p.pages + ((u64)page * p.page_lines + line % p.page_lines) * LINE_BYTES);
    }
}
