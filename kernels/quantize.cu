// f32 rows to ggml blocks. src/quant/search.rs explains the search, and does the same arithmetic in the same order:
// with --fmad=false the two give the same bytes.
//
// 16 lanes make one block. Where a group is longer than 16 weights its lanes share out the candidates, not the
// weights, so that every sum runs through the group in order.
#include "prelude.cuh"
#include "ggml_blocks.cuh"

struct QuantizeParams {
    const float* weights;  // [rows, columns]
    int rows;
    int columns;
    u8* blocks;  // [rows, ceil(columns / 256), BLOCK_BYTES]
};

// The host defines BLOCK_LANES. A thread block makes BLOCKS ggml blocks.
constexpr int BLOCKS = THREADS / BLOCK_LANES, CANDIDATES = 16;
static_assert(16 * BLOCK_LANES == 256);
constexpr int GROUP_LANES = GROUP / 16, OWN_CANDIDATES = CANDIDATES / GROUP_LANES;

constexpr float LIMIT = BITS == 8 ? 1024 : BITS == 6 ? 127 : BITS == 3 ? 31 : BITS == 2 ? 15 : 63;
constexpr float WIDEST = BITS == 8 ? 512 : BITS == 6 ? 115 : BITS == 5 ? 62 : BITS == 4 ? 63 : BITS == 3 ? 31 : 17;
constexpr int FIRST = BITS >= 5 ? -2 : BITS == 3 ? -6 : -4;
constexpr int COUNT = HAS_MIN ? 6 : BITS == 3 ? 12 : 16;
constexpr float SHIFT = 0.25f;

constexpr int ZERO_CODE = HAS_MIN ? 0 : 1 << (BITS - 1);
constexpr float LOWEST = BITS == 8 ? -127 : -ZERO_CODE, HIGHEST = (1 << BITS) - 1 - ZERO_CODE;
// Above every finite error.
constexpr float NO_FIT = 3.402823466e38f;
constexpr u32 F32_NAN = 0x7fc00000;
constexpr u16 F16_NAN = 0x7e00;

DEVICE float nearest(float value, float lowest, float highest) { return rintf(fminf(fmaxf(value, lowest), highest)); }

DEVICE float as_half(float value) { return f16_value(f16_bits(fminf(fmaxf(value, -65504.0f), 65504.0f))); }

DEVICE float inverse(float value) { return value == 0.0f ? 0.0f : 1.0f / value; }

template <int WIDTH>
DEVICE float largest_of_lanes(float value) {
    UNROLL for (int distance = 1; distance < WIDTH; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, distance));
    return value;
}

// A lane's 16 weights are followed by a gap, which keeps the lanes on different banks.
DEVICE int spaced(int i) { return i + i / 16; }

struct Group {
    const float* weights;
    // How far the weights reach to each side of zero.
    float below, above;
    float scale_unit, min_unit;

    DEVICE float plain_scale() const { return HAS_MIN ? (below + above) / HIGHEST : fmaxf(below, above) / -LOWEST; }

    DEVICE float stored_scale(float multiple) const {
        return BITS == 8 ? as_half(scale_unit * multiple) + 0.0f : scale_unit * multiple;
    }
};

// A scale and a min in the block's units.
struct Choice {
    float error, scale, min;
};

DEVICE Choice best_own_candidate(const Group& group, int first_candidate) {
    float plain = nearest(group.plain_scale() * inverse(group.scale_unit), 0.0f, 2.0f * LIMIT);
    float sign = !HAS_MIN && group.above > group.below ? -1.0f : 1.0f;
    float to_min_units = inverse(group.min_unit);
    constexpr int RUN = GROUP < 32 ? GROUP : 32;
    Choice best = {NO_FIT, 0.0f, 0.0f};
    _Pragma("unroll 2") for (int own = 0; own < OWN_CANDIDATES; own++) {
        int candidate = first_candidate + own;
        float multiple = sign * nearest(plain + (FIRST + candidate * COUNT / CANDIDATES), 0.0f, LIMIT);
        float scale = group.stored_scale(multiple), to_levels = inverse(scale), min = 0.0f;
        if (HAS_MIN) {
            float shift = SHIFT * (candidate % 3 - 1.0f), uncovered = group.below + group.above - HIGHEST * scale;
            float centred = group.below - 0.5f * uncovered + shift * scale;
            min = group.min_unit * nearest(centred * to_min_units, 0.0f, LIMIT);
        }
        float sum = 0.0f, squares = 0.0f;
        for (int start = 0; start < GROUP; start += RUN) {
            UNROLL for (int i = 0; i < RUN; i++) {
                float weight = group.weights[spaced(start) + spaced(i)], lifted = HAS_MIN ? weight + min : weight;
                float residual = lifted - scale * nearest(lifted * to_levels, LOWEST, HIGHEST);
                sum += residual;
                squares += residual * residual;
            }
        }
        Choice choice = {squares, multiple, 0.0f};
        if (HAS_MIN) {
            choice.min = nearest((min - sum / GROUP) * to_min_units, 0.0f, LIMIT);
            float moved = group.min_unit * choice.min - min;
            choice.error = squares + moved * (2.0f * sum + GROUP * moved);
        }
        if (choice.error < best.error) best = choice;
    }
    return best;
}

