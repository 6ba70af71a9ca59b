// FlashAttention-2's backward pass; attention_tile.cuh has the layout. With S = scale Q K' and O = P V:
//
//   P = exp(S - LSE)    dP = dO V'    delta = rowsum(dO O)    dS = P (dP - delta)
//   dQ = scale dS K     dK = scale dS' Q                      dV = P' dO
//
// It is two kernels, so that no gradient is summed with atomics: one for dQ, then one for dK and dV. Each computes P
// again from the LSE.
#include "attention_tile.cuh"

// The LSE and the delta of one tile of queries. Two stages of them follow the two kept tiles.
constexpr int STATISTICS_BYTES = 2 * TILE * sizeof(float);
static_assert(THREADS == WARPGROUP_THREADS && SHARED_BYTES == (STAGED_TILES + 2) * TILE_BYTES + 2 * STATISTICS_BYTES);

struct AttentionDqParams {
    const half* qkv;             // [rows, QKV_WIDTH]
    const AttentionTile* tiles;  // [tiles] of queries
    const half* out;             // [rows, HEADS, HEAD_DIM]
    const half* d_out;           // [rows, HEADS, HEAD_DIM]
    const float* lse;            // [HEADS, rows]
    float* delta;                // [HEADS, rows], written for the second kernel
    half* d_qkv;                 // [rows, QKV_WIDTH]
    int rows;
};

// A block keeps a tile of one head's Q and dO, and walks over its keys. Grid: [HEADS, tiles].
KERNEL(THREADS) attention_backward_dq(const AttentionDqParams p) {
    const AttentionTile tile = p.tiles[blockIdx.y];
    const int head = blockIdx.x;
    u8 *queries = kept_tile(0), *d_out = kept_tile(1);
    const int steps = tile.key_spans();
    copy_head<THREADS>(queries, p.qkv + head * HEAD_DIM, QKV_WIDTH, tile.start(), tile.rows());
    copy_head<THREADS>(d_out, p.d_out + head * HEAD_DIM, Q_WIDTH, tile.start(), tile.rows());
    prefetch_keys_and_values(p.qkv, tile, head, 0);

    // Of a thread's upper and lower row. The four lanes of a row share its channels.
    float lse[2], delta[2] = {};
    UNROLL for (int lower = 0; lower < 2; ++lower) {
        const u64 row = tile.start() + min(acc_row(2 * lower), tile.rows() - 1);
        lse[lower] = p.lse[(u64)head * p.rows + row];
        UNROLL for (int first = 0; first < HEAD_DIM; first += 32) {
            const u64 at = row * Q_WIDTH + head * HEAD_DIM + first + threadIdx.x % 4 * 8;
            float o[8], d_o[8];
            load<8>(o, p.out + at);
            load<8>(d_o, p.d_out + at);
            UNROLL for (int i = 0; i < 8; ++i) delta[lower] += o[i] * d_o[i];
        }
    }
    UNROLL for (int lower = 0; lower < 2; ++lower) {
        delta[lower] = warp_sum<4>(delta[lower]);
        if (threadIdx.x % 4 == 0 && acc_row(2 * lower) < tile.rows())
            p.delta[(u64)head * p.rows + tile.start() + acc_row(2 * lower)] = delta[lower];
    }

    const float scale_log2 = LOG2_E * softmax_scale();
    float d_q[HEAD_DIM / 2];
    clear(d_q);
    for (int step = 0; step < steps; ++step) {
        // Its barrier also ends the last step's reads of the stage that the prefetch below overwrites.
        await_copies<0>();
        const u8 *keys = stage(step), *values = keys + TILE_BYTES;
        float scores[32], d_p[32], d_s[32];
        clear(scores);
        clear(d_p);
        gemm_ss<HEAD_DIM>(scores, queries, keys);
        gemm_ss<HEAD_DIM>(d_p, d_out, values);
        prefetch_keys_and_values(p.qkv, tile, head, step + 1);
        await_gemms(scores, d_p);
        mask_scores(scores, tile.key_span(step));
        UNROLL for (int i = 0; i < 32; ++i)
            d_s[i] = fast_exp2(scores[i] * scale_log2 - lse[acc_is_lower(i)]) * (d_p[i] - delta[acc_is_lower(i)]);
        u32 d_s_fragments[4][4];
        to_fragments(d_s_fragments, d_s);
        gemm_rs<HEAD_DIM, true>(d_q, d_s_fragments, keys);
        await_gemms(d_q);
    }
    __syncthreads();  // dQ passes through the queries' tile, which a slower warp's product may still read
    write_head(p.d_qkv + head * HEAD_DIM, QKV_WIDTH, tile, queries, d_q, softmax_scale(), softmax_scale());
}

