// All of a chunk that does not depend on the state: its gates, P and T (delta_chunk.cuh). The grid is [VALUE_HEADS,
// chunks], and a warp takes 16 tokens.
#include "delta_chunk.cuh"

static_assert(WARPS == CHUNK_BLOCKS);

struct DeltaPrepareParams {
    const half* projected;       // [rows, stride]
    const half* qkv;             // [rows, CONV_WIDTH]
    const float* decay_weights;  // [2, VALUE_HEADS]
    const DeltaSegment* segments;
    const DeltaChunk* chunks;
    DeltaGates* gates;
    half* mixing;
    int stride;
};

struct Shared {
    ChunkTile keys;
    ChunkTile queries;  // a warp's rows become those of `mixing` once it has used them
    DeltaGates gates[CHUNK];
    float overlaps[CHUNK][CHUNK + 4];  // [s, t]: beta[t] k[t].k[s] D[t, s], where s < t
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// One warp, with two tokens a lane.
DEVICE void find_gates(DeltaGates (&gates)[CHUNK], const DeltaPrepareParams& p, const Chunk& chunk, int head) {
    const DecayRate rate(p.decay_weights, head);
    float beta[2] = {}, g[2] = {};
    UNROLL for (int i = 0; i < 2; ++i) {
        if (2 * lane_id() + i >= chunk.rows()) continue;
        const half* row = p.projected + (chunk.start() + 2 * lane_id() + i) * p.stride;
        beta[i] = sigmoid(value_of(row[B_AT + head]));
        g[i] = rate(value_of(row[A_AT + head]));
    }
    const float through_pair = inclusive_sum(g[0] + g[1]), earlier = __shfl_up_sync(FULL_MASK, through_pair, 1);
    const float log_decay[2] = {(lane_id() > 0 ? earlier : 0) + g[0], through_pair};
    const int last = chunk.rows() - 1;
    const float total = __shfl_sync(FULL_MASK, last % 2 ? log_decay[1] : log_decay[0], last / 2);
    UNROLL for (int i = 0; i < 2; ++i) {
        const int token = 2 * lane_id() + i;
        gates[token] = {beta[i], log_decay[i], fast_exp2(LOG2_E * log_decay[i]), decay_between(log_decay[i], total)};
        if (token <= last) p.gates[(chunk.start() + token) * VALUE_HEADS + head] = gates[token];
    }
}

// The warp's rows of P and of `overlaps`.
DEVICE void score_pairs(Shared& shared) {
    const int m = warp_id();
    Accumulator by_query[CHUNK_BLOCKS] = {}, by_key[CHUNK_BLOCKS] = {};
    UNROLL for (int k = 0; k < HEAD_BLOCKS; ++k) {
        const Fragment queries = shared.queries.a(m, k), keys = shared.keys.a(m, k);
        UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) {
            if (n > m) continue;
            const Fragment earlier_keys = shared.keys.b_transposed(k, n);
            by_query[n].add_product(queries, earlier_keys);
            by_key[n].add_product(keys, earlier_keys);
        }
    }
    __syncwarp();  // its queries are read
    UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const int t = 16 * m + Accumulator::row(i), s = 16 * n + Accumulator::column(i);
            const float decay = decay_between(shared.gates[s].log_decay, shared.gates[t].log_decay);
            by_query[n].at[i] = s <= t ? by_query[n].at[i] * decay : 0;
            shared.overlaps[s][t] = by_key[n].at[i] * decay * shared.gates[t].beta;
        }
        shared.queries.set(m, P_AT + n, by_query[n]);
    }
}

// One column of T, by forward substitution in f32. All lanes read the same overlaps, which shared memory broadcasts.
DEVICE void invert(Shared& shared, int column) {
    float solution[CHUNK];
    UNROLL for (int t = 0; t < CHUNK; ++t) solution[t] = t == column;
    UNROLL for (int s = 0; s < CHUNK; ++s) {
        UNROLL for (int first = 0; first < CHUNK; first += 4) {
            if (first + 3 <= s) continue;
            float overlaps[4];
            load<4>(overlaps, &shared.overlaps[s][first]);
            UNROLL for (int i = 0; i < 4; ++i)
                if (first + i > s) solution[first + i] -= overlaps[i] * solution[s];
        }
    }
    UNROLL for (int t = 0; t < CHUNK; ++t) shared.queries.at[t][16 * T_AT + column] = to_half(solution[t]);
}

KERNEL(THREADS, 4) delta_prepare(const DeltaPrepareParams p) {
    Shared& shared = *(Shared*)dynamic_shared();
    const int head = blockIdx.x;
    const Chunk chunk = Chunk::of(p.segments, p.chunks[blockIdx.y]);
    chunk.copy_part(shared.queries, p.qkv, QUERY, head);
    chunk.copy_part(shared.keys, p.qkv, KEY, head);
    commit_copies();
    if (warp_id() == 0) find_gates(shared.gates, p, chunk, head);
    await_tiles<0>();
    score_pairs(shared);
    __syncthreads();  // a column of T needs every warp's overlaps
    if (threadIdx.x < CHUNK) invert(shared, threadIdx.x);
    __syncthreads();
    shared.queries.write_to(p.mixing + chunk.head_at(head), VALUE_WIDTH, chunk.rows());
}
