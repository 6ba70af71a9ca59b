// What flash attention's forward and backward kernels share. Rows are packed without padding into segments: prefixes
// and answers. A row attends to its own segment up to itself, and an answer also to all of its prefix.
#pragma once
#include "warpgroup.cuh"

constexpr int TILE = 64;
constexpr int TILE_BYTES = TILE * HEAD_DIM * 2;
constexpr int GROUP_HEADS = HEADS / KV_HEADS;
constexpr int Q_WIDTH = HEADS * HEAD_DIM;
constexpr int KV_WIDTH = KV_HEADS * HEAD_DIM;
constexpr int QKV_WIDTH = Q_WIDTH + 2 * KV_WIDTH;

struct Span {
    int start, rows;
    bool diagonal;
};

// Up to 64 rows of one segment. Mirrors `AttentionTile` on the host.
struct Tile {
    int segment, segment_rows, offset;
    // For queries, the prefix that they attend to. For a prefix's keys, the answers that attend to them.
    int linked, linked_rows;

    DEVICE int start() const { return segment + offset; }
    DEVICE int rows() const { return min(TILE, segment_rows - offset); }
    DEVICE int linked_spans() const { return div_ceil(linked_rows, TILE); }

    // The linked rows first, then the segment's from row `from` on.
    DEVICE Span span(int index, int from) const {
        if (index < linked_spans()) return {linked + TILE * index, min(TILE, linked_rows - TILE * index), false};
        const int at = from + TILE * (index - linked_spans());
        return {segment + at, min(TILE, segment_rows - at), at == offset};
    }
};

DEVICE float score_to_log2() { return LOG2_E * rsqrtf(HEAD_DIM); }

DEVICE int sum_row(int i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
DEVICE int sum_column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <int LOADERS>
DEVICE void copy_head(u8* tile, const half* head, int stride, int start, int rows) {
    copy_tile<TILE, HEAD_DIM / SLAB_WIDTH, LOADERS>(tile, head + (u64)start * stride, stride, rows);
}

DEVICE void copy_keys_and_values(u8* tiles, const half* qkv, int kv_head, int start, int rows) {
    const half* keys = qkv + Q_WIDTH + kv_head * HEAD_DIM;
    copy_head<THREADS>(tiles, keys, QKV_WIDTH, start, rows);
    copy_head<THREADS>(tiles + TILE_BYTES, keys + KV_WIDTH, QKV_WIDTH, start, rows);
}

// For scores of queries by keys.
DEVICE void mask_scores(float (&scores)[32], Span keys) {
    if (keys.rows == TILE && !keys.diagonal) return;
    UNROLL for (int i = 0; i < 32; ++i)
        if (sum_column(i) >= keys.rows || keys.diagonal && sum_column(i) > sum_row(i)) scores[i] = MINUS_HUGE;
}

// A product's sums as the left operand of the next.
DEVICE void to_operands(u32 (&a)[4][4], const float (&sums)[32]) {
    UNROLL for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = pack(sums[2 * i], sums[2 * i + 1]);
}

// Writes whole rows at once, by way of a tile that nothing reads any longer.
DEVICE void write_head(half* head, int stride, const Tile& tile, u8* staging, const float (&sums)[HEAD_DIM / 2],
                       float upper_factor, float lower_factor) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i += 2) {
        const float factor = i / 2 % 2 ? lower_factor : upper_factor;
        *(u32*)(staging + chunk_offset<TILE>(sum_row(i), i / 4) + threadIdx.x % 4 * 4) = pack(sums[i] * factor, sums[i + 1] * factor);
    }
    __syncwarp();
    constexpr int CHUNKS = HEAD_DIM / 8;
    UNROLL for (int at = 0; at < 16 * CHUNKS; at += 32) {
        const int row = threadIdx.x / 32 % 4 * 16 + (at + threadIdx.x % 32) / CHUNKS, chunk = threadIdx.x % CHUNKS;
        if (row < tile.rows())
            *(uint4*)(head + (u64)(tile.start() + row) * stride + 8 * chunk) = *(const uint4*)(staging + chunk_offset<TILE>(row, chunk));
    }
}
