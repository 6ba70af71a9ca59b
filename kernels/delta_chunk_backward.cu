// The gradients by a chunk's queries, keys and gates, once both scans have run (delta_chunk.cuh has the names). With S
// the state before the chunk, and dS the gradient by the state after it:
//
//   M = lower(dO U' * D)           dQ = exp(G) dO S' + M K
//   N = -beta strictly_lower(dW U' * D)
//   dK = exp(G[last] - G) U dS' - beta exp(G) dW S' + M'Q + N K + N'K
//
// The grid is [VALUE_HEADS, chunks]. A warp takes 16 tokens and one side: half of the key channels, and either M or N.
// The first products sum over value channels, which come through shared memory in slices, two stages deep.
//
// The gradient by g is a difference of large terms. Each pair of tokens adds the same f32 number to one and takes it
// from the other, so that they cancel. The shorter form, dO.O - dV.V, would leave the noise of 16 bits.
#include "delta_chunk.cuh"

constexpr int SIDES = 2, SIDE_BLOCKS = HEAD_BLOCKS / SIDES, SLICE = 32;
static_assert(WARPS == SIDES * CHUNK_BLOCKS);

struct DeltaChunkBackwardParams {
    const half* qkv;  // [rows, CONV_WIDTH]
    const DeltaGates* gates;
    const half* updates;  // [rows, VALUE_WIDTH]
    const half* d_out;    // [rows, VALUE_WIDTH]
    const half* boundaries;
    const half* d_boundaries;
    const float* decay_weights;  // [2, VALUE_HEADS]
    const DeltaSegment* segments;
    const DeltaChunk* chunks;
    half* d_heads;            // has dW, and gets dQ and dK
    half* projected;          // [rows, stride]: b and a are overwritten with their gradients
    float* d_decay_partials;  // [chunks, 2, VALUE_HEADS], for sum_rows.cu
    int stride;
    int slots;
};

struct Slice {
    Tile<CHUNK, SLICE> updates, d_out, d_w;
    Tile<SLICE, HEAD_DIM> state, d_state;
};

struct Results {
    Tile<CHUNK, CHUNK> pairs[SIDES];  // M and N
    ChunkTile d_queries, d_keys;
    // Parts of the gradient by G: where a token reads the state or earlier tokens, where later tokens read it, and
    // where it writes the next state. Then the state's own decay.
    float reading[SIDES][CHUNK], being_read[WARPS][CHUNK], writing[SIDES][CHUNK], decaying[WARPS];
    float d_w_by_update[CHUNK];  // the gradient by beta, times beta
};

struct Shared {
    ChunkTile queries, keys;
    DeltaGates gates[CHUNK];
    union {
        Slice stages[2];
        Results results;
    };
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE int own_tokens() { return warp_id() % CHUNK_BLOCKS; }
DEVICE int own_side() { return warp_id() / CHUNK_BLOCKS; }
// Of a lane's upper or lower row.
DEVICE int own_token(int lower) { return 16 * own_tokens() + Accumulator::row(2 * lower); }

DEVICE void copy_boundary(Tile<SLICE, HEAD_DIM>& to, const half* boundaries, int boundary, int first_channel) {
    const half* from = boundaries + boundary_at(max(boundary, 0), blockIdx.x) + first_channel * HEAD_DIM;
    UNROLL for (int first = 0; first < SLICE * to.PIECES; first += THREADS) {
        const int piece = first + threadIdx.x, square = piece / 8;
        half* row = to.at[square / to.PIECES * 8 + piece % 8];
        copy_async<16>(row + square % to.PIECES * 8, from + 8 * piece, boundary != NONE);
    }
}

DEVICE void prefetch(Shared& shared, const DeltaChunkBackwardParams& p, const Chunk& chunk, int index) {
    const int head = blockIdx.x, first = SLICE * index;
    Slice& slice = shared.stages[index % 2];
    slice.updates.copy_from(p.updates + chunk.head_at(head) + first, VALUE_WIDTH, chunk.rows());
    slice.d_out.copy_from(p.d_out + chunk.head_at(head) + first, VALUE_WIDTH, chunk.rows());
    slice.d_w.copy_from(p.d_heads + d_head_at(chunk.start(), VALUE, head) + first, D_HEADS_WIDTH, chunk.rows());
    copy_boundary(slice.state, p.boundaries, chunk.boundary_before(p.slots), first);
    copy_boundary(slice.d_state, p.d_boundaries, chunk.boundary_after(p.slots), first);
}

// A warp's accumulators.
struct Sums {
    Accumulator d_queries[SIDE_BLOCKS];  // dO S', and later dQ
    Accumulator d_keys[SIDE_BLOCKS];     // U dS', and later dK
    Accumulator d_recall[SIDE_BLOCKS];   // dW S'
    Accumulator pairs[CHUNK_BLOCKS];     // dO U' or dW U'
    float state_product;                 // the thread's part of S.dS
    float reading[2], writing[2];        // the lane's parts, for its two rows

