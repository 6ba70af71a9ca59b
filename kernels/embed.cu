// Starts the engine's folded stream (folded_norm.cuh) from an embedding in any weight format. One block a token.
#include "folded_norm.cuh"
#include "weight_tiles.cuh"

struct EmbedParams {
    const u8* weights;        // [vocab, HIDDEN] halves, or units as in weight_tiles.cuh
    const u32* tokens;        // [tokens]
    const float* first_norm;  // [HIDDEN]
    float* residual;          // these three are the stream
    half* weighted;
    float* squares;
};

KERNEL(THREADS) embed(const EmbedParams p) {
    let_next_kernel_start();
    const u32 id = p.tokens[blockIdx.x];
#if UNIT_BITS < 16
    // The warps dequantize the token's whole band, unit by unit, and keep its one row.
    __shared__ __align__(16) half row[HIDDEN];
    for (int unit = threadIdx.x / 32; unit < HIDDEN / 64; unit += THREADS / 32) {
        u32 pairs[4][4];
        dequantize_unit(pairs, p.weights + ((u64)(id / 16) * (HIDDEN / 64) + unit) * UNIT_BYTES);
        UNROLL for (int pair = 0; pair < 16; ++pair)
            if (pair_row(pair) == id % 16) *(u32*)(row + 64 * unit + pair_column(pair)) = pairs[pair / 4][pair % 4];
    }
    __syncthreads();  // other threads read the row than wrote it
#else
    const half* row = (const half*)p.weights + (u64)id * HIDDEN;
#endif
    const FoldedStream stream = {p.residual, p.weighted, p.squares, HIDDEN};
    for (int first = 0; first < HIDDEN; first += 4 * THREADS) {
        const int column = first + 4 * threadIdx.x;
        float values[4] = {}, norm[4] = {};
        if (column < HIDDEN) {
            load<4>(values, row + column);
            UNROLL for (int i = 0; i < 4; ++i) values[i] *= MULTIPLIER;
            load<4>(norm, p.first_norm + column);
        }
        stream.write(blockIdx.x, column, values, norm, column < HIDDEN);
    }
}
