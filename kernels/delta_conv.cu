// DeltaNet's causal convolution with SiLU and the L2 norms, over packed rows, and their backward pass. A warp takes one
// of the CONV_HEADS through one chunk. The grid is [chunks, CONV_HEADS / WARPS].
#include "delta_chunk.cuh"

// So many rows' loads are in flight at once.
constexpr int BATCH = 8;

DEVICE int own_head() { return blockIdx.y * WARPS + warp_id(); }

// One head's inputs around a segment. What precedes it is in its prefix's rows or, in the engine, in a slot.
struct Inputs {
    const half* projected;  // at the head
    int stride;
    DeltaSegment segment;
    const half* window;  // at the head, or null

    // `index` counts from the segment's start, and is at least -WINDOW.
    DEVICE Channels at(int index) const {
        const half* from = nullptr;
        if (index >= 0) from = projected + (u64)(segment.start + index) * stride;
        else if (window) from = window + (WINDOW + index) * CONV_WIDTH;
        else if (-index <= segment.prefix_rows) from = projected + (u64)(segment.prefix_end + index) * stride;
        return Channels::read_or_zeros(from);
    }

    DEVICE Channels row(u64 row) const { return Channels::read(projected + row * stride); }

    DEVICE void start(Convolution& convolution, int offset) const {
        UNROLL for (int i = 0; i < WINDOW; ++i) convolution.inputs[i + 1] = at(offset - WINDOW + i);
    }

    // All is read before any is written, as the two windows may be one.
    DEVICE void write_last(half* to) const {
        Channels last[WINDOW];
        UNROLL for (int i = 0; i < WINDOW; ++i) last[i] = at(segment.rows - WINDOW + i);
        UNROLL for (int i = 0; i < WINDOW; ++i) last[i].write(to + i * CONV_WIDTH);
    }
};

struct DeltaConvParams {
    const half* projected;  // [rows, stride]
    const float* weights;   // [CONV_WIDTH, TAPS]
    const DeltaSegment* segments;
    const DeltaChunk* chunks;
    u8* states;  // in the engine, whose slots hold windows; else null
    half* qkv;   // [rows, CONV_WIDTH]
    int stride;
};

KERNEL(THREADS) delta_conv(const DeltaConvParams p) {
    const int head = own_head(), column = head * HEAD_DIM;
    if (head >= CONV_HEADS) return;
    const Chunk chunk = Chunk::of(p.segments, p.chunks[blockIdx.x]);
    const bool has_window = p.states && chunk.segment.source != NONE;
    const half* window = has_window ? state_in(p.states, chunk.segment.source).window[0] + column : nullptr;
    const Inputs inputs = {p.projected + column, p.stride, chunk.segment, window};
    Convolution convolution(p.weights, head);
    inputs.start(convolution, chunk.offset);
    // Only the first chunk reads the old window, so it is the one that may replace it.
    if (p.states && chunk.offset == 0) inputs.write_last(state_in(p.states, chunk.segment.target).window[0] + column);

    for (int first = 0; first < chunk.rows(); first += BATCH) {
        Channels batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = inputs.row(chunk.start() + min(first + i, chunk.rows() - 1));
        UNROLL for (int i = 0; i < BATCH; ++i) {
            const Channels output = activate(convolution.step(batch[i]), head);
            if (first + i < chunk.rows()) output.write(p.qkv + (chunk.start() + first + i) * CONV_WIDTH + column);
        }
    }
}

struct DeltaActivationBackwardParams {
    const half* projected;  // [rows, stride]
    const float* weights;   // [CONV_WIDTH, TAPS]
    const DeltaSegment* segments;
    const DeltaChunk* chunks;  // [chunk_count]
    const DeltaGates* gates;
    const half* d_heads;
    half* d_sums;              // [rows, CONV_WIDTH]: by the convolution's output
    float* d_weight_partials;  // [gridDim.x, CONV_WIDTH, TAPS], for sum_rows.cu
    int stride;
    int chunk_count;
};

// By a row's query, key or value. A query or a key serves several value heads, and W has a value times beta.
DEVICE Channels d_activated(const DeltaActivationBackwardParams& p, u64 row, int head) {
    const int part = min(head / KEY_HEADS, (int)VALUE);
    const int first = (head - part * KEY_HEADS) * (part == VALUE ? 1 : GROUP_HEADS);
    const half* group = p.d_heads + d_head_at(row, part, first);
    const float beta = p.gates[row * VALUE_HEADS + first].beta;
    Channels sum = Channels::read(group);
    UNROLL for (int member = 1; member < GROUP_HEADS; ++member)
        sum = sum + Channels::read_or_zeros(part == VALUE ? nullptr : group + member * HEAD_DIM);
    return sum * (part == VALUE ? beta : 1);
}

