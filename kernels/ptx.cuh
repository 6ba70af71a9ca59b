// Inline PTX that every card runs. NVRTC has no headers, so this stands in for cuda_bf16.h and the like.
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

// fmaxf drops a NaN; this keeps it.
DEVICE float max_or_nan(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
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

// Four 8 x 8 matrices from shared memory. Each lane names one of their 32 rows.
template <bool TRANSPOSED>
DEVICE void ldmatrix(u32 (&to)[4], const void* row) {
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
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(size));
}

// A named barrier, among some of the block's warps. Unlike `bar.sync`, they may reach it from different branches.
template <int NAME, int COUNT>
DEVICE void sync_threads() {
    asm volatile("barrier.sync %0, %1;" ::"n"(NAME), "n"(COUNT) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until the whole block, and its tensor cores, can read all but the newest PENDING groups of copies.
template <int PENDING, bool FOR_WGMMA = HOPPER>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    // wgmma reads through the async proxy, which a barrier alone does not order. The fence also waits for stores.
    if (FOR_WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

// Loads 4 or 2 words, and keeps the old ones unless `valid`. STREAMING ones are read once, and go past L1.
template <int WORDS, bool STREAMING>
DEVICE void load_if(u32* to, const void* from, bool valid) {
#define LOAD_IF(option)                                                                                           \
    if constexpr (WORDS == 4)                                                                                     \
        asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" option ".v4.b32 {%0,%1,%2,%3}, [%4];}"   \
                     : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])                                         \
                     : "l"(from), "r"((int)valid)                                                                 \
                     : "memory");                                                                                 \
    else                                                                                                          \
        asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global" option ".v2.b32 {%0,%1}, [%2];}"         \
                     : "+r"(to[0]), "+r"(to[1])                                                                   \
                     : "l"(from), "r"((int)valid)                                                                 \
                     : "memory")
    if constexpr (STREAMING) {
        LOAD_IF(".L1::no_allocate");
    } else {
        LOAD_IF("");
    }
}

template <int WORDS>
DEVICE void load_streaming(u32* to, const void* from, bool valid) {
    load_if<WORDS, true>(to, from, valid);
}

// As atomicInc. It publishes the writes before it, and keeps the reads after it.
DEVICE u32 increment_in_order(u32* counter, u32 largest) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(counter), "r"(largest) : "memory");
    return before;
}

// Asks for the 128 bytes around an address, and does not wait for them.
DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Programmatic dependent launch: on Hopper a kernel may start while the one before it runs. Until it has waited, it
// may write nothing, and read only what was whole when the pass's `embed` began. That kernel is therefore launched in
// the usual way, after all before it has ended: the batch's rows and drafts are then settled.
DEVICE void let_next_kernel_start() {
    if (HOPPER) asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void await_previous_kernel() {
    if (HOPPER) asm volatile("griddepcontrol.wait;" ::: "memory");
}

#if HOPPER
#include "ptx_hopper.cuh"
#endif
