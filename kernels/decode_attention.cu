// One decode step of attention, fused with bias, q/k norm, RoPE and the write of the new key and value.
//
// A block takes one KV head of one row, with up to 8 of its query heads, and one of gridDim.z shares of its pages.
// Each warp streams whole pages straight into tensor-core operands. The rows of a group are adjacent and run together,
// so their prompt's pages come from device memory once and from L2 after that.
//
// With TEAM_ROWS above 1 the shares are a team's rows instead. Each block then holds the whole team's queries, and
// takes its own row's pages and one share of the prompt's.
#include "decode_row.cuh"
#include "kv_page.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int GROUP_HEADS = HEADS / KV_HEADS;
constexpr int BLOCKS_PER_KV_HEAD = div_ceil(GROUP_HEADS, 8);
constexpr int QUERIES = div_ceil(GROUP_HEADS, BLOCKS_PER_KV_HEAD);
constexpr bool TEAMS = TEAM_ROWS > 1;
constexpr int SLOTS = TEAM_ROWS * QUERIES;
// int8 codes turn into fp16 faster than into bf16.
constexpr bool F16 = INT8 || FP16;
constexpr int KEY_WORDS = TOKEN_BYTES / 16;
constexpr int VALUE_WORDS = TOKEN_BYTES / 32;
constexpr int VALUE_RUN = VALUE_WORDS < 4 ? VALUE_WORDS : 4;
constexpr int WORD_CHANNELS = INT8 ? 4 : 2;
// Fewer pages than this are not worth a block of their own.
constexpr int SHARE_PAGES = 4 * WARPS;
// A share's result for one query: its weighted values, its largest score and its sum of weights.
constexpr int RESULT_WIDTH = HEAD_DIM + 4;
static_assert(SLOTS <= 8 && THREADS >= (SLOTS + 2) * HEAD_LANES);

struct Page {
    const u8* bytes;
    int tokens;
};

// The bytes that `selector` sets under 0x64, less the 1024 + 128 which that and the stored bias add.
DEVICE u32 widen_codes(u32 word, u32 selector) { return subtract_pairs<true>(__byte_perm(word, 0x64646464, selector), 0x64806480); }

DEVICE int lane_token(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8; }

// A token that a page lacks keeps the words of an earlier one, which are finite and get a weight of 0.
struct Keys {
    u32 words[2][KEY_WORDS], scales[4];

    DEVICE void fetch(Page page) {
        const int lane = threadIdx.x % 32;
        const u8* own = page.bytes + key_offset(lane / 4, lane % 4 * 16);
        UNROLL for (int j = 0; j < 2; ++j) {
            UNROLL for (int word = 0; word < KEY_WORDS; word += 4)
                load_streaming<4>(words[j] + word, own + key_offset(8 * j, 16 * word), 8 * j + lane / 4 < page.tokens);
        }
        if (INT8) load_streaming<4>(scales, page.bytes + scale_offset(lane_token(0), false), page.tokens > 0);
    }

    // The channel of a lane's operand pair. Any order serves, as long as the queries have the same.
    static DEVICE int channel(int pair) {
        constexpr int RUN = 4 * WORD_CHANNELS;
        return (2 * pair / RUN * 4 + threadIdx.x % 4) * RUN + 2 * pair % RUN;
    }

    DEVICE u32 operand(int j, int pair) const {
        if constexpr (INT8) return widen_codes(words[j][pair / 2], pair % 2 ? 0x4342 : 0x4140);
        else return words[j][pair];
    }
};

struct Values {
    u32 words[4][VALUE_WORDS], scales[4];

