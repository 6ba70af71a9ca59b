// Types and small helpers for every kernel. The host defines FP16, HOPPER, THREADS and SHARED_BYTES.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef u16 half;  // fp16 if FP16, else bf16

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")

// A `CUtensorMap`: what Hopper's Tensor Memory Accelerator (TMA) knows of a tensor.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

#include "ptx.cuh"

constexpr u32 FULL_MASK = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
// Stands for minus infinity, but the difference of two is 0 instead of NaN.
constexpr float MINUS_HUGE = -1e30f;

__host__ __device__ constexpr int div_ceil(int a, int b) { return (a + b - 1) / b; }

template <bool F16 = FP16>
DEVICE float2 unpack(u32 pair) {
    if (F16) return make_float2(f16_value(pair & 0xffff), f16_value(pair >> 16));
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
}

template <bool F16 = FP16>
DEVICE u32 subtract_pairs(u32 a, u32 b) {
    return fma_pairs<F16>(b, F16 ? 0xbc00bc00 : 0xbf80bf80, a);
}

// An aligned run of values that moves in as few instructions as its size allows.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T at[N];
};

template <int N>
DEVICE void load(float* to, const float* from) {
    const auto vector = *(const Vector<float, N>*)from;
    UNROLL for (int i = 0; i < N; ++i) to[i] = vector.at[i];
}

template <int N, bool F16 = FP16>
DEVICE void load(float* to, const half* from) {
    const auto vector = *(const Vector<u32, N / 2>*)from;
    UNROLL for (int i = 0; i < N / 2; ++i) {
        const float2 pair = unpack<F16>(vector.at[i]);
        to[2 * i] = pair.x;
        to[2 * i + 1] = pair.y;
    }
}

template <int N>
DEVICE void store(float* to, const float* from) {
    Vector<float, N> vector;
    UNROLL for (int i = 0; i < N; ++i) vector.at[i] = from[i];
    *(Vector<float, N>*)to = vector;
}

template <int N, bool F16 = FP16>
DEVICE void store(half* to, const float* from) {
    Vector<u32, N / 2> vector;
    UNROLL for (int i = 0; i < N / 2; ++i) vector.at[i] = pack<F16>(from[2 * i], from[2 * i + 1]);
    *(Vector<u32, N / 2>*)to = vector;
}

// Over each run of LANES lanes. The whole warp must call.
template <int LANES = 32>
DEVICE float warp_sum(float value) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2)
        value += __shfl_xor_sync(FULL_MASK, value, distance);
    return value;
}

template <int LANES = 32>
DEVICE float warp_max(float value) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, distance));
    return value;
}

template <bool MAX>
DEVICE float block_reduce(float value) {
    __shared__ float warps[32];
    const int lane = threadIdx.x % 32;
    value = MAX ? warp_max(value) : warp_sum(value);
    __syncthreads();  // a slower warp may still be reading the previous reduction
    if (lane == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = lane < THREADS / 32 ? warps[lane] : MAX ? MINUS_HUGE : 0.0f;
    return MAX ? warp_max(value) : warp_sum(value);
}

DEVICE float block_sum(float value) { return block_reduce<false>(value); }
DEVICE float block_max(float value) { return block_reduce<true>(value); }

// True in the last of `blocks` blocks to get here, which may then read with __ldcg what the others wrote. Which block
// that is varies, so it must sum in a fixed order. Leaves the counter at 0 again.
DEVICE bool arrives_last(u32* counter, int blocks) {
    __syncthreads();  // the first thread speaks for all of the block's writes
    return __syncthreads_or(threadIdx.x == 0 && increment_in_order(counter, blocks - 1) == blocks - 1);
}

DEVICE float sigmoid(float value) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * value)); }

// 64-bit, as a flat array of weights or activations may have more than 2^31 elements.
DEVICE u64 global_thread() { return (u64)blockIdx.x * THREADS + threadIdx.x; }
