// Starts the engine's folded stream from an embedding in any weight format. One block a token.
#include "folded_norm.cuh"
#include "weight_tiles.cuh"

KERNEL(THREADS) embed(const u8* weights, const u32* tokens, const float* first_norm, float* residual, half* weighted,
                      float* squares) {
    let_next_kernel_start();
    const u32 id = tokens[blockIdx.x];
#if BITS < 16
    __shared__ __align__(16) half row[HIDDEN];
    for (int slab = threadIdx.x / 32; slab < HIDDEN / 64; slab += THREADS / 32) {
        u32 pairs[4][4];
        decode_unit(pairs, weights + ((u64)(id / 16) * (HIDDEN / 64) + slab) * UNIT_BYTES);
        UNROLL for (int pair = 0; pair < 16; ++pair)
            if (pair_row(pair) == id % 16) *(u32*)(row + 64 * slab + pair_column(pair)) = pairs[pair / 4][pair % 4];
    }
    __syncthreads();
#else
    const half* row = (const half*)weights + (u64)id * HIDDEN;
#endif
    for (int first = 0; first < HIDDEN; first += 4 * THREADS) {
        const int column = first + 4 * threadIdx.x;
        float values[4] = {}, norm[4] = {};
        if (column < HIDDEN) {
            load<4>(values, row + column);
            UNROLL for (int i = 0; i < 4; ++i) values[i] *= MULTIPLIER;
            load<4>(norm, first_norm + column);
        }
        FoldedStream{residual, weighted, squares, HIDDEN}.write(blockIdx.x, column, values, norm, column < HIDDEN);
    }
}
