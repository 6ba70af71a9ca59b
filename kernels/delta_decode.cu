// One decode step of DeltaNet, from the projection's output to the next product's input: the convolution, the gates,
// the delta rule and the output norm. delta_burst.cuh says why it writes no state.
//
// The grid is [VALUE_HEADS, rows]. A row feeds one token or, with drafts, up to MAX_FED. Its time goes into reading the
// state's high plane, which lies as the tensor cores take it and so goes straight into registers, before the previous
// kernel has ended. One product with the keys and queries of all fed tokens then reads it for them all.
#include "delta_burst.cuh"

static_assert(THREADS == HEAD_DIM && WARPS == PARTS + 1);
constexpr int WARP_BLOCKS = HEAD_BLOCKS / WARPS, PROBE_BLOCKS = div_ceil(2 * MAX_FED, 16);

struct DeltaDecodeParams {
    const float* projected;      // [tokens, stride]
    const float* conv_weights;   // [CONV_WIDTH, TAPS]
    const float* decay_weights;  // [2, VALUE_HEADS]
    const float* norm_weight;    // [HEAD_DIM]
    const DecodeRow* rows;       // [rows]
    const DeltaRow* delta_rows;  // [rows]
    const SlotSpan* spans;       // [rows], with drafts: each one's tokens
    u8* states;                  // [slots]
    u8* pending;                 // [rows, VALUE_HEADS]
    half* gated;                 // [tokens, VALUE_WIDTH]
    int stride;
    float eps;
};