    DEVICE void add(const Slice& slice) {
        const int m = own_tokens();
        UNROLL for (int k = 0; k < SLICE / 16; ++k) {
            const Fragment d_out = slice.d_out.a(m, k), d_w = slice.d_w.a(m, k), updates = slice.updates.a(m, k);
            UNROLL for (int n = 0; n < SIDE_BLOCKS; ++n) {
                const Fragment state = slice.state.b(k, SIDE_BLOCKS * own_side() + n);
                d_queries[n].add_product(d_out, state);
                d_recall[n].add_product(d_w, state);
                d_keys[n].add_product(updates, slice.d_state.b(k, SIDE_BLOCKS * own_side() + n));
            }
            const Fragment reader = (own_side() == 0 ? slice.d_out : slice.d_w).a(m, k);
            UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n)
                if (n <= m) pairs[n].add_product(reader, slice.updates.b_transposed(k, n));
            const Accumulator state = Accumulator::of(slice.state.a(k, warp_id()));
            const Accumulator d_state = Accumulator::of(slice.d_state.a(k, warp_id()));
            UNROLL for (int i = 0; i < 8; ++i) state_product += state.at[i] * d_state.at[i];
        }
    }

    // Completes the terms of dQ and dK that pass through a state.
    DEVICE void apply_gates(const Shared& shared) {
        UNROLL for (int n = 0; n < SIDE_BLOCKS; ++n) {
            const Accumulator queries = Accumulator::of(shared.queries.a(own_tokens(), SIDE_BLOCKS * own_side() + n));
            const Accumulator keys = Accumulator::of(shared.keys.a(own_tokens(), SIDE_BLOCKS * own_side() + n));
            UNROLL for (int i = 0; i < 8; ++i) {
                const int lower = i / 2 % 2;
                const DeltaGates& gates = shared.gates[own_token(lower)];
                const float as_reader = -gates.beta * gates.from_start * d_recall[n].at[i];
                const float as_writer = gates.to_end * d_keys[n].at[i];
                d_queries[n].at[i] *= gates.from_start;
                d_keys[n].at[i] = as_reader + as_writer;
                reading[lower] += queries.at[i] * d_queries[n].at[i] + keys.at[i] * as_reader;
                writing[lower] += keys.at[i] * as_writer;
            }
        }
    }

    // Block n of the warp's rows of M or N, and what it adds to the gradient by G.
    DEVICE void finish_pairs(Shared& shared, int n) {
        const int m = own_tokens(), side = own_side();
        const ChunkTile& readers = side == 0 ? shared.queries : shared.keys;
        Accumulator scores = {};
        if (n <= m) {
            UNROLL for (int k = 0; k < HEAD_BLOCKS; ++k)
                scores.add_product(readers.a(m, k), shared.keys.b_transposed(k, n));
        }
        float being_read[4] = {};
        UNROLL for (int i = 0; i < 8; ++i) {
            const int t = own_token(i / 2 % 2), s = 16 * n + scores.column(i);
            if (side == 1 && s == t) shared.results.d_w_by_update[t] = pairs[n].at[i];
            const float decay = decay_between(shared.gates[s].log_decay, shared.gates[t].log_decay);
            const float factor = side == 0 ? decay : -shared.gates[t].beta * decay;
            pairs[n].at[i] = s < t || s == t && side == 0 ? factor * pairs[n].at[i] : 0;
            const float d_log_decay = s < t ? pairs[n].at[i] * scores.at[i] : 0;
            reading[i / 2 % 2] += d_log_decay;
            being_read[i / 4 * 2 + i % 2] += d_log_decay;
        }
        shared.results.pairs[side].set(m, n, pairs[n]);
        UNROLL for (int j = 0; j < 4; ++j) {
            UNROLL for (int distance = 4; distance < 32; distance *= 2)
                being_read[j] += __shfl_xor_sync(FULL_MASK, being_read[j], distance);
            const int s = 16 * n + scores.column(j / 2 * 4 + j % 2);
            if (lane_id() < 4) shared.results.being_read[warp_id()][s] = being_read[j];
        }
    }

    DEVICE void share_gate_terms(Results& results) const {
        UNROLL for (int lower = 0; lower < 2; ++lower) {
            const float read = warp_sum<4>(reading[lower]), written = warp_sum<4>(writing[lower]);
            if (lane_id() % 4 > 0) continue;
            results.reading[own_side()][own_token(lower)] = read;
            results.writing[own_side()][own_token(lower)] = written;
        }
        const float product = warp_sum(state_product);
        if (lane_id() == 0) results.decaying[warp_id()] = product;
    }

