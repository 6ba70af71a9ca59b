// Samples each running row's next token by inverse CDF, in two levels: a chunk of the vocabulary, then a token in it.
// Also takes its log-prob, checks for a stop and advances the row, so that a step needs nothing from the host.
//
// A NaN logit makes its chunk's sum NaN, and so the row's log-prob, greedy or not. That is how the host learns of it.
// Comparisons with NaN fail, which leaves every choice at a default inside the vocabulary.
#include "sample_row.cuh"

// A block takes one chunk, and each of its threads PER_THREAD logits.
constexpr int CHUNK = PER_THREAD * THREADS;
constexpr int CHUNKS = div_ceil(VOCAB, CHUNK);
static_assert(CHUNKS <= THREADS);

struct StopIds {
    int count;
    u32 ids[MAX_STOP_IDS];
};

struct alignas(8) ChunkSoftmax {
    float max_logit;
    float sum;  // of the weights, relative to the largest
};

// As `random::draw` on the host.
DEVICE u64 draw(u64 seed, u64 index) {
    u64 bits = seed + (index + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

// The token behind a thread's logit i. Threads take turns with runs of four, so that their loads coalesce.
DEVICE int token_at(int chunk, u32 thread, int i) { return chunk * CHUNK + (i / 4 * THREADS + thread) * 4 + i % 4; }
DEVICE int own_token(int chunk, int i) { return token_at(chunk, threadIdx.x, i); }

DEVICE void load_chunk(float (&values)[PER_THREAD], const float* logits, int chunk) {
    UNROLL for (int i = 0; i < PER_THREAD; i += 4)
        if (own_token(chunk, i) < VOCAB) load<4>(values + i, logits + own_token(chunk, i));
    UNROLL for (int i = 0; i < PER_THREAD; ++i)
        if (own_token(chunk, i) >= VOCAB) values[i] = MINUS_HUGE;
}

struct SoftmaxChunksParams {
    const float* logits;      // [rows, LOGITS_STRIDE]
    const DecodeRow* rows;    // [rows]
    const SampleRow* states;  // [rows]
    ChunkSoftmax* chunks;     // [rows, CHUNKS]
};

// Grid: [CHUNKS, rows].
KERNEL(THREADS) softmax_chunks(const SoftmaxChunksParams p) {
    let_next_kernel_start();
    const float scale_log2 = p.states[blockIdx.y].scale_log2();
    const bool running = p.rows[blockIdx.y].running();
    await_previous_kernel();
    if (!running) return;
    float values[PER_THREAD], max_logit = MINUS_HUGE, sum = 0;
    load_chunk(values, p.logits + (u64)blockIdx.y * LOGITS_STRIDE, blockIdx.x);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) max_logit = fmaxf(max_logit, values[i]);
    max_logit = block_max(max_logit);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) sum += fast_exp2((values[i] - max_logit) * scale_log2);
    sum = block_sum(sum);
    if (threadIdx.x == 0) p.chunks[blockIdx.y * CHUNKS + blockIdx.x] = {max_logit, sum};
}

// Of the block's weights, the one that covers `fraction` of their `total`, as N thread + i. It scans for the sum of the
// weights before each. Rounding can only move the choice to a neighbour whose weight is not 0.
template <int N>
DEVICE int inverse_cdf(const float (&weights)[N], float fraction, float& total) {
    __shared__ float warp_sums[THREADS / 32];
    float inclusive = 0;
    UNROLL for (int i = 0; i < N; ++i) inclusive += weights[i];
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(FULL_MASK, inclusive, distance);
        if (threadIdx.x % 32 >= distance) inclusive += earlier;
    }
    if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = inclusive;
    float before = __shfl_up_sync(FULL_MASK, inclusive, 1);
    if (threadIdx.x % 32 == 0) before = 0;
    __syncthreads();  // every warp's sum is written
    total = 0;
    UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) {
        if (warp == threadIdx.x / 32) before += total;
        total += warp_sums[warp];
    }
    int choice = 0;
    UNROLL for (int i = 0; i < N; ++i) {
        if (weights[i] > 0 && before <= fraction * total) choice = N * threadIdx.x + i;
        before += weights[i];
    }
    return (int)block_max(choice);
}