// A float2 here is for a fed token's key, and for its query.
struct Shared {
    Tile<BURST, HEAD_DIM> keys, updates;       // the burst's so far, and then the fed tokens'
    Tile<16 * PROBE_BLOCKS, HEAD_DIM> probes;  // each fed token's key, then its query
    float values[MAX_FED][HEAD_DIM];           // v, and later o
    float output_gates[MAX_FED][HEAD_DIM];     // with the norm's weight
    float2 recalled[MAX_FED][HEAD_DIM];        // from the state
    float2 overlaps[MAX_FED][BURST];           // with each of `keys`, decayed
    float log_decays[BURST];
    float betas[MAX_FED];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Step {
    const DeltaDecodeParams& p;
    Shared& shared;
    Pending& pending;
    DeltaRow row;
    int head;
    int held;  // tokens that the burst fed before
    SlotSpan fed;

    DEVICE const float* projected(int token) const { return p.projected + (u64)(fed.first + token) * p.stride; }

    DEVICE void load_state(Fragment (&state)[WARP_BLOCKS][HEAD_BLOCKS]) const {
        const HeadState& from = state_in(p.states, max(row.source, 0)).heads[head];
        UNROLL for (int i = 0; i < WARP_BLOCKS * HEAD_BLOCKS; ++i) {
            const int m = i / HEAD_BLOCKS, k = i % HEAD_BLOCKS;
            const Fragment& fragment = from.high[WARP_BLOCKS * warp_id() + m][k][lane_id()];
            load_streaming<4>(state[m][k].at, &fragment, row.source != NONE);
        }
    }

    DEVICE void copy_pending() const {
        constexpr int PIECES = HEAD_DIM / 8;
        for (int token = threadIdx.x / PIECES; token < held; token += THREADS / PIECES) {
            const int column = threadIdx.x % PIECES * 8;
            copy_async<16>(&shared.keys.at[token][column], &pending.keys[token][column], true);
            copy_async<16>(&shared.updates.at[token][column], &pending.updates[token][column], true);
        }
        if (threadIdx.x < held) copy_async<4>(shared.log_decays + threadIdx.x, pending.log_decays + threadIdx.x, true);
        commit_copies();
    }

    // One warp for each part. Inputs are rounded, as the learner's are.
    DEVICE void convolve(int part) const {
        const int own_head = conv_head(part, head);
        Convolution convolution(p.conv_weights, own_head);
        UNROLL for (int i = 0; i < WINDOW; ++i)
            convolution.inputs[i + 1] = earlier_input(pending, p.states, row, held - WINDOW + i, part, head);
        await_previous_kernel();
        let_next_kernel_start();
        for (int token = 0; token < fed.count; ++token) {
            const Channels input = Channels::read(projected(token) + own_head * HEAD_DIM).rounded();
            input.write(pending.inputs[(held + token) % RING][part]);
            const Channels output = activate(convolution.step(input), own_head);
            if (part == QUERY) output.write(shared.probes.at[2 * token + 1]);
            if (part == VALUE) output.write(shared.values[token]);
            if (part != KEY) continue;
            output.write(shared.probes.at[2 * token]);
            output.write(shared.keys.at[held + token]);
            output.write(pending.keys[held + token]);
        }
    }

    // The remaining warp.
    DEVICE void find_gates() const {
        const DecayRate rate(p.decay_weights, head);
        const Channels weight = Channels::read(p.norm_weight);
        float log_decay = held > 0 ? pending.log_decays[held - 1] : 0;
        await_previous_kernel();
        let_next_kernel_start();
        for (int token = 0; token < fed.count; ++token) {
            const float a = projected(token)[A_AT + head], b = projected(token)[B_AT + head];
            const Channels z = Channels::read(projected(token) + Z_AT + head * HEAD_DIM);
            (z.silu() * weight).write(shared.output_gates[token]);
            log_decay += rate(a);
            if (lane_id() > 0) continue;
            shared.log_decays[held + token] = pending.log_decays[held + token] = log_decay;
            shared.betas[token] = sigmoid(b);
        }
    }

    // Hands `take` the row, the fed token and the float2 of each result of a product with block n of the probes. Those
    // that no token set spoil only their own columns.
    template <typename Take>
    DEVICE void for_each_result(const Accumulator& block, int n, Take take) const {
        UNROLL for (int i = 0; i < (MAX_FED > 4 ? 8 : 4); i += 2) {
            const int token = (16 * n + block.column(i)) / 2;
            if (token < fed.count) take(block.row(i), token, make_float2(block.at[i], block.at[i + 1]));
        }
    }

    DEVICE void recall(const Fragment (&state)[WARP_BLOCKS][HEAD_BLOCKS], int n) const {
        const bool has_keys = 16 * warp_id() < held + fed.count;
        Accumulator recalled[WARP_BLOCKS] = {}, overlaps = {};
        UNROLL for (int k = 0; k < HEAD_BLOCKS; ++k) {
            const Fragment probes = shared.probes.b_transposed(k, n);
            UNROLL for (int m = 0; m < WARP_BLOCKS; ++m) recalled[m].add_product(state[m][k], probes);
            if (has_keys) overlaps.add_product(shared.keys.a(warp_id(), k), probes);
        }
        UNROLL for (int m = 0; m < WARP_BLOCKS; ++m) {
            for_each_result(recalled[m], n, [&](int channel, int token, float2 both) {
                shared.recalled[token][16 * (WARP_BLOCKS * warp_id() + m) + channel] = both;
            });
        }
        for_each_result(overlaps, n, [&](int key, int token, float2 both) {
            const int earlier = 16 * warp_id() + key;
            if (earlier > held + token) return;
            const float decay = decay_between(shared.log_decays[earlier], shared.log_decays[held + token]);
            shared.overlaps[token][earlier] = make_float2(both.x * decay, both.y * decay);
        });
    }

    // A thread takes one value channel through the fed tokens, and reads only its own column of `updates`.
    DEVICE void apply_delta_rule() const {
        const int channel = threadIdx.x;
        for (int token = 0; token < fed.count; ++token) {
            const int now = held + token;
            const float decay = fast_exp2(LOG2_E * shared.log_decays[now]);
            const float2 recalled = shared.recalled[token][channel];
            float by_key = decay * recalled.x, by_query = decay * recalled.y;
            _Pragma("unroll 4") for (int earlier = 0; earlier < now; ++earlier) {
                const float update = value_of(shared.updates.at[earlier][channel]);
                by_key += shared.overlaps[token][earlier].x * update;
                by_query += shared.overlaps[token][earlier].y * update;
            }
            const half update = to_half(shared.betas[token] * (shared.values[token][channel] - by_key));
            shared.updates.at[now][channel] = pending.updates[now][channel] = update;
            shared.values[token][channel] = by_query + shared.overlaps[token][now].y * value_of(update);
        }
    }

    DEVICE void write_outputs() const {
        for (int token = warp_id(); token < fed.count; token += WARPS) {
            const Channels out = Channels::read(shared.values[token]);
            const Channels gated = out * out.inverse_rms(p.eps) * Channels::read(shared.output_gates[token]);
            gated.write(p.gated + (u64)(fed.first + token) * VALUE_WIDTH + head * HEAD_DIM);
        }
    }
};

KERNEL(THREADS, 4) delta_decode(const DeltaDecodeParams p) {
    Shared& shared = *(Shared*)dynamic_shared();
    const int head = blockIdx.x;
    const DecodeRow progress = p.rows[blockIdx.y];
    const DeltaRow row = p.delta_rows[blockIdx.y];
    const SlotSpan fed = MAX_FED > 1 ? p.spans[blockIdx.y] : SlotSpan{(int)blockIdx.y, 1};
    // Even a block with no work must wait, as the next kernel waits only for this one.
    if (!progress.running()) return await_previous_kernel();
    Pending& pending = ((Pending*)p.pending)[blockIdx.y * VALUE_HEADS + head];
    const Step step = {p, shared, pending, row, head, progress.own_tokens - row.first_own_token, fed};

    Fragment state[WARP_BLOCKS][HEAD_BLOCKS] = {};
    step.load_state(state);
    step.copy_pending();
    if (warp_id() < PARTS) step.convolve(warp_id());
    else step.find_gates();
    await_tiles<0>();
    UNROLL for (int n = 0; n < PROBE_BLOCKS; ++n) step.recall(state, n);
    __syncthreads();  // a channel needs every warp's overlaps
    step.apply_delta_rule();
    __syncthreads();  // the norm needs every channel
    step.write_outputs();
}
