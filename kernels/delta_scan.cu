// The part of the chunked delta rule that goes from chunk to chunk (delta_chunk.cuh), forward and backward.
//
// The grid is [VALUE_HEADS, segments]. A block keeps its f32 state in registers from the segment's start to its end.
// All is computed transposed, as [value channels, tokens]: a warp then owns 16 value channels of every matrix, and each
// result is the next product's A operand as it lies. Two blocks share a multiprocessor, so one loads as one multiplies.
#include "delta_chunk.cuh"

static_assert(WARPS == HEAD_BLOCKS);

struct Shared {
    ChunkTile queries, keys, mixing;
    ChunkTile values;  // V or the gradient by O. A warp's columns then take its results on their way out
    DeltaGates gates[CHUNK];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A warp's value channels for all of a chunk's tokens.
using TokenBlocks = Fragment[CHUNK_BLOCKS];

struct ScanInputs {
    const half* qkv;
    const half* mixing;
    const DeltaGates* gates;

    // Returns once the block can read them. `values` is at the chunk's first token.
    DEVICE void copy(Shared& shared, const Chunk& chunk, const half* values, int stride, bool with_queries) const {
        const int head = blockIdx.x;
        __syncthreads();  // a slower warp may still be reading the last chunk
        chunk.copy_part(shared.keys, qkv, KEY, head);
        if (with_queries) chunk.copy_part(shared.queries, qkv, QUERY, head);
        shared.values.copy_from(values, stride, chunk.rows());
        shared.mixing.copy_from(mixing + chunk.head_at(head), VALUE_WIDTH, chunk.rows());
        copy_gates(shared.gates, gates, chunk, head);
        commit_copies();
        await_tiles<0>();
    }
};

// They pass through the warp's own columns of `values`, which transposes them and gives each lane 16 bytes.
DEVICE void write_results(half* to, int stride, const Chunk& chunk, const TokenBlocks& results, Shared& shared) {
    __syncwarp();  // those columns are read
    UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) shared.values.set_transposed(warp_id(), n, results[n]);
    __syncwarp();
    const int column = 16 * warp_id() + lane_id() % 2 * 8;
    for (int row = lane_id() / 2; row < chunk.rows(); row += 16)
        *(uint4*)(to + row * stride + column) = *(const uint4*)&shared.values.at[row][column];
}

DEVICE void write_boundary(half* boundaries, int boundary, const StateRows& state) {
    if (boundary == NONE) return;
    half* to = boundaries + boundary_at(boundary, blockIdx.x) + 2 * lane_id();
    UNROLL for (int n = 0; n < HEAD_BLOCKS; ++n) {
        const Fragment pairs = state.blocks[n].rounded();
        UNROLL for (int i = 0; i < 4; ++i) *(u32*)(to + square_at(2 * warp_id() + i % 2, 2 * n + i / 2)) = pairs.at[i];
    }
}

// U = T W
DEVICE void find_updates(TokenBlocks& updates, const StateRows& state, const Shared& shared) {
    Accumulator recalled[CHUNK_BLOCKS];
    state.recall(recalled, shared.keys);
    TokenBlocks w;
    UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) {
        Accumulator block = Accumulator::of(shared.values.a_transposed(warp_id(), n));
        UNROLL for (int i = 0; i < 8; ++i) {
            const DeltaGates& gates = shared.gates[16 * n + block.column(i)];
            block.at[i] = gates.beta * (block.at[i] - gates.from_start * recalled[n].at[i]);
        }
        w[n] = block.rounded();
    }
    UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) {
        Accumulator sum = {};
        UNROLL for (int k = 0; k <= n; ++k) sum.add_product(w[k], shared.mixing.b_transposed(T_AT + k, n));
        updates[n] = sum.rounded();
    }
}

// O = exp(G) Q S + P U
DEVICE void find_outputs(TokenBlocks& outputs, const TokenBlocks& updates, const StateRows& state,
                         const Shared& shared) {
    Accumulator recalled[CHUNK_BLOCKS];
    state.recall(recalled, shared.queries);
    UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) {
        Accumulator sum = recalled[n].times_columns(n, [&](int t) { return shared.gates[t].from_start; });
        UNROLL for (int k = 0; k <= n; ++k) sum.add_product(updates[k], shared.mixing.b_transposed(P_AT + k, n));
        outputs[n] = sum.rounded();
    }
}

// Adds each token's `factor` times its column of `values` by its row of `keys`.
template <typename Factor>
DEVICE void add_tokens(StateRows& state, const TokenBlocks& values, const ChunkTile& keys, Factor factor) {
    UNROLL for (int k = 0; k < CHUNK_BLOCKS; ++k)
        state.add_outer_products(Accumulator::of(values[k]).times_columns(k, factor).rounded(), keys, k);
}

// What both forward kernels do.
struct ForwardScan {
    ScanInputs inputs;
    u8* states;
    Chunk chunk;
    StateRows state;
    TokenBlocks updates;

    DEVICE void start() {
        if (chunk.segment.source != NONE) state.add(state_in(states, chunk.segment.source).heads[blockIdx.x]);
    }

    DEVICE bool has_chunk() const { return chunk.offset < chunk.segment.rows; }

    DEVICE void enter_chunk(Shared& shared, bool with_queries) {
        const half* values = inputs.qkv + chunk.start() * CONV_WIDTH + conv_head(VALUE, blockIdx.x) * HEAD_DIM;
        inputs.copy(shared, chunk, values, CONV_WIDTH, with_queries);
        find_updates(updates, state, shared);
    }

    DEVICE void update_state(const Shared& shared) {
        state.scale(shared.gates[chunk.rows() - 1].from_start);
        add_tokens(state, updates, shared.keys, [&](int t) { return shared.gates[t].to_end; });
    }

