// From a block's accumulators to the product's outputs.
//
// An accumulator's layout suits the tensor cores, not memory. So each consumer writes its own as a partial tile,
// [TILE_TOKENS, ACC_STRIDE] f32, over the pipeline's stages. A thread then reads back a quad: four neighbouring outputs
// of one token. The partial tiles are added in a fixed order, wherever they meet:
//
//   no split-K       in the block's shared memory
//   split-K, Hopper  the SPLIT_K blocks of a tile are a cluster. Block s finishes tokens s, s + SPLIT_K and so on, and
//                    all send it their sums for those through distributed shared memory
//   split-K, others  in the workspace. The block that arrives last finishes the whole tile
#pragma once
#include "folded_norm.cuh"
#include "matmul_pipeline.cuh"

constexpr bool THROUGH_DSMEM = SPLIT_K > 1 && HOPPER;
constexpr bool THROUGH_WORKSPACE = SPLIT_K > 1 && !HOPPER;
constexpr int PARTIAL_TILE = TILE_TOKENS * ACC_STRIDE;
// What one block of the cluster sends to another: [TILE_TOKENS / SPLIT_K, TILE_ROWS] f32.
constexpr int DSMEM_PART = TILE_TOKENS / SPLIT_K * TILE_ROWS;
static_assert(STAGES * STAGE_BYTES <= DSMEM_AT && sizeof(float) * CONSUMERS * PARTIAL_TILE <= DSMEM_AT);
static_assert(!THROUGH_DSMEM || DSMEM_AT + sizeof(float) * SPLIT_K * DSMEM_PART <= INV_RMS_AT);
static_assert(INV_RMS_AT + sizeof(float) * TILE_TOKENS <= BARRIERS_AT);

// On Hopper one more warp finds each token's 1 / RMS, while the consumers multiply.
constexpr int NORM_THREADS = HOPPER && EPILOGUE != RESIDUAL ? 32 : 0;
constexpr int BUSY_THREADS = CONSUMER_THREADS + (HOPPER ? 32 : 0) + NORM_THREADS;
static_assert(THREADS == (LENDS_REGISTERS ? 3 * WARPGROUP_THREADS : BUSY_THREADS));
// Named barriers. __syncthreads would also wait for the producer warp.
enum { MAINLOOP_DONE = 1, PARTIALS_WRITTEN = 2 };

// A token's quads in the tile. SwiGLU makes one output of two rows.
constexpr int QUADS = TILE_ROWS / (EPILOGUE == SWIGLU ? 8 : 4);
constexpr int FINISHING_BLOCKS = HOPPER ? SPLIT_K : 1;
// In one pass, each thread of each finishing block takes one quad.
constexpr int PASS_TOKENS = CONSUMER_THREADS / QUADS * FINISHING_BLOCKS;
constexpr int PASSES = div_ceil(TILE_TOKENS, PASS_TOKENS);
// With few passes there are registers to load the residual before the main loop instead of after.
constexpr bool EARLY_RESIDUAL = PASSES <= 2;

DEVICE int tile_index() { return row_tile() * gridDim.y + token_tile(); }
DEVICE int first_token() { return token_tile() * TILE_TOKENS; }

// Which quad a thread takes: its token in the tile, which may lie past the tile's end, and its first output column.
DEVICE int quad_token(int pass) {
    return pass * PASS_TOKENS + threadIdx.x / QUADS * FINISHING_BLOCKS + k_split() % FINISHING_BLOCKS;
}

DEVICE int quad_column() { return (row_tile() * QUADS + threadIdx.x % QUADS) * 4; }

// The first of the tile's four rows behind that quad. A gated band is 8 gate rows, so two quads, and then their ups.
constexpr int GATE_TO_UP = 8;
DEVICE int quad_row() {
    const int quad = threadIdx.x % QUADS;
    return EPILOGUE == SWIGLU ? quad / 2 * 16 + quad % 2 * 4 : 4 * quad;
}

DEVICE float* consumer_partials(int consumer) { return (float*)dynamic_shared() + consumer * PARTIAL_TILE; }
DEVICE float* inv_rms() { return (float*)(dynamic_shared() + INV_RMS_AT); }

