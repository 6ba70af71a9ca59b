// Samples each running row's next token by inverse CDF, in two levels: a chunk of the vocabulary, then a token in it.
// Also takes its log-prob, checks for a stop and advances the row, so that a step needs nothing from the host.
#include "decode_row.cuh"

constexpr int RUN = 16;
constexpr int CHUNK = RUN * THREADS;
constexpr int CHUNKS = div_ceil(VOCAB, CHUNK);
constexpr int STRIDE = div_ceil(VOCAB, 64) * 64;
static_assert(CHUNKS <= THREADS);

struct Settings {
    float temperature;
    int greedy;
    int stop_count;
    u32 stop_ids[1];

    DEVICE float to_log2() const { return LOG2_E / temperature; }
};

struct alignas(16) SampleRow {
    u64 seed;
    int first_draw;  // tokens sampled before this burst
    int produced;    // tokens sampled in it
};

// As `random::draw` on the host.
DEVICE u64 draw(u64 seed, u64 index) {
    u64 bits = seed + (index + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

DEVICE int token_at(int chunk, int i) { return chunk * CHUNK + (i / 4 * THREADS + threadIdx.x) * 4 + i % 4; }

DEVICE void load_chunk(float (&values)[RUN], const float* logits, int chunk) {
    UNROLL for (int i = 0; i < RUN; i += 4)
        if (token_at(chunk, i) < VOCAB) load<4>(values + i, logits + token_at(chunk, i));
    UNROLL for (int i = 0; i < RUN; ++i)
        if (token_at(chunk, i) >= VOCAB) values[i] = MINUS_HUGE;
}

// Each chunk's largest logit, and its sum of weights relative to that.
KERNEL(THREADS) weigh_chunks(const float* logits, const DecodeRow* rows, const Settings* settings, float2* chunks) {
    let_next_kernel_start();
    const float to_log2 = settings->to_log2();
    const bool running = rows[blockIdx.y].running();
    await_previous_kernel();
    if (!running) return;
    float values[RUN], top = MINUS_HUGE, sum = 0;
    load_chunk(values, logits + (u64)blockIdx.y * STRIDE, blockIdx.x);
    UNROLL for (int i = 0; i < RUN; ++i) top = fmaxf(top, values[i]);
    top = block_max(top);
    UNROLL for (int i = 0; i < RUN; ++i) sum += fast_exp2((values[i] - top) * to_log2);
    sum = block_sum(sum);
    if (threadIdx.x == 0) chunks[blockIdx.y * CHUNKS + blockIdx.x] = make_float2(top, sum);
}

// Of the block's weights, the one that covers `fraction` of their sum, as N thread + i. Rounding can only move the
// choice to a neighbour whose weight is not 0.
template <int N>
DEVICE int choose(const float (&weights)[N], float fraction, float& total) {
    __shared__ float warp_sums[THREADS / 32];
    float own = 0;
    UNROLL for (int i = 0; i < N; ++i) own += weights[i];
    float through = own;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(WHOLE_WARP, through, distance);
        if (threadIdx.x % 32 >= distance) through += earlier;
    }
    if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = through;
    float before = __shfl_up_sync(WHOLE_WARP, through, 1);
    if (threadIdx.x % 32 == 0) before = 0;
    __syncthreads();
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

KERNEL(THREADS) pick_tokens(const float* logits, DecodeRow* rows, const Settings* settings, const float2* chunks,
                            SampleRow* states, u32* tokens, uint2* sampled) {
    const DecodeRow row = rows[blockIdx.x];
    const SampleRow state = states[blockIdx.x];
    const u64 bits = draw(state.seed, state.first_draw + state.produced);
    const float to_log2 = settings->to_log2();
    const bool greedy = settings->greedy;
    await_previous_kernel();
    if (!row.running()) return;
    logits += (u64)blockIdx.x * STRIDE;

    const float2 own = threadIdx.x < CHUNKS ? chunks[blockIdx.x * CHUNKS + threadIdx.x] : make_float2(MINUS_HUGE, 0);
    const float top = block_max(own.x);
    const float mass[1] = {own.y * fast_exp2((own.x - top) * to_log2)};
    float total, chunk_total, values[RUN];
    int chunk = choose(mass, (bits >> 40) * 0x1p-24f, total);
    if (greedy) chunk = -(int)block_max(own.x == top ? -(int)threadIdx.x : 1 - CHUNKS);

    load_chunk(values, logits, chunk);
    int token = VOCAB - 1;
    if (greedy) {
        UNROLL for (int i = 0; i < RUN; ++i)
            if (values[i] == top) token = min(token, token_at(chunk, i));
        token = -(int)block_max(-token);
    } else {
        UNROLL for (int i = 0; i < RUN; ++i) values[i] = fast_exp2((values[i] - top) * to_log2);
        const int choice = choose(values, (bits & 0xffffff) * 0x1p-24f, chunk_total);
        token = chunk * CHUNK + (choice % RUN / 4 * THREADS + choice / RUN) * 4 + choice % 4;
    }
    if (threadIdx.x > 0) return;

    const float logprob = ((logits[token] - top) * to_log2 - log2f(total)) * LN_2;
    sampled[blockIdx.x * BURST + state.produced] = make_uint2(token, __float_as_uint(logprob));
    tokens[blockIdx.x] = token;
    states[blockIdx.x].produced = state.produced + 1;
    rows[blockIdx.x].own_tokens = row.own_tokens + 1;
    rows[blockIdx.x].steps_left = row.steps_left - 1;
    const u32* stop_ids = settings->stop_ids;
    for (int i = 0; i < settings->stop_count; ++i)
        if (stop_ids[i] == token) rows[blockIdx.x].steps_left = 0;
}
