// The engine's matrix product, input[tokens, columns] x weights[rows, columns]', for every weight format and epilogue.
//
// Weights are the tensor cores' left operand, so they are dequantized in registers and a small batch wastes nothing.
// A block takes ROWS rows, TOKENS tokens and one of gridDim.x shares of the columns. It loads its first weights while
// the kernel before it still runs.
#include "folded_norm.cuh"
#include "warpgroup.cuh"
#include "weight_tiles.cuh"

enum Epilogue { ACCUMULATE, RESIDUAL, SWIGLU };

constexpr int WARPS = THREADS / 32;
constexpr int ROWS = 16 * WARPS;
constexpr int INPUT_BYTES = SLABS * TOKENS * SLAB_ROW_BYTES;
constexpr int STAGE_BYTES = div_ceil(INPUT_BYTES + WARPS * SLABS * UNIT_BYTES, 1024) * 1024;
constexpr int SUMS_STRIDE = ROWS + 4;
constexpr int MAX_SHARES = 8;
static_assert(STAGES * STAGE_BYTES + 4 * TOKENS <= SHARED_BYTES && 4 * TOKENS * (SUMS_STRIDE + 1) <= SHARED_BYTES);

// One warp's 16 rows, over the block's share of the columns.
struct WeightBand {
    const u8* weights;
    int band, rows, columns, first_slab, slabs;

    DEVICE const u8* source(int row, int slab) const {
        if (BITS < 16) return weights + ((u64)band * (columns / 64) + first_slab + slab) * UNIT_BYTES;
        const int matrix = min(matrix_row(band, row, rows, EPILOGUE == SWIGLU), rows - 1);
        return weights + 2 * (u64)matrix * columns + (first_slab + slab) * SLAB_ROW_BYTES;
    }

    DEVICE void copy(u8* units, int slab) const {
        const int lane = threadIdx.x % 32;
        if (BITS < 16) {
            UNROLL for (int at = 0; at < SLABS * UNIT_BYTES; at += 512) {
                const int byte = at + 16 * lane;
                if (byte < SLABS * UNIT_BYTES)
                    copy_async<16>(units + byte, source(0, slab) + byte, byte < (slabs - slab) * UNIT_BYTES);
            }
        } else {
            UNROLL for (int i = 0; i < 4 * SLABS; ++i) {
                const int row = lane / 8 + i % 4 * 4, chunk = lane % 8 + i / 4 * 8;
                copy_async<16>(units + chunk_offset<16>(row, chunk), source(row, slab) + 16 * chunk, slab + i / 4 < slabs);
            }
        }
    }

    // Draws what shared memory has no room for into L2, up to a size that L2 can keep for every block.
    DEVICE void prefetch(int slab) const {
#if HOPPER
        constexpr int PIECES = BITS < 16 ? 1 : 16;
        const int lane = threadIdx.x % 32, count = min(slabs - slab, PREFETCH / WARPS / UNIT_BYTES);
        if (count > 0 && lane < PIECES) prefetch_to_l2(source(lane, slab), count * UNIT_BYTES / PIECES);
#endif
    }
};

DEVICE void load_weights(u32 (&a)[4][4], const u8* unit) {
#if BITS < 16
    decode_unit(a, unit);
#else
    UNROLL for (int step = 0; step < 4; ++step) load_fragment<16>(a[step], unit, 0, step);
#endif
}

// The factor that completes each token's folded norm.
DEVICE void find_norm_factors(float* factors, const float* squares, int tokens, int columns, float eps) {
    constexpr int LANES = THREADS / TOKENS;
    const int token = threadIdx.x / LANES, parts = columns / 64;
    float sum = 0;
    for (int first = threadIdx.x % LANES; first < parts; first += 8 * LANES) {
        float values[8];
        UNROLL for (int i = 0; i < 8; ++i)
            values[i] = token < tokens && first + i * LANES < parts ? squares[token * parts + first + i * LANES] : 0;
        UNROLL for (int i = 0; i < 8; ++i) sum += values[i];
    }
    sum = lanes_sum<LANES>(sum);
    if (threadIdx.x % LANES == 0) factors[token] = rsqrtf(sum / columns + eps) / FOLDED_SCALE;
}

