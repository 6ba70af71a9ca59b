// Matrix products of 64 rows by N columns, shared by the four warps of a warpgroup: wgmma on Hopper, and mma.sync
// elsewhere over the same data.
//
// Shared memory holds slabs: rows of 64 halves, whose 16-byte chunks are swizzled against bank conflicts, as in TMA's
// and wgmma's 128-byte swizzle. A wider tile is several slabs, one after another.
#pragma once
#include "prelude.cuh"

constexpr int WARPGROUP_THREADS = 128;
static_assert(SLAB_WIDTH == 64, "a slab row is one span of the swizzle");
constexpr int SLAB_ROW_BYTES = SLAB_WIDTH * sizeof(half);

// Where a thread's accumulator i lies in the product. Warp w of the group has rows 16w to 16w + 15. Of each 8 columns
// a lane has four values: two neighbours in its upper row, then the same two in its lower row, 8 further down.
DEVICE int acc_is_lower(int i) { return i / 2 % 2; }
DEVICE int acc_row(int i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + acc_is_lower(i) * 8; }
DEVICE int acc_column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Where columns 8 chunk to 8 chunk + 7 of a row lie in a tile of ROWS rows.
template <int ROWS>
DEVICE int chunk_offset(int row, int chunk) {
    return (chunk / 8 * ROWS + row) * SLAB_ROW_BYTES + ((chunk ^ row) & 7) * 16;
}

// Starts copying a tile of DEPTH slabs, with LOADERS threads. What lies past `rows` or `slabs` becomes zero.
template <int ROWS, int DEPTH, int LOADERS>
DEVICE void copy_tile(u8* tile, const half* from, int stride, int rows, int slabs = DEPTH) {
    const int first = threadIdx.x % LOADERS / 8, chunk = threadIdx.x % 8;
    u8* to = tile + chunk_offset<ROWS>(first, chunk);
    from += (u64)first * stride + chunk * 8;
    UNROLL for (int row = 0; row < ROWS; row += LOADERS / 8) {
        if (row + LOADERS / 8 > ROWS && first + row >= ROWS) break;
        UNROLL for (int slab = 0; slab < DEPTH; ++slab)
            copy_async<16>(to + (slab * ROWS + row) * SLAB_ROW_BYTES, from + (u64)row * stride + slab * SLAB_WIDTH,
                           first + row < rows && slab < slabs);
    }
}

// A warp's 16 x 16 A fragment, from column 16 k_step on.
template <int ROWS>
DEVICE void load_fragment(u32 (&a)[4], const u8* tile, int first_row, int k_step) {
    const int lane = threadIdx.x % 32;
    ldmatrix<false>(a, tile + chunk_offset<ROWS>(first_row + lane % 16, 2 * k_step + lane / 16));
}

#if HOPPER
// wgmma's matrix descriptor. It counts addresses and strides in 16 bytes.
DEVICE u64 smem_descriptor(const u8* tile) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 8 * SLAB_ROW_BYTES / 16, NEXT_SLAB = 64 * SLAB_ROW_BYTES / 16;
    return SWIZZLE_128 | EIGHT_ROWS << 32 | NEXT_SLAB << 16 | (shared_address(tile) & 0x3ffff) >> 4;
}

// What moves a descriptor on to column 16 k_step.
template <int ROWS>
DEVICE int k_step_offset(int k_step) {
    return (k_step / 4 * ROWS * SLAB_ROW_BYTES + k_step % 4 * 32) / 16;
}

template <typename T, int N>
DEVICE void fence_operand(T (&values)[N]) {
    UNROLL for (int i = 0; i < N; ++i) fence_operand(values[i]);
}
#endif

// Starts acc += a b', with a in registers and a tile b of N rows and 16 K_STEPS columns. If TRANSPOSED, acc += a b, for
// b of 64 rows and N columns. Neither `acc` nor `a` nor the tile may be touched until `await_gemms`.
template <int N, bool TRANSPOSED, int K_STEPS>
DEVICE void gemm_rs(float (&acc)[N / 2], u32 (&a)[K_STEPS][4], const u8* b) {
#if HOPPER
    fence_operand(a);
    wgmma_fence();
    // More than two slabs of b's columns are taken two at a time.
    constexpr int PART = TRANSPOSED && N > 2 * SLAB_WIDTH ? 2 * SLAB_WIDTH : N;
    UNROLL for (int column = 0; column < N; column += PART) {
        auto& part = *(float (*)[PART / 2])(acc + column / 2);
        const u64 slabs = smem_descriptor(b + column / SLAB_WIDTH * 64 * SLAB_ROW_BYTES);
        UNROLL for (int k = 0; k < K_STEPS; ++k)
            wgmma<PART, TRANSPOSED>(part, a[k], slabs + (TRANSPOSED ? k * SLAB_ROW_BYTES : k_step_offset<N>(k)));
    }
    wgmma_commit();
#else
    const int lane = threadIdx.x % 32;
    UNROLL for (int k = 0; k < K_STEPS; ++k) {
        // One ldmatrix loads the B fragments of two runs of 8 columns.
        UNROLL for (int j = 0; j < N / 8; j += 2) {
            const int offset = TRANSPOSED ? chunk_offset<64>(16 * k + lane % 16, j + lane / 16)
                                          : chunk_offset<N>((8 * (j + lane / 16) + lane % 8) % N, 2 * k + lane / 8 % 2);
            u32 words[4];
            ldmatrix<TRANSPOSED>(words, b + offset);
            mma(acc + 4 * j, a[k], words[0], words[1]);
            if constexpr (N > 8) mma(acc + 4 * j + 4, a[k], words[2], words[3]);
        }
    }
#endif
}

// Starts acc += a b', for two tiles in shared memory of 64 rows and WIDTH columns.
template <int WIDTH>
DEVICE void gemm_ss(float (&acc)[32], const u8* a, const u8* b) {
#if HOPPER
    wgmma_fence();
    UNROLL for (int k = 0; k < WIDTH / 16; ++k)
        wgmma_shared(acc, smem_descriptor(a) + k_step_offset<64>(k), smem_descriptor(b) + k_step_offset<64>(k));
    wgmma_commit();
#else
    // Unrolled over more than two slabs, the addresses spill.
#pragma unroll 2
    for (int slab = 0; slab < WIDTH / SLAB_WIDTH; ++slab) {
        u32 fragments[4][4];
        UNROLL for (int k = 0; k < 4; ++k) load_fragment<64>(fragments[k], a, threadIdx.x / 32 % 4 * 16, 4 * slab + k);
        gemm_rs<64, false>(acc, fragments, b + slab * 64 * SLAB_ROW_BYTES);
    }
#endif
}

template <typename... Accumulators>
DEVICE void await_gemms(Accumulators&... accumulators) {
#if HOPPER
    wgmma_await();
    (fence_operand(accumulators), ...);
#endif
}

// Ends ordinary writes to accumulators or fragments, before a product uses them.
template <typename T>
DEVICE void fence_registers(T& registers) {
#if HOPPER
    fence_operand(registers);
#endif
}

template <int N>
DEVICE void clear(float (&acc)[N]) {
    UNROLL for (int i = 0; i < N; ++i) acc[i] = 0;
    fence_registers(acc);
}
