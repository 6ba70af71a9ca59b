// FlashAttention-2's backward pass; attention_tile.cuh has the layout. With S = scale Q K' and O = P V:
//
//   P = exp(S - LSE)    dP = dO V'    delta = rowsum(dO O)    dS = P (dP - delta)
//   dQ = scale dS K     dK = scale dS' Q                      dV = P' dO
//
// It is two kernels, so that no gradient is summed with atomics: one for dQ, then one for dK and dV. Each computes P
// again from the LSE.
//
// With an output gate g the forward pass wrote G = O sigmoid(g), and no O. None is needed:
//
//   dO = dG sigmoid(g)    delta = rowsum(dG G)    dg = dG G sigmoid(-g)
#include "attention_tile.cuh"

// The LSE and the delta of one tile of queries. Two stages of them follow the two kept tiles.
constexpr int STATISTICS_BYTES = 2 * TILE * sizeof(float);
static_assert(THREADS == WARPGROUP_THREADS && SHARED_BYTES == (STAGED_TILES + 2) * TILE_BYTES + 2 * STATISTICS_BYTES);

struct AttentionDqParams {
    const half* qkv;             // [rows, QKV_WIDTH]
    const AttentionTile* tiles;  // [tiles] of queries
    const half* out;             // [rows, HEADS, HEAD_DIM]
    half* d_out;                 // [rows, HEADS, HEAD_DIM]; if GATED, dG is overwritten with dO
    const float* lse;            // [HEADS, rows]
    float* delta;                // [HEADS, rows], written for the second kernel
    half* d_qkv;                 // [rows, QKV_WIDTH]
    int rows;
};

// With WIDE_HEADS: replaces the one staged tile with a span of a head, and waits for it and for all earlier copies.
DEVICE const u8* stage_alone(const half* head, int stride, Span span) {
    __syncthreads();  // every warp is done with what was there
    copy_head<THREADS>(stage(0), head, stride, span.start, span.rows);
    commit_copies();
    await_copies<0>();
    return stage(0);
}

// For 8 channels of a row, from their G and dG: writes dg, and dO in dG's place.
DEVICE void gate_backward(const AttentionDqParams& p, u64 row, int head, int channel, const float (&out)[8],
                          const float (&d_out)[8]) {
    const u64 gate_at = row * QKV_WIDTH + gate_start(head) + channel;
    float gate[8], d_gate[8], d_ungated[8];
    load<8>(gate, p.qkv + gate_at);
    UNROLL for (int i = 0; i < 8; ++i) {
        d_gate[i] = d_out[i] * out[i] * sigmoid(-gate[i]);
        d_ungated[i] = d_out[i] * sigmoid(gate[i]);
    }
    store<8>(p.d_qkv + gate_at, d_gate);
    store<8>(p.d_out + row * Q_WIDTH + head * HEAD_DIM + channel, d_ungated);
}

