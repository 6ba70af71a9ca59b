// From a row of logits to its target's log-prob, its entropy and the log-prob's gradient. One block a row.
//
// The first pass over the row is an online softmax, in powers of two; the second writes the gradient. The loss's
// gradient by the log-prob is one number a row, which the host supplies later. So `d_logits` is stored without it, and
// `scale_rows` applies it to the hidden-sized side of each matrix product.
#include "prelude.cuh"

// Scaled logits, with the row's padding masked.
DEVICE void load_logits(float (&values)[PER_THREAD], const float* logits, int first, float scale_log2) {
    load<PER_THREAD>(values, logits + first);
    UNROLL for (int i = 0; i < PER_THREAD; ++i)
        values[i] = VOCAB % PER_THREAD == 0 || first + i < VOCAB ? values[i] * scale_log2 : MINUS_HUGE;
}

struct LogSoftmaxParams {
    const float* logits;  // [rows, LOGITS_STRIDE]
    const u32* targets;   // [rows]
    float temperature;
    float* logprobs;   // [rows]
    float* entropies;  // [rows]
    half* d_logits;    // [rows, LOGITS_STRIDE]: D_LOGITS_SCALE (one-hot - softmax), unless null
};

KERNEL(THREADS) log_softmax(const LogSoftmaxParams p) {
    constexpr int BLOCK_STEP = PER_THREAD * THREADS;
    // 64-bit: 16,384 rows of a vocabulary of 150,000 are more than 2^31 elements.
    const u64 row_start = (u64)blockIdx.x * LOGITS_STRIDE;
    const float* logits = p.logits + row_start;
    const float scale_log2 = LOG2_E / p.temperature;
    const int target = p.targets[blockIdx.x];
    // `moment` is the sum of 2^(x - row_max) (x - row_max), which gives the entropy.
    float row_max = MINUS_HUGE, row_sum = 0, moment = 0;
    auto raise_max = [&](float new_max) {
        const float rescale = fast_exp2(row_max - new_max);
        moment = rescale * (moment + row_sum * (row_max - new_max));
        row_sum *= rescale;
        row_max = new_max;
    };
    int first = PER_THREAD * threadIdx.x;
    _Pragma("unroll 2") for (; first < VOCAB; first += BLOCK_STEP) {
        float values[PER_THREAD], new_max = row_max;
        load_logits(values, logits, first, scale_log2);
        UNROLL for (int i = 0; i < PER_THREAD; ++i) new_max = fmaxf(new_max, values[i]);
        raise_max(new_max);
        UNROLL for (int i = 0; i < PER_THREAD; ++i) {
            const float weight = fast_exp2(values[i] - row_max);
            row_sum += weight;
            moment += weight * (values[i] - row_max);
        }
    }
    raise_max(block_max(row_max));
    row_sum = block_sum(row_sum);
    moment = block_sum(moment);
    const float log_sum = log2f(row_sum);
    if (threadIdx.x == 0) {
        p.logprobs[blockIdx.x] = (logits[target] * scale_log2 - row_max - log_sum) * LN_2;
        p.entropies[blockIdx.x] = (log_sum - moment / row_sum) * LN_2;
    }
    if (!p.d_logits) return;
    // Backwards, because the row's end is the likeliest to be in L2 still.
    _Pragma("unroll 2") for (first -= BLOCK_STEP; first >= 0; first -= BLOCK_STEP) {
        float values[PER_THREAD];
        load_logits(values, logits, first, scale_log2);
        UNROLL for (int i = 0; i < PER_THREAD; ++i)
            values[i] = D_LOGITS_SCALE * ((first + i == target) - fast_exp2(values[i] - row_max - log_sum));
        store<PER_THREAD>(p.d_logits + row_start + first, values);
    }
}

struct ScaleRowsParams {
    half* matrix;          // [rows, HIDDEN]
    const float* factors;  // [rows]
    u64 elements;
};

KERNEL(THREADS) scale_rows(const ScaleRowsParams p) {
    const u64 at = PER_THREAD * global_thread();
    if (at >= p.elements) return;
    float values[PER_THREAD];
    load<PER_THREAD>(values, p.matrix + at);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) values[i] *= p.factors[at / HIDDEN];
    store<PER_THREAD>(p.matrix + at, values);
}
