// Copies a prefill's keys and values into their pages. One block a token; a slot is 16 page + token.
#include "kv_page.cuh"

static_assert(THREADS >= 2 * KV_HEADS * HEAD_LANES);

KERNEL(THREADS) store_prefix(const half* prepared, const u32* slots, const float* vectors, u8* pages) {
    const int index = threadIdx.x / HEAD_LANES, head = min(HEADS + index, QKV_HEADS - 1);
    HeadVector vector = HeadVector::read(prepared + (u64)blockIdx.x * QKV_WIDTH + head * HEAD_DIM);
    if (INT8) spread_outliers(vector, head, vectors);
    const u32 slot = slots[blockIdx.x];
    store_in_page(page_head(pages, slot / PAGE_TOKENS, index % KV_HEADS), slot % PAGE_TOKENS, vector, is_value(head),
                  index < 2 * KV_HEADS);
}