// Where a token's finishing block receives the sums of block `split`.
DEVICE float* dsmem_slot(int split, int token, int row) {
    return (float*)(dynamic_shared() + DSMEM_AT) + split * DSMEM_PART + token / SPLIT_K * TILE_ROWS + row;
}

// Adds COUNT quads that lie `stride` apart. Other blocks' writes to global memory are read past L1.
template <int COUNT, bool GLOBAL = false>
DEVICE void sum_quads(float (&sum)[4], const float* first, int stride) {
    float4 parts[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) {
        const float4* part = (const float4*)(first + i * stride);
        parts[i] = GLOBAL ? __ldcg(part) : *part;
    }
    float4 total = parts[0];
    UNROLL for (int i = 1; i < COUNT; ++i)
        total = make_float4(total.x + parts[i].x, total.y + parts[i].y, total.z + parts[i].z, total.w + parts[i].w);
    sum[0] = total.x;
    sum[1] = total.y;
    sum[2] = total.z;
    sum[3] = total.w;
}

DEVICE void sum_consumers(float (&sum)[4], int token, int row) {
    sum_quads<CONSUMERS>(sum, consumer_partials(0) + token * ACC_STRIDE + row, PARTIAL_TILE);
}

// After it nothing reads the stages any longer, and `inv_rms` is whole.
DEVICE void await_mainloop() { sync_threads<MAINLOOP_DONE, CONSUMER_THREADS + NORM_THREADS>(); }

#if HOPPER
DEVICE void exchange_in_cluster() {
    cluster_await();  // every block's barrier is initialised
    UNROLL for (int first = 0; first < TILE_TOKENS * TILE_ROWS; first += 4 * CONSUMER_THREADS) {
        const int token = (first + 4 * threadIdx.x) / TILE_ROWS, row = 4 * threadIdx.x % TILE_ROWS;
        if (token >= TILE_TOKENS) break;
        float sum[4];
        sum_consumers(sum, token, row);
        dsmem_store(dsmem_slot(k_split(), token, row), Pipeline::dsmem_full(), token % SPLIT_K, sum);
    }
    Pipeline::dsmem_full()->await(0);
}
#endif

struct TileWriter {
    // A copy, as the compiler would read the kernel's own parameters again after every barrier.
    const MatmulParams p;
    // With RESIDUAL, what a thread's quads need from global memory.
    float next_norm[4], residual[PASSES][4];

    DEVICE int out_width() const {
        return EPILOGUE == SWIGLU ? p.rows / 2 : div_ceil(p.rows, LOGITS_ALIGNMENT) * LOGITS_ALIGNMENT;
    }

    DEVICE bool has_quad(int pass) const {
        return quad_column() < out_width() && quad_token(pass) < min(TILE_TOKENS, p.tokens - first_token());
    }

    // 64-bit: the logits of a large batch may pass 2^31 elements.
    DEVICE u64 out_offset(int pass) const {
        return (u64)(first_token() + quad_token(pass)) * out_width() + quad_column();
    }

    DEVICE float* workspace_partials(int split) const {
        return p.workspace + ((u64)tile_index() * SPLIT_K + split) * PARTIAL_TILE;
    }

    DEVICE void load_next_norm() {
        if (quad_column() < p.rows) load<4>(next_norm, p.next_norm + quad_column());
    }

    DEVICE void load_residual() {
        UNROLL for (int pass = 0; pass < PASSES; ++pass)
            if (has_quad(pass)) load<4>(residual[pass], p.out_f32 + out_offset(pass));
    }

    // The factor that completes each token's folded norm, found by FINDERS threads.
    template <int FINDERS>
    DEVICE void find_inv_rms() const {
        constexpr int PARTS = COLUMNS / SQUARES_WIDTH, RUN = PARTS % 4 ? 1 : 4;
        _Pragma("unroll 2") for (int token = threadIdx.x % FINDERS; token < TILE_TOKENS; token += FINDERS) {
            const float* parts = p.squares + min(first_token() + token, p.tokens - 1) * PARTS;
            float sum = 0;
            _Pragma("unroll 16") for (int first = 0; first < PARTS; first += RUN) {
                float values[RUN];
                load<RUN>(values, parts + first);
                UNROLL for (int i = 0; i < RUN; ++i) sum += values[i];
            }
            inv_rms()[token] = rsqrtf(sum / COLUMNS + p.eps) / FOLDED_SCALE;
        }
    }

