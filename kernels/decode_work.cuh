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
    const float* qkv;       // [rows, QKV_WIDTH], as the projection left it
    const DecodeRow* rows;  // [rows]
    const u32* page_tables;
    u8* pages;                   // as in kv_page.cuh
    const float* cos_sin;        // as in head_vector.cuh
    const float* norms_or_bias;  // likewise
    float eps;
    half* out;                     // [rows, HEADS, HEAD_DIM]
    float* workspace;              // [rows, HEADS, max_splits, PARTIAL_WIDTH]
    u32* arrivals;                 // [rows, gridDim.x], zero between kernels
    const CascadeMember* cascade;  // [rows], with CASCADE
};

constexpr int WARPS = THREADS / 32;
// The N side of an mma holds MAX_SLOTS queries. A larger group of heads takes several blocks.
static_assert(MAX_SLOTS == 8);
constexpr int BLOCKS_PER_KV_HEAD = div_ceil(GROUP_HEADS, MAX_SLOTS);
constexpr int BLOCK_HEADS = div_ceil(GROUP_HEADS, BLOCKS_PER_KV_HEAD);
constexpr bool CASCADE = CASCADE_ROWS > 1;
// A block's queries: [CASCADE_ROWS, BLOCK_HEADS].
constexpr int SLOTS = CASCADE_ROWS * BLOCK_HEADS;
static_assert(SLOTS <= MAX_SLOTS);
// Fewer pages than this are not worth a split of their own.
constexpr int MIN_SPLIT_PAGES = 4 * WARPS;

// A row's pages are indexed as in its table: the prefix's, then its own. The grid is [KV_HEADS BLOCKS_PER_KV_HEAD,
// rows, splits]. In a cascade its last size is 1, and the members are the splits.
struct Work {
    int kv_head, first_head;
    int heads;  // of the BLOCK_HEADS, those that exist
    DecodeRow row;
    int prefix_pages;
    int newest_page;         // gets this step's key and value
    int first_row, members;  // of the cascade, or the row itself and 1
    int split, splits, max_splits;

    DEVICE Work(const DecodeAttentionParams& p) {
        const int earlier_heads = blockIdx.x % BLOCKS_PER_KV_HEAD * BLOCK_HEADS;
        kv_head = blockIdx.x / BLOCKS_PER_KV_HEAD;
        first_head = kv_head * GROUP_HEADS + earlier_heads;
        heads = min(BLOCK_HEADS, GROUP_HEADS - earlier_heads);
        row = p.rows[blockIdx.y];
        prefix_pages = div_ceil(row.prefix_tokens, PAGE_TOKENS);
        newest_page = prefix_pages + row.own_tokens / PAGE_TOKENS;
        const CascadeMember member = CASCADE ? p.cascade[blockIdx.y] : CascadeMember{};
        first_row = blockIdx.y - member.before;
        members = member.before + 1 + member.after;
        split = CASCADE ? member.before : blockIdx.z;
        max_splits = CASCADE ? CASCADE_ROWS : gridDim.z;
        splits = CASCADE ? members : min(max_splits, div_ceil(newest_page + 1, MIN_SPLIT_PAGES));
    }

    // A row that is over still owes its split of the prefix to the rest of its cascade.
    DEVICE bool is_needed(const DecodeRow* rows) const {
        bool any_runs = false;
        UNROLL for (int i = 0; i < CASCADE_ROWS; ++i) any_runs |= rows[first_row + min(i, members - 1)].running();
        return any_runs && split < splits;
    }

    // A slot's head in `out`, counted from the block's first.
    static DEVICE int head_of(int slot) { return CASCADE ? slot / BLOCK_HEADS * HEADS + slot % BLOCK_HEADS : slot; }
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
        const int tokens = in_prefix(index) ? work.row.prefix_tokens - PAGE_TOKENS * (index - shift)
                                            : work.row.own_tokens + 1 - PAGE_TOKENS * (index - work.prefix_pages);
        return {bytes(number), index < end ? tokens : 0};
    }
};