    DEVICE void add_pair_terms(const Shared& shared) {
        const int m = own_tokens();
        const auto add_row = [](Accumulator(&sums)[SIDE_BLOCKS], const Fragment& pairs, const ChunkTile& tile, int k) {
            UNROLL for (int n = 0; n < SIDE_BLOCKS; ++n)
                sums[n].add_product(pairs, tile.b(k, SIDE_BLOCKS * own_side() + n));
        };
        for (int k = 0; k <= m; ++k) {
            add_row(d_queries, shared.results.pairs[0].a(m, k), shared.keys, k);
            add_row(d_keys, shared.results.pairs[1].a(m, k), shared.keys, k);
        }
        for (int k = m; k < CHUNK_BLOCKS; ++k) {
            add_row(d_keys, shared.results.pairs[0].a_transposed(m, k), shared.queries, k);
            add_row(d_keys, shared.results.pairs[1].a_transposed(m, k), shared.keys, k);
        }
    }
};

// One warp, with two tokens a lane. A token's g decays all that is written before it and read from it on.
DEVICE void gates_backward(const Shared& shared, const DeltaChunkBackwardParams& p, const Chunk& chunk) {
    const Results& results = shared.results;
    const int head = blockIdx.x;
    // What the gradient by g gains from one token to the next.
    float gain[2] = {}, all_reading = 0, decaying = 0;
    UNROLL for (int i = 0; i < 2; ++i) {
        const int token = 2 * lane_id() + i;
        float reading = results.reading[0][token] + results.reading[1][token];
        UNROLL for (int warp = 0; warp < WARPS; ++warp) reading -= results.being_read[warp][token];
        gain[i] = results.writing[0][token] + results.writing[1][token] - reading;
        all_reading += reading;
    }
    UNROLL for (int warp = 0; warp < WARPS; ++warp) decaying += results.decaying[warp];
    float d_g = warp_sum(all_reading) + shared.gates[chunk.rows() - 1].from_start * decaying;
    d_g += inclusive_sum(gain[0] + gain[1]) - (gain[0] + gain[1]);

    const DecayRate rate(p.decay_weights, head);
    float d_a_log = 0, d_bias = 0;
    UNROLL for (int i = 0; i < 2; ++i) {
        const int token = 2 * lane_id() + i;
        if (token >= chunk.rows()) continue;
        half* row = p.projected + (chunk.start() + token) * p.stride;
        const float a = value_of(row[A_AT + head]), d_a = d_g * rate.derivative(a);
        row[A_AT + head] = to_half(d_a);
        row[B_AT + head] = to_half(results.d_w_by_update[token] * (1 - shared.gates[token].beta));
        d_a_log += d_g * rate(a);
        d_bias += d_a;
        d_g += gain[i];
    }
    d_a_log = warp_sum(d_a_log);
    d_bias = warp_sum(d_bias);
    if (lane_id() > 0) return;
    p.d_decay_partials[2 * blockIdx.y * VALUE_HEADS + head] = d_a_log;
    p.d_decay_partials[(2 * blockIdx.y + 1) * VALUE_HEADS + head] = d_bias;
}

KERNEL(THREADS, 1) delta_chunk_backward(const DeltaChunkBackwardParams p) {
    constexpr int SLICES = HEAD_DIM / SLICE;
    Shared& shared = *(Shared*)dynamic_shared();
    const int head = blockIdx.x;
    const Chunk chunk = Chunk::of(p.segments, p.chunks[blockIdx.y]);
    prefetch(shared, p, chunk, 0);
    commit_copies();
    chunk.copy_part(shared.queries, p.qkv, QUERY, head);
    chunk.copy_part(shared.keys, p.qkv, KEY, head);
    copy_gates(shared.gates, p.gates, chunk, head);

    Sums sums = {};
    _Pragma("unroll 1") for (int index = 0; index < SLICES; ++index) {
        if (index + 1 < SLICES) prefetch(shared, p, chunk, index + 1);
        commit_copies();
        await_tiles<1>();
        sums.add(shared.stages[index % 2]);
        __syncthreads();  // the next copies, or the results, overwrite this stage
    }

    sums.apply_gates(shared);
    UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) sums.finish_pairs(shared, n);
    sums.share_gate_terms(shared.results);
    __syncthreads();  // every warp reads all of M and N
    if (warp_id() == 0) gates_backward(shared, p, chunk);
    sums.add_pair_terms(shared);
    UNROLL for (int n = 0; n < SIDE_BLOCKS; ++n) {
        shared.results.d_queries.set(own_tokens(), SIDE_BLOCKS * own_side() + n, sums.d_queries[n]);
        shared.results.d_keys.set(own_tokens(), SIDE_BLOCKS * own_side() + n, sums.d_keys[n]);
    }
    __syncthreads();
    shared.results.d_queries.write_to(p.d_heads + d_head_at(chunk.start(), QUERY, head), D_HEADS_WIDTH, chunk.rows());
    shared.results.d_keys.write_to(p.d_heads + d_head_at(chunk.start(), KEY, head), D_HEADS_WIDTH, chunk.rows());
}
