// What the kernels of Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024) share.
//
// Each value head has a state S [key channels, value channels]. A token decays it, corrects what it holds for the
// token's key, and reads it with its query:
//
//   S = exp(g) S      u = beta (v - S'k)      S += k u'      o = S'q
//
// q, k and v come from a causal convolution and SiLU, and q and k have length 1. `u` is the token's update.
//
//   projected  [rows, stride]: q, k and v before the convolution; z, which gates the output; b and a, for beta and g
//   qkv        [rows, CONV_HEADS, HEAD_DIM]: after it
//
// The model also divides q by the root of HEAD_DIM. An RMSNorm follows, so the host multiplies that norm's epsilon by
// HEAD_DIM instead, which keeps `o` and its gradient well within fp16.
#pragma once
#include "prelude.cuh"

static_assert(HEAD_DIM == 128, "a lane holds four channels of a head");
constexpr int GROUP_HEADS = VALUE_HEADS / KEY_HEADS;
constexpr int CONV_HEADS = 2 * KEY_HEADS + VALUE_HEADS;
constexpr int CONV_WIDTH = CONV_HEADS * HEAD_DIM;
constexpr int VALUE_WIDTH = VALUE_HEADS * HEAD_DIM;
// Columns of `projected`.
constexpr int Z_AT = CONV_WIDTH, B_AT = Z_AT + VALUE_WIDTH, A_AT = B_AT + VALUE_HEADS;
// The earlier inputs that the convolution reads.
constexpr int WINDOW = TAPS - 1;
constexpr int WARPS = THREADS / 32;
// For a slot or a boundary: the state there is zero, or is not kept.
constexpr int NONE = -1;

enum Part { QUERY, KEY, VALUE, PARTS };

// Among the CONV_HEADS, those that serve a value head.
DEVICE int conv_head(int part, int value_head) {
    return part * KEY_HEADS + (part == VALUE ? value_head : value_head / GROUP_HEADS);
}

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }

// A lane's four channels of one head. Pointers are to the head's first.
struct Channels {
    float at[4];

    template <typename T>
    static DEVICE Channels read(const T* head) {
        Channels channels;
        load<4>(channels.at, head + 4 * lane_id());
        return channels;
    }

    // Zeros for null. It has no branch, so several of these are in flight at once.
    static DEVICE Channels read_or_zeros(const half* head) {
        u32 pairs[2] = {};
        load_streaming<2>(pairs, head + 4 * lane_id(), head != nullptr);
        return of(pairs[0], pairs[1]);
    }

    static DEVICE Channels of(u32 low, u32 high) {
        return {unpack(low).x, unpack(low).y, unpack(high).x, unpack(high).y};
    }

    template <typename T>
    DEVICE void write(T* head) const {
        store<4>(head + 4 * lane_id(), at);
    }

    DEVICE Channels operator*(float factor) const {
        return {at[0] * factor, at[1] * factor, at[2] * factor, at[3] * factor};
    }

    DEVICE Channels operator*(const Channels& other) const {
        return {at[0] * other.at[0], at[1] * other.at[1], at[2] * other.at[2], at[3] * other.at[3]};
    }

    DEVICE Channels operator+(const Channels& other) const {
        return {at[0] + other.at[0], at[1] + other.at[1], at[2] + other.at[2], at[3] + other.at[3]};
    }

    // Over the head. The whole warp must call.
    DEVICE float dot(const Channels& other) const {
        return warp_sum(at[0] * other.at[0] + at[1] * other.at[1] + at[2] * other.at[2] + at[3] * other.at[3]);
    }

    DEVICE float inverse_length() const { return rsqrtf(dot(*this) + L2_EPS); }
    DEVICE float inverse_rms(float eps) const { return rsqrtf(dot(*this) / HEAD_DIM + eps); }

    DEVICE Channels silu() const {
        Channels result;
        UNROLL for (int i = 0; i < 4; ++i) result.at[i] = at[i] * sigmoid(at[i]);
        return result;
    }

    DEVICE Channels silu_derivative() const {
        Channels result;
        UNROLL for (int i = 0; i < 4; ++i) result.at[i] = sigmoid(at[i]) * (1 + at[i] * (1 - sigmoid(at[i])));
        return result;
    }

    DEVICE Channels rounded() const { return of(pack(at[0], at[1]), pack(at[2], at[3])); }
};

// The depthwise convolution of one head, as a warp slides it over the tokens.
struct Convolution {
    Channels taps[TAPS];
    Channels inputs[TAPS];  // from the oldest on. Before the first step, all but [0] must be set

    // `weights` is [CONV_WIDTH, TAPS].
    DEVICE Convolution(const float* weights, int head) {
        UNROLL for (int channel = 0; channel < 4; ++channel) {
            float own[TAPS];
            load<TAPS>(own, weights + (head * HEAD_DIM + 4 * lane_id() + channel) * TAPS);
            UNROLL for (int tap = 0; tap < TAPS; ++tap) taps[tap].at[channel] = own[tap];
        }
    }

    DEVICE Channels step(const Channels& input) {
        UNROLL for (int tap = 0; tap < WINDOW; ++tap) inputs[tap] = inputs[tap + 1];
        inputs[WINDOW] = input;
        Channels sum = {};
        UNROLL for (int tap = 0; tap < TAPS; ++tap) sum = sum + taps[tap] * inputs[tap];
        return sum;
    }
};

// From the convolution's sum to a query, a key or a value. The whole warp must call.
DEVICE Channels activate(const Channels& sum, int head) {
    const Channels activated = sum.silu();
    return head < 2 * KEY_HEADS ? activated * activated.inverse_length() : activated;
}

// One value head's g = -exp(A_log) softplus(a + dt_bias).
struct DecayRate {
    float scale, bias;

    // `weights` is [2, VALUE_HEADS]: A_log, then dt_bias.
    DEVICE DecayRate(const float* weights, int head) : scale(-expf(weights[head])), bias(weights[VALUE_HEADS + head]) {}

    DEVICE float operator()(float a) const { return scale * (fmaxf(a + bias, 0) + log1pf(expf(-fabsf(a + bias)))); }
    DEVICE float derivative(float a) const { return scale * sigmoid(a + bias); }
};

// The decay between two tokens, from the sums of g up to each. It is 1 where they are in the wrong order, so that what
// a mask then drops is finite.
DEVICE float decay_between(float earlier, float later) { return fast_exp2(LOG2_E * fminf(later - earlier, 0)); }

DEVICE float value_of(half value) { return unpack(value).x; }
DEVICE half to_half(float value) { return (half)pack(value, 0.0f); }
