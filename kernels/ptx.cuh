// Every instruction that needs inline PTX. NVRTC has no headers, so this stands in for cuda_bf16.h and the like.
#pragma once

DEVICE u16 f16_bits(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE float f16_value(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Two 16-bit numbers in one word: fp16 if F16, else bf16.
template <bool F16 = FP16>
DEVICE u32 pack(float low, float high) {
    u32 pair;
    if (F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <bool F16 = FP16>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 pair;
    if (F16) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// (bits & mask) | set in one instruction, which the compiler misses when both are constants.
DEVICE u32 mask_and_set(u32 bits, u32 mask, u32 set) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(set));
    return result;
}

DEVICE float fast_exp2(float power) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
    return value;
}

// One warp's d[16 x 8] += a[16 x 16] b[16 x 8].
template <bool F16 = FP16>
DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                                                                 \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "      \
        "{%0,%1,%2,%3};"                                                                                          \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if (F16) MMA("f16");
    else MMA("bf16");
}

DEVICE u8* dynamic_shared() {
    extern __shared__ __align__(1024) u8 bytes[];
    return bytes;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

template <bool TRANSPOSED>
DEVICE void load_matrices(u32 (&to)[4], const void* row) {
#define LDMATRIX(option)                                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0,%1,%2,%3}, [%4];"                        \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                                             \
                 : "r"(shared_address(row))                                                                       \
                 : "memory")
    if (TRANSPOSED) LDMATRIX(".trans");
    else LDMATRIX("");
}

// Starts a copy of 16 or 4 bytes to shared memory; of zeros, with no read, unless `valid`.
template <int BYTES>
DEVICE void copy_async(void* to, const void* from, bool valid) {
    const u32 address = shared_address(to), size = valid ? BYTES : 0;
    if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(size));
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until the whole block, and its tensor cores, can read all but the newest PENDING groups of copies.
template <int PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    if (HOPPER) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

// Loads 4 or 2 words that are read once, past L1; keeps the old ones unless `valid`.
template <int WORDS>
DEVICE void load_streaming(u32* to, const void* from, bool valid) {
    if constexpr (WORDS == 4)
        asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, [%4];}"
                     : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
                     : "l"(from), "r"((int)valid)
                     : "memory");
    else
        asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.L1::no_allocate.v2.b32 {%0,%1}, [%2];}"
                     : "+r"(to[0]), "+r"(to[1])
                     : "l"(from), "r"((int)valid)
                     : "memory");
}

// Programmatic dependent launch: on Hopper a kernel may start while the one before it runs. Until it has waited, it
// may read only what no kernel of the same decode step writes before it, and may write nothing.
DEVICE void let_next_kernel_start() {
    if (HOPPER) asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void await_previous_kernel() {
    if (HOPPER) asm volatile("griddepcontrol.wait;" ::: "memory");
}

#if HOPPER
DEVICE void prefetch_to_l2(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Only keeps this block's shared memory alive for its peers: it orders no writes.
DEVICE void cluster_leave() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Reads the same place in the shared memory of another block of the cluster.
DEVICE float4 load_from_peer(const float* own, int peer) {
    float4 value;
    asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [at];}"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "r"(shared_address(own)), "r"(peer)
                 : "memory");
    return value;
}

// Keeps the compiler from moving a register's reads and writes across the wgmma fences.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_await() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#if FP16
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 "
#else
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "
#endif
#define NAMES_8 "%0,%1,%2,%3"
#define NAMES_16 NAMES_8 ",%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_64 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_128                                                                                                 \
    NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"                                   \
             ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 4)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 8)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 16)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 32)

// One warpgroup's d[64 x N] += a[64 x 16] b[16 x N], with a in registers and b behind a descriptor.
template <int N, bool TRANSPOSED>
DEVICE void wgmma(float (&d)[N / 2], const u32 (&a)[4], u64 b) {
#define WGMMA_CASE(n, operands)                                                                                   \
    if constexpr (N == n)                                                                                         \
        asm volatile(WGMMA(n) "{" NAMES_##n "}, " operands ";"                                                    \
                     : SUMS_##n(0)                                                                                \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSED))
    static_assert(N >= 8 && N <= 128 && (N & (N - 1)) == 0);
    WGMMA_CASE(8, "{%4,%5,%6,%7}, %8, 1, 1, 1, %9");
    WGMMA_CASE(16, "{%8,%9,%10,%11}, %12, 1, 1, 1, %13");
    WGMMA_CASE(32, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21");
    WGMMA_CASE(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37");
    WGMMA_CASE(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69");
}

// The same for N = 64, with a behind a descriptor too.
DEVICE void wgmma_shared(float (&d)[32], u64 a, u64 b) {
    asm volatile(WGMMA(64) "{" NAMES_64 "}, %32, %33, 1, 1, 1, 0, 0;" : SUMS_64(0) : "l"(a), "l"(b));
}
#endif
