// One decode step of paged attention, fused with bias, q/k norm, RoPE, the write of the new key and value, and any gate.
//
// A block takes one KV head of one row, with up to 8 of its query heads. Each warp streams whole pages straight into
// mma fragments (kv_fragments.cuh), with an online softmax of its own. The rows of a group are adjacent and run
// together, so their prompt's pages come from device memory once, and from L2 after that.
//
// A large batch with many KV heads is bound by those reads from L2, and by the starts of its many short blocks. There a
// block takes several neighbouring rows instead, with one warp each, and they share their prompt through L1.
//
// Several blocks may share a query's keys (decode_work.cuh), in one of two ways:
//
//   split-KV  as in Flash-Decoding, a small batch splits each row's pages among gridDim.z blocks
//   cascade   as in FlashInfer, up to CASCADE_ROWS rows with one long prefix attend to it together. Each member's block
//             holds the queries of all, and reads one split of the prefix and then its own row's pages
//
// With drafts a row feeds several tokens, and a block holds the queries of a tile of them, under a causal mask. Each
// block writes all the new keys and values that it reads. Where two write the same place, they write the same bytes.
//
// The stages: prepare_heads, attend_page for each page, merge_warps and, in the last block to arrive, merge_splits.
#include "decode_work.cuh"

// Attention over some of a query's keys: the sum of weighted values, then the row max and the row sum, then padding.
static_assert(PARTIAL_WIDTH >= HEAD_DIM + 2 && PARTIAL_WIDTH % 4 == 0);
using WarpPartials = float[WARPS][SLOTS][PARTIAL_WIDTH];
using Queries = half[SLOTS][HEAD_DIM];

// The queries' slots are followed by one for each new key and each new value. Often one round prepares them all.
constexpr int ROUND_SLOTS = ROW_THREADS / HEAD_LANES;
constexpr bool ONE_ROUND = !DRAFTS && SLOTS + 2 <= ROUND_SLOTS;

// Slots past the last repeat it, as the whole warp must take part in the sums.
DEVICE void prepare_slot(const DecodeAttentionParams& p, const Work& work, const PageRange& range, int slot,
                         Queries& queries) {
    const bool is_query = slot < SLOTS, value = !is_query && (slot - SLOTS) % 2;
    const int head = is_query ? work.first_head + min(slot % BLOCK_HEADS, work.heads - 1)
                              : HEADS + work.kv_head + value * KV_HEADS;
    // Which of the row's tokens of this step it is, and which of the batch's.
    int fed = 0, token = is_query ? work.first_member + work.member_of(slot) : batch_row();
    if (DRAFTS) {
        const int before_tile = work.fed - work.members;
        fed = is_query ? before_tile + work.member_of(slot) : min((slot - SLOTS) / 2, work.fed - 1);
        token = work.first_member - before_tile + fed;
    }
    const int own_tokens = (CASCADE ? p.rows[token] : work.row).own_tokens + fed, index = work.page_of(fed);
    const HeadVector weights = head_weights(p.norms_or_bias, head);
    const HeadVector cos_sin = read_cos_sin(p.cos_sin, work.row.prefix_tokens + own_tokens, head);
    u8* page = range.bytes(range.number(index));

    await_previous_kernel();
    HeadVector vector = HeadVector::read(p.qkv + (u64)token * QKV_WIDTH + head_start(head));
    prepare_head(vector, head, weights, cos_sin, p.eps);
    if (INT8) spread_outliers(vector, head, p.norms_or_bias);
    // The split that reads a page also writes it.
    const bool writes = !is_query && slot < SLOTS + 2 * work.fed && index >= range.begin && index < range.end;
    store_in_page(page, own_tokens % PAGE_TOKENS, vector, value, writes);
    if (is_query) {
        UNROLL for (int side = 0; side < 2; ++side)
            store<8, MMA_F16>(queries[slot] + first_channel(side), vector.at + 8 * side);
    }
}

// Stage 1: takes the block's queries to shared memory, and the new keys and values to their pages.
DEVICE void prepare_heads(const DecodeAttentionParams& p, const Work& work, const PageRange& range, Queries& queries) {
    const int warps_first_slot = row_thread() / 32 * (32 / HEAD_LANES);
    for (int round = 0; round + warps_first_slot < SLOTS + 2 * work.fed; round += ROUND_SLOTS) {
        prepare_slot(p, work, range, round + row_thread() / HEAD_LANES, queries);
        if (ONE_ROUND) break;
    }
}

