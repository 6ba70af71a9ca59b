// What FlashAttention's forward and backward kernels share.
//
// Rows are packed without padding into segments: prefixes and answers. A row attends to its own segment up to itself,
// and an answer also to all of its prefix. The host cuts each segment into tiles of TILE rows, one for each block.
//
//   qkv     [rows, QKV_WIDTH], as in heads.cuh
//   a tile  [TILE, HEAD_DIM] halves of one head, in shared memory as warpgroup.cuh lays them out
//
// Scores are scaled to powers of two, so that the softmax needs only exp2. Offsets of rows are 64-bit, as a buffer of a
// long micro-batch may pass 2^31 elements.
#pragma once
#include "heads.cuh"
#include "warpgroup.cuh"

static_assert(TILE == 64, "a tile is one warpgroup's product");
constexpr int TILE_BYTES = TILE * HEAD_DIM * sizeof(half);

// Up to TILE rows that one step of a block's loop visits.
struct Span {
    int start, rows;
    bool diagonal;  // they are the block's own rows, so the causal mask applies
};

// Up to TILE rows of one segment.
struct AttentionTile {
    int segment;  // its first row
    int segment_rows;
    int offset;  // of the tile in the segment
    // For queries, the prefix that they attend to. For a prefix's keys, the answers that attend to them.
    int linked;
    int linked_rows;

    DEVICE int start() const { return segment + offset; }
    DEVICE int rows() const { return min(TILE, segment_rows - offset); }
    DEVICE int linked_spans() const { return div_ceil(linked_rows, TILE); }

    // The keys that a tile of queries sees.
    DEVICE int key_spans() const { return linked_spans() + offset / TILE + 1; }
    DEVICE Span key_span(int index) const { return span(index, 0); }

    // The queries that see a tile of keys.
    DEVICE int query_spans() const { return linked_spans() + div_ceil(segment_rows - offset, TILE); }
    DEVICE Span query_span(int index) const { return span(index, offset); }

    // The linked rows first, then the segment's from row `from` on.
    DEVICE Span span(int index, int from) const {
        if (index < linked_spans()) return {linked + TILE * index, min(TILE, linked_rows - TILE * index), false};
        const int at = from + TILE * (index - linked_spans());
        return {segment + at, min(TILE, segment_rows - at), at == offset};
    }
};

// Shared memory starts with STAGED_TILES, through which a block's loop streams, and then has the tiles that the block
// keeps throughout. Usually there are two stages of two tiles, which the steps use in turn. With WIDE_HEADS a small
// card holds only three tiles in all, so a block waits for each copy, and leaves it to other blocks to fill that time.
DEVICE u8* stage(int step) { return dynamic_shared() + (WIDE_HEADS ? 0 : step % 2 * 2 * TILE_BYTES); }
DEVICE u8* kept_tile(u32 index) { return dynamic_shared() + (STAGED_TILES + index) * TILE_BYTES; }

DEVICE float softmax_scale() { return rsqrtf(HEAD_DIM); }

template <int LOADERS>
DEVICE void copy_head(u8* tile, const half* head, int stride, int start, int rows) {
    copy_tile<TILE, HEAD_DIM / SLAB_WIDTH, LOADERS>(tile, head + (u64)start * stride, stride, rows);
}

// To two tiles, one after the other.
DEVICE void copy_keys_and_values(u8* tiles, const half* qkv, int kv_head, int start, int rows) {
    const half* keys = qkv + KEYS_START + kv_head * HEAD_DIM;
    copy_head<THREADS>(tiles, keys, QKV_WIDTH, start, rows);
    copy_head<THREADS>(tiles + TILE_BYTES, keys + KV_WIDTH, QKV_WIDTH, start, rows);
}

// Starts copying the keys and values of one step of a loop over `key_spans`, if there is such a step.
DEVICE void prefetch_keys_and_values(const half* qkv, const AttentionTile& queries, int head, int step) {
    const Span span = queries.key_span(step);
    if (step < queries.key_spans()) copy_keys_and_values(stage(step), qkv, head / GROUP_HEADS, span.start, span.rows);
    commit_copies();
}

// For scores of queries by keys.
DEVICE void mask_scores(float (&scores)[32], Span keys) {
    if (keys.rows == TILE && !keys.diagonal) return;
    UNROLL for (int i = 0; i < 32; ++i)
        if (acc_column(i) >= keys.rows || keys.diagonal && acc_column(i) > acc_row(i)) scores[i] = MINUS_HUGE;
}

// A product's accumulators as the A fragments of the next, whose layout they already have.
DEVICE void to_fragments(u32 (&a)[4][4], const float (&acc)[32]) {
    UNROLL for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = pack(acc[2 * i], acc[2 * i + 1]);
}

// Scales a thread's upper and lower row, and writes them to one head of the tile's rows. They pass through `staging`,
// a tile that nothing reads any longer, so that global memory gets 16 bytes a lane.
DEVICE void write_head(half* head, int stride, const AttentionTile& tile, u8* staging, const float (&acc)[HEAD_DIM / 2],
                       float upper_factor, float lower_factor) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 2) {
        const float factor = acc_is_lower(i) ? lower_factor : upper_factor;
        u8* to = staging + chunk_offset<TILE>(acc_row(i), i / 4) + threadIdx.x % 4 * 4;
        *(u32*)to = pack(acc[i] * factor, acc[i + 1] * factor);
    }
    __syncwarp();  // is enough, as a warp reads back only its own 16 rows
    constexpr int CHUNKS = HEAD_DIM / 8;
    UNROLL for (int at = 0; at < 16 * CHUNKS; at += 32) {
        const int row = threadIdx.x / 32 % 4 * 16 + (at + threadIdx.x % 32) / CHUNKS, chunk = threadIdx.x % CHUNKS;
        if (row < tile.rows())
            *(uint4*)(head + (u64)(tile.start() + row) * stride + 8 * chunk) =
                *(const uint4*)(staging + chunk_offset<TILE>(row, chunk));
    }
}
