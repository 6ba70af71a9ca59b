// Masks each row's logits outside its top-k, and then those outside the top-p of the rest, as transformers does.
//
// Nothing is sorted. Both sets are the logits from some cutoff up, and as in FlashInfer a bisection finds it. One block
// takes a row, and its threads take turns with runs of four logits.
#include "sample_row.cuh"

// A token this many powers of two less likely than the likeliest is never drawn, so the search starts there.
constexpr float NEGLIGIBLE_LOG2 = 48;

// The logits on the two sides of a pivot.
struct Partition {
    float amount;  // of those at or above it: their count, or their weight
    float least_above, largest_below;
};

struct Row {
    float* logits;
    float scale_log2;
    float own_max = MINUS_HUGE, row_max;

    DEVICE Row(float* logits, float scale_log2) : logits(logits), scale_log2(scale_log2) {
        for_own([&](int, float logit) { own_max = fmaxf(own_max, logit); });
        row_max = block_max(own_max);
    }

    template <typename Visit>
    DEVICE void for_own(Visit visit) const {
        _Pragma("unroll 4") for (int first = 4 * threadIdx.x; first < VOCAB; first += 4 * THREADS) {
            float values[4];
            load<4>(values, logits + first);
            UNROLL for (int i = 0; i < 4; ++i)
                if (VOCAB % 4 == 0 || first + i < VOCAB) visit(first + i, values[i]);
        }
    }

    template <bool BY_WEIGHT>
    DEVICE Partition partition(float pivot) const {
        Partition own = {0, -MINUS_HUGE, MINUS_HUGE};
        // Near the top most threads have nothing above the pivot, and need not read.
        if (own_max < pivot) own.largest_below = own_max;
        else for_own([&](int, float logit) {
            if (logit >= pivot) {
                own.amount += BY_WEIGHT ? fast_exp2((logit - row_max) * scale_log2) : 1;
                own.least_above = fminf(own.least_above, logit);
            } else {
                own.largest_below = fmaxf(own.largest_below, logit);
            }
        });
        return {block_sum(own.amount), -block_max(-own.least_above), block_max(own.largest_below)};
    }

    // The highest cutoff, from `low` up, that keeps the `wanted` amount. Each turn moves a bound to a logit.
    template <bool BY_WEIGHT>
    DEVICE float cutoff(float low, float wanted) const {
        for (float high = row_max; low < high;) {
            const float middle = low + (high - low) / 2;
            const Partition sides = partition<BY_WEIGHT>(middle > low ? middle : high);
            if (sides.amount >= wanted) low = sides.least_above;
            else high = sides.largest_below;
        }
        return low;
    }
};

struct TopKTopPParams {
    float* logits;            // [rows, LOGITS_STRIDE]
    const DecodeRow* rows;    // [rows]
    const SampleRow* states;  // [rows]
};

KERNEL(THREADS) top_k_top_p(const TopKTopPParams p) {
    const SampleRow state = p.states[blockIdx.x];
    const bool running = p.rows[blockIdx.x].running();
    await_previous_kernel();
    if (!running || state.top_k == 0 && state.top_p == 1) return;

    const Row row(p.logits + (u64)blockIdx.x * LOGITS_STRIDE, state.scale_log2());
    float cutoff = row.row_max - NEGLIGIBLE_LOG2 / row.scale_log2;
    if (state.top_k > 0) cutoff = row.cutoff<false>(cutoff, state.top_k);
    if (state.top_p < 1) cutoff = row.cutoff<true>(cutoff, state.top_p * row.partition<true>(cutoff).amount);
    // A NaN stays, for the sampler to report.
    row.for_own([&](int token, float logit) {
        if (logit < cutoff) row.logits[token] = MINUS_HUGE;
    });
}
