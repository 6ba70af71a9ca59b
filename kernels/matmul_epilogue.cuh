// From a block's sums to its outputs. The sums pass through shared memory, so that a thread gets four neighbouring
// outputs of one token. On Hopper the SHARES blocks of a tile are a cluster, and each sends every token's sums to the
// block that finishes it. Elsewhere they meet in global memory, and the block that arrives last finishes all.
#pragma once
#include "folded_norm.cuh"
#include "matmul_feed.cuh"

constexpr int SUMS_STRIDE = ROWS_PER_BLOCK + 4;
constexpr int FACTORS_AT = BARRIERS_AT - 4 * TOKENS;
constexpr int INBOX_AT = FACTORS_AT - (HOPPER && SHARES > 1 ? 4 * TOKENS * ROWS_PER_BLOCK : 0);
static_assert(STAGES * STAGE_BYTES <= INBOX_AT && 4 * TEAMS * TOKENS * SUMS_STRIDE <= INBOX_AT);
// On Hopper one more warp finds the norm's factors.
constexpr int FACTOR_THREADS = HOPPER && EPILOGUE != RESIDUAL ? 32 : 0;

constexpr int TOKEN_LANES = ROWS_PER_BLOCK / (EPILOGUE == SWIGLU ? 8 : 4);
constexpr int FINISHERS = HOPPER ? SHARES : 1;
constexpr int PASS_TOKENS = MULTIPLIERS / TOKEN_LANES * FINISHERS;
constexpr int PASSES = div_ceil(TOKENS, PASS_TOKENS);
// With few passes there are registers to load the residual before the products instead of after.
constexpr bool EARLY_RESIDUAL = PASSES <= 2;

struct Outputs {
    float* wide;
    half* narrow;
    float* squares;
    int rows, tokens;
    float* spill;
    float norm[4], residual[PASSES][4];

    static DEVICE float* factors() { return (float*)(dynamic_shared() + FACTORS_AT); }
    static DEVICE int first_token() { return blockIdx.y * TOKENS; }
    static DEVICE int token(int pass) { return pass * PASS_TOKENS + threadIdx.x / TOKEN_LANES * FINISHERS + blockIdx.x % FINISHERS; }
    static DEVICE int column() { return (blockIdx.z * TOKEN_LANES + threadIdx.x % TOKEN_LANES) * 4; }
    static DEVICE int tile() { return blockIdx.z * gridDim.y + blockIdx.y; }
    DEVICE int width() const { return EPILOGUE == SWIGLU ? rows / 2 : div_ceil(rows, 64) * 64; }
    DEVICE bool valid(int pass) const { return column() < width() && token(pass) < min(TOKENS, tokens - first_token()); }
    DEVICE u64 place(int pass) const { return (u64)(first_token() + token(pass)) * width() + column(); }
    DEVICE float* spilled(int share) const { return spill + ((u64)tile() * SHARES + share) * TOKENS * SUMS_STRIDE; }

    DEVICE void load_residual() {
        UNROLL for (int pass = 0; pass < PASSES; ++pass)
            if (valid(pass)) load<4>(residual[pass], wide + place(pass));
    }

    // The factor that completes each token's folded norm, found by FINDERS threads.
    template <int FINDERS>
    DEVICE void find_factors(float eps) const {
        constexpr int PARTS = COLUMNS / 64, RUN = PARTS % 4 ? 1 : 4;
        _Pragma("unroll 2") for (int token = threadIdx.x % FINDERS; token < TOKENS; token += FINDERS) {
            const float* parts = squares + min(first_token() + token, tokens - 1) * PARTS;
            float sum = 0;
            _Pragma("unroll 16") for (int first = 0; first < PARTS; first += RUN) {
                float values[RUN];
                load<RUN>(values, parts + first);
                UNROLL for (int i = 0; i < RUN; ++i) sum += values[i];
            }
            factors()[token] = rsqrtf(sum / COLUMNS + eps) / FOLDED_SCALE;
        }
    }

    // Passed when the factors are found and nothing reads the stages any longer.
    static DEVICE void meet() { sync_threads<1, MULTIPLIERS + FACTOR_THREADS>(); }

    // Four sums of one token, added over COUNT tiles in a fixed order.
    template <int COUNT, bool GLOBAL = false>
    static DEVICE void add_up(float (&values)[4], const float* first, int stride) {
        float4 parts[COUNT];
        UNROLL for (int i = 0; i < COUNT; ++i) {
            const float4* part = (const float4*)(first + i * stride);
            parts[i] = GLOBAL ? __ldcg(part) : *part;
        }
        UNROLL for (int i = 1; i < COUNT; ++i)
            parts[0] = make_float4(parts[0].x + parts[i].x, parts[0].y + parts[i].y, parts[0].z + parts[i].z, parts[0].w + parts[i].w);
        values[0] = parts[0].x, values[1] = parts[0].y, values[2] = parts[0].z, values[3] = parts[0].w;
    }

