// total[width] += the rows of partials[rows, width], in a fixed order. A block takes 32 columns.
#include "prelude.cuh"

KERNEL(THREADS) sum_rows(const float* partials, float* total, int rows, int width) {
    __shared__ float sums[THREADS / 32][32];
    const int lane = threadIdx.x % 32, column = 32 * blockIdx.x + lane;
    float sum = 0;
    _Pragma("unroll 8") for (int row = threadIdx.x / 32; row < rows; row += THREADS / 32) sum += partials[row * width + column];
    sums[threadIdx.x / 32][lane] = sum;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    for (int warp = 1; warp < THREADS / 32; ++warp) sum += sums[warp][lane];
    total[column] += sum;
}
