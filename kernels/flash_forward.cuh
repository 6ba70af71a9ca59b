// FlashAttention-2's forward pass, wherever the keys lie; attention_tile.cuh has the layout.
//
// A warpgroup keeps one tile of one head's queries, and walks over its keys and values with an online softmax. A
// block's warpgroups take heads that share a KV head, and so one copy of those.
#pragma once
#include "attention_tile.cuh"

constexpr int BLOCK_HEADS = THREADS / WARPGROUP_THREADS;
static_assert(GROUP_HEADS % BLOCK_HEADS == 0 && SHARED_BYTES == (STAGED_TILES + BLOCK_HEADS) * TILE_BYTES);

DEVICE int own_query_head() { return blockIdx.x * BLOCK_HEADS + threadIdx.x / WARPGROUP_THREADS; }
DEVICE u8* own_queries() { return kept_tile(threadIdx.x / WARPGROUP_THREADS); }

struct FlashForward {
    // The statistics are those of a thread's upper and lower row. Four lanes share a row, each with a part of its sum.
    float acc[HEAD_DIM / 2], row_max[2] = {MINUS_HUGE, MINUS_HUGE}, row_sum[2] = {};

    // Turns scores into weights, and rescales what came before.
    DEVICE void softmax(float (&scores)[32]) {
        const float scale_log2 = LOG2_E * softmax_scale();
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
    }

    // The queries' copy must have been started. For each of its `steps`, the source can `prefetch` keys and values to
    // that step's stage, and `mask` the scores. Afterwards each lane has its rows' whole sums.
    template <typename KeySource>
    DEVICE void attend(const KeySource& source) {
        source.prefetch(0);
        clear(acc);
        for (int step = 0; step < source.steps(); ++step) {
            // Its barrier also ends the last step's reads of the stage that the prefetch below overwrites.
            await_copies<0>();
            const u8 *keys = stage(step), *values = keys + TILE_BYTES;
            float scores[32];
            clear(scores);
            gemm_ss<HEAD_DIM>(scores, own_queries(), keys);
            if (!WIDE_HEADS) source.prefetch(step + 1);
            await_gemms(scores);
            source.mask(scores, step);
            softmax(scores);
            u32 probabilities[4][4];
            to_fragments(probabilities, scores);
            fence_registers(acc);
            gemm_rs<HEAD_DIM, true>(acc, probabilities, values);
            await_gemms(acc);
            if (WIDE_HEADS) {
                __syncthreads();  // every warp is done with the only stage
                source.prefetch(step + 1);
            }
        }
        UNROLL for (int lower = 0; lower < 2; ++lower) row_sum[lower] = warp_sum<4>(row_sum[lower]);
    }

    // Rows past the tile's end take its last row's gate.
    DEVICE void apply_gate(const half* qkv, const AttentionTile& tile) {
        UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 2) {
            const u64 row = tile.start() + min(acc_row(i), tile.rows() - 1);
            float gate[2];
            load<2>(gate, qkv + row * QKV_WIDTH + gate_start(own_query_head()) + acc_column(i));
            acc[i] *= sigmoid(gate[0]);
            acc[i + 1] *= sigmoid(gate[1]);
        }
    }

    // `out` is [rows, HEADS, HEAD_DIM].
    DEVICE void write(half* out, const half* qkv, const AttentionTile& tile) {
        if (GATED) apply_gate(qkv, tile);
        __syncthreads();  // the output passes through the queries' tile, which a slower warp's product may still read
        write_head(out + own_query_head() * HEAD_DIM, Q_WIDTH, tile, own_queries(), acc, 1 / row_sum[0], 1 / row_sum[1]);
    }
};
