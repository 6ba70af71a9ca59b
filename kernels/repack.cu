// Between ggml's blocks, the engine's units and the trainer's 16-bit rows. One warp a unit.
#include "weight_tiles.cuh"

KERNEL(THREADS) pack_units(const u8* blocks, u8* units, int rows, int columns, int gated) {
    const int unit = global_thread() / 32, band = unit / (columns / 64), first = unit % (columns / 64) * 64;
    if (16 * band >= rows) return;
    const u8* sources[2];
    UNROLL for (int side = 0; side < 2; ++side) {
        const int row = min(matrix_row(band, pair_row(side), rows, gated), rows - 1);
        sources[side] = blocks + ((u64)row * div_ceil(columns, 256) + first / 256) * BLOCK_BYTES;
    }
    LaneCodes codes = {};
    UNROLL for (int pair = 0; pair < 16; ++pair) {
        UNROLL for (int side = 0; side < 2; ++side)
            codes.add_code(pair, side, block_code(sources[pair % 2], first % 256 + pair_column(pair) + side));
    }
    UNROLL for (int i = 0; i < UNIT_GROUPS; ++i) {
        const int group = first % 256 / GROUP + i;
        const float upper = block_scale(sources[0], group), lower = block_scale(sources[1], group);
        codes.scales[i] = pack(upper, lower);
        // Offsets are taken from the middle code, where they are small and so lose least to rounding.
        if constexpr (HAS_MIN)
            codes.scales[(UNIT_GROUPS + i) % SCALE_WORDS] =
                pack(ZERO_CODE * upper - block_min(sources[0], group), ZERO_CODE * lower - block_min(sources[1], group));
    }
    codes.move<true>(units + (u64)unit * UNIT_BYTES);
}

// Gives the very values that the engine multiplies by.
KERNEL(THREADS) unpack_units(const u8* units, half* matrix, int rows, int columns, int gated) {
    const int unit = global_thread() / 32, band = unit / (columns / 64), first = unit % (columns / 64) * 64;
    if (16 * band >= rows) return;
    u32 pairs[4][4];
    decode_unit(pairs, units + (u64)unit * UNIT_BYTES);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
        const int row = matrix_row(band, pair_row(pair), rows, gated);
        if (row < rows) *(u32*)(matrix + (u64)row * columns + first + pair_column(pair)) = pairs[pair / 4][pair % 4];
    }
}