    // Brings all partial sums to the blocks that finish them. False in a block that has nothing to finish.
    DEVICE bool gather_partials(const float (&acc)[TILE_TOKENS / 2]) {
        const int warp = threadIdx.x / 32;
        float* partials = THROUGH_WORKSPACE ? workspace_partials(k_split()) : consumer_partials(consumer());
        // The product's columns are tokens. As `acc_column` and `acc_row`, but with the lane's part taken out, so that
        // each store's offset is a constant.
        const u32 lane_token = threadIdx.x % 4 * 2, lane_row = warp % WARPS * 16 + threadIdx.x % 32 / 4;
        partials += lane_token * ACC_STRIDE + lane_row;
        await_mainloop();
        UNROLL for (int i = 0; i < TILE_TOKENS / 2; ++i) {
            const int token = i / 4 * 8 + i % 2, row = acc_is_lower(i) * 8;
            partials[token * ACC_STRIDE + row] = acc[i];
        }
        if (EPILOGUE == RESIDUAL && !EARLY_RESIDUAL) load_residual();
        if (THROUGH_WORKSPACE) return arrives_last(p.arrivals + tile_index(), SPLIT_K);
        sync_threads<PARTIALS_WRITTEN, CONSUMER_THREADS>();
#if HOPPER
        if (THROUGH_DSMEM) exchange_in_cluster();
#endif
        return true;
    }

    // The whole product at four rows, for this pass's token. One past the tile's end reads another's, and is dropped.
    DEVICE void sum_partials(float (&sum)[4], int pass, int row) const {
        const int token = quad_token(pass) % TILE_TOKENS;
        if (THROUGH_DSMEM) sum_quads<SPLIT_K>(sum, dsmem_slot(0, token, row), DSMEM_PART);
        else if (SPLIT_K == 1) sum_consumers(sum, token, row);
        else sum_quads<SPLIT_K, true>(sum, workspace_partials(0) + token * ACC_STRIDE + row, PARTIAL_TILE);
    }

    DEVICE void write_quad(int pass, float (&values)[4], const float (&ups)[4], float token_inv_rms) const {
        UNROLL for (int i = 0; i < 4; ++i) {
            float& value = values[i];
            value = EPILOGUE == RESIDUAL ? value * RESIDUAL_MULTIPLIER + residual[pass][i] : value * token_inv_rms;
            if (EPILOGUE == SWIGLU) value *= sigmoid(value) * ups[i] * token_inv_rms;
        }
        if (EPILOGUE == RESIDUAL) {
            const FoldedStream stream = {p.out_f32, p.out_half, p.squares, p.rows};
            stream.write(first_token() + quad_token(pass), quad_column(), values, next_norm, has_quad(pass));
        }
        if (EPILOGUE == SWIGLU && has_quad(pass)) store<4>(p.out_half + out_offset(pass), values);
        if (EPILOGUE == STORE && has_quad(pass)) store<4>(p.out_f32 + out_offset(pass), values);
    }

    DEVICE void write_outputs() const {
        // Several passes load together, so that their latencies overlap.
        constexpr int RUN = PASSES % 4 == 0 ? 4 : PASSES % 3 == 0 ? 3 : PASSES;
        const int row = quad_row();
        UNROLL for (int first = 0; first < PASSES; first += RUN) {
            float values[RUN][4], ups[RUN][4], token_inv_rms[RUN] = {};
            UNROLL for (int i = 0; i < RUN; ++i) {
                sum_partials(values[i], first + i, row);
                if (EPILOGUE == SWIGLU) sum_partials(ups[i], first + i, row + GATE_TO_UP);
                if (EPILOGUE != RESIDUAL) token_inv_rms[i] = inv_rms()[quad_token(first + i) % TILE_TOKENS];
            }
            UNROLL for (int i = 0; i < RUN; ++i) write_quad(first + i, values[i], ups[i], token_inv_rms[i]);
        }
    }
};