// Among equals the earliest candidate wins, as it does on the CPU.
DEVICE Choice best_of_group(Choice best, int lane) {
    UNROLL for (int distance = 1; distance < GROUP_LANES; distance *= 2) {
        Choice other = {__shfl_xor_sync(FULL_MASK, best.error, distance),
                        __shfl_xor_sync(FULL_MASK, best.scale, distance),
                        __shfl_xor_sync(FULL_MASK, best.min, distance)};
        if (other.error < best.error || (other.error == best.error && (lane & distance))) best = other;
    }
    return best;
}

// `multiples` holds the 16 scales, then the 16 mins.
DEVICE void write_multiples(u8* block, const u8* multiples, int lane) {
    if (BITS == 6) Q6Scales::write(block, multiples, 16, 0, lane);
    if (BITS == 3) Q3Scales::write(block, multiples, 16, 0, lane);
    if (BITS == 2) Q2Multiples::write(block, multiples, 32, 0, lane);
    if ((BITS == 5 || BITS == 4) && lane < 12) {
        const u8* whole = multiples + lane / 4 % 2 * 16 + lane % 4;
        block[4 + lane] = lane < 8 ? whole[0] | whole[4] >> 4 << 6 : (whole[4] & 15) | (whole[20] & 15) << 4;
    }
}

// Whether any lane of this ggml block says so.
DEVICE bool any_of_block(bool own) {
    const int first_lane = threadIdx.x % 32 / BLOCK_LANES * BLOCK_LANES;
    return __ballot_sync(FULL_MASK, own) >> first_lane & (1 << BLOCK_LANES) - 1;
}

KERNEL(THREADS) quantize(const QuantizeParams p) {
    __shared__ float staged[BLOCKS][256 + BLOCK_LANES];
    __shared__ u8 codes[BLOCKS][256 + BLOCK_LANES];
    __shared__ u8 multiples[BLOCKS][32];
    int slot = threadIdx.x / BLOCK_LANES, lane = threadIdx.x % BLOCK_LANES;
    int index = blockIdx.x * BLOCKS + slot, row_blocks = (p.columns + 255) / 256;
    int row = index / row_blocks, first_column = index % row_blocks * 256;

    const float* source = p.weights + (u64)row * p.columns + first_column;
    int present = row < p.rows ? p.columns - first_column : 0;
    UNROLL for (int i = 0; i < 256; i += BLOCK_LANES)
        staged[slot][spaced(i) + lane] = i + lane < present ? source[i + lane] : 0.0f;
    __syncthreads();  // each lane now reads weights that others staged

    const float* own_weights = staged[slot] + spaced(16 * lane);
    float low = 0.0f, high = 0.0f;
    bool has_nan = false;
    UNROLL for (int i = 0; i < 16; i++) {
        low = fminf(low, own_weights[i]);
        high = fmaxf(high, own_weights[i]);
        has_nan |= isnan(own_weights[i]);
    }
    // The search's clamps turn NaN into a number, which would hide a diverged run. So the block's scale becomes NaN.
    has_nan = any_of_block(has_nan);
    Group group;
    group.weights = staged[slot] + spaced(lane / GROUP_LANES * GROUP);
    group.below = largest_of_lanes<GROUP_LANES>(fabsf(low));
    group.above = largest_of_lanes<GROUP_LANES>(fabsf(high));
    group.scale_unit = largest_of_lanes<BLOCK_LANES>(group.plain_scale()) / WIDEST;
    if (BITS != 8) group.scale_unit = as_half(group.scale_unit);
    group.min_unit = HAS_MIN ? as_half(largest_of_lanes<BLOCK_LANES>(group.below) / LIMIT) : 0.0f;

    Choice best = best_of_group(best_own_candidate(group, lane % GROUP_LANES * OWN_CANDIDATES), lane);
    float scale = group.stored_scale(best.scale), to_levels = inverse(scale), min = group.min_unit * best.min;
    int level_sum = 0;
    UNROLL for (int i = 0; i < 16; i++) {
        int level = (int)nearest((own_weights[i] + min) * to_levels, LOWEST, HIGHEST);
        codes[slot][16 * lane + i] = (level + ZERO_CODE) ^ CODE_SIGN_BIT;
        level_sum += level;
    }
    if (lane % GROUP_LANES == 0) {
        multiples[slot][lane / GROUP_LANES] = (int)best.scale + (BITS == 3 ? Q3_SCALE_BIAS : 0);
        multiples[slot][16 + lane / GROUP_LANES] = (int)best.min;
    }
    __syncthreads();  // a byte of the block packs the codes of several lanes
    if (row >= p.rows) return;

    u8* block = p.blocks + (u64)index * BLOCK_BYTES;
    CodePlanes::write(block, codes[slot], 256, 0, lane);
    write_multiples(block, multiples[slot], lane);
    if (BITS == 8) {
        if (lane == 0) *(u32*)block = has_nan ? F32_NAN : __float_as_uint(scale);
        ((short*)(block + Q8_SUMS_OFFSET))[lane] = level_sum;
    } else if (lane < (HAS_MIN ? 2 : 1)) {
        const u16 unit = f16_bits(lane == 0 ? group.scale_unit : group.min_unit);
        ((u16*)(block + SCALE_UNIT_OFFSET))[lane] = lane == 0 && has_nan ? F16_NAN : unit;
    }
}