    DEVICE void fetch(Page page) {
        const u8* own = page.bytes + value_offset(lane_token(0), threadIdx.x % 32 / 4 * 4 * VALUE_RUN);
        UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int word = 0; word < VALUE_WORDS; word += VALUE_RUN)
                load_streaming<VALUE_RUN>(words[i] + word, own + (i % 2 + i / 2 * 8) * TOKEN_BYTES + 32 * word,
                                          lane_token(i) < page.tokens);
        }
        if (INT8) load_streaming<4>(scales, page.bytes + scale_offset(lane_token(0), true), page.tokens > 0);
    }

    // The channel behind a lane's operand `tile`.
    static DEVICE int channel(int tile) {
        constexpr int RUN = VALUE_RUN * WORD_CHANNELS;
        return (tile / RUN * 8 + threadIdx.x % 32 / 4) * RUN + tile % RUN;
    }

    // One channel of two neighbouring tokens.
    DEVICE u32 operand(int j, int tile) const {
        const int word = tile / WORD_CHANNELS;
        const u32 both = __byte_perm(words[2 * j][word], words[2 * j + 1][word], (INT8 ? tile / 2 : tile) % 2 ? 0x7632 : 0x5410);
        return INT8 ? widen_codes(both, tile % 2 ? 0x4341 : 0x4240) : both;
    }
};

// Four channels of a softmax-weighted sum, merged from parts.
struct Merged {
    float values[4] = {}, top = MINUS_HUGE, weight = 0;

    DEVICE void add(float4 part, float2 statistics) {
        const float new_top = fmaxf(top, statistics.x), old = fast_exp2(top - new_top), fresh = fast_exp2(statistics.x - new_top);
        values[0] = values[0] * old + part.x * fresh;
        values[1] = values[1] * old + part.y * fresh;
        values[2] = values[2] * old + part.z * fresh;
        values[3] = values[3] * old + part.w * fresh;
        weight = weight * old + statistics.y * fresh;
        top = new_top;
    }

    DEVICE void finish(half* to) {
        const float factor = __fdividef(INT8 ? 1.0f / 127 : 1.0f, weight);
        UNROLL for (int i = 0; i < 4; ++i) values[i] *= factor;
        store<4>(to, values);
    }
};

