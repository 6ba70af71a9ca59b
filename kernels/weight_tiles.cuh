// The engine's layout of a quantized matrix: the codes and scales of ggml's blocks, ordered for the tensor cores.
//
// The idea is Marlin's: each lane loads the very codes of its own mma fragments, and dequantizes them in registers.
// A band is 16 rows, and a unit is 64 columns of a band. The host's `UnitFormat` defines UNIT_BYTES, the UNIT_BITS of a
// code, the UNIT_GROUP of columns that share a scale, and whether there is an offset too (UNIT_HAS_MIN).
//
//   matrix  [bands, columns / 64] units
//   unit    low plane [LOW_BITS words, 32 lanes], high plane [HIGH_BITS words, 32 lanes], scales [SCALE_WORDS, 8 rows]
//
// Each lane owns the 16 pairs of codes that make its four A fragments. With two planes no code straddles a word, and a
// pair stands 16 bits apart, so that one mask turns it into two halves. Scales are multiplied out, and in 16 bits.
#pragma once
#include "prelude.cuh"

// The matrix row behind row `row` of the 16 that start at 16 `band`. Gated bands hold 8 gate rows and their 8 up rows.
DEVICE int matrix_row(int band, int row, int rows, bool gated) {
    return gated ? 8 * band + row % 8 + row / 8 * (rows / 2) : 16 * band + row;
}

#if UNIT_BITS < 16
constexpr int LOW_BITS = UNIT_BITS == 8 ? 8 : UNIT_BITS >= 4 ? 4 : 2;
constexpr int HIGH_BITS = UNIT_BITS - LOW_BITS;
constexpr int ZERO_CODE = 1 << (UNIT_BITS - 1);
constexpr int UNIT_GROUPS = 64 / UNIT_GROUP;
// For each group, a pair of scales (rows r and r + 8), then a pair of offsets if the format has them.
constexpr int SCALE_WORDS = UNIT_GROUPS * (UNIT_HAS_MIN ? 2 : 1);
static_assert(UNIT_BYTES == 4 * (32 * UNIT_BITS + 8 * SCALE_WORDS));

// Where a lane's pair lies in the unit.
DEVICE int pair_row(int pair) { return threadIdx.x % 32 / 4 + pair % 2 * 8; }
DEVICE int pair_column(int pair) { return pair / 2 * 8 + threadIdx.x % 4 * 2; }

// One lane's part of a unit.
struct LaneCodes {
    u32 low[LOW_BITS], high[HIGH_BITS ? HIGH_BITS : 1], scales[SCALE_WORDS];

    // Between registers and memory, where the OWNERS take turns with runs of up to 16 bytes.
    template <bool WRITE, int WORDS, int OWNERS>
    static DEVICE void move_plane(u32* words, u8* plane, int owner) {
        constexpr int RUN = WORDS < 4 ? WORDS : 4;
        UNROLL for (int run = 0; run < WORDS / RUN; ++run) {
            auto* place = (Vector<u32, RUN>*)plane + run * OWNERS + owner;
            Vector<u32, RUN> vector;
            if (!WRITE) vector = *place;
            UNROLL for (int i = 0; i < RUN; ++i) {
                if (WRITE) vector.at[i] = words[run * RUN + i];
                else words[run * RUN + i] = vector.at[i];
            }
            if (WRITE) *place = vector;
        }
    }

    template <bool WRITE>
    DEVICE void move(u8* unit) {
        const int lane = threadIdx.x % 32;
        move_plane<WRITE, LOW_BITS, 32>(low, unit, lane);
        if constexpr (HIGH_BITS > 0) move_plane<WRITE, HIGH_BITS, 32>(high, unit + 128 * LOW_BITS, lane);
        if (!WRITE || lane % 4 == 0) move_plane<WRITE, SCALE_WORDS, 8>(scales, unit + 128 * UNIT_BITS, lane / 4);
    }

    DEVICE void add_code(int pair, int side, u32 code) {
        if (UNIT_BITS == 8 && !FP16) code ^= 0x80;
        low[pair * LOW_BITS / 16] |= code % (1 << LOW_BITS) << (pair * LOW_BITS % 16 + 16 * side);
        if (HIGH_BITS > 0) high[pair * HIGH_BITS / 16] |= code >> LOW_BITS << (pair * HIGH_BITS % 16 + 16 * side);
    }

    // code - ZERO_CODE, exactly: a code set into the mantissa of 1024 (fp16) or 128 (bf16) adds to it.
    DEVICE u32 centred(int pair) const {
        constexpr u32 BOTH = 0x00010001, BASE = (FP16 ? 0x6400 : 0x4300) * BOTH;
        const u32 bits = low[pair * LOW_BITS / 16] >> (pair * LOW_BITS % 16);
        // bf16 has room for 7 bits, so the code is in two's complement, and its sign chooses to subtract 128 or 256.
        if (UNIT_BITS == 8 && !FP16)
            return subtract_pairs(mask_and_set(bits, 0x7f * BOTH, BASE), mask_and_set(bits, 0x80 * BOTH, BASE));
        u32 raised = mask_and_set(bits, ((1 << LOW_BITS) - 1) * BOTH, BASE);
        if (HIGH_BITS > 0) {
            const u32 word = high[pair * HIGH_BITS / 16];
            const int shift = pair * HIGH_BITS % 16 - LOW_BITS;
            const u32 aligned = shift < 0 ? word << -shift : word >> shift;
            raised = mask_and_set(aligned, ((1 << HIGH_BITS) - 1 << LOW_BITS) * BOTH, raised);
        }
        return subtract_pairs(raised, BASE + ZERO_CODE * BOTH);
    }

    DEVICE u32 weights(int pair) const {
        const int group = pair / 4 * UNIT_GROUPS / 4;
        const u32 twice = pair % 2 ? 0x3232 : 0x1010;  // selects the half of the pair's row, for both of its codes
        constexpr u32 MINUS_ZEROS = 0x80008000;
        const u32 offset =
            UNIT_HAS_MIN ? __byte_perm(scales[(UNIT_GROUPS + group) % SCALE_WORDS], 0, twice) : MINUS_ZEROS;
        return fma_pairs(centred(pair), __byte_perm(scales[group], 0, twice), offset);
    }
};

// A warp's four A fragments.
DEVICE void dequantize_unit(u32 (&a)[4][4], const u8* unit) {
    LaneCodes codes;
    codes.move<false>((u8*)unit);
    UNROLL for (int pair = 0; pair < 16; ++pair) a[pair / 4][pair % 4] = codes.weights(pair);
}
#else
static_assert(UNIT_BYTES == 16 * 64 * sizeof(half));
#endif