    static DEVICE void add_teams(float (&values)[4], int token, int row) {
        add_up<TEAMS>(values, (const float*)dynamic_shared() + token * SUMS_STRIDE + row, TOKENS * SUMS_STRIDE);
    }

    static DEVICE float* inbox(int share, int token, int row) {
        return (float*)(dynamic_shared() + INBOX_AT) + (share * (TOKENS / SHARES) + token / SHARES) * ROWS_PER_BLOCK + row;
    }

    // False in a block that has nothing to finish.
    DEVICE bool exchange(const float (&sums)[TOKENS / 2], u32* arrivals) {
        const int warp = threadIdx.x / 32;
        float* to = FINISHERS == SHARES ? (float*)dynamic_shared() + warp / WARPS * TOKENS * SUMS_STRIDE : spilled(blockIdx.x);
        to += threadIdx.x % 4 * 2 * SUMS_STRIDE + warp % WARPS * 16 + threadIdx.x % 32 / 4;
        meet();
        UNROLL for (int i = 0; i < TOKENS / 2; ++i) to[(i / 4 * 8 + i % 2) * SUMS_STRIDE + i / 2 % 2 * 8] = sums[i];
        if (EPILOGUE == RESIDUAL && !EARLY_RESIDUAL) load_residual();
        if (FINISHERS < SHARES) return arrives_last(arrivals + tile(), SHARES);
        sync_threads<2, MULTIPLIERS>();
#if HOPPER && SHARES > 1
        cluster_await();
        UNROLL for (int first = 0; first < TOKENS * ROWS_PER_BLOCK; first += 4 * MULTIPLIERS) {
            const int token = (first + 4 * threadIdx.x) / ROWS_PER_BLOCK, row = 4 * threadIdx.x % ROWS_PER_BLOCK;
            if (token >= TOKENS) break;
            float values[4];
            add_teams(values, token, row);
            send_to_peer(inbox(blockIdx.x, token, row), Feed::inbox_filled(), token % SHARES, values);
        }
        Feed::inbox_filled()->await(0);
#endif
        return true;
    }

    DEVICE void total(float (&values)[4], int pass, int row) const {
        const int own = token(pass) % TOKENS;
        if (SHARES == 1) add_teams(values, own, row);
        else if (HOPPER) add_up<SHARES>(values, inbox(0, own, row), TOKENS / SHARES * ROWS_PER_BLOCK);
        else add_up<SHARES, true>(values, spilled(0) + own * SUMS_STRIDE + row, TOKENS * SUMS_STRIDE);
    }

    DEVICE void finish() const {
        constexpr int RUN = PASSES < 4 ? PASSES : 4;
        const int quad = threadIdx.x % TOKEN_LANES, row = EPILOGUE == SWIGLU ? quad / 2 * 16 + quad % 2 * 4 : 4 * quad;
        UNROLL for (int first = 0; first < PASSES; first += RUN) {
            float values[RUN][4], ups[RUN][4], factor[RUN];
            UNROLL for (int i = 0; i < RUN; ++i) {
                total(values[i], first + i, row);
                if (EPILOGUE == SWIGLU) total(ups[i], first + i, row + 8);
                if (EPILOGUE != RESIDUAL) factor[i] = factors()[token(first + i) % TOKENS];
            }
            UNROLL for (int i = 0; i < RUN; ++i) {
                const int pass = first + i;
                UNROLL for (int j = 0; j < 4; ++j) {
                    float& value = values[i][j];
                    value = EPILOGUE == RESIDUAL ? value * RESIDUAL_MULTIPLIER + residual[pass][j] : value * factor[i];
                    if (EPILOGUE == SWIGLU) value *= sigmoid(value) * ups[i][j] * factor[i];
                }
                if (EPILOGUE == RESIDUAL)
                    FoldedStream{wide, narrow, squares, rows}.write(first_token() + token(pass), column(), values[i], norm, valid(pass));
                if (EPILOGUE == SWIGLU && valid(pass)) store<4>(narrow + place(pass), values[i]);
                if (EPILOGUE == ACCUMULATE && valid(pass)) store<4>(wide + place(pass), values[i]);
            }
        }
    }
};
