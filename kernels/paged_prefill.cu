// FlashAttention's forward pass for tokens that follow cached ones, as in vLLM's chunked prefill. Their own keys and
// values are in the pages already (store_kv.cu), so all keys come from there, four pages to a tile.
//
// Grid: [HEADS / BLOCK_HEADS, tiles].
#include "flash_forward.cuh"
#include "kv_page.cuh"

constexpr int TILE_PAGES = TILE / PAGE_TOKENS;

// Up to TILE new tokens of one sequence.
struct PagedTile {
    int start, rows;    // in `qkv`
    int prefix_tokens;  // as in DecodeRow
    int own_tokens;     // before the tile's first
    int table;
};

struct PagedPrefillParams {
    const half* qkv;         // [rows, QKV_WIDTH], after RoPE
    const PagedTile* tiles;  // [tiles]
    const u32* page_tables;
    u8* pages;
    const float* norms_or_bias;
    half* out;  // [rows, HEADS, HEAD_DIM]
};

// Starts copying 8 channels of a key or a value, or zeros. int8 is converted on the way, and so copied at once.
DEVICE void copy_chunk(u8* to, const u8* page, int token, int chunk, bool value, bool valid) {
    const int byte = chunk * (INT8 ? 8 : 16);
    const u8* from = page + (value ? value_offset(token, byte) : key_offset(token, byte));
    if (!INT8) return copy_async<16>(to, from, valid);
    float channels[8] = {};
    if (valid) {
        const auto codes = *(const Vector<u8, 8>*)from;
        const float unit = *(const float*)(page + scale_offset(token, value)) / LARGEST_CODE;
        UNROLL for (int i = 0; i < 8; ++i) channels[i] = (codes.at[i] - CODE_BIAS) * unit;
    }
    store<8>((half*)to, channels);
}

// The prefix's tokens, and then the sequence's own up to the tile's last.
struct PagedKeys {
    const PagedPrefillParams& p;
    PagedTile tile;
    int kv_head;

    struct Step {
        int first_page;  // in the sequence's table
        int keys;
        int lead;  // a query sees the keys up to its own row plus this
    };

    DEVICE int prefix_steps() const { return div_ceil(tile.prefix_tokens, TILE); }
    DEVICE int steps() const { return prefix_steps() + div_ceil(tile.own_tokens + tile.rows, TILE); }

    DEVICE Step at(int step) const {
        if (step < prefix_steps()) return {TILE_PAGES * step, min(TILE, tile.prefix_tokens - TILE * step), TILE};
        const int own_step = step - prefix_steps(), lead = tile.own_tokens - TILE * own_step;
        return {div_ceil(tile.prefix_tokens, PAGE_TOKENS) + TILE_PAGES * own_step, min(TILE, lead + tile.rows), lead};
    }

    DEVICE void prefetch(int step) const {
        constexpr int CHUNKS = HEAD_DIM / 8;
        const Step span = at(step);
        const u32* table = p.page_tables + tile.table + span.first_page;
        for (int index = threadIdx.x; step < steps() && index < TILE * CHUNKS; index += THREADS) {
            const int key = index / CHUNKS, chunk = index % CHUNKS;
            const u8* page = page_head(p.pages, table[min(key, span.keys - 1) / PAGE_TOKENS], kv_head);
            u8* to = stage(step) + chunk_offset<TILE>(key, chunk);
            copy_chunk(to, page, key % PAGE_TOKENS, chunk, false, key < span.keys);
            copy_chunk(to + TILE_BYTES, page, key % PAGE_TOKENS, chunk, true, key < span.keys);
        }
        commit_copies();
    }

    DEVICE void mask(float (&scores)[32], int step) const {
        const Step span = at(step);
        if (span.keys == TILE && span.lead >= TILE) return;
        UNROLL for (int i = 0; i < 32; ++i)
            if (acc_column(i) >= span.keys || acc_column(i) > acc_row(i) + span.lead) scores[i] = MINUS_HUGE;
    }
};

// The queries must take the same change as int8's keys did. Rows past the tile's end repeat its last.
DEVICE void copy_spread_queries(u8* queries, const PagedPrefillParams& p, const PagedTile& tile, int head) {
    for (int row = threadIdx.x % WARPGROUP_THREADS / HEAD_LANES; row < TILE; row += WARPGROUP_THREADS / HEAD_LANES) {
        const u64 at = (u64)(tile.start + min(row, tile.rows - 1)) * QKV_WIDTH + head_start(head);
        HeadVector vector = HeadVector::read(p.qkv + at);
        spread_outliers(vector, head, p.norms_or_bias);
        UNROLL for (int side = 0; side < 2; ++side)
            store<8>((half*)(queries + chunk_offset<TILE>(row, first_channel(side) / 8)), vector.at + 8 * side);
    }
}

KERNEL(THREADS) paged_prefill(const __grid_constant__ PagedPrefillParams p) {
    const PagedTile tile = p.tiles[blockIdx.y];
    const int head = own_query_head();
    if (INT8) copy_spread_queries(own_queries(), p, tile, head);
    else copy_head<WARPGROUP_THREADS>(own_queries(), p.qkv + head_start(head), QKV_WIDTH, tile.start, tile.rows);
    FlashForward flash;
    flash.attend(PagedKeys{p, tile, head / GROUP_HEADS});
    flash.write(p.out, p.qkv, AttentionTile{tile.start, tile.rows});
}