// A warp's online softmax over its pages. For scores, a lane's query is slot lane / 4.
struct WarpAttention {
    // The A operand of Q K'. Eight queries fill only its upper rows, so the lower ones hold their next 16 channels,
    // and of each product only one half is used. Beside a page of WIDE_HEADS there are no registers left for it, and
    // each page reads it from shared memory again.
    u32 query[HEAD_DIM / 32][4];
    const half* own_query;
    const float scale_log2 = LOG2_E * rsqrtf(HEAD_DIM) / (INT8 ? LARGEST_CODE : 1);
    // O' is channels by queries: acc[2 own + c] is for channel `Values::channel(own)` and slot 2 (lane % 4) + c.
    float acc[HEAD_DIM / 4] = {};
    // In powers of two. The four lanes of a query each have a part of its sum.
    float row_max = MINUS_HUGE, row_sum = 0;

    DEVICE WarpAttention(const Queries& queries) : own_query(queries[min((int)threadIdx.x % 32 / 4, SLOTS - 1)]) {
        if (!WIDE_HEADS) {
            UNROLL for (int part = 0; part < HEAD_DIM / 32; ++part) load_query(part);
        }
    }

    // A part is four pairs of channels, which lie together.
    DEVICE void load_query(int part) {
        const auto pairs = *(const Vector<u32, 4>*)(own_query + Keys::channel(4 * part));
        UNROLL for (int pair = 0; pair < 4; ++pair) query[part][pair % 2 * 2 + pair / 2] = pairs.at[pair];
    }

    // Of the lane's four tokens. All but the page's first `visible` are masked.
    DEVICE void score(float (&scores)[4], const Keys& keys, int visible) {
        // For each 8 keys, two products: the first counts in its upper rows, and the second in its lower rows.
        float products[2][8] = {};
        UNROLL for (int pair = 0; pair < HEAD_DIM / 8; pair += 2) {
            if (WIDE_HEADS && pair % 4 == 0) load_query(pair / 4);
            UNROLL for (int j = 0; j < 2; ++j) {
                float* product = products[j] + pair % 4 * 2;
                mma<MMA_F16>(product, query[pair / 4], keys.operand(j, pair), keys.operand(j, pair + 1));
            }
        }
        UNROLL for (int i = 0; i < 4; ++i) {
            const float scale = INT8 ? scale_log2 * __uint_as_float(keys.scales[i]) : scale_log2;
            const float upper = products[i / 2][i % 2], lower = products[i / 2][6 + i % 2];
            scores[i] = lane_token(i) < visible ? (upper + lower) * scale : MINUS_HUGE;
        }
    }

    // Turns scores into weights, with the values' int8 scales folded in, and rescales what came before.
    DEVICE void softmax(float (&scores)[4], const Values& values, int tokens) {
        const float page_max = warp_max<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])));
        const float new_max = fmaxf(row_max, page_max), rescale = fast_exp2(row_max - new_max);
        row_max = new_max;
        row_sum *= rescale;
        UNROLL for (int i = 0; i < 4; ++i) {
            scores[i] = fast_exp2(scores[i] - row_max);
            row_sum += scores[i];
            // The scale of a token that the page lacks may be anything, even NaN.
            if (INT8) scores[i] = lane_token(i) < tokens ? scores[i] * __uint_as_float(values.scales[i]) : 0;
        }
        if (__any_sync(FULL_MASK, rescale != 1)) {
            // A lane's accumulators are for two other queries than its scores.
            const int source = threadIdx.x % 4 * 8;
            const float own[2] = {__shfl_sync(FULL_MASK, rescale, source), __shfl_sync(FULL_MASK, rescale, source + 4)};
            UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) acc[i] *= own[i % 2];
        }
    }

    // O' += V' P'. The scores' accumulators already have the layout of a B fragment.
    DEVICE void accumulate(const float (&weights)[4], const Values& values) {
        UNROLL for (int own = 0; own < HEAD_DIM / 8; own += 2) {
            const u32 a[4] = {values.operand(0, own), values.operand(0, own + 1), values.operand(1, own),
                              values.operand(1, own + 1)};
            const u32 first = pack<MMA_F16>(weights[0], weights[1]), second = pack<MMA_F16>(weights[2], weights[3]);
            mma<MMA_F16>(acc + 2 * own, a, first, second);
        }
    }

    // Stage 2. Keys and values are each replaced with the next page's as soon as they are used.
    DEVICE void attend_page(Keys& keys, Values& values, int tokens, int visible, Page next) {
        float scores[4];
        score(scores, keys, visible);
        keys.fetch(next);
        softmax(scores, values, tokens);
        accumulate(scores, values);
        values.fetch(next);
    }

    DEVICE void write(float (&partials)[SLOTS][PARTIAL_WIDTH]) const {
        const int lane = threadIdx.x % 32;
        const float2 statistics = make_float2(row_max, warp_sum<4>(row_sum));
        if (lane / 4 < SLOTS && lane % 4 == 0) *(float2*)(partials[lane / 4] + HEAD_DIM) = statistics;
        UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i)
            if (const int slot = lane % 4 * 2 + i % 2; slot < SLOTS) partials[slot][Values::channel(i / 2)] = acc[i];
    }
};

