// What the matrix product takes, and which part of it a block has. matmul.cu describes the whole.
#pragma once
#include "prelude.cuh"

// EPILOGUE is one of these. The first two read a folded stream (folded_norm.cuh), and complete its norm.
enum Epilogue {
    STORE,     // out_f32[tokens, rows padded to LOGITS_ALIGNMENT] = the product
    SWIGLU,    // out_half[tokens, rows / 2] = silu(gate) * up
    RESIDUAL,  // adds RESIDUAL_MULTIPLIER times the product to the folded stream: out_f32, out_half and `squares`
};

struct MatmulParams {
    // Hopper reads the weights and the input through these, and other cards through the two pointers.
    TensorMap weight_map;
    TensorMap input_map;
    const u8* weights;  // [rows, COLUMNS] halves, or units as in weight_tiles.cuh
    const half* input;  // [tokens, COLUMNS]
    float* out_f32;
    half* out_half;
    float* squares;          // of the folded stream that the epilogue reads or writes
    const float* next_norm;  // [rows], with RESIDUAL
    int rows;
    int tokens;
    float eps;
    // For split-K without clusters.
    float* workspace;  // [tiles, SPLIT_K, CONSUMERS, TILE_TOKENS, ACC_STRIDE]
    u32* arrivals;     // [tiles], zero between kernels
    // With a RANK above 0, as in lora.cuh.
    const half* factors;
    const half* shrunk;
    u32 adapter_ends[MAX_ADAPTERS];
    // For matmul_prefetch.cuh.
    const u8* pages;          // [pool_pages, page_lines] lines
    const u32* page_numbers;  // [prefetch_pages]
    int pool_pages;
    int page_lines;
    int prefetch_pages;
};

// The grid is [SPLIT_K, tiles of tokens, tiles of rows].
DEVICE u32 k_split() { return blockIdx.x; }
DEVICE u32 token_tile() { return blockIdx.y; }
DEVICE u32 row_tile() { return blockIdx.z; }
