// Flash attention's backward pass, as two kernels so that no gradient is summed with atomics: one for the queries, then
// one for the keys and values. Each computes the softmax again from `log_sums`.
#include "attention_tile.cuh"

constexpr int STATISTICS_BYTES = 2 * TILE * 4;
static_assert(THREADS == 128 && 6 * TILE_BYTES + 2 * STATISTICS_BYTES <= SHARED_BYTES);

// Also writes baselines[HEADS, rows], each row's output times its gradient.
KERNEL(THREADS) attention_backward_queries(const half* qkv, const Tile* tiles, const half* output, const half* output_gradient,
                                           const float* log_sums, float* baselines, half* qkv_gradient, int rows) {
    const Tile tile = tiles[blockIdx.y];
    const int head = blockIdx.x;
    u8* queries = dynamic_shared() + 4 * TILE_BYTES;
    u8* slopes = queries + TILE_BYTES;
    auto stage = [&](int index) { return dynamic_shared() + index % 2 * 2 * TILE_BYTES; };
    const int spans = tile.linked_spans() + tile.offset / TILE + 1;
    auto copy_span = [&](int index) {
        const Span span = tile.span(index, 0);
        if (index < spans) copy_keys_and_values(stage(index), qkv, head / GROUP_HEADS, span.start, span.rows);
        commit_copies();
    };
    copy_head<THREADS>(queries, qkv + head * HEAD_DIM, QKV_WIDTH, tile.start(), tile.rows());
    copy_head<THREADS>(slopes, output_gradient + head * HEAD_DIM, Q_WIDTH, tile.start(), tile.rows());
    copy_span(0);

    float log_sum[2], baseline[2] = {};
    UNROLL for (int side = 0; side < 2; ++side) {
        const u64 row = tile.start() + min(sum_row(2 * side), tile.rows() - 1);
        log_sum[side] = log_sums[(u64)head * rows + row];
        UNROLL for (int first = 0; first < HEAD_DIM; first += 32) {
            const u64 at = row * Q_WIDTH + head * HEAD_DIM + first + threadIdx.x % 4 * 8;
            float value[8], slope[8];
            load<8>(value, output + at);
            load<8>(slope, output_gradient + at);
            UNROLL for (int i = 0; i < 8; ++i) baseline[side] += value[i] * slope[i];
        }
    }
    UNROLL for (int side = 0; side < 2; ++side) {
        baseline[side] = lanes_sum<4>(baseline[side]);
        if (threadIdx.x % 4 == 0 && sum_row(2 * side) < tile.rows())
            baselines[(u64)head * rows + tile.start() + sum_row(2 * side)] = baseline[side];
    }

    const float to_log2 = score_to_log2();
    float sums[HEAD_DIM / 2];
    clear(sums);
    for (int index = 0; index < spans; ++index) {
        await_copies<0>();
        float scores[32], weight_slopes[32];
        clear(scores);
        clear(weight_slopes);
        multiply_tiles<HEAD_DIM>(scores, queries, stage(index));
        multiply_tiles<HEAD_DIM>(weight_slopes, slopes, stage(index) + TILE_BYTES);
        copy_span(index + 1);
        await_products(scores, weight_slopes);
        mask_scores(scores, tile.span(index, 0));
        UNROLL for (int i = 0; i < 32; ++i)
            scores[i] = fast_exp2(scores[i] * to_log2 - log_sum[i / 2 % 2]) * (weight_slopes[i] - baseline[i / 2 % 2]);
        u32 score_slopes[4][4];
        to_operands(score_slopes, scores);
        multiply<HEAD_DIM, true>(sums, score_slopes, stage(index));
        await_products(sums);
    }
    __syncthreads();
    write_head(qkv_gradient + head * HEAD_DIM, QKV_WIDTH, tile, queries, sums, rsqrtf(HEAD_DIM), rsqrtf(HEAD_DIM));
}

// Here a product's rows are keys and its columns queries. Queries past a span's end are zeros, and so add nothing.
KERNEL(THREADS) attention_backward_keys(const half* qkv, const Tile* tiles, const half* output_gradient,
                                        const float* log_sums, const float* baselines, half* qkv_gradient, int rows) {
    const Tile tile = tiles[blockIdx.y];
    const int kv_head = blockIdx.x;
    u8* keys = dynamic_shared() + 4 * TILE_BYTES;
    u8* values = keys + TILE_BYTES;
    auto stage = [&](int index) { return dynamic_shared() + index % 2 * 2 * TILE_BYTES; };
    auto statistics = [&](int index) { return (float*)(values + TILE_BYTES + index % 2 * STATISTICS_BYTES); };
    const int visits = GROUP_HEADS * (tile.linked_spans() + div_ceil(tile.segment_rows - tile.offset, TILE));
    auto copy_visit = [&](int index) {
        if (index < visits) {
            const Span span = tile.span(index / GROUP_HEADS, tile.offset);
            const int head = kv_head * GROUP_HEADS + index % GROUP_HEADS, row = threadIdx.x % TILE;
            copy_head<THREADS>(stage(index), qkv + head * HEAD_DIM, QKV_WIDTH, span.start, span.rows);
            copy_head<THREADS>(stage(index) + TILE_BYTES, output_gradient + head * HEAD_DIM, Q_WIDTH, span.start, span.rows);
            copy_async<4>(statistics(index) + threadIdx.x,
                          (threadIdx.x < TILE ? log_sums : baselines) + (u64)head * rows + span.start + row, row < span.rows);
        }
        commit_copies();
    };
    copy_keys_and_values(keys, qkv, kv_head, tile.start(), tile.rows());
    copy_visit(0);

    const float to_log2 = score_to_log2();
    float key_sums[HEAD_DIM / 2], value_sums[HEAD_DIM / 2];
    clear(key_sums);
    clear(value_sums);
    for (int index = 0; index < visits; ++index) {
        await_copies<0>();
        float scores[32], weight_slopes[32];
        clear(scores);
        clear(weight_slopes);
        multiply_tiles<HEAD_DIM>(scores, keys, stage(index));
        multiply_tiles<HEAD_DIM>(weight_slopes, values, stage(index) + TILE_BYTES);
        copy_visit(index + 1);
        await_products(scores, weight_slopes);
        if (tile.span(index / GROUP_HEADS, tile.offset).diagonal) {
            UNROLL for (int i = 0; i < 32; ++i)
                if (sum_column(i) < sum_row(i)) scores[i] = MINUS_HUGE;
        }
        UNROLL for (int i = 0; i < 32; ++i) {
            scores[i] = fast_exp2(scores[i] * to_log2 - statistics(index)[sum_column(i)]);
            weight_slopes[i] = scores[i] * (weight_slopes[i] - statistics(index)[TILE + sum_column(i)]);
        }
        u32 weights[4][4], score_slopes[4][4];
        to_operands(weights, scores);
        multiply<HEAD_DIM, true>(value_sums, weights, stage(index) + TILE_BYTES);
        to_operands(score_slopes, weight_slopes);
        multiply<HEAD_DIM, true>(key_sums, score_slopes, stage(index));
        await_products(key_sums, value_sums);
    }
    __syncthreads();
    half* key_gradient = qkv_gradient + Q_WIDTH + kv_head * HEAD_DIM;
    write_head(key_gradient, QKV_WIDTH, tile, keys, key_sums, rsqrtf(HEAD_DIM), rsqrtf(HEAD_DIM));
    write_head(key_gradient + KV_WIDTH, QKV_WIDTH, tile, values, value_sums, 1, 1);
}