struct AttentionDkDvParams {
    const half* qkv;             // [rows, QKV_WIDTH]
    const AttentionTile* tiles;  // [tiles] of keys
    const half* d_out;           // [rows, HEADS, HEAD_DIM]
    const float* lse;            // [HEADS, rows]
    const float* delta;          // [HEADS, rows]
    half* d_qkv;                 // [rows, QKV_WIDTH]
    int rows;
};

// A block keeps a tile of one KV head's K and V, and walks over the queries that see them, in each head of the group.
// So a product's rows are keys here, and its columns queries. Queries past a span's end are zeros, and add nothing.
// Grid: [KV_HEADS, tiles].
KERNEL(THREADS) attention_backward_dk_dv(const AttentionDkDvParams p) {
    const AttentionTile tile = p.tiles[blockIdx.y];
    const int kv_head = blockIdx.x;
    u8 *keys = kept_tile(0), *values = kept_tile(1);
    auto statistics = [](int step) { return (float*)(kept_tile(2) + step % 2 * STATISTICS_BYTES); };
    const int steps = GROUP_HEADS * tile.query_spans();
    auto prefetch_queries = [&](int step) {
        if (step < steps) {
            const Span span = tile.query_span(step / GROUP_HEADS);
            const int head = kv_head * GROUP_HEADS + step % GROUP_HEADS, row = threadIdx.x % TILE;
            copy_head<THREADS>(stage(step), p.qkv + head * HEAD_DIM, QKV_WIDTH, span.start, span.rows);
            copy_head<THREADS>(stage(step) + TILE_BYTES, p.d_out + head * HEAD_DIM, Q_WIDTH, span.start, span.rows);
            const float* statistic = (threadIdx.x < TILE ? p.lse : p.delta) + (u64)head * p.rows + span.start + row;
            copy_async<4>(statistics(step) + threadIdx.x, statistic, row < span.rows);
        }
        commit_copies();
    };
    copy_keys_and_values(keys, p.qkv, kv_head, tile.start(), tile.rows());
    prefetch_queries(0);

    const float scale_log2 = LOG2_E * softmax_scale();
    float d_k[HEAD_DIM / 2], d_v[HEAD_DIM / 2];
    clear(d_k);
    clear(d_v);
    for (int step = 0; step < steps; ++step) {
        await_copies<0>();
        const u8 *queries = stage(step), *d_out = queries + TILE_BYTES;
        float scores[32], d_p[32], probabilities[32], d_s[32];
        clear(scores);
        clear(d_p);
        gemm_ss<HEAD_DIM>(scores, keys, queries);
        gemm_ss<HEAD_DIM>(d_p, values, d_out);
        prefetch_queries(step + 1);
        await_gemms(scores, d_p);
        if (tile.query_span(step / GROUP_HEADS).diagonal) {
            UNROLL for (int i = 0; i < 32; ++i)
                if (acc_column(i) < acc_row(i)) scores[i] = MINUS_HUGE;
        }
        const float *lse = statistics(step), *delta = lse + TILE;
        UNROLL for (int i = 0; i < 32; ++i) {
            probabilities[i] = fast_exp2(scores[i] * scale_log2 - lse[acc_column(i)]);
            d_s[i] = probabilities[i] * (d_p[i] - delta[acc_column(i)]);
        }
        u32 p_fragments[4][4], d_s_fragments[4][4];
        to_fragments(p_fragments, probabilities);
        gemm_rs<HEAD_DIM, true>(d_v, p_fragments, d_out);
        to_fragments(d_s_fragments, d_s);
        gemm_rs<HEAD_DIM, true>(d_k, d_s_fragments, queries);
        await_gemms(d_k, d_v);
    }
    __syncthreads();  // dK and dV pass through the kept tiles, which a slower warp's product may still read
    half* d_keys = p.d_qkv + Q_WIDTH + kv_head * HEAD_DIM;
    write_head(d_keys, QKV_WIDTH, tile, keys, d_k, softmax_scale(), softmax_scale());
    write_head(d_keys + KV_WIDTH, QKV_WIDTH, tile, values, d_v, 1, 1);
}