// Takes `gradient` back through `activate`.
DEVICE Channels activate_backward(Channels gradient, const Channels& sum, int head) {
    if (head < 2 * KEY_HEADS) {
        const float inverse_length = sum.silu().inverse_length();
        const Channels unit = sum.silu() * inverse_length;
        gradient = (gradient + unit * -gradient.dot(unit)) * inverse_length;
    }
    return gradient * sum.silu_derivative();
}

// Back to the convolution's output, and to its weights. A block takes every gridDim.x-th chunk.
KERNEL(THREADS) delta_activation_backward(const DeltaActivationBackwardParams p) {
    constexpr int PAIRS = BATCH / 2;  // of an input and a gradient
    const int head = own_head(), column = head * HEAD_DIM;
    if (head >= CONV_HEADS) return;
    Convolution convolution(p.weights, head);
    Channels d_taps[TAPS] = {};
    for (int index = blockIdx.x; index < p.chunk_count; index += gridDim.x) {
        const Chunk chunk = Chunk::of(p.segments, p.chunks[index]);
        const Inputs inputs = {p.projected + column, p.stride, chunk.segment, nullptr};
        inputs.start(convolution, chunk.offset);
        for (int first = 0; first < chunk.rows(); first += PAIRS) {
            Channels batch[PAIRS], gradients[PAIRS];
            UNROLL for (int i = 0; i < PAIRS; ++i) {
                const u64 row = chunk.start() + min(first + i, chunk.rows() - 1);
                batch[i] = inputs.row(row);
                gradients[i] = d_activated(p, row, head);
            }
            UNROLL for (int i = 0; i < PAIRS; ++i) {
                const Channels d_sum = activate_backward(gradients[i], convolution.step(batch[i]), head);
                if (first + i >= chunk.rows()) continue;
                d_sum.write(p.d_sums + (chunk.start() + first + i) * CONV_WIDTH + column);
                UNROLL for (int tap = 0; tap < TAPS; ++tap) d_taps[tap] = d_taps[tap] + d_sum * convolution.inputs[tap];
            }
        }
    }
    float* partials = p.d_weight_partials + (blockIdx.x * CONV_WIDTH + column + 4 * lane_id()) * TAPS;
    UNROLL for (int i = 0; i < 4 * TAPS; ++i) partials[i] = d_taps[i % TAPS].at[i / TAPS];
}

struct DeltaConvBackwardParams {
    const half* d_sums;    // [rows, CONV_WIDTH]
    const float* weights;  // [CONV_WIDTH, TAPS]
    const DeltaSegment* segments;
    const DeltaChunk* chunks;
    half* d_projected;  // [rows, stride]
    int stride;
};

// `index` counts from the segment's start. Past a prefix's end come all its answers at once, summed in their order.
DEVICE Channels d_sum_at(const DeltaConvBackwardParams& p, const DeltaSegment& segment, int index, int column) {
    const auto row = [&](u64 row) { return Channels::read(p.d_sums + row * CONV_WIDTH + column); };
    if (index < segment.rows) return row(segment.start + index);
    const int past = index - segment.rows;
    Channels sum = {};
    _Pragma("unroll 1") for (int i = 0; past < WINDOW && i < segment.followers; ++i) {
        const DeltaSegment& follower = p.segments[segment.first_follower + i];
        if (past < follower.rows) sum = sum + row(follower.start + past);
    }
    return sum;
}

// Back to the convolution's input: the same convolution with its taps reversed, over the rows that follow.
KERNEL(THREADS) delta_conv_backward(const DeltaConvBackwardParams p) {
    const int head = own_head(), column = head * HEAD_DIM;
    if (head >= CONV_HEADS) return;
    const Chunk chunk = Chunk::of(p.segments, p.chunks[blockIdx.x]);
    const Convolution forward(p.weights, head);
    Convolution reversed = forward;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) reversed.taps[tap] = forward.taps[WINDOW - tap];
    UNROLL for (int i = 0; i < WINDOW; ++i)
        reversed.inputs[i + 1] = d_sum_at(p, chunk.segment, chunk.offset + i, column);

    for (int first = 0; first < chunk.rows(); first += BATCH) {
        const int ahead = chunk.offset + first + WINDOW;
        Channels batch[BATCH];
        if (ahead + BATCH <= chunk.segment.rows) {
            // No branch stands between these loads.
            const half* rows = p.d_sums + (u64)(chunk.segment.start + ahead) * CONV_WIDTH + column;
            UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = Channels::read(rows + i * CONV_WIDTH);
        } else {
            UNROLL for (int i = 0; i < BATCH; ++i) batch[i] = d_sum_at(p, chunk.segment, ahead + i, column);
        }
        UNROLL for (int i = 0; i < BATCH; ++i) {
            const Channels d_input = reversed.step(batch[i]);
            const u64 row = chunk.start() + first + i;
            if (first + i < chunk.rows()) d_input.write(p.d_projected + row * p.stride + column);
        }
    }
}
