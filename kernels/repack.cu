// Between ggml's blocks, the engine's units (weight_tiles.cuh) and the learner's 16-bit rows. One warp a unit.
#include "weight_tiles.cuh"

struct Unit {
    int index, band, first_column;

    static DEVICE Unit of_warp(int columns) {
        const int index = global_thread() / 32;
        return {index, index / (columns / 64), index % (columns / 64) * 64};
    }
};

struct PackUnitsParams {
    const u8* blocks;  // [rows, ceil(columns / 256), BLOCK_BYTES]
    u8* units;         // [ceil(rows / 16), columns / 64, UNIT_BYTES]
    int rows;
    int columns;
    bool gated;  // see `matrix_row`
};

KERNEL(THREADS) pack_units(const PackUnitsParams p) {
    const Unit unit = Unit::of_warp(p.columns);
    if (16 * unit.band >= p.rows) return;
    // The blocks behind a lane's upper and lower row. Rows past the matrix's end repeat its last.
    const u8* blocks[2];
    UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int row = min(matrix_row(unit.band, pair_row(lower), p.rows, p.gated), p.rows - 1);
        blocks[lower] = p.blocks + ((u64)row * div_ceil(p.columns, 256) + unit.first_column / 256) * BLOCK_BYTES;
    }
    const int first_in_block = unit.first_column % 256;
    LaneCodes codes = {};
    UNROLL for (int pair = 0; pair < 16; ++pair) {
        UNROLL for (int side = 0; side < 2; ++side)
            codes.add_code(pair, side, block_code(blocks[pair % 2], first_in_block + pair_column(pair) + side));
    }
    UNROLL for (int i = 0; i < UNIT_GROUPS; ++i) {
        const int group = first_in_block / GROUP + i;
        const float upper = block_scale(blocks[0], group), lower = block_scale(blocks[1], group);
        codes.scales[i] = pack(upper, lower);
        // Offsets are taken from the middle code, where they are small and so lose least to rounding.
        if constexpr (HAS_MIN)
            codes.scales[(UNIT_GROUPS + i) % SCALE_WORDS] =
                pack(ZERO_CODE * upper - block_min(blocks[0], group), ZERO_CODE * lower - block_min(blocks[1], group));
    }
    codes.move<true>(p.units + (u64)unit.index * UNIT_BYTES);
}

struct UnpackUnitsParams {
    const u8* units;  // [ceil(rows / 16), columns / 64, UNIT_BYTES]
    half* matrix;     // [rows, columns]
    int rows;
    int columns;
    bool gated;
};

// Gives the very values that the engine multiplies by.
KERNEL(THREADS) unpack_units(const UnpackUnitsParams p) {
    const Unit unit = Unit::of_warp(p.columns);
    if (16 * unit.band >= p.rows) return;
    u32 pairs[4][4];
    dequantize_unit(pairs, p.units + (u64)unit.index * UNIT_BYTES);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
        const int row = matrix_row(unit.band, pair_row(pair), p.rows, p.gated);
        if (row >= p.rows) continue;
        *(u32*)(p.matrix + (u64)row * p.columns + unit.first_column + pair_column(pair)) = pairs[pair / 4][pair % 4];
    }
}