// The sums of the blocks that share a tile. A Hopper cluster reads them from one another's shared memory, and every
// block finishes some tokens. Elsewhere they pass through global memory to the block that arrives last.
struct Shares {
    float* own;      // [TOKENS, SUMS_STRIDE]
    float* spilled;  // [shares, TOKENS, SUMS_STRIDE]

    DEVICE void write(const float (&sums)[TOKENS / 2]) const {
        float* to = HOPPER || gridDim.x == 1 ? own : spilled + blockIdx.x * TOKENS * SUMS_STRIDE;
        to += threadIdx.x % 4 * 2 * SUMS_STRIDE + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        UNROLL for (int i = 0; i < TOKENS / 2; ++i) to[(i / 4 * 8 + i % 2) * SUMS_STRIDE + i / 2 % 2 * 8] = sums[i];
    }

    DEVICE void total(float (&values)[4], int token, int row) const {
        const int at = token * SUMS_STRIDE + row;
        if (gridDim.x == 1) return load<4>(values, own + at);
        float4 parts[MAX_SHARES] = {};
        UNROLL for (int share = 0; share < MAX_SHARES; ++share) {
#if HOPPER
            if (share < gridDim.x) parts[share] = load_from_peer(own + at, share);
#else
            if (share < gridDim.x) parts[share] = __ldcg((const float4*)(spilled + share * TOKENS * SUMS_STRIDE + at));
#endif
        }
        values[0] = values[1] = values[2] = values[3] = 0;
        UNROLL for (int share = 0; share < MAX_SHARES; ++share) {
            values[0] += parts[share].x;
            values[1] += parts[share].y;
            values[2] += parts[share].z;
            values[3] += parts[share].w;
        }
    }
};

