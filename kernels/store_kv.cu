// Copies given tokens' keys and values into their pages (kv_page.cuh). One block a token.
#include "kv_page.cuh"

static_assert(THREADS >= 2 * KV_HEADS * HEAD_LANES);

struct StoreKvParams {
    const half* qkv;   // [tokens, QKV_WIDTH], after RoPE
    const u32* slots;  // [tokens]: PAGE_TOKENS page + the place in it, as vLLM's slot mapping
    const float* norms_or_bias;
    u8* pages;
};

KERNEL(THREADS) store_kv(const StoreKvParams p) {
    // Counts the keys' heads, and then the values'.
    const int index = threadIdx.x / HEAD_LANES, head = min(HEADS + index, QKV_HEADS - 1);
    HeadVector vector = HeadVector::read(p.qkv + (u64)blockIdx.x * QKV_WIDTH + head_start(head));
    if (INT8) spread_outliers(vector, head, p.norms_or_bias);
    const u32 slot = p.slots[blockIdx.x];
    u8* page = page_head(p.pages, slot / PAGE_TOKENS, index % KV_HEADS);
    store_in_page(page, slot % PAGE_TOKENS, vector, is_value(head), index < 2 * KV_HEADS);
}
