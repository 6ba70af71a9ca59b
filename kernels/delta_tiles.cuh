// Warp-level products in blocks of 16 x 16, on mma.sync. DeltaNet's kernels are bound by memory and by latency, so
// these serve Hopper too. Arguments named m, n and k count blocks: the product's rows, its columns, and its sum.
#pragma once
#include "delta_net.cuh"

constexpr int HEAD_BLOCKS = HEAD_DIM / 16;

template <int PENDING>
DEVICE void await_tiles() {
    await_copies<PENDING, false>();
}

// A lane's part of one operand.
struct alignas(16) Fragment {
    u32 at[4];
};

// A lane's part of one block in f32. An A operand has the same layout, so one product's result feeds the next.
struct Accumulator {
    float at[8];

    // Of element i, in the block.
    static DEVICE int row(int i) { return lane_id() / 4 + i / 2 % 2 * 8; }
    static DEVICE int column(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

    static DEVICE Accumulator of(const Fragment& a) {
        Accumulator block;
        UNROLL for (int i = 0; i < 4; ++i) {
            const float2 pair = unpack(a.at[i]);
            block.at[2 * i] = pair.x;
            block.at[2 * i + 1] = pair.y;
        }
        return block;
    }

    DEVICE Fragment rounded() const {
        return {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
    }

    DEVICE void add_product(const Fragment& a, const Fragment& b) {
        mma(at, a.at, b.at[0], b.at[1]);
        mma(at + 4, a.at, b.at[2], b.at[3]);
    }

    // This is block n of its row. `factor` takes a column of the whole.
    template <typename Factor>
    DEVICE Accumulator times_columns(int n, Factor factor) const {
        Accumulator scaled;
        UNROLL for (int i = 0; i < 8; ++i) scaled.at[i] = at[i] * factor(16 * n + column(i));
        return scaled;
    }
};

// A matrix in shared memory. Rows are padded by 16 bytes, so that the eight rows of an ldmatrix lie in different banks.
template <int ROWS, int COLUMNS>
struct alignas(16) Tile {
    half at[ROWS][COLUMNS + 8];

    static constexpr int PIECES = COLUMNS / 8;  // of 16 bytes, in a row

    // The block starts copying. Rows from `rows` on become zeros.
    DEVICE void copy_from(const half* from, int stride, int rows) {
        UNROLL for (int first = 0; first < ROWS * PIECES; first += THREADS) {
            const int row = (first + threadIdx.x) / PIECES, column = threadIdx.x % PIECES * 8;
            copy_async<16>(&at[row][column], from + (row < rows ? row * stride + column : 0), row < rows);
        }
        static_assert(ROWS * PIECES % THREADS == 0 && THREADS % PIECES == 0);
    }

    DEVICE void write_to(half* to, int stride, int rows) const {
        for (int row = threadIdx.x / PIECES; row < rows; row += THREADS / PIECES) {
            const int column = threadIdx.x % PIECES * 8;
            *(uint4*)(to + row * stride + column) = *(const uint4*)&at[row][column];
        }
    }

    // A block of the tile, or of its transpose, as either operand.
    DEVICE Fragment a(int m, int k) const { return read<false>(16 * m + lane_id() % 16, 16 * k + lane_id() / 16 * 8); }
    DEVICE Fragment b(int k, int n) const { return read<true>(16 * k + lane_id() % 16, 16 * n + lane_id() / 16 * 8); }
    DEVICE Fragment a_transposed(int m, int k) const { return read_across<true>(k, m); }
    DEVICE Fragment b_transposed(int k, int n) const { return read_across<false>(n, k); }

    DEVICE void set(int m, int n, const Accumulator& block) {
        const Fragment pairs = block.rounded();
        UNROLL for (int i = 0; i < 8; i += 2)
            *(u32*)&at[16 * m + block.row(i)][16 * n + block.column(i)] = pairs.at[i / 2];
    }

    // Sets a block of the tile's transpose.
    DEVICE void set_transposed(int m, int n, const Fragment& pairs) {
        UNROLL for (int i = 0; i < 8; ++i)
            at[16 * n + Accumulator::column(i)][16 * m + Accumulator::row(i)] = pairs.at[i / 2] >> i % 2 * 16;
    }

    template <bool TRANSPOSED>
    DEVICE Fragment read(int row, int column) const {
        Fragment fragment;
        ldmatrix<TRANSPOSED>(fragment.at, &at[row][column]);
        return fragment;
    }

    // The block's upper two quarters, and then its lower two.
    template <bool TRANSPOSED>
    DEVICE Fragment read_across(int row_block, int column_block) const {
        const int lane = lane_id();
        return read<TRANSPOSED>(16 * row_block + lane / 16 * 8 + lane % 8, 16 * column_block + lane / 8 % 2 * 8);
    }
};
