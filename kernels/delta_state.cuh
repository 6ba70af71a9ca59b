// A sequence's recurrent state, in a slot in memory and in a block's registers.
//
// Kernels hold the transpose S' [value channels, key channels]. A warp has 16 of its rows as accumulators. They are
// then the A operand of every product that reads the state, and no warp needs another's.
#pragma once
#include "delta_tiles.cuh"

// An f32 state, as two planes of 16 bits. `high` is the state rounded, which is all that a product reads: decoding thus
// moves half the bytes. `low` is what that rounding changed, in units of the last f32 place, so no error builds up.
struct HeadState {
    Fragment high[HEAD_BLOCKS][HEAD_BLOCKS][32];  // [block of value channels, block of key channels, lane]
    Fragment low[HEAD_BLOCKS][HEAD_BLOCKS][32];
};

struct LayerState {
    HeadState heads[VALUE_HEADS];
    half window[WINDOW][CONV_WIDTH];  // the convolution's last inputs, from the oldest on
};
static_assert(sizeof(LayerState) == LAYER_STATE_BYTES);

// `states` is [slots] for one layer.
DEVICE LayerState& state_in(u8* states, int slot) { return ((LayerState*)states)[slot]; }

DEVICE u32 rounding_change(float value, float rounded) {
    return max(min((int)(__float_as_uint(value) - __float_as_uint(rounded)), 32767), -32768) & 0xffff;
}

DEVICE float undo_rounding(float rounded, u32 change) {
    return __uint_as_float(__float_as_uint(rounded) + (short)change);
}

// A warp's rows of S', or of the gradient by it.
struct StateRows {
    Accumulator blocks[HEAD_BLOCKS];

    DEVICE void add(const HeadState& state) {
        UNROLL for (int n = 0; n < HEAD_BLOCKS; ++n) {
            const Fragment high = state.high[warp_id()][n][lane_id()], low = state.low[warp_id()][n][lane_id()];
            const Accumulator rounded = Accumulator::of(high);
            UNROLL for (int i = 0; i < 8; ++i)
                blocks[n].at[i] += undo_rounding(rounded.at[i], low.at[i / 2] >> i % 2 * 16);
        }
    }

    DEVICE void write(HeadState& state) const {
        UNROLL for (int n = 0; n < HEAD_BLOCKS; ++n) {
            const Fragment high = blocks[n].rounded();
            const Accumulator rounded = Accumulator::of(high);
            Fragment low = {};
            UNROLL for (int i = 0; i < 8; ++i)
                low.at[i / 2] |= rounding_change(blocks[n].at[i], rounded.at[i]) << i % 2 * 16;
            state.high[warp_id()][n][lane_id()] = high;
            state.low[warp_id()][n][lane_id()] = low;
        }
    }

    DEVICE void scale(float factor) {
        UNROLL for (int i = 0; i < 8 * HEAD_BLOCKS; ++i) blocks[i / 8].at[i % 8] *= factor;
    }

    // Adds an outer product for each token of block k: its column of `values` by its row of `keys`.
    template <int ROWS>
    DEVICE void add_outer_products(const Fragment& values, const Tile<ROWS, HEAD_DIM>& keys, int k) {
        UNROLL for (int n = 0; n < HEAD_BLOCKS; ++n) blocks[n].add_product(values, keys.b(k, n));
    }

    // What the state holds for each row of `probes`, as [value channels, tokens].
    template <int ROWS>
    DEVICE void recall(Accumulator (&recalled)[ROWS / 16], const Tile<ROWS, HEAD_DIM>& probes) const {
        UNROLL for (int n = 0; n < ROWS / 16; ++n) recalled[n] = {};
        UNROLL for (int k = 0; k < HEAD_BLOCKS; ++k) {
            const Fragment state = blocks[k].rounded();
            UNROLL for (int n = 0; n < ROWS / 16; ++n) recalled[n].add_product(state, probes.b_transposed(k, n));
        }
    }
};