KERNEL(THREADS, RESIDENT_WARPS / WARPS) decode_attention(const float* projected, const DecodeRow* rows, const u32* tables, u8* pages,
                                    const float* cos_sin, const float* vectors, float eps, half* output, float* spill,
                                    u32* arrivals, const Seat* seats) {
    __shared__ __align__(16) half queries[SLOTS][HEAD_DIM];
    __shared__ __align__(16) float results[WARPS][SLOTS][RESULT_WIDTH];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int kv_head = blockIdx.x / BLOCKS_PER_KV_HEAD, skipped = blockIdx.x % BLOCKS_PER_KV_HEAD * QUERIES;
    const int first_head = kv_head * GROUP_HEADS + skipped, live_queries = min(QUERIES, GROUP_HEADS - skipped);
    const DecodeRow row = rows[blockIdx.y];
    const int prefix_pages = div_ceil(row.prefix_tokens, PAGE_TOKENS), last = prefix_pages + row.own_tokens / PAGE_TOKENS;
    const Seat seat = TEAMS ? seats[blockIdx.y] : Seat{};
    const int first_row = blockIdx.y - seat.before, members = seat.before + 1 + seat.after;
    const int share = TEAMS ? seat.before : blockIdx.z, most_shares = TEAMS ? TEAM_ROWS : gridDim.z;
    const int shares = TEAMS ? members : min(most_shares, div_ceil(last + 1, SHARE_PAGES));
    // A row that is over still owes its share to the rest of its team.
    bool needed = false;
    UNROLL for (int member = 0; member < TEAM_ROWS; ++member) needed |= rows[first_row + min(member, members - 1)].running();
    if (!needed || share >= shares) {
        // A kernel counts as done when its blocks are, so one must wait, or the next could overtake the previous.
        if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_previous_kernel();
        return;
    }
    // A member's share of the prompt is counted as if it lay just before its own pages.
    const int moved = TEAMS ? prefix_pages - prefix_pages * (share + 1) / shares : 0;
    // One that is over leaves its own pages alone: it may have no page for another token.
    const int end = TEAMS ? (row.running() ? last + 1 : prefix_pages) : (last + 1) * (share + 1) / shares;
    auto page_number = [&](int index) { return index < end ? tables[row.table + index - (index < prefix_pages) * moved] : 0; };
    auto locate = [&](int index, u32 number) {
        const int left = index < prefix_pages ? row.prefix_tokens - PAGE_TOKENS * (index - moved)
                                              : row.own_tokens + 1 - PAGE_TOKENS * (index - prefix_pages);
        return Page{page_head(pages, number, kv_head), index < end ? left : 0};
    };

    int index = (TEAMS ? prefix_pages : last + 1) * share / shares + moved + warp;
    Page page = locate(index, page_number(index));
    u32 next_number = page_number(index + WARPS);
#if HOPPER
    // The first blocks start while the projection still runs and memory is idle.
    if (blockIdx.y * gridDim.x * gridDim.z < EARLY_BLOCKS && lane < 2 && index + lane * WARPS < end)
        prefetch_to_l2(page_head(pages, page_number(index + lane * WARPS), kv_head), PAGE_HEAD_BYTES);
#endif

    const int slot = threadIdx.x / HEAD_LANES;
    if (warp * (32 / HEAD_LANES) < SLOTS + 2) {
        const int owner = TEAMS && slot < SLOTS ? first_row + min(slot / QUERIES, members - 1) : blockIdx.y;
        const int head = slot < SLOTS ? first_head + min(slot % QUERIES, live_queries - 1) : HEADS + kv_head + (slot > SLOTS) * KV_HEADS;
        const HeadVector weights = head_weights(vectors, head);
        const HeadVector turn = read_cos_sin(cos_sin, row.prefix_tokens + rows[owner].own_tokens, head);
        u8* newest = page_head(pages, page_number(last), kv_head);
        await_previous_kernel();
        HeadVector vector = HeadVector::read(projected + (u64)owner * QKV_WIDTH + head * HEAD_DIM);
        prepare_head(vector, head, weights, turn, eps);
        if (INT8) spread_outliers(vector, head, vectors);
        store_in_page(newest, row.own_tokens % PAGE_TOKENS, vector, slot > SLOTS,
                      last < end && (slot == SLOTS || slot == SLOTS + 1));
        if (slot < SLOTS) {
            UNROLL for (int side = 0; side < 2; ++side) store<8, F16>(queries[slot] + first_channel(side), vector.at + 8 * side);
        }
    }
    // The newest page is whole only after the barrier.
    Keys keys = {};
    Values values = {};
    keys.fetch({page.bytes, index == last ? 0 : page.tokens});
    values.fetch({page.bytes, index == last ? 0 : page.tokens});
    await_previous_kernel();
    __syncthreads();
    if (index == last) {
        keys.fetch(page);
        values.fetch(page);
    }

    // Scores are queries by keys, and lane / 4 is a lane's query. Eight queries fill half of an operand, so its lower
    // rows hold their next 16 channels, and each product is read on one side only.
    u32 query[HEAD_DIM / 32][4];
    UNROLL for (int pair = 0; pair < HEAD_DIM / 8; ++pair)
        query[pair / 4][pair % 2 * 2 + pair / 2 % 2] = *(const u32*)(queries[min(lane / 4, SLOTS - 1)] + Keys::channel(pair));
    const float score_scale = LOG2_E * rsqrtf(HEAD_DIM) / (INT8 ? 127 : 1);
    // Sums are channels by queries: sums[2 tile + c] is for query 2 (lane % 4) + c.
    float sums[HEAD_DIM / 4] = {}, top = MINUS_HUGE, weight = 0;
    for (; index < end; index += WARPS) {
        const Page next = locate(index + WARPS, next_number);
        next_number = page_number(index + 2 * WARPS);
        float scores[4], sides[2][8] = {};
        UNROLL for (int pair = 0; pair < HEAD_DIM / 8; pair += 2) {
            UNROLL for (int j = 0; j < 2; ++j)
                mma<F16>(sides[j] + pair % 4 * 2, query[pair / 4], keys.operand(j, pair), keys.operand(j, pair + 1));
        }
        const int visible = !TEAMS || index < prefix_pages || lane / 4 / QUERIES == share ? page.tokens : 0;
        UNROLL for (int i = 0; i < 4; ++i) {
            const float scale = INT8 ? score_scale * __uint_as_float(keys.scales[i]) : score_scale;
            scores[i] = lane_token(i) < visible ? (sides[i / 2][i % 2] + sides[i / 2][6 + i % 2]) * scale : MINUS_HUGE;
        }
        keys.fetch(next);

        const float new_top = fmaxf(top, lanes_max<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
        const float shrink = fast_exp2(top - new_top);
        top = new_top;
        weight *= shrink;
        UNROLL for (int i = 0; i < 4; ++i) {
            scores[i] = fast_exp2(scores[i] - top);
            weight += scores[i];
            if (INT8) scores[i] = lane_token(i) < page.tokens ? scores[i] * __uint_as_float(values.scales[i]) : 0;
        }
        if (__any_sync(WHOLE_WARP, shrink != 1)) {
            const float shrinks[2] = {__shfl_sync(WHOLE_WARP, shrink, lane % 4 * 8), __shfl_sync(WHOLE_WARP, shrink, lane % 4 * 8 + 4)};
            UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) sums[i] *= shrinks[i % 2];
        }
        UNROLL for (int tile = 0; tile < HEAD_DIM / 8; tile += 2) {
            const u32 a[4] = {values.operand(0, tile), values.operand(0, tile + 1), values.operand(1, tile), values.operand(1, tile + 1)};
            mma<F16>(sums + 2 * tile, a, pack<F16>(scores[0], scores[1]), pack<F16>(scores[2], scores[3]));
        }
        values.fetch(next);
        page = next;
    }
    let_next_kernel_start();

    weight = lanes_sum<4>(weight);
    if (lane / 4 < SLOTS && lane % 4 == 0) *(float2*)(results[warp][lane / 4] + HEAD_DIM) = make_float2(top, weight);
    UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i)
        if (const int head = lane % 4 * 2 + i % 2; head < SLOTS) results[warp][head][Values::channel(i / 2)] = sums[i];
    __syncthreads();

    output += ((u64)first_row * HEADS + first_head) * HEAD_DIM;
    spill += ((u64)first_row * HEADS + first_head) * most_shares * RESULT_WIDTH;
    auto head_of = [](int slot) { return TEAMS ? slot / QUERIES * HEADS + slot % QUERIES : slot; };
    for (int at = 4 * threadIdx.x; at < members * live_queries * HEAD_DIM; at += 4 * THREADS) {
        const int slot = at / HEAD_DIM, head = head_of(slot), channel = at % HEAD_DIM;
        Merged merged;
        UNROLL for (int part = 0; part < WARPS; ++part)
            merged.add(*(const float4*)(results[part][slot] + channel), *(const float2*)(results[part][slot] + HEAD_DIM));
        if (shares == 1) {
            merged.finish(output + head * HEAD_DIM + channel);
        } else {
            float* result = spill + (head * most_shares + share) * RESULT_WIDTH;
            store<4>(result + channel, merged.values);
            if (channel == 0) *(float2*)(result + HEAD_DIM) = make_float2(merged.top, merged.weight);
        }
    }
    if (shares == 1 || !arrives_last(arrivals + first_row * gridDim.x + blockIdx.x, shares)) return;
    for (int at = 4 * threadIdx.x; at < members * live_queries * HEAD_DIM; at += 4 * THREADS) {
        const int head = head_of(at / HEAD_DIM), channel = at % HEAD_DIM;
        Merged merged;
        for (int first = 0; first < shares; first += 8) {
            float4 parts[8];
            float2 statistics[8];
            UNROLL for (int i = 0; i < 8; ++i) {
                const float* result = spill + (head * most_shares + min(first + i, shares - 1)) * RESULT_WIDTH;
                parts[i] = __ldcg((const float4*)(result + channel));
                statistics[i] = __ldcg((const float2*)(result + HEAD_DIM));
            }
            UNROLL for (int i = 0; i < 8; ++i)
                if (first + i < shares) merged.add(parts[i], statistics[i]);
        }
        merged.finish(output + head * HEAD_DIM + channel);
    }
}
