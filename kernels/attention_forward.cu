// Flash attention over packed rows. A warpgroup takes one tile of one query head; a block's warpgroups share a KV head.
#include "attention_tile.cuh"

constexpr int BLOCK_HEADS = THREADS / 128;
static_assert(GROUP_HEADS % BLOCK_HEADS == 0 && (BLOCK_HEADS + 4) * TILE_BYTES <= SHARED_BYTES);

// log_sums[HEADS, rows] is each softmax's denominator, as a power of two.
KERNEL(THREADS, HOPPER ? 2 : 1) attention_forward(const half* qkv, const Tile* tiles, half* output, float* log_sums, int rows) {
    const Tile tile = tiles[blockIdx.y];
    const int head = blockIdx.x * BLOCK_HEADS + threadIdx.x / 128;
    u8* queries = dynamic_shared() + (4 + threadIdx.x / 128) * TILE_BYTES;
    auto stage = [&](int index) { return dynamic_shared() + index % 2 * 2 * TILE_BYTES; };
    const int spans = tile.linked_spans() + tile.offset / TILE + 1;
    auto copy_span = [&](int index) {
        const Span span = tile.span(index, 0);
        if (index < spans) copy_keys_and_values(stage(index), qkv, head / GROUP_HEADS, span.start, span.rows);
        commit_copies();
    };
    copy_head<128>(queries, qkv + head * HEAD_DIM, QKV_WIDTH, tile.start(), tile.rows());
    copy_span(0);

    const float to_log2 = score_to_log2();
    float sums[HEAD_DIM / 2], top[2] = {MINUS_HUGE, MINUS_HUGE}, weight[2] = {};
    clear(sums);
    for (int index = 0; index < spans; ++index) {
        await_copies<0>();
        float scores[32];
        clear(scores);
        multiply_tiles<HEAD_DIM>(scores, queries, stage(index));
        copy_span(index + 1);
        await_products(scores);
        mask_scores(scores, tile.span(index, 0));

        float shrink[2];
        UNROLL for (int side = 0; side < 2; ++side) {
            float largest = MINUS_HUGE;
            UNROLL for (int i = 2 * side; i < 32; i += 4) largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
            largest = fmaxf(top[side], lanes_max<4>(largest) * to_log2);
            shrink[side] = fast_exp2(top[side] - largest);
            top[side] = largest;
            weight[side] *= shrink[side];
        }
        UNROLL for (int i = 0; i < 32; ++i) {
            scores[i] = fast_exp2(scores[i] * to_log2 - top[i / 2 % 2]);
            weight[i / 2 % 2] += scores[i];
        }
        UNROLL for (int i = 0; i < HEAD_DIM / 2; ++i) sums[i] *= shrink[i / 2 % 2];
        u32 weights[4][4];
        to_operands(weights, scores);
        settle(sums);
        multiply<HEAD_DIM, true>(sums, weights, stage(index) + TILE_BYTES);
        await_products(sums);
    }

    UNROLL for (int side = 0; side < 2; ++side) {
        weight[side] = lanes_sum<4>(weight[side]);
        if (threadIdx.x % 4 == 0 && sum_row(2 * side) < tile.rows())
            log_sums[(u64)head * rows + tile.start() + sum_row(2 * side)] = top[side] + log2f(weight[side]);
    }
    __syncthreads();
    write_head(output + head * HEAD_DIM, Q_WIDTH, tile, queries, sums, 1 / weight[0], 1 / weight[1]);
}
