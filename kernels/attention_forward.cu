// FlashAttention-2's forward pass over packed rows; attention_tile.cuh has the layout.
//
// A warpgroup keeps one tile of one head's queries, and walks over its keys and values with an online softmax. A
// block's warpgroups take heads that share a KV head, and so one copy of those. Grid: [HEADS / BLOCK_HEADS, tiles].
#include "attention_tile.cuh"

constexpr int BLOCK_HEADS = THREADS / WARPGROUP_THREADS;
static_assert(GROUP_HEADS % BLOCK_HEADS == 0 && SHARED_BYTES == (STAGED_TILES + BLOCK_HEADS) * TILE_BYTES);

struct AttentionForwardParams {
    const half* qkv;             // [rows, QKV_WIDTH]
    const AttentionTile* tiles;  // [tiles] of queries
    half* out;                   // [rows, HEADS, HEAD_DIM]
    float* lse;                  // [HEADS, rows]: the log-sum-exp of each row's scores, to base 2
    int rows;
};

// Two blocks on a Hopper SM leave 128 registers a thread, in which it fits only with __grid_constant__.
KERNEL(THREADS, HOPPER ? 2 : 1) attention_forward(const __grid_constant__ AttentionForwardParams p) {
    const AttentionTile tile = p.tiles[blockIdx.y];
    const int head = blockIdx.x * BLOCK_HEADS + threadIdx.x / WARPGROUP_THREADS;
    u8* queries = kept_tile(threadIdx.x / WARPGROUP_THREADS);
    const int steps = tile.key_spans();
    copy_head<WARPGROUP_THREADS>(queries, p.qkv + head * HEAD_DIM, QKV_WIDTH, tile.start(), tile.rows());
    prefetch_keys_and_values(p.qkv, tile, head, 0);

    const float scale_log2 = LOG2_E * softmax_scale();
    // The statistics are those of a thread's upper and lower row. Four lanes share a row, each with a part of its sum.
    float acc[HEAD_DIM / 2], row_max[2] = {MINUS_HUGE, MINUS_HUGE}, row_sum[2] = {};
    clear(acc);
    for (int step = 0; step < steps; ++step) {
        // Its barrier also ends the last step's reads of the stage that the prefetch below overwrites.
        await_copies<0>();
        const u8 *keys = stage(step), *values = keys + TILE_BYTES;
        float scores[32];
        clear(scores);
        gemm_ss<HEAD_DIM>(scores, queries, keys);
        prefetch_keys_and_values(p.qkv, tile, head, step + 1);
        await_gemms(scores);
        mask_scores(scores, tile.key_span(step));

        float rescale[2];
        UNROLL for (int lower = 0; lower < 2; ++lower) {
            float new_max = MINUS_HUGE;
            UNROLL for (int i = 2 * lower; i < 32; i += 4) new_max = fmaxf(new_max, fmaxf(scores[i], scores[i + 1]));
            new_max = fmaxf(row_max[lower], warp_max<4>(new_max) * scale_log2);
            rescale[lower] = fast_exp2(row_max[lower] - new_max);
            row_max[lower] = new_max;
            row_sum[lower] *= rescale[lower];
        }
        UNROLL for (int i = 0; i < 32; ++i) {
            scores[i] = fast_exp2(scores[i] * scale_log2 - row_max[acc_is_lower(i)]);
            row_sum[acc_is_lower(i)] += scores[i];
        }
        UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) acc[i] *= rescale[acc_is_lower(i)];
        u32 probabilities[4][4];
        to_fragments(probabilities, scores);
        fence_registers(acc);
        gemm_rs<HEAD_DIM, true>(acc, probabilities, values);
        await_gemms(acc);
    }

    UNROLL for (int lower = 0; lower < 2; ++lower) {
        row_sum[lower] = warp_sum<4>(row_sum[lower]);
        if (threadIdx.x % 4 == 0 && acc_row(2 * lower) < tile.rows())
            p.lse[(u64)head * p.rows + tile.start() + acc_row(2 * lower)] = row_max[lower] + log2f(row_sum[lower]);
    }
    __syncthreads();  // the output passes through the queries' tile, which a slower warp's product may still read
    write_head(p.out + head * HEAD_DIM, Q_WIDTH, tile, queries, acc, 1 / row_sum[0], 1 / row_sum[1]);
}
