// What decode attention takes, and which queries and pages a block has. decode_attention.cu describes the whole.
#pragma once
#include "decode_row.cuh"
#include "kv_fragments.cuh"

// How many rows of its cascade lie before and after a row.
struct alignas(8) CascadeMember {
    int before;
    int after;
};

struct DecodeAttentionParams {
    const float* qkv;       // [tokens, QKV_WIDTH], as the projection left it. Without drafts, a row has one token
    const DecodeRow* rows;  // [rows]
    int batch;              // the rows
    const u32* page_tables;
    u8* pages;                   // as in kv_page.cuh
    const float* cos_sin;        // as in head_vector.cuh
    const float* norms_or_bias;  // likewise
    float eps;
    half* out;                     // [tokens, HEADS, HEAD_DIM]
    float* workspace;              // [tokens, HEADS, max_splits, PARTIAL_WIDTH]
    u32* arrivals;                 // [rows, gridDim.x], zero between kernels
    const CascadeMember* cascade;  // [rows], with CASCADE
    const SlotSpan* spans;         // [rows], with DRAFTS: each one's tokens
};

// A block takes one row with all its warps, or BLOCK_ROWS rows with one warp each.
constexpr int ROW_THREADS = THREADS / BLOCK_ROWS, WARPS = ROW_THREADS / 32;
static_assert(BLOCK_ROWS == 1 || WARPS == 1 && CASCADE_ROWS == 1);

DEVICE int row_in_block() { return BLOCK_ROWS > 1 ? threadIdx.x / ROW_THREADS : 0; }
DEVICE int batch_row() { return blockIdx.y * BLOCK_ROWS + row_in_block(); }
DEVICE int row_thread() { return BLOCK_ROWS > 1 ? threadIdx.x % ROW_THREADS : threadIdx.x; }

DEVICE void sync_row() {
    if (BLOCK_ROWS > 1) __syncwarp();
    else __syncthreads();
}

// The N side of an mma holds MAX_SLOTS queries. A larger group of heads takes several blocks.
static_assert(MAX_SLOTS == 8);
constexpr int BLOCKS_PER_KV_HEAD = div_ceil(GROUP_HEADS, MAX_SLOTS);
constexpr int BLOCK_HEADS = div_ceil(GROUP_HEADS, BLOCKS_PER_KV_HEAD);
constexpr bool CASCADE = CASCADE_ROWS > 1;
// A row feeds up to MAX_FED tokens. They are cut into tiles of POSITIONS, and each tile takes blocks of its own.
constexpr bool DRAFTS = MAX_FED > 1;
constexpr int TILES = div_ceil(MAX_FED, POSITIONS);
// A block's queries: [MEMBERS, BLOCK_HEADS]. The members are a cascade's rows, or a tile's positions.
constexpr int MEMBERS = CASCADE_ROWS * POSITIONS, SLOTS = MEMBERS * BLOCK_HEADS;
static_assert(SLOTS <= MAX_SLOTS && !(CASCADE && DRAFTS));
// Fewer pages than this are not worth a split of their own.
constexpr int MIN_SPLIT_PAGES = 4 * WARPS;

// A row's pages are indexed as in its table: the prefix's, then its own. The grid is [KV_HEADS BLOCKS_PER_KV_HEAD
// TILES, rows / BLOCK_ROWS, splits]. In a cascade its last size is 1, and the members are the splits.
struct Work {
    int kv_head, first_head;
    int heads;  // of the BLOCK_HEADS, those that exist
    DecodeRow row;
    int first_member, members;  // as tokens of the batch
    int fed;                    // the row's tokens of this step, up to the block's last
    int prefix_pages;
    int first_new_page, newest_page;  // get their keys and values
    int split, splits, max_splits;

