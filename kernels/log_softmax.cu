// From a row of logits to its target's log-prob, its entropy and the log-prob's slope by each logit. One block a row.
//
// The loss's derivative is one number a row, which the host supplies later, so the slopes are stored without it and
// `scale_rows` applies it to the narrow side of each product.
#include "prelude.cuh"

constexpr int STRIDE = div_ceil(VOCAB, 64) * 64;
constexpr int RUN = 8;

DEVICE void load_run(float (&values)[RUN], const float* logits, int first, float to_log2) {
    load<RUN>(values, logits + first);
    UNROLL for (int i = 0; i < RUN; ++i) values[i] = VOCAB % RUN == 0 || first + i < VOCAB ? values[i] * to_log2 : MINUS_HUGE;
}

// slopes = SLOPE_SCALE (one-hot - softmax), unless null.
KERNEL(THREADS) log_softmax(const float* logits, const u32* targets, float temperature, float* logprobs, float* entropies,
                            half* slopes) {
    logits += (u64)blockIdx.x * STRIDE;
    const float to_log2 = LOG2_E / temperature;
    const int target = targets[blockIdx.x];
    // `moment` is the sum of weight x (value - top).
    float top = MINUS_HUGE, sum = 0, moment = 0;
    auto raise_top = [&](float new_top) {
        const float shrink = fast_exp2(top - new_top);
        moment = shrink * (moment + sum * (top - new_top));
        sum *= shrink;
        top = new_top;
    };
    int first = RUN * threadIdx.x;
    _Pragma("unroll 2") for (; first < VOCAB; first += RUN * THREADS) {
        float values[RUN], largest = top;
        load_run(values, logits, first, to_log2);
        UNROLL for (int i = 0; i < RUN; ++i) largest = fmaxf(largest, values[i]);
        raise_top(largest);
        UNROLL for (int i = 0; i < RUN; ++i) {
            const float weight = fast_exp2(values[i] - top);
            sum += weight;
            moment += weight * (values[i] - top);
        }
    }
    raise_top(block_max(top));
    sum = block_sum(sum);
    moment = block_sum(moment);
    const float log_sum = log2f(sum);
    if (threadIdx.x == 0) {
        logprobs[blockIdx.x] = (logits[target] * to_log2 - top - log_sum) * LN_2;
        entropies[blockIdx.x] = (log_sum - moment / sum) * LN_2;
    }
    if (!slopes) return;
    // Backwards, because the row's end is the likeliest to be in L2 still.
    _Pragma("unroll 2") for (first -= RUN * THREADS; first >= 0; first -= RUN * THREADS) {
        float values[RUN];
        load_run(values, logits, first, to_log2);
        UNROLL for (int i = 0; i < RUN; ++i)
            values[i] = SLOPE_SCALE * ((first + i == target) - fast_exp2(values[i] - top - log_sum));
        store<RUN>(slopes + (u64)blockIdx.x * STRIDE + first, values);
    }
}

KERNEL(THREADS) scale_rows(half* matrix, const float* factors, u64 elements) {
    const u64 at = 8 * global_thread();
    if (at >= elements) return;
    float values[8];
    load<8>(values, matrix + at);
    UNROLL for (int i = 0; i < 8; ++i) values[i] *= factors[at / HIDDEN];
    store<8>(matrix + at, values);
}
