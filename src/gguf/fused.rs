//! DeltaNet's input matrices, which newer versions of llama.cpp's converter stack in pairs.

/// Two matrices with one input, whose rows a file may hold as one tensor. The names follow `blk.N.`.
pub struct Fusion {
    pub fused: &'static str,
    pub parts: [&'static str; 2],
    /// The key that gives the rows of the second part.
    pub second_rows: &'static str,
}

pub const FUSIONS: [Fusion; 2] = [
    Fusion {
        fused: "attn_qkv_gate.weight",
        parts: ["attn_qkv.weight", "attn_gate.weight"],
        second_rows: "qwen35.ssm.inner_size",
    },
    Fusion {
        fused: "ssm_beta_alpha.weight",
        parts: ["ssm_beta.weight", "ssm_alpha.weight"],
        second_rows: "qwen35.ssm.time_step_rank",
    },
];

/// The names of the two parts, and how they were fused. `None` for any other tensor.
pub fn parts_of(name: &str) -> Option<([String; 2], &'static Fusion)> {
    FUSIONS.iter().find_map(|fusion| {
        let block = name.strip_suffix(fusion.fused)?;
        Some((fusion.parts.map(|part| format!("{block}{part}")), fusion))
    })
}
