// Products of 64 rows by N columns, shared by four warps: wgmma on Hopper, mma.sync elsewhere, over the same data.
//
// Shared memory holds slabs: rows of 64 halves, whose 16-byte chunks are swizzled against bank conflicts. A wider tile
// is several slabs, one after another. Warp w of the group owns rows 16w to 16w + 15 of a product; a lane holds, for
// each 8 columns j, sums[4j + 2h + c] at row lane / 4 + 8h and column 8j + 2 (lane % 4) + c.
#pragma once
#include "prelude.cuh"

constexpr int SLAB_WIDTH = 64;
constexpr int SLAB_ROW_BYTES = 128;

template <int ROWS>
DEVICE int chunk_offset(int row, int chunk) {
    return (chunk / 8 * ROWS + row) * SLAB_ROW_BYTES + ((chunk ^ row) & 7) * 16;
}

// Starts copying a tile, with LOADERS threads. What lies past `rows` or `slabs` becomes zero.
template <int ROWS, int DEPTH, int LOADERS>
DEVICE void copy_tile(u8* tile, const half* from, int stride, int rows, int slabs = DEPTH) {
    const int first = threadIdx.x % LOADERS / 8, chunk = threadIdx.x % 8;
    u8* to = tile + chunk_offset<ROWS>(first, chunk);
    from += (u64)first * stride + chunk * 8;
    UNROLL for (int row = 0; row < ROWS; row += LOADERS / 8) {
        if (ROWS < LOADERS / 8 && first >= ROWS) break;
        UNROLL for (int slab = 0; slab < DEPTH; ++slab)
            copy_async<16>(to + (slab * ROWS + row) * SLAB_ROW_BYTES, from + (u64)row * stride + slab * SLAB_WIDTH,
                           first + row < rows && slab < slabs);
    }
}

// A warp's 16 x 16 left operand, from columns 16 step on.
template <int ROWS>
DEVICE void load_fragment(u32 (&a)[4], const u8* tile, int first_row, int step) {
    const int lane = threadIdx.x % 32;
    load_matrices<false>(a, tile + chunk_offset<ROWS>(first_row + lane % 16, 2 * step + lane / 16));
}

#if HOPPER
DEVICE u64 describe(const u8* tile) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 8 * SLAB_ROW_BYTES / 16, NEXT_SLAB = 64 * SLAB_ROW_BYTES / 16;
    return SWIZZLE_128 | EIGHT_ROWS << 32 | NEXT_SLAB << 16 | (shared_address(tile) & 0x3ffff) >> 4;
}

template <int ROWS>
DEVICE int step_offset(int step) {
    return (step / 4 * ROWS * SLAB_ROW_BYTES + step % 4 * 32) / 16;
}

template <typename T, int N>
DEVICE void pin(T (&values)[N]) {
    UNROLL for (int i = 0; i < N; ++i) pin(values[i]);
}
#endif

// Starts sums += a b', for a tile b of N rows and 16 STEPS columns. If TRANSPOSED, sums += a b, for b of 64 rows and
// N columns. Neither `sums` nor `a` nor the tile may be touched until `await_products`.
template <int N, bool TRANSPOSED, int STEPS>
DEVICE void multiply(float (&sums)[N / 2], u32 (&a)[STEPS][4], const u8* b) {
#if HOPPER
    pin(a);
    wgmma_fence();
    UNROLL for (int step = 0; step < STEPS; ++step)
        wgmma<N, TRANSPOSED>(sums, a[step], describe(b) + (TRANSPOSED ? step * SLAB_ROW_BYTES : step_offset<N>(step)));
    wgmma_commit();
#else
    const int lane = threadIdx.x % 32;
    UNROLL for (int step = 0; step < STEPS; ++step) {
        UNROLL for (int j = 0; j < N / 8; j += 2) {
            u32 words[4];
            load_matrices<TRANSPOSED>(
                words, b + (TRANSPOSED ? chunk_offset<64>(16 * step + lane % 16, j + lane / 16)
                                       : chunk_offset<N>((8 * (j + lane / 16) + lane % 8) % N, 2 * step + lane / 8 % 2)));
            mma(sums + 4 * j, a[step], words[0], words[1]);
            if constexpr (N > 8) mma(sums + 4 * j + 4, a[step], words[2], words[3]);
        }
    }
#endif
}

// Ends ordinary writes to sums or operands, before a product uses them.
template <typename T>
DEVICE void settle(T& registers) {
#if HOPPER
    pin(registers);
#endif
}

template <int N>
DEVICE void clear(float (&sums)[N]) {
    UNROLL for (int i = 0; i < N; ++i) sums[i] = 0;
    settle(sums);
}

// Starts sums += a b', for two tiles of 64 rows and WIDTH columns.
template <int WIDTH>
DEVICE void multiply_tiles(float (&sums)[32], const u8* a, const u8* b) {
#if HOPPER
    wgmma_fence();
    UNROLL for (int step = 0; step < WIDTH / 16; ++step)
        wgmma_shared(sums, describe(a) + step_offset<64>(step), describe(b) + step_offset<64>(step));
    wgmma_commit();
#else
    UNROLL for (int slab = 0; slab < WIDTH / SLAB_WIDTH; ++slab) {
        u32 fragments[4][4];
        UNROLL for (int step = 0; step < 4; ++step)
            load_fragment<64>(fragments[step], a, threadIdx.x / 32 % 4 * 16, 4 * slab + step);
        multiply<64, false>(sums, fragments, b + slab * 64 * SLAB_ROW_BYTES);
    }
#endif
}

template <typename... Sums>
DEVICE void await_products(Sums&... sums) {
#if HOPPER
    wgmma_await();
    (pin(sums), ...);
#endif
}