    DEVICE void end() const {
        if (chunk.segment.target != NONE) state.write(state_in(states, chunk.segment.target).heads[blockIdx.x]);
    }
};

struct DeltaScanParams {
    const half* qkv;  // [rows, CONV_WIDTH]
    const half* mixing;
    const DeltaGates* gates;
    const DeltaSegment* segments;
    u8* states;  // [slots]
    half* out;   // [rows, VALUE_WIDTH]
};

KERNEL(THREADS, 2) delta_scan(const DeltaScanParams p) {
    Shared& shared = *(Shared*)dynamic_shared();
    ForwardScan scan = {{p.qkv, p.mixing, p.gates}, p.states, {p.segments[blockIdx.y], 0}};
    for (scan.start(); scan.has_chunk(); scan.chunk.offset += CHUNK) {
        scan.enter_chunk(shared, true);
        TokenBlocks outputs;
        find_outputs(outputs, scan.updates, scan.state, shared);
        write_results(p.out + scan.chunk.head_at(blockIdx.x), VALUE_WIDTH, scan.chunk, outputs, shared);
        scan.update_state(shared);
    }
    scan.end();
}

struct DeltaScanReplayParams {
    const half* qkv;  // [rows, CONV_WIDTH]
    const half* mixing;
    const DeltaGates* gates;
    const DeltaSegment* segments;
    u8* states;     // [slots]
    half* updates;  // [rows, VALUE_WIDTH]
    half* boundaries;
    int slots;
};

// The backward pass starts with this, so that no layer keeps its states or updates from the forward pass.
KERNEL(THREADS, 2) delta_scan_replay(const DeltaScanReplayParams p) {
    Shared& shared = *(Shared*)dynamic_shared();
    ForwardScan scan = {{p.qkv, p.mixing, p.gates}, p.states, {p.segments[blockIdx.y], 0}};
    for (scan.start(); scan.has_chunk(); scan.chunk.offset += CHUNK) {
        scan.enter_chunk(shared, false);
        write_results(p.updates + scan.chunk.head_at(blockIdx.x), VALUE_WIDTH, scan.chunk, scan.updates, shared);
        scan.update_state(shared);
        write_boundary(p.boundaries, scan.chunk.boundary_after(p.slots), scan.state);
    }
    scan.end();
}

// With dS by the state after the chunk: dU = exp(G[last] - G) K dS + P' dO, and dW = T' dU.
DEVICE void find_d_w(TokenBlocks& d_w, const StateRows& d_state, const Shared& shared) {
    Accumulator recalled[CHUNK_BLOCKS];
    d_state.recall(recalled, shared.keys);
    TokenBlocks d_updates;
    UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) {
        Accumulator sum = recalled[n].times_columns(n, [&](int t) { return shared.gates[t].to_end; });
        UNROLL for (int k = n; k < CHUNK_BLOCKS; ++k)
            sum.add_product(shared.values.a_transposed(warp_id(), k), shared.mixing.b(k, P_AT + n));
        d_updates[n] = sum.rounded();
    }
    UNROLL for (int n = 0; n < CHUNK_BLOCKS; ++n) {
        Accumulator sum = {};
        UNROLL for (int k = n; k < CHUNK_BLOCKS; ++k) sum.add_product(d_updates[k], shared.mixing.b(k, T_AT + n));
        d_w[n] = sum.rounded();
    }
}

struct DeltaScanBackwardParams {
    const half* qkv;  // [rows, CONV_WIDTH]
    const half* mixing;
    const DeltaGates* gates;
    const DeltaSegment* segments;
    const half* d_out;  // [rows, VALUE_WIDTH]
    u8* states;         // [slots], which here pass gradients from answers to their prefix
    half* d_heads;      // gets dW
    half* d_boundaries;
    int slots;
};

// From the last chunk to the first: dS = exp(G[last]) dS + Q' (exp(G) dO) - K' (beta exp(G) dW).
KERNEL(THREADS, 2) delta_scan_backward(const DeltaScanBackwardParams p) {
    Shared& shared = *(Shared*)dynamic_shared();
    const int head = blockIdx.x;
    const ScanInputs inputs = {p.qkv, p.mixing, p.gates};
    const DeltaSegment segment = p.segments[blockIdx.y];
    StateRows d_state = {};
    for (int part = 1; part <= segment.follower_slots; ++part)
        d_state.add(state_in(p.states, segment.target + part).heads[head]);
    for (Chunk chunk = {segment, (segment.rows - 1) / CHUNK * CHUNK}; chunk.offset >= 0; chunk.offset -= CHUNK) {
        write_boundary(p.d_boundaries, chunk.boundary_after(p.slots), d_state);
        inputs.copy(shared, chunk, p.d_out + chunk.head_at(head), VALUE_WIDTH, true);
        TokenBlocks d_w, d_out;
        find_d_w(d_w, d_state, shared);
        UNROLL for (int k = 0; k < CHUNK_BLOCKS; ++k) d_out[k] = shared.values.a_transposed(warp_id(), k);
        write_results(p.d_heads + d_head_at(chunk.start(), VALUE, head), D_HEADS_WIDTH, chunk, d_w, shared);
        const auto from_start = [&](int t) { return shared.gates[t].from_start; };
        d_state.scale(from_start(chunk.rows() - 1));
        add_tokens(d_state, d_out, shared.queries, from_start);
        add_tokens(d_state, d_w, shared.keys, [&](int t) { return -shared.gates[t].beta * from_start(t); });
    }
    if (segment.gradient_slot == NONE) return;
    HeadState& total = state_in(p.states, segment.gradient_slot).heads[head];
    if (segment.adds_gradient) d_state.add(total);
    d_state.write(total);
}