// ACCUMULATE: wide[tokens, rows rounded up to 64] = the product, with its input's norm completed.
// SWIGLU: narrow[tokens, rows / 2] = silu(gate) * up, likewise.
// RESIDUAL: adds the product to the folded stream (wide, narrow, squares), for the norm that comes next.
KERNEL(THREADS) matmul(const u8* weights, const half* input, float* wide, half* narrow, float* squares,
                       const float* next_norm, int rows, int columns, int tokens, float eps, float* spill, u32* arrivals) {
    if (TRIGGER == 0) let_next_kernel_start();
    u8* shared = dynamic_shared();
    float* factors = (float*)(shared + SHARED_BYTES) - TOKENS;
    const int warp = threadIdx.x / 32, first_token = blockIdx.y * TOKENS;
    const int live_tokens = min(TOKENS, tokens - first_token);
    const int first_slab = columns / 64 * blockIdx.x / gridDim.x;
    const int slabs = columns / 64 * (blockIdx.x + 1) / gridDim.x - first_slab, steps = div_ceil(slabs, SLABS);
    const WeightBand band = {weights, min((int)blockIdx.z * WARPS + warp, (rows - 1) / 16), rows, columns, first_slab, slabs};
    input += (u64)first_token * columns + first_slab * SLAB_WIDTH;
    auto units = [&](int stage) { return shared + stage * STAGE_BYTES + INPUT_BYTES + warp * SLABS * UNIT_BYTES; };
    auto copy_input = [&](int stage, int step) {
        copy_tile<TOKENS, SLABS, THREADS>(shared + stage * STAGE_BYTES, input + step * SLABS * SLAB_WIDTH, columns,
                                          live_tokens, slabs - step * SLABS);
    };

    // In the epilogue, a thread takes four outputs of every PASS_TOKENS-th token.
    constexpr int TOKEN_LANES = ROWS / (EPILOGUE == SWIGLU ? 8 : 4), PASS_TOKENS = THREADS / TOKEN_LANES;
    const int column = (blockIdx.z * TOKEN_LANES + threadIdx.x % TOKEN_LANES) * 4;
    const bool live_column = column < (EPILOGUE == SWIGLU ? rows / 2 : rows);
    const int finishers = HOPPER ? gridDim.x : 1;
    int token = threadIdx.x / TOKEN_LANES * finishers + (HOPPER ? blockIdx.x : 0);
    float norm[4] = {}, residual[4] = {};
    auto load_residual = [&](int token) {
        if (EPILOGUE == RESIDUAL && live_column && token < live_tokens)
            load<4>(residual, wide + (u64)(first_token + token) * rows + column);
    };

    for (int step = 0; step < min(steps, STAGES - 1); ++step) band.copy(units(step), step * SLABS);
    band.prefetch((STAGES - 1) * SLABS);
    if (EPILOGUE == RESIDUAL && live_column) load<4>(norm, next_norm + column);
    await_previous_kernel();
    if (TRIGGER == 1) let_next_kernel_start();
    UNROLL for (int step = 0; step < STAGES - 1; ++step) {
        if (step < steps) copy_input(step, step);
        commit_copies();
    }
    load_residual(token);
    if (EPILOGUE != RESIDUAL) find_norm_factors(factors, squares + first_token * (columns / 64), live_tokens, columns, eps);

    float sums[TOKENS / 2];
    clear(sums);
    for (int step = 0, stage = 0, vacant = STAGES - 1; step < steps; ++step) {
        await_copies<STAGES - 2>();
        u32 a[SLABS][4][4];
        UNROLL for (int slab = 0; slab < SLABS; ++slab) {
            load_weights(a[slab], units(stage) + slab * UNIT_BYTES);
            multiply<TOKENS, false>(sums, a[slab], shared + stage * STAGE_BYTES + slab * TOKENS * SLAB_ROW_BYTES);
        }
        if (const int ahead = step + STAGES - 1; ahead < steps) {
            band.copy(units(vacant), ahead * SLABS);
            copy_input(vacant, ahead);
        }
        commit_copies();
        await_products(sums);
        vacant = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    if (TRIGGER == 2) let_next_kernel_start();

    const int tile = blockIdx.z * gridDim.y + blockIdx.y;
    const Shares shares = {(float*)shared, spill + (u64)tile * gridDim.x * TOKENS * SUMS_STRIDE};
    __syncthreads();
    shares.write(sums);
    if (gridDim.x == 1) __syncthreads();
#if HOPPER
    else cluster_sync();
#else
    else if (!arrives_last(arrivals + tile, gridDim.x)) return;
#endif

    for (int pass = 0; pass < live_tokens; pass += PASS_TOKENS * finishers, token += PASS_TOKENS * finishers) {
        const bool valid = live_column && token < live_tokens;
        const int quad = threadIdx.x % TOKEN_LANES, row = EPILOGUE == SWIGLU ? quad / 2 * 16 + quad % 2 * 4 : 4 * quad;
        float values[4] = {};
        if (valid) shares.total(values, token, row);
        if (EPILOGUE == RESIDUAL) {
            UNROLL for (int i = 0; i < 4; ++i) values[i] += residual[i];
            load_residual(token + PASS_TOKENS * finishers);
            FoldedStream{wide, narrow, squares, rows}.write(first_token + token, column, values, norm, valid);
        } else if (valid) {
            const float factor = factors[token];
            UNROLL for (int i = 0; i < 4; ++i) values[i] *= factor;
            if (EPILOGUE == SWIGLU) {
                float up[4];
                shares.total(up, token, row + 8);
                UNROLL for (int i = 0; i < 4; ++i) values[i] *= sigmoid(values[i]) * up[i] * factor;
                store<4>(narrow + (u64)(first_token + token) * (rows / 2) + column, values);
            } else {
                store<4>(wide + (u64)(first_token + token) * (div_ceil(rows, 64) * 64) + column, values);
            }
        }
    }
#if HOPPER
    if (gridDim.x > 1) cluster_leave();
#endif
}