    DEVICE Work(const DecodeAttentionParams& p) {
        const int head_block = blockIdx.x / TILES, earlier_heads = head_block % BLOCKS_PER_KV_HEAD * BLOCK_HEADS;
        kv_head = head_block / BLOCKS_PER_KV_HEAD;
        first_head = kv_head * GROUP_HEADS + earlier_heads;
        heads = min(BLOCK_HEADS, GROUP_HEADS - earlier_heads);
        row = p.rows[batch_row()];
        const CascadeMember member = CASCADE ? p.cascade[blockIdx.y] : CascadeMember{};
        if (DRAFTS) {
            const SlotSpan span = p.spans[batch_row()];
            const int earlier = blockIdx.x % TILES * POSITIONS;
            first_member = span.first + earlier;
            members = min(POSITIONS, span.count - earlier);
            fed = earlier + members;
        } else {
            first_member = batch_row() - member.before;
            members = member.before + 1 + member.after;
            fed = 1;
        }
        prefix_pages = div_ceil(row.prefix_tokens, PAGE_TOKENS);
        first_new_page = page_of(0);
        newest_page = page_of(fed - 1);
        split = CASCADE ? member.before : blockIdx.z;
        max_splits = CASCADE ? CASCADE_ROWS : gridDim.z;
        splits = CASCADE ? members : min(max_splits, div_ceil(newest_page + 1, MIN_SPLIT_PAGES));
    }

    // Of one of the tokens that the row feeds.
    DEVICE int page_of(int token) const { return prefix_pages + (row.own_tokens + token) / PAGE_TOKENS; }

    // A row that is over still owes its split of the prefix to the rest of its cascade.
    DEVICE bool is_needed(const DecodeRow* rows) const {
        bool any_runs = DRAFTS && members > 0;
        if (!DRAFTS) {
            UNROLL for (int i = 0; i < CASCADE_ROWS; ++i) any_runs |= rows[first_member + min(i, members - 1)].running();
        }
        return any_runs && split < splits;
    }

    // Slots without a member repeat the last one.
    DEVICE int member_of(int slot) const { return MEMBERS > 1 ? min(slot / BLOCK_HEADS, members - 1) : 0; }

    // Of the `tokens` of one of the row's own pages, those that a slot's query sees.
    DEVICE int visible(int slot, int tokens) const {
        if (CASCADE) return slot / BLOCK_HEADS == split ? tokens : 0;
        return tokens - (members - 1 - member_of(slot));
    }

    // A slot's head in `out`, counted from the block's first.
    static DEVICE int head_of(int slot) { return MEMBERS > 1 ? slot / BLOCK_HEADS * HEADS + slot % BLOCK_HEADS : slot; }
};

// The pages that a block reads, as the indices from `begin` to `end`. A cascade's member reads one split of the prefix
// and then all of its own pages. To make those one range, its prefix pages are indexed `shift` too high.
struct PageRange {
    const DecodeAttentionParams& p;
    const Work& work;
    int shift, begin, end;

    DEVICE PageRange(const DecodeAttentionParams& p, const Work& work) : p(p), work(work) {
        const int split_pages = CASCADE ? work.prefix_pages : work.newest_page + 1;
        const int split_end = split_pages * (work.split + 1) / work.splits;
        shift = CASCADE ? work.prefix_pages - split_end : 0;
        // A member that is over leaves its own pages alone: it may have no page for another token.
        end = !CASCADE ? split_end : work.row.running() ? work.newest_page + 1 : work.prefix_pages;
        begin = split_pages * work.split / work.splits + shift;
    }

    DEVICE bool in_prefix(int index) const { return index < work.prefix_pages; }

    // Apart from `page`, so that the table can be read a step ahead. Past the end it is any page, and nothing is read.
    DEVICE u32 number(int index) const {
        return index < end ? p.page_tables[work.row.table + index - in_prefix(index) * shift] : 0;
    }

    DEVICE u8* bytes(u32 number) const { return page_head(p.pages, number, work.kv_head); }

    DEVICE Page page(int index, u32 number) const {
        const int own_index = index - work.prefix_pages;
        const int tokens = in_prefix(index) ? work.row.prefix_tokens - PAGE_TOKENS * (index - shift)
                                            : work.row.own_tokens + work.fed - PAGE_TOKENS * own_index;
        return {bytes(number), index < end ? tokens : 0};
    }
};
