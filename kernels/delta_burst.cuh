// What DeltaNet holds aside during a burst of decode steps.
//
// No step writes a state. With S the state at the burst's start and G the running sum of g since then, the state at
// token t is exp(G[t]) S + the sum over s <= t of exp(G[t] - G[s]) k[s] u[s]'. So a step only adds its k, u and G to a
// list, and delta_fold.cu adds the list to the state when the burst is over. Tokens are counted from the burst's start.
// What a rejected draft left lies past its row's end, where the next pass overwrites it.
#pragma once
#include "decode_row.cuh"
#include "delta_state.cuh"

struct DeltaRow {
    int source;  // the slot of its state at the burst's start, which a group's answers may share
    int target;  // the slot for its state at the end
    int first_own_token;
};

// A pass's rejected drafts must not overwrite the window before them.
constexpr int RING = WINDOW + MOST_FED;

// One row's, for one value head of one layer.
struct Pending {
    half keys[BURST][HEAD_DIM];
    half updates[BURST][HEAD_DIM];
    float log_decays[BURST];
    half inputs[RING][PARTS][HEAD_DIM];  // the convolution's, at the token modulo RING
};
static_assert(sizeof(Pending) == PENDING_BYTES && BURST % 16 == 0);

// The convolution's input at a token, which is negative for one before the burst.
DEVICE Channels earlier_input(const Pending& pending, u8* states, const DeltaRow& row, int token, int part, int head) {
    const int column = conv_head(part, head) * HEAD_DIM;
    const half* from = nullptr;
    if (token >= 0) from = pending.inputs[token % RING][part];
    else if (row.source != NONE) from = state_in(states, row.source).window[WINDOW + token] + column;
    return Channels::read_or_zeros(from);
}
