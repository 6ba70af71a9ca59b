// Between ggml's blocks, the engine's units (weight_tiles.cuh) and the learner's 16-bit rows. One warp a unit.
#include "ggml_blocks.cuh"
#include "weight_tiles.cuh"

// Units may be wider than the blocks, where a matrix joins tensors of several formats.
static_assert(UNIT_BITS >= BITS && UNIT_GROUP <= GROUP && UNIT_HAS_MIN >= HAS_MIN);
constexpr int MIDDLE_CODE = 1 << (BITS - 1);

struct Unit {
    int index, band, first_column;

    static DEVICE Unit of_warp(int columns) {
        const int index = global_thread() / 32;
        return {index, index / (columns / 64), index % (columns / 64) * 64};
    }
};

struct PackUnitsParams {
    const u8* blocks;  // [given_rows, ceil(columns / BLOCK_WEIGHTS), BLOCK_BYTES]
    u8* units;         // [ceil(rows / 16), columns / 64, UNIT_BYTES]
    int first_row;     // of those that are given
    int given_rows;
    int rows;
    int columns;
    bool gated;  // see `matrix_row`
};

// One row's blocks. A row that is not given reads as zeros.
struct BlockRow {
    const u8* blocks;

    DEVICE const u8* block(int column) const { return blocks + column / BLOCK_WEIGHTS * BLOCK_BYTES; }
    DEVICE int group(int column) const { return column % BLOCK_WEIGHTS / GROUP; }
    DEVICE int code(int column) const { return block_code(block(column), column % BLOCK_WEIGHTS); }
    DEVICE float scale(int column) const { return blocks ? block_scale(block(column), group(column)) : 0.0f; }

    // Taken from the middle code, where it is small and so loses least to rounding.
    DEVICE float offset(int column) const {
        return blocks && HAS_MIN ? MIDDLE_CODE * scale(column) - block_min(block(column), group(column)) : 0.0f;
    }
};

KERNEL(THREADS) pack_units(const PackUnitsParams p) {
    const Unit unit = Unit::of_warp(p.columns);
    if (16 * unit.band >= p.rows) return;
    // A lane's upper and lower row. Rows past the matrix's end repeat its last.
    BlockRow rows[2];
    UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int row = min(matrix_row(unit.band, pair_row(lower), p.rows, p.gated), p.rows - 1) - p.first_row;
        const u64 row_bytes = div_ceil(p.columns, BLOCK_WEIGHTS) * BLOCK_BYTES;
        rows[lower] = {row >= 0 && row < p.given_rows ? p.blocks + row * row_bytes : nullptr};
    }
    if (!rows[0].blocks && !rows[1].blocks) return;
    u8* to = p.units + (u64)unit.index * UNIT_BYTES;
    LaneCodes codes = {};
    // A band's upper rows may have come in an earlier call, which left zeros for the lower ones.
    if (!rows[0].blocks) codes.move<false>(to);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
        if (!rows[pair % 2].blocks) continue;
        UNROLL for (int side = 0; side < 2; ++side) {
            const int code = rows[pair % 2].code(unit.first_column + pair_column(pair) + side);
            codes.add_code(pair, side, code - MIDDLE_CODE + ZERO_CODE);
        }
    }
    UNROLL for (int group = 0; group < UNIT_GROUPS; ++group) {
        const int column = unit.first_column + group * UNIT_GROUP;
        codes.scales[group] |= pack(rows[0].scale(column), rows[1].scale(column));
        if constexpr (UNIT_HAS_MIN)
            codes.scales[(UNIT_GROUPS + group) % SCALE_WORDS] |= pack(rows[0].offset(column), rows[1].offset(column));
    }
    codes.move<true>(to);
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
