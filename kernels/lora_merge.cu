// merged = base + scale B A, summed as the host does so that both quantize the same values. A thread takes TILE rows by
// TILE columns.
#include "prelude.cuh"

struct LoraMergeParams {
    const half* base;  // [rows, columns]
    const float* a;    // [rank, columns]
    const float* b;    // [rows, rank]
    float* merged;     // [rows, columns]
    int rows;
    int columns;
    int rank;
    float scale;
};

KERNEL(THREADS) lora_merge(const LoraMergeParams p) {
    const int tiles_across = p.columns / TILE;
    const int row = global_thread() / tiles_across * TILE, column = global_thread() % tiles_across * TILE;
    if (row >= p.rows) return;
    float acc[TILE][TILE] = {};
    for (int r = 0; r < p.rank; ++r) {
        float a[TILE];
        load<TILE>(a, p.a + r * p.columns + column);
        UNROLL for (int i = 0; i < TILE * TILE; ++i)
            acc[i / TILE][i % TILE] += p.b[(row + i / TILE) * p.rank + r] * a[i % TILE];
    }
    UNROLL for (int i = 0; i < TILE; ++i) {
        const u64 at = (u64)(row + i) * p.columns + column;
        float values[TILE];
        load<TILE>(values, p.base + at);
        UNROLL for (int j = 0; j < TILE; ++j) values[j] += p.scale * acc[i][j];
        store<TILE>(p.merged + at, values);
    }
}
