// Adds the rows of `partials` to `total`, in a fixed order. A block takes one column for each lane of a warp.
#include "prelude.cuh"

constexpr int WARPS = THREADS / 32;

struct SumRowsParams {
    const float* partials;  // [rows, width]
    float* total;           // [width]
    int rows;
    int width;
};

KERNEL(THREADS) sum_rows(const SumRowsParams p) {
    __shared__ float sums[WARPS][32];
    const int lane = threadIdx.x % 32, column = 32 * blockIdx.x + lane;
    float sum = 0;
    _Pragma("unroll 8") for (int row = threadIdx.x / 32; row < p.rows && column < p.width; row += WARPS)
        sum += p.partials[row * p.width + column];
    sums[threadIdx.x / 32][lane] = sum;
    __syncthreads();  // the first warp reads every other's sums
    if (threadIdx.x >= 32 || column >= p.width) return;
    for (int warp = 1; warp < WARPS; ++warp) sum += sums[warp][lane];
    p.total[column] += sum;
}
