//! The kernels' source files, embedded in the binary.

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)))),*]
    };
}

/// Names and contents.
pub const FILES: &[(&str, &str)] = embed![
    "adamw.cu",
    "attention_backward.cu",
    "attention_forward.cu",
    "attention_tile.cuh",
    "convert.cu",
    "decode_attention.cu",
    "decode_row.cuh",
    "decode_work.cuh",
    "draft.cu",
    "embed.cu",
    "flash_forward.cuh",
    "folded_norm.cuh",
    "ggml_blocks.cuh",
    "head_vector.cuh",
    "heads.cuh",
    "host_checks.cuh",
    "kv_fragments.cuh",
    "kv_page.cuh",
    "log_softmax.cu",
    "lookup.cu",
    "lora.cuh",
    "lora_merge.cu",
    "lora_shrink.cu",
    "matmul.cu",
    "matmul_epilogue.cuh",
    "matmul_lora.cuh",
    "matmul_params.cuh",
    "matmul_pipeline.cuh",
    "norm_weight.cuh",
    "paged_prefill.cu",
    "prelude.cuh",
    "ptx.cuh",
    "ptx_hopper.cuh",
    "quantize.cu",
    "repack.cu",
    "rms_norm.cu",
    "rope.cu",
    "sample.cu",
    "sample_row.cuh",
    "store_kv.cu",
    "sum_rows.cu",
    "swiglu.cu",
    "top_k_top_p.cu",
    "warpgroup.cuh",
    "weight_tiles.cuh",
];