// Four channels of a query's output, merged from partials.
struct Merged {
    float values[4] = {}, row_max = MINUS_HUGE, row_sum = 0;

    // `statistics` is the partial's row max and row sum.
    DEVICE void add(float4 part, float2 statistics) {
        const float new_max = fmaxf(row_max, statistics.x);
        const float rescale = fast_exp2(row_max - new_max), part_scale = fast_exp2(statistics.x - new_max);
        values[0] = values[0] * rescale + part.x * part_scale;
        values[1] = values[1] * rescale + part.y * part_scale;
        values[2] = values[2] * rescale + part.z * part_scale;
        values[3] = values[3] * rescale + part.w * part_scale;
        row_sum = row_sum * rescale + statistics.y * part_scale;
        row_max = new_max;
    }

    DEVICE void write_partial(float* partial, int channel) const {
        store<4>(partial + channel, values);
        if (channel == 0) *(float2*)(partial + HEAD_DIM) = make_float2(row_max, row_sum);
    }
};

// Where the results of a block's heads go.
struct Destination {
    half* out;
    const float* gates;
    float* workspace;
    int max_splits;
    int elements;  // channels in all of the block's live slots

    DEVICE Destination(const DecodeAttentionParams& p, const Work& work) {
        const u64 first_head = (u64)work.first_member * HEADS + work.first_head;
        max_splits = work.max_splits;
        out = p.out + first_head * HEAD_DIM;
        gates = p.qkv + (u64)work.first_member * QKV_WIDTH + gate_start(work.first_head);
        workspace = p.workspace + first_head * max_splits * PARTIAL_WIDTH;
        elements = work.members * work.heads * HEAD_DIM;
    }

    DEVICE float* partial(int head, int split) const { return workspace + (head * max_splits + split) * PARTIAL_WIDTH; }

    DEVICE void write_output(Merged merged, int head, int channel) const {
        const float factor = __fdividef(INT8 ? 1.0f / LARGEST_CODE : 1.0f, merged.row_sum);
        UNROLL for (int i = 0; i < 4; ++i) merged.values[i] *= factor;
        if (GATED) {
            float gate[4];
            load<4>(gate, gates + head / HEADS * QKV_WIDTH + head_start(head % HEADS) + channel);
            UNROLL for (int i = 0; i < 4; ++i) merged.values[i] *= sigmoid(gate[i]);
        }
        store<4>(out + head * HEAD_DIM + channel, merged.values);
    }
};

// Stage 3: to the output if the block is the only split, and otherwise to the workspace.
DEVICE void merge_warps(const Work& work, const Destination& to, const WarpPartials& partials) {
    for (int at = 4 * row_thread(); at < to.elements; at += 4 * ROW_THREADS) {
        const int slot = at / HEAD_DIM, head = Work::head_of(slot), channel = at % HEAD_DIM;
        Merged merged;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) {
            const float* partial = partials[warp][slot];
            merged.add(*(const float4*)(partial + channel), *(const float2*)(partial + HEAD_DIM));
        }
        if (work.splits == 1) to.write_output(merged, head, channel);
        else merged.write_partial(to.partial(head, work.split), channel);
    }
}

