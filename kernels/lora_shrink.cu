// shrunk = scale input A', for each adapter of one matrix (lora.cuh).
//
// The grid is [tokens / 8, PADDED_RANK / 16, adapters]: a block makes one mma tile, of 16 ranks by 8 tokens. Its warps
// split the columns, and their sums meet in shared memory in a fixed order. A sum's terms may come in any order that
// both operands share, so each lane loads its fragments straight from memory, as runs of 8 columns.
#include "lora.cuh"

struct LoraShrinkParams {
    const half* input;  // [tokens, columns]
    const half* factors;
    half* shrunk;
    u32 adapter_ends[MAX_ADAPTERS];
    int columns;
    int tokens;
    float scale;
};

constexpr int WARPS = THREADS / 32, TILE_VALUES = 16 * 8;
using Run = Vector<u32, 4>;

KERNEL(THREADS) lora_shrink(const LoraShrinkParams p) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, adapter = blockIdx.z;
    const int first_token = 8 * blockIdx.x, first_rank = 16 * blockIdx.y;
    // Ranks and tokens past the end repeat the last. B is zero at those ranks.
    const half* a = factor_a(p.factors, adapter, adapter_first_row(p.adapter_ends, adapter), p.columns);
    const half* upper_row = a + min(first_rank + lane / 4, RANK - 1) * p.columns;
    const half* lower_row = a + min(first_rank + lane / 4 + 8, RANK - 1) * p.columns;
    const half* input_row = p.input + (u64)min(first_token + lane / 4, p.tokens - 1) * p.columns;

    await_previous_kernel();
    let_next_kernel_start();
    float acc[4] = {};
    _Pragma("unroll 4") for (int first = 32 * warp; first < p.columns; first += 32 * WARPS) {
        const int column = first + lane % 4 * 8;
        const Run upper = *(const Run*)(upper_row + column), lower = *(const Run*)(lower_row + column);
        const Run input = *(const Run*)(input_row + column);
        UNROLL for (int i = 0; i < 4; i += 2)
            mma(acc, {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]}, input.at[i], input.at[i + 1]);
    }

    __shared__ __align__(16) float partials[WARPS][TILE_VALUES];
    store<4>(&partials[warp][4 * lane], acc);
    __syncthreads();
    if (threadIdx.x >= TILE_VALUES) return;
    float sum = 0;
    UNROLL for (int other = 0; other < WARPS; ++other) sum += partials[other][threadIdx.x];
    // A lane's four accumulators are two tokens of its upper rank, then the same two of its lower one.
    const int owner = threadIdx.x / 4, i = threadIdx.x % 4;
    const int rank = first_rank + owner / 4 + i / 2 * 8, token = first_token + owner % 4 * 2 + i % 2;
    if (token < p.tokens) p.shrunk[shrunk_offset(token, adapter) + rank] = (half)pack(sum * p.scale, 0.0f);
}
