// Ends a burst: adds the tokens that were held aside (delta_burst.cuh) to each row's state and window. An answer forks
// from its prompt here, by reading one slot and writing another. The grid is [VALUE_HEADS, rows, layers].
#include "delta_burst.cuh"

static_assert(WARPS == HEAD_BLOCKS);

struct DeltaFoldParams {
    const DecodeRow* rows;       // [rows]
    const DeltaRow* delta_rows;  // [rows]
    u8* states;                  // [layers, slots]
    const u8* pending;           // [layers, pending_rows, VALUE_HEADS]
    int slots;
    int pending_rows;
};

// One warp for each part. A query's or a key's is the same in all of its group, whose first head writes it.
DEVICE void move_window(const Pending& pending, u8* states, const DeltaRow& row, int held, int head) {
    const int part = warp_id();
    if (part >= PARTS || part != VALUE && head % GROUP_HEADS > 0) return;
    // All is read before any is written, as the two slots may be one.
    Channels last[WINDOW];
    UNROLL for (int i = 0; i < WINDOW; ++i)
        last[i] = earlier_input(pending, states, row, held - WINDOW + i, part, head);
    UNROLL for (int i = 0; i < WINDOW; ++i)
        last[i].write(state_in(states, row.target).window[i] + conv_head(part, head) * HEAD_DIM);
}

KERNEL(THREADS, 2) delta_fold(const DeltaFoldParams p) {
    __shared__ Tile<BURST, HEAD_DIM> keys, updates;
    __shared__ float log_decays[BURST];
    const int head = blockIdx.x, layer = blockIdx.z;
    const DeltaRow row = p.delta_rows[blockIdx.y];
    const int held = p.rows[blockIdx.y].own_tokens - row.first_own_token;  // at least 1
    const Pending& pending = ((const Pending*)p.pending)[(layer * p.pending_rows + blockIdx.y) * VALUE_HEADS + head];
    u8* states = (u8*)&state_in(p.states, layer * p.slots);

    keys.copy_from(pending.keys[0], HEAD_DIM, held);
    updates.copy_from(pending.updates[0], HEAD_DIM, held);
    if (threadIdx.x < BURST)
        copy_async<4>(log_decays + threadIdx.x, pending.log_decays + threadIdx.x, threadIdx.x < held);
    commit_copies();
    StateRows state = {};
    if (row.source != NONE) state.add(state_in(states, row.source).heads[head]);
    await_tiles<0>();

    const float total = log_decays[held - 1];
    const auto to_end = [&](int token) { return decay_between(log_decays[token], total); };
    state.scale(fast_exp2(LOG2_E * total));
    for (int k = 0; 16 * k < held; ++k) {
        const Accumulator block = Accumulator::of(updates.a_transposed(warp_id(), k));
        state.add_outer_products(block.times_columns(k, to_end).rounded(), keys, k);
    }
    state.write(state_in(states, row.target).heads[head]);
    move_window(pending, states, row, held, head);
}