// Stage 4: in the splits' order, whichever block does it. Several load together, so that their latencies overlap.
DEVICE void merge_splits(const Work& work, const Destination& to) {
    constexpr int RUN = INT8 ? 8 : 16;  // int8 runs more warps, each with fewer registers
    for (int at = 4 * threadIdx.x; at < to.elements; at += 4 * THREADS) {
        const int head = Work::head_of(at / HEAD_DIM), channel = at % HEAD_DIM;
        Merged merged;
        for (int first = 0; first < work.splits; first += RUN) {
            float4 parts[RUN];
            float2 statistics[RUN];
            UNROLL for (int i = 0; i < RUN; ++i) {
                const float* partial = to.partial(head, min(first + i, work.splits - 1));
                parts[i] = __ldcg((const float4*)(partial + channel));
                statistics[i] = __ldcg((const float2*)(partial + HEAD_DIM));
            }
            UNROLL for (int i = 0; i < RUN; ++i)
                if (first + i < work.splits) merged.add(parts[i], statistics[i]);
        }
        to.write_output(merged, head, channel);
    }
}

// The first blocks start while the projection still runs and memory is idle, so each warp asks for two pages.
DEVICE void prefetch_first_pages(const PageRange& range, int first_index) {
#if HOPPER
    const int lane = threadIdx.x % 32, index = first_index + lane * WARPS;
    if (blockIdx.y * gridDim.x * gridDim.z < EARLY_BLOCKS && lane < 2 && index < range.end)
        prefetch_to_l2(range.bytes(range.number(index)), PAGE_HEAD_BYTES);
#endif
}

KERNEL(THREADS, RESIDENT_WARPS * 32 / THREADS) decode_attention(const DecodeAttentionParams p) {
    __shared__ __align__(16) Queries block_queries[BLOCK_ROWS];
    __shared__ __align__(16) WarpPartials block_partials[BLOCK_ROWS];
    Queries& queries = block_queries[row_in_block()];
    WarpPartials& partials = block_partials[row_in_block()];
    const int warp = row_thread() / 32, lane = threadIdx.x % 32;
    if (BLOCK_ROWS > 1 && batch_row() >= p.batch) return;
    const Work work(p);
    if (!work.is_needed(p.rows)) {
        // A kernel counts as done when its blocks are, so one must wait, or the next could overtake the previous.
        if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_previous_kernel();
        return;
    }

    // The warps take the pages in turn. A page is fetched one turn ahead, and its number two.
    const PageRange range(p, work);
    int index = range.begin + warp;
    Page page = range.page(index, range.number(index));
    u32 next_number = range.number(index + WARPS);
    prefetch_first_pages(range, index);
    prepare_heads(p, work, range, queries);

    // Older pages are fetched at once, but new ones only after the barrier.
    const bool is_new = index >= work.first_new_page;
    const Page older = {page.bytes, is_new ? 0 : page.tokens};
    Keys keys = {};
    Values values = {};
    keys.fetch(older);
    values.fetch(older);
    await_previous_kernel();
    sync_row();  // the queries and the new pages are whole
    if (is_new) {
        keys.fetch(page);
        values.fetch(page);
    }

    WarpAttention attention(queries);
    for (; index < range.end; index += WARPS) {
        const Page next = range.page(index + WARPS, next_number);
        next_number = range.number(index + 2 * WARPS);
        const int visible = range.in_prefix(index) ? page.tokens : work.visible(lane / 4, page.tokens);
        attention.attend_page(keys, values, page.tokens, visible, next);
        page = next;
    }
    let_next_kernel_start();
    attention.write(partials[warp]);
    sync_row();  // every warp's partials are whole

    const Destination destination(p, work);
    merge_warps(work, destination, partials);
    if (BLOCK_ROWS > 1) return;  // such rows are never split
    u32* arrivals = p.arrivals + (CASCADE ? work.first_member : blockIdx.y) * gridDim.x + blockIdx.x;
    if (work.splits > 1 && arrives_last(arrivals, work.splits)) merge_splits(work, destination);
}
