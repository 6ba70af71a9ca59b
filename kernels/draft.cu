// Speculative decoding with no draft model, as in prompt lookup. src/backend/draft/ describes the corpus, and has the
// same proposer for the host. Three kernels stand around a pass of the model:
//
//   propose  guesses each row's next tokens from its group's corpus, each with a level of confidence
//   allot    gives the pass's slots to the rows' newest tokens, and what is left to the surest drafts
//   accept   keeps a row's samples up to the first that differs from its draft
//
// The sampler takes each slot for a row of its own, with the draw that the row would make at that position. So the
// tokens are those of plain decoding. All arithmetic here is on integers, and the order of atomics changes nothing.
#include "sample_row.cuh"

// Where a row's group lies in the corpus, and where the row's next token goes.
struct Cursor {
    u32 begin;
    u32 end;
    u32 at;
};

// A row's levels never rise. They end with 0, where it has no draft.
struct Draft {
    u32 token;
    u32 level;
};

// Sums over a burst's passes.
struct DraftCounts {
    u32 offered[LEVELS];
    u32 taken[LEVELS];
    u32 row_passes;
    u32 accepted;
};

struct ProposeParams {
    const u32* corpus;
    const Cursor* cursors;  // [rows]
    const DecodeRow* rows;  // [rows]
    Draft* drafts;          // [rows, MAX_DRAFT]
};

// A match is its length, above the offset of its last token in the group's corpus. So the larger is the better.
constexpr int OFFSET_BITS = 27;
static_assert(VOTERS == 32 && LONGEST_MATCH < 1 << (32 - OFFSET_BITS));

// The best among the offsets that equal the thread's number modulo THREADS.
DEVICE u32 best_match(const u32* corpus, Cursor cursor) {
    const u32 *group = corpus + cursor.begin, *newest = corpus + cursor.at - 1, last = *newest;
    u32 best = 0;
    _Pragma("unroll 4") for (int offset = threadIdx.x; offset < cursor.end - cursor.begin; offset += THREADS) {
        if (group[offset] != last || group[offset + 1] == GAP) continue;
        int length = 1;
        while (length < LONGEST_MATCH && newest[-length] != GAP && group[offset - length] == newest[-length]) ++length;
        best = max(best, (u32)length << OFFSET_BITS | offset);
    }
    return best;
}

// One block a row. Its first warp then votes, with one match a lane.
KERNEL(THREADS) propose(const ProposeParams p) {
    __shared__ u32 matches[THREADS];
    const Cursor cursor = p.cursors[blockIdx.x];
    // A draft is fed, and so needs a step left for the token after it.
    const int most = min(MAX_DRAFT, p.rows[blockIdx.x].steps_left - 1);
    matches[threadIdx.x] = most > 0 ? best_match(p.corpus, cursor) : 0;
    __syncthreads();
    if (threadIdx.x >= VOTERS) return;
    u32 match = 0;
    for (int other = threadIdx.x; other < THREADS; other += VOTERS) match = max(match, matches[other]);

    const u32* continuation = p.corpus + cursor.begin + match % (1 << OFFSET_BITS) + 1;
    bool agrees = match > 0;
    u32 chance = CERTAIN;
    for (int depth = 0; depth < MAX_DRAFT; ++depth) {
        const u32 own = agrees && depth < most ? continuation[depth] : GAP;
        const u32 length = own == GAP ? 0 : min((match >> OFFSET_BITS) + depth, LONGEST_MATCH), weight = length * length;
        u32 votes = 0;
        UNROLL for (int voter = 0; voter < VOTERS; ++voter) {
            const u32 their_weight = __shfl_sync(FULL_MASK, weight, voter);
            if (__shfl_sync(FULL_MASK, own, voter) == own) votes += their_weight;
        }
        const u32 winner = __reduce_max_sync(FULL_MASK, votes * VOTERS + threadIdx.x);
        const u32 token = __shfl_sync(FULL_MASK, own, winner % VOTERS);
        chance = chance * (winner / VOTERS) / (__reduce_add_sync(FULL_MASK, weight) + UNSEEN_VOTES);
        agrees = own != GAP && own == token;
        if (threadIdx.x == 0) p.drafts[blockIdx.x * MAX_DRAFT + depth] = {token, chance * LEVELS / CERTAIN};
    }
}

// The sum over earlier threads. The whole block must call.
DEVICE int exclusive_sum(int value, int& total) {
    __shared__ int warp_sums[THREADS / 32];
    int inclusive = value;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(FULL_MASK, inclusive, distance);
        if (threadIdx.x % 32 >= distance) inclusive += earlier;
    }
    __syncthreads();  // a slower warp may still be reading the previous sums
    if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = inclusive;
    __syncthreads();
    int before = inclusive - value;
    total = 0;
    UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) {
        if (warp < threadIdx.x / 32) before += warp_sums[warp];
        total += warp_sums[warp];
    }
    return before;
}

