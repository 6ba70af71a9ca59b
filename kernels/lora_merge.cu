// merged[rows, columns] = base + scale B[rows, rank] A[rank, columns], summed as the host does so that both quantize the
// same values. A thread takes 4 rows by 4 columns.
#include "prelude.cuh"

KERNEL(THREADS) lora_merge(const half* base, const float* a, const float* b, float* merged, int rows, int columns, int rank,
                           float scale) {
    const int row = global_thread() / (columns / 4) * 4, column = global_thread() % (columns / 4) * 4;
    if (row >= rows) return;
    float sums[4][4] = {};
    for (int r = 0; r < rank; ++r) {
        float across[4];
        load<4>(across, a + r * columns + column);
        UNROLL for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += b[(row + i / 4) * rank + r] * across[i % 4];
    }
    UNROLL for (int i = 0; i < 4; ++i) {
        const u64 at = (u64)(row + i) * columns + column;
        float values[4];
        load<4>(values, base + at);
        UNROLL for (int j = 0; j < 4; ++j) values[j] += scale * sums[i][j];
        store<4>(merged + at, values);
    }
}
