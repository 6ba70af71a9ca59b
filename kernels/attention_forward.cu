// FlashAttention's forward pass over packed rows. Grid: [HEADS / BLOCK_HEADS, tiles].
#include "flash_forward.cuh"

struct AttentionForwardParams {
    const half* qkv;             // [rows, QKV_WIDTH]
    const AttentionTile* tiles;  // [tiles] of queries
    half* out;                   // [rows, HEADS, HEAD_DIM]
    float* lse;                  // [HEADS, rows]: the log-sum-exp of each row's scores, to base 2
    int rows;
};

struct PackedKeys {
    const half* qkv;
    AttentionTile tile;
    int head;

    DEVICE int steps() const { return tile.key_spans(); }
    DEVICE void prefetch(int step) const { prefetch_keys_and_values(qkv, tile, head, step); }
    DEVICE void mask(float (&scores)[32], int step) const { mask_scores(scores, tile.key_span(step)); }
};

// Two blocks on a Hopper SM leave 128 registers a thread, in which it fits only with __grid_constant__.
KERNEL(THREADS, HOPPER ? 2 : 1) attention_forward(const __grid_constant__ AttentionForwardParams p) {
    const AttentionTile tile = p.tiles[blockIdx.y];
    const int head = own_query_head();
    copy_head<WARPGROUP_THREADS>(own_queries(), p.qkv + head_start(head), QKV_WIDTH, tile.start(), tile.rows());
    FlashForward flash;
    flash.attend(PackedKeys{p.qkv, tile, head});
    UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int row = acc_row(2 * lower);
        if (threadIdx.x % 4 == 0 && row < tile.rows())
            p.lse[(u64)head * p.rows + tile.start() + row] = flash.row_max[lower] + log2f(flash.row_sum[lower]);
    }
    flash.write(p.out, p.qkv, tile);
}