// Exact for indices below 2^24.
DEVICE int block_min(int index) { return -(int)block_max(-index); }

// The first of the chunk's tokens with the largest logit.
DEVICE int argmax_token(const float (&values)[PER_THREAD], int chunk, float max_logit) {
    int token = VOCAB - 1;
    UNROLL for (int i = 0; i < PER_THREAD; ++i)
        if (values[i] == max_logit) token = min(token, own_token(chunk, i));
    return block_min(token);
}

DEVICE int draw_token(const float (&values)[PER_THREAD], int chunk, float max_logit, float scale_log2, float fraction) {
    float weights[PER_THREAD], total;
    UNROLL for (int i = 0; i < PER_THREAD; ++i) weights[i] = fast_exp2((values[i] - max_logit) * scale_log2);
    const int choice = inverse_cdf(weights, fraction, total);
    return token_at(chunk, choice / PER_THREAD, choice % PER_THREAD);
}

struct PickTokensParams {
    const float* logits;  // [rows, LOGITS_STRIDE]
    DecodeRow* rows;      // [rows]
    const StopIds* stops;
    const ChunkSoftmax* chunks;  // [rows, CHUNKS]
    const u32* forced;           // [rows, BURST]: a benchmark's token in place of the sample, unless past VOCAB
    SampleRow* states;           // [rows]
    u32* tokens;                 // [rows]: what each feeds next
    SampledToken* sampled;       // [rows, BURST]
};

// One block a row.
KERNEL(THREADS) pick_tokens(const PickTokensParams p) {
    const DecodeRow row = p.rows[blockIdx.x];
    const SampleRow state = p.states[blockIdx.x];
    // One draw gives both levels a fraction of 24 bits.
    const u64 bits = draw(state.seed, state.first_draw + state.produced);
    const float scale_log2 = state.scale_log2();
    const bool greedy = state.greedy;
    const u32 forced = row.running() ? p.forced[blockIdx.x * BURST + state.produced] : VOCAB;
    await_previous_kernel();
    if (!row.running()) return;
    const float* logits = p.logits + (u64)blockIdx.x * LOGITS_STRIDE;

    // A thread takes one chunk.
    ChunkSoftmax own = {MINUS_HUGE, 0};
    if (threadIdx.x < CHUNKS) own = p.chunks[blockIdx.x * CHUNKS + threadIdx.x];
    const float row_max = block_max(own.max_logit);
    const float chunk_weight[1] = {own.sum * fast_exp2((own.max_logit - row_max) * scale_log2)};
    float row_sum, values[PER_THREAD];
    int chunk = inverse_cdf(chunk_weight, (bits >> 40) * 0x1p-24f, row_sum);
    if (greedy) chunk = block_min(own.max_logit == row_max ? threadIdx.x : CHUNKS - 1);

    load_chunk(values, logits, chunk);
    int token = greedy ? argmax_token(values, chunk, row_max)
                       : draw_token(values, chunk, row_max, scale_log2, (bits & 0xffffff) * 0x1p-24f);
    if (threadIdx.x > 0) return;
    if (forced < VOCAB) token = forced;

    const float logprob = ((logits[token] - row_max) * scale_log2 - log2f(row_sum)) * LN_2;
    p.sampled[blockIdx.x * BURST + state.produced] = {(u32)token, logprob};
    p.tokens[blockIdx.x] = token;
    p.states[blockIdx.x].produced = state.produced + 1;
    p.rows[blockIdx.x].own_tokens = row.own_tokens + 1;
    p.rows[blockIdx.x].steps_left = row.steps_left - 1;
    for (int i = 0; i < p.stops->count; ++i)
        if (p.stops->ids[i] == token) p.rows[blockIdx.x].steps_left = 0;
}
