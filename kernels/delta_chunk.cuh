// The chunked form of the gated delta rule, for packed rows.
//
// A segment is cut into chunks of CHUNK tokens. Let G be the running sum of g in a chunk, D[t, s] = exp(G[t] - G[s])
// the decay from token s to token t, and S the state before the chunk. Q, K, V, U and O have a row a token:
//
//   P = lower(Q K' * D)                     T = inverse(I + strictly_lower(beta K K' * D))      delta_prepare.cu
//   W = beta (V - exp(G) K S)               U = T W                                             delta_scan.cu
//   O = exp(G) Q S + P U                    S = exp(G[last]) S + K' (exp(G[last] - G) U)
//
// So only the last two lines go from chunk to chunk, and all is matrix products.
//
//   mixing      [rows, VALUE_HEADS, 2, CHUNK]: a token's row of P, then of T
//   gates       [rows, VALUE_HEADS]
//   boundaries  [slots + rows / CHUNK + 1, VALUE_HEADS, HEAD_DIM, HEAD_DIM]: in the backward pass, S' or the gradient
//               by it between two chunks, in 16 bits. It lies in squares of 8 x 8, as a warp holds them
#pragma once
#include "delta_state.cuh"

static_assert(2 * CHUNK == HEAD_DIM, "a token's rows of P and T make up one head");
constexpr int CHUNK_BLOCKS = CHUNK / 16;
// The first block of columns of each, in a tile of `mixing`.
constexpr int P_AT = 0, T_AT = CHUNK_BLOCKS;

using ChunkTile = Tile<CHUNK, HEAD_DIM>;

// Rows with consecutive positions: a prefix, an answer, or what the engine appends to one sequence.
struct DeltaSegment {
    int start;
    int rows;
    int source;  // the slot of the state before it
    int target;  // the slot for the state after it
    // The rest is for the learner, where a prefix's rows and its answers' are in the same buffers.
    int prefix_end;
    int prefix_rows;
    int first_follower;  // among the segments
    int followers;
    int gradient_slot;   // for the gradient by the state before it
    int adds_gradient;   // an earlier launch left another answer's there
    int follower_slots;  // so many after `target` hold the gradient by the state after it, in parts
};

struct DeltaChunk {
    int segment;
    int offset;  // in the segment
};

struct Chunk {
    DeltaSegment segment;
    int offset;

    static DEVICE Chunk of(const DeltaSegment* segments, DeltaChunk at) { return {segments[at.segment], at.offset}; }

    // 64-bit, as a buffer of a long micro-batch may pass 2^31 elements.
    DEVICE u64 start() const { return segment.start + offset; }
    DEVICE int rows() const { return min(CHUNK, segment.rows - offset); }

    // Those at a segment's ends take its slots' numbers. No two of the others are within CHUNK rows of each other.
    DEVICE int boundary_before(int slots) const { return offset > 0 ? slots + (int)(start() / CHUNK) : segment.source; }
    DEVICE int boundary_after(int slots) const {
        return offset + CHUNK < segment.rows ? slots + (int)(start() / CHUNK) + 1 : segment.target;
    }

    // Where its first token has a value head, in a buffer of `[rows, VALUE_HEADS, HEAD_DIM]`.
    DEVICE u64 head_at(int head) const { return start() * VALUE_WIDTH + head * HEAD_DIM; }

    DEVICE void copy_part(ChunkTile& to, const half* qkv, Part part, int head) const {
        to.copy_from(qkv + start() * CONV_WIDTH + conv_head(part, head) * HEAD_DIM, CONV_WIDTH, rows());
    }
};

// One token's, for one head. `copy_gates` gives zeros past a chunk's end.
struct alignas(16) DeltaGates {
    float beta;
    float log_decay;   // G
    float from_start;  // exp(G)
    float to_end;      // exp(G[last] - G)
};

DEVICE void copy_gates(DeltaGates (&to)[CHUNK], const DeltaGates* gates, const Chunk& chunk, int head) {
    const bool exists = threadIdx.x < chunk.rows();
    const DeltaGates* from = gates + (chunk.start() + (exists ? threadIdx.x : 0)) * VALUE_HEADS + head;
    if (threadIdx.x < CHUNK) copy_async<16>(to + threadIdx.x, from, exists);
}

DEVICE u64 boundary_at(int boundary, int head) { return ((u64)boundary * VALUE_HEADS + head) * HEAD_DIM * HEAD_DIM; }

// In a boundary, the square with these eighths of a value channel and a key channel.
DEVICE int square_at(int value_eighth, int key_eighth) { return (value_eighth * HEAD_DIM / 8 + key_eighth) * 64; }

// The sum over this lane and those before it.
DEVICE float inclusive_sum(float value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(FULL_MASK, value, distance);
        if (lane_id() >= distance) value += earlier;
    }
    return value;
}

// `d_heads` is [rows, PARTS, VALUE_HEADS, HEAD_DIM]: each value head's gradient by its query, its key and W.
constexpr int D_HEADS_WIDTH = PARTS * VALUE_WIDTH;
DEVICE u64 d_head_at(u64 row, int part, int head) { return row * D_HEADS_WIDTH + part * VALUE_WIDTH + head * HEAD_DIM; }
