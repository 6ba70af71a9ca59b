// One page's keys and values in a warp's registers, loaded from global memory straight into mma fragments.
//
// A dot product does not care for the order of its channels. So a lane loads runs of 16 bytes as they lie, and
// `channel` says which channel each of its operands then is.
#pragma once
#include "kv_page.cuh"

// The products are in fp16 or else bf16. int8 codes turn into fp16 faster than into bf16.
constexpr bool MMA_F16 = INT8 || FP16;
constexpr int WORD_CHANNELS = INT8 ? 4 : 2;

struct Page {
    const u8* bytes;
    int tokens;  // that exist from its start on, which may be more than it holds
};

// L1 is of use only to a block's other rows.
template <int WORDS>
DEVICE void load_words(u32* to, const u8* from, bool valid) {
    load_if<WORDS, BLOCK_ROWS == 1>(to, from, valid);
}

// A lane has the scores of four of a page's tokens: the columns of its accumulators in two products.
DEVICE int lane_token(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8; }

// Two int8 codes as fp16. `selector` sets each under the byte 0x64, which makes 1024 + code.
DEVICE u32 codes_to_f16(u32 word, u32 selector) {
    constexpr u32 ZEROS = (0x6400 + CODE_BIAS) * 0x00010001;
    return subtract_pairs<true>(__byte_perm(word, 0x64646464, selector), ZEROS);
}

// The B operand of Q K'. Four lanes share a key, and a lane has parts of keys lane / 4 and lane / 4 + 8.
// Here and in `Values`, a token that a page lacks keeps an earlier one's words, which are finite and get a weight of 0.
struct Keys {
    static constexpr int WORDS = TOKEN_BYTES / 16;
    u32 words[2][WORDS], scales[4];

    DEVICE void fetch(Page page) {
        const int lane = threadIdx.x % 32;
        const u8* own = page.bytes + key_offset(lane / 4, lane % 4 * 16);
        UNROLL for (int j = 0; j < 2; ++j) {
            UNROLL for (int word = 0; word < WORDS; word += 4)
                load_words<4>(words[j] + word, own + key_offset(8 * j, 16 * word), 8 * j + lane / 4 < page.tokens);
        }
        if (INT8) load_words<4>(scales, page.bytes + scale_offset(lane_token(0), false), page.tokens > 0);
    }

    // The first channel of a lane's pair.
    static DEVICE int channel(int pair) {
        constexpr int RUN = 4 * WORD_CHANNELS;
        return (2 * pair / RUN * 4 + threadIdx.x % 4) * RUN + 2 * pair % RUN;
    }

    DEVICE u32 operand(int j, int pair) const {
        if constexpr (INT8) return codes_to_f16(words[j][pair / 2], pair % 2 ? 0x4342 : 0x4140);
        else return words[j][pair];
    }
};

// The A operand of V' P'. Eight lanes share a value, and a lane has parts of its four `lane_token`s.
struct Values {
    static constexpr int WORDS = TOKEN_BYTES / 32, RUN_WORDS = WORDS < 4 ? WORDS : 4;
    u32 words[4][WORDS], scales[4];

    DEVICE void fetch(Page page) {
        const u8* own = page.bytes + value_offset(lane_token(0), threadIdx.x % 32 / 4 * 4 * RUN_WORDS);
        UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int word = 0; word < WORDS; word += RUN_WORDS)
                load_words<RUN_WORDS>(words[i] + word, own + (i % 2 + i / 2 * 8) * TOKEN_BYTES + 32 * word,
                                      lane_token(i) < page.tokens);
        }
        if (INT8) load_words<4>(scales, page.bytes + scale_offset(lane_token(0), true), page.tokens > 0);
    }

    // Which channel of the head a lane's channel `own` is.
    static DEVICE int channel(int own) {
        constexpr int RUN = RUN_WORDS * WORD_CHANNELS;
        return (own / RUN * 8 + threadIdx.x % 32 / 4) * RUN + own % RUN;
    }

    // One channel of the lane's tokens 2j and 2j + 1.
    DEVICE u32 operand(int j, int own) const {
        const int word = own / WORD_CHANNELS;
        const bool upper_halves = (INT8 ? own / 2 : own) % 2;
        const u32 both = __byte_perm(words[2 * j][word], words[2 * j + 1][word], upper_halves ? 0x7632 : 0x5410);
        return INT8 ? codes_to_f16(both, own % 2 ? 0x4341 : 0x4240) : both;
    }
};