// A block keeps a tile of one head's Q and dO, and walks over its keys. Grid: [HEADS, tiles].
KERNEL(THREADS) attention_backward_dq(const AttentionDqParams p) {
    const AttentionTile tile = p.tiles[blockIdx.y];
    const int head = blockIdx.x;
    u8 *queries = kept_tile(0), *d_out = kept_tile(1);
    const int steps = tile.key_spans();
    auto copy_d_out = [&] { copy_head<THREADS>(d_out, p.d_out + head * HEAD_DIM, Q_WIDTH, tile.start(), tile.rows()); };
    copy_head<THREADS>(queries, p.qkv + head_start(head), QKV_WIDTH, tile.start(), tile.rows());
    if (!GATED) copy_d_out();
    if (!WIDE_HEADS) prefetch_keys_and_values(p.qkv, tile, head, 0);

    // Of a thread's upper and lower row. The four lanes of a row share its channels.
    float lse[2], delta[2] = {};
    UNROLL for (int lower = 0; lower < 2; ++lower) {
        const u64 row = tile.start() + min(acc_row(2 * lower), tile.rows() - 1);
        lse[lower] = p.lse[(u64)head * p.rows + row];
        // A row past the tile's end must not read the last one's dG, which is being overwritten.
        if (GATED && acc_row(2 * lower) >= tile.rows()) continue;
        UNROLL for (int first = 0; first < HEAD_DIM; first += 32) {
            const u64 at = row * Q_WIDTH + head * HEAD_DIM + first + threadIdx.x % 4 * 8;
            float o[8], d_o[8];
            load<8>(o, p.out + at);
            load<8>(d_o, p.d_out + at);
            UNROLL for (int i = 0; i < 8; ++i) delta[lower] += o[i] * d_o[i];
            if (GATED) gate_backward(p, row, head, first + threadIdx.x % 4 * 8, o, d_o);
        }
    }
    if (GATED) {
        __syncthreads();  // dO is whole
        copy_d_out();
        commit_copies();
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
        if (!WIDE_HEADS) await_copies<0>();
        const u8* keys = stage(step);
        float scores[32], d_p[32], d_s[32];
        clear(scores);
        clear(d_p);
        if (WIDE_HEADS) {
            // The keys come last, as dQ needs them again.
            const half* key_head = p.qkv + head_start(HEADS + head / GROUP_HEADS);
            gemm_ss<HEAD_DIM>(d_p, d_out, stage_alone(key_head + KV_WIDTH, QKV_WIDTH, tile.key_span(step)));
            await_gemms(d_p);
            gemm_ss<HEAD_DIM>(scores, queries, stage_alone(key_head, QKV_WIDTH, tile.key_span(step)));
        } else {
            gemm_ss<HEAD_DIM>(scores, queries, keys);
            gemm_ss<HEAD_DIM>(d_p, d_out, keys + TILE_BYTES);
            prefetch_keys_and_values(p.qkv, tile, head, step + 1);
        }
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
    write_head(p.d_qkv + head_start(head), QKV_WIDTH, tile, queries, d_q, softmax_scale(), softmax_scale());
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

DEVICE float* statistics(int step) { return (float*)(kept_tile(2) + step % 2 * STATISTICS_BYTES); }

DEVICE void copy_statistics(const AttentionDkDvParams& p, int head, Span span, int step) {
    const int row = threadIdx.x % TILE;
    const float* statistic = (threadIdx.x < TILE ? p.lse : p.delta) + (u64)head * p.rows + span.start + row;
    copy_async<4>(statistics(step) + threadIdx.x, statistic, row < span.rows);
}

// For scores of keys by queries.
DEVICE void mask_transposed_scores(float (&scores)[32], Span queries) {
    if (!queries.diagonal) return;
    UNROLL for (int i = 0; i < 32; ++i)
        if (acc_column(i) < acc_row(i)) scores[i] = MINUS_HUGE;
}

DEVICE void compute_dk_and_dv(const AttentionDkDvParams& p, const AttentionTile& tile, int kv_head) {
    u8 *keys = kept_tile(0), *values = kept_tile(1);
    const int steps = GROUP_HEADS * tile.query_spans();
    auto prefetch_queries = [&](int step) {
        if (step < steps) {
            const Span span = tile.query_span(step / GROUP_HEADS);
            const int head = kv_head * GROUP_HEADS + step % GROUP_HEADS;
            copy_head<THREADS>(stage(step), p.qkv + head_start(head), QKV_WIDTH, span.start, span.rows);
            copy_head<THREADS>(stage(step) + TILE_BYTES, p.d_out + head * HEAD_DIM, Q_WIDTH, span.start, span.rows);
            copy_statistics(p, head, span, step);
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
        mask_transposed_scores(scores, tile.query_span(step / GROUP_HEADS));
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
    half* d_keys = p.d_qkv + KEYS_START + kv_head * HEAD_DIM;
    write_head(d_keys, QKV_WIDTH, tile, keys, d_k, softmax_scale(), softmax_scale());
    write_head(d_keys + KV_WIDTH, QKV_WIDTH, tile, values, d_v, 1, 1);
}

// With WIDE_HEADS the registers hold only one of dK and dV.
template <bool OF_KEYS>
DEVICE void compute_dk_or_dv(const AttentionDkDvParams& p, const AttentionTile& tile, int kv_head) {
    u8 *keys = kept_tile(0), *values = kept_tile(1);
    const half* key_head = p.qkv + head_start(HEADS + kv_head);
    copy_head<THREADS>(keys, key_head, QKV_WIDTH, tile.start(), tile.rows());
    if (OF_KEYS) copy_head<THREADS>(values, key_head + KV_WIDTH, QKV_WIDTH, tile.start(), tile.rows());

    const float scale_log2 = LOG2_E * softmax_scale();
    float gradient[HEAD_DIM / 2];
    clear(gradient);
    for (int step = 0; step < GROUP_HEADS * tile.query_spans(); ++step) {
        const Span span = tile.query_span(step / GROUP_HEADS);
        const int head = kv_head * GROUP_HEADS + step % GROUP_HEADS;
        auto stage_d_out = [&] { return stage_alone(p.d_out + head * HEAD_DIM, Q_WIDTH, span); };
        // Their stage was last read two steps ago, with barriers since.
        copy_statistics(p, head, span, step);
        float scores[32], d_p[32];
        if (OF_KEYS) {
            clear(d_p);
            gemm_ss<HEAD_DIM>(d_p, values, stage_d_out());
            await_gemms(d_p);
        }
        const u8* queries = stage_alone(p.qkv + head_start(head), QKV_WIDTH, span);
        clear(scores);
        gemm_ss<HEAD_DIM>(scores, keys, queries);
        await_gemms(scores);
        mask_transposed_scores(scores, span);
        // The scores turn into P, and for dK into dS.
        const float *lse = statistics(step), *delta = lse + TILE;
        UNROLL for (int i = 0; i < 32; ++i) {
            scores[i] = fast_exp2(scores[i] * scale_log2 - lse[acc_column(i)]);
            if (OF_KEYS) scores[i] *= d_p[i] - delta[acc_column(i)];
        }
        u32 fragments[4][4];
        to_fragments(fragments, scores);
        gemm_rs<HEAD_DIM, true>(gradient, fragments, OF_KEYS ? queries : stage_d_out());
        await_gemms(gradient);
    }
    __syncthreads();  // the gradient passes through the keys' tile, which a slower warp's product may still read
    half* to = p.d_qkv + head_start(HEADS + kv_head) + (OF_KEYS ? 0 : KV_WIDTH);
    const float factor = OF_KEYS ? softmax_scale() : 1;
    write_head(to, QKV_WIDTH, tile, keys, gradient, factor, factor);
}

// A block keeps a tile of one KV head's K and V, and walks over the queries that see them, in each head of the group.
// So a product's rows are keys here, and its columns queries. Queries past a span's end are zeros, and add nothing.
// Grid: [KV_HEADS, tiles], and with WIDE_HEADS [2 KV_HEADS, tiles]: a head's block for dK, and then its block for dV.
KERNEL(THREADS) attention_backward_dk_dv(const AttentionDkDvParams p) {
    const AttentionTile tile = p.tiles[blockIdx.y];
    if constexpr (!WIDE_HEADS) compute_dk_and_dv(p, tile, blockIdx.x);
    else if (blockIdx.x % 2 == 0) compute_dk_or_dv<true>(p, tile, blockIdx.x / 2);
    else compute_dk_or_dv<false>(p, tile, blockIdx.x / 2);
}
