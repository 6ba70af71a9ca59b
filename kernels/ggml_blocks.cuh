// Where ggml keeps each field of a block of BLOCK_WEIGHTS weights, for the format that BITS names. src/quant/block.rs
// describes the same layouts. Weight i is scale * code - min where HAS_MIN, and otherwise scale * (code - 2^(BITS - 1)).
// GROUP weights share a scale. The host defines these, and BLOCK_BYTES, from its `Format`.
#pragma once
#include "prelude.cuh"

// Fields of WIDTH bits. They fill the lowest bits of RUN bytes, then those bytes' next bits, and so on.
template <int OFFSET, int WIDTH, int RUN>
struct BitPlane {
    static constexpr int BITS_EACH = WIDTH, PER_BYTE = 8 / WIDTH, MASK = (1 << WIDTH) - 1;

    static DEVICE int read(const u8* block, int i) {
        return block[OFFSET + i / (RUN * PER_BYTE) * RUN + i % RUN] >> (i / RUN % PER_BYTE * WIDTH) & MASK;
    }

    // Stores what lies above the `low_bits` of each value. The 16 lanes of a block share the bytes.
    static DEVICE void write(u8* block, const u8* values, int count, int low_bits, int lane) {
        for (int byte = lane; byte < count / PER_BYTE; byte += 16) {
            const u8* first = values + byte / RUN * RUN * PER_BYTE + byte % RUN;
            int packed = 0;
            UNROLL for (int field = 0; field < PER_BYTE; field++)
                packed |= (first[field * RUN] >> low_bits & MASK) << (field * WIDTH);
            block[OFFSET + byte] = packed;
        }
    }
};

// Values whose low and high bits lie apart.
template <class Low, class High>
struct SplitPlanes {
    static DEVICE int read(const u8* block, int i) {
        return Low::read(block, i) | High::read(block, i) << Low::BITS_EACH;
    }

    static DEVICE void write(u8* block, const u8* values, int count, int low_bits, int lane) {
        Low::write(block, values, count, low_bits, lane);
        High::write(block, values, count, low_bits + Low::BITS_EACH, lane);
    }
};

// A short block is one group: an f16 scale, an f16 offset where HAS_MIN, and the codes.
constexpr bool SHORT_BLOCK = BLOCK_WEIGHTS == 32;
constexpr int SHORT_CODES_OFFSET = HAS_MIN ? 4 : 2;

#if BLOCK_WEIGHTS == 32 && BITS == 5
using CodePlanes = SplitPlanes<BitPlane<SHORT_CODES_OFFSET + 4, 4, 16>, BitPlane<SHORT_CODES_OFFSET, 1, 1>>;
#elif BLOCK_WEIGHTS == 32
using CodePlanes = BitPlane<SHORT_CODES_OFFSET, BITS, 4 * BITS>;
#elif BITS == 8
using CodePlanes = BitPlane<4, 8, 256>;
#elif BITS == 6
using CodePlanes = SplitPlanes<BitPlane<0, 4, 64>, BitPlane<128, 2, 32>>;
#elif BITS == 5
using CodePlanes = SplitPlanes<BitPlane<48, 4, 32>, BitPlane<16, 1, 32>>;
#elif BITS == 4
using CodePlanes = BitPlane<16, 4, 32>;
#elif BITS == 3
using CodePlanes = SplitPlanes<BitPlane<32, 2, 32>, BitPlane<0, 1, 32>>;
#else
using CodePlanes = BitPlane<16, 2, 32>;
#endif

// A group's scale and min are whole multiples of two f16 units, which lie side by side. q8_k has one f32 scale.
constexpr int SCALE_UNIT_OFFSET = BITS == 6 ? 208 : BITS == 3 ? 108 : BITS == 2 ? 80 : 0;
// q8_k's codes are signed bytes, and the sum of each 16 follows them.
constexpr int CODE_SIGN_BIT = BITS == 8 ? 0x80 : 0;
constexpr int Q8_SUMS_OFFSET = 260;
constexpr int Q3_SCALE_BIAS = 32;
using Q6Scales = BitPlane<192, 8, 16>;
using Q3Scales = SplitPlanes<BitPlane<96, 4, 8>, BitPlane<104, 2, 4>>;
using Q2Multiples = BitPlane<0, 4, 16>;

// The multiple of a group's scale (kind 0) or min (kind 1).
DEVICE int block_multiple(const u8* block, int kind, int group) {
    if (BITS == 6) return (signed char)Q6Scales::read(block, group);
    if (BITS == 3) return Q3Scales::read(block, group) - Q3_SCALE_BIAS;
    if (BITS == 2) return Q2Multiples::read(block, 16 * kind + group);
    // Six bits each: groups 0 to 3 lie whole, under the top two bits of groups 4 to 7.
    int shared = block[4 + 4 * kind + group % 4];
    return group < 4 ? shared & 63 : (block[8 + group] >> (4 * kind) & 15) | shared >> 6 << 4;
}

DEVICE float block_unit(const u8* block, int kind) {
    return f16_value(((const u16*)(block + SCALE_UNIT_OFFSET))[kind]);
}

DEVICE int block_code(const u8* block, int i) { return CodePlanes::read(block, i) ^ CODE_SIGN_BIT; }

DEVICE float block_scale(const u8* block, int group) {
    if (SHORT_BLOCK) return block_unit(block, 0);
    return BITS == 8 ? *(const float*)block : block_unit(block, 0) * block_multiple(block, 0, group);
}

DEVICE float block_min(const u8* block, int group) {
    if (!HAS_MIN) return 0.0f;
    return SHORT_BLOCK ? -block_unit(block, 1) : block_unit(block, 1) * block_multiple(block, 1, group);
}
