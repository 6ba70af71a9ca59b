// The adapters of a matrix that is held unmerged, as in Punica: lora_shrink.cu takes each token's input down to RANK
// values, and the matrix product expands those as RANK more columns of its own (matmul_lora.cuh).
//
// A matrix joins up to MAX_ADAPTERS tensors, each with an adapter. `adapter_ends` has the row at which each one ends,
// and 0 for those that are not there. The host defines RANK, MAX_ADAPTERS, and PADDED_RANK as whole mma steps.
//
//   factors   for each adapter, A [RANK, columns] and then B [its rows, RANK]
//   shrunk    [tokens, MAX_ADAPTERS, PADDED_RANK]: the input times A', times LoRA's scale
#pragma once
#include "prelude.cuh"

static_assert(PADDED_RANK % 16 == 0 && PADDED_RANK >= RANK);

DEVICE int adapter_first_row(const u32 (&adapter_ends)[MAX_ADAPTERS], int adapter) {
    // A loop, as an index that is no constant would move the array out of the kernel's parameters.
    int first = 0;
    UNROLL for (int earlier = 0; earlier < MAX_ADAPTERS - 1; ++earlier)
        if (earlier < adapter) first = adapter_ends[earlier];
    return first;
}

DEVICE const half* factor_a(const half* factors, int adapter, int first_row, int columns) {
    return factors + RANK * (adapter * columns + first_row);
}

// `row` counts from the matrix's first, not the adapter's.
DEVICE const half* factor_b_row(const half* factors, int adapter, int row, int columns) {
    return factors + RANK * ((adapter + 1) * columns + row);
}

DEVICE u64 shrunk_offset(int token, int adapter) { return ((u64)token * MAX_ADAPTERS + adapter) * PADDED_RANK; }