struct AllotParams {
    const DecodeRow* rows;    // [row_count]
    const SampleRow* states;  // [row_count]
    const u32* tokens;        // [row_count]
    const u32* forced;        // [row_count, BURST]
    const Draft* drafts;      // [row_count, MAX_DRAFT]
    SlotSpan* spans;          // [row_count]
    // The same four for the slots, as the sampler reads them.
    DecodeRow* slot_rows;
    SampleRow* slot_states;
    u32* slot_tokens;
    u32* slot_forced;
    DraftCounts* counts;
    int row_count;
    int slots;
};

// One block, with a thread for each row.
KERNEL(THREADS) allot(const AllotParams p) {
    __shared__ u32 offered[LEVELS], taken[LEVELS];
    const int row = threadIdx.x;
    const bool running = row < p.row_count && p.rows[row].running();
    Draft drafts[MAX_DRAFT] = {};
    if (threadIdx.x < LEVELS) offered[threadIdx.x] = taken[threadIdx.x] = 0;
    const int running_rows = __syncthreads_count(running);
    UNROLL for (int depth = 0; depth < MAX_DRAFT; ++depth) {
        if (running) drafts[depth] = p.drafts[row * MAX_DRAFT + depth];
        if (drafts[depth].level > 0) atomicAdd(offered + drafts[depth].level, 1);
    }
    __syncthreads();

    // Every draft above the cutoff gets a slot. Those at it get what is spare, in the order of rows.
    int cutoff = LEVELS - 1, spare = p.slots - running_rows;
    for (; cutoff > 0 && (int)offered[cutoff] <= spare; --cutoff) spare -= offered[cutoff];
    int above = 0, tied = 0, used;
    UNROLL for (int depth = 0; depth < MAX_DRAFT; ++depth) {
        above += drafts[depth].level > cutoff;
        tied += drafts[depth].level == cutoff && cutoff > 0;
    }
    const int count = running + above + min(max(spare - exclusive_sum(tied, used), 0), tied);
    const int first = exclusive_sum(count, used);
    if (row < p.row_count) p.spans[row] = {first, count};

    UNROLL for (int fed = 0; fed <= MAX_DRAFT; ++fed) {
        if (fed >= count) break;
        SampleRow state = p.states[row];
        p.slot_forced[(first + fed) * BURST] = p.forced[row * BURST + state.produced + fed];
        state.first_draw += state.produced + fed;
        state.produced = 0;
        p.slot_states[first + fed] = state;
        // With two steps, one is left afterwards unless the sample is a stop token.
        p.slot_rows[first + fed] = {0, 0, 2, 0};
        p.slot_tokens[first + fed] = fed == 0 ? p.tokens[row] : drafts[max(fed - 1, 0)].token;
        if (fed > 0) atomicAdd(taken + drafts[max(fed - 1, 0)].level, 1);
    }
    for (int slot = used + threadIdx.x; slot < p.slots; slot += THREADS) {
        p.slot_rows[slot] = {};
        p.slot_tokens[slot] = 0;
    }
    __syncthreads();  // `taken` is whole
    if (threadIdx.x < LEVELS) {
        p.counts->offered[threadIdx.x] += offered[threadIdx.x];
        p.counts->taken[threadIdx.x] += taken[threadIdx.x];
    }
    if (threadIdx.x == 0) p.counts->row_passes += running_rows;
}

struct AcceptParams {
    const SlotSpan* spans;
    const Draft* drafts;
    const DecodeRow* slot_rows;
    const SampledToken* slot_sampled;  // [slots, BURST]
    DecodeRow* rows;
    SampleRow* states;
    u32* tokens;
    SampledToken* sampled;  // [row_count, BURST]
    u32* corpus;
    Cursor* cursors;
    DraftCounts* counts;
    int row_count;
};

// A thread a row. The keys and values of rejected drafts stay past the row's end, where the next pass overwrites them.
KERNEL(THREADS) accept(const AcceptParams p) {
    const int row = global_thread();
    if (row >= p.row_count || p.spans[row].count == 0) return;
    const SlotSpan span = p.spans[row];
    const int produced = p.states[row].produced, at = p.cursors[row].at;
    int kept = 0;
    bool stopped, goes_on;
    SampledToken sample;
    do {
        sample = p.slot_sampled[(span.first + kept) * BURST];
        stopped = !p.slot_rows[span.first + kept].running();
        p.sampled[row * BURST + produced + kept] = sample;
        p.corpus[at + kept] = sample.token;
        goes_on = !stopped && kept + 1 < span.count && sample.token == p.drafts[row * MAX_DRAFT + kept].token;
        ++kept;
    } while (goes_on);
    p.tokens[row] = sample.token;
    p.states[row].produced = produced + kept;
    p.cursors[row].at = at + kept;
    p.rows[row].own_tokens += kept;
    p.rows[row].steps_left = stopped ? 0 : p.rows[row].steps_left - kept;
    if (kept > 1) atomicAdd(&p.counts->accepted, kept - 1);
}
