//! What each family's export tells llama.cpp. `checks/gguf_parity.py` shows that llama.cpp then computes the same.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::tests::Export;
use crate::error::BadInput;
use crate::model::{Layout, fixture};
use crate::quant::Format;
use crate::tiny_model::TinyModel;

fn try_export(name: &str, format: Format, edit: impl Fn(&mut Value)) -> Result<Export> {
    let folder = fixture::write_model(name);
    let file = folder.path().join("config.json");
    let mut config = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    edit(&mut config);
    fs::write(file, config.to_string()).unwrap();
    Export::of_folder(folder, format)
}

fn export(name: &str) -> Export {
    try_export(name, Format::Native, |_| {}).unwrap()
}

impl Export {
    fn has(&self, key: &str) -> bool {
        self.content.metadata.contains_key(key)
    }

    #[track_caller]
    fn assert_number(&self, key: &str, wanted: f32) {
        let found = self.key(key).to_f32().or_else(|_| self.key(key).to_u32().map(|size| size as f32)).unwrap();
        assert!((found / wanted - 1.0).abs() < 1e-6, "{key} is {found}, not {wanted}");
    }

    fn our_values(&self, name: &str, format: Format) -> Vec<f32> {
        let specs = Layout::model(&self.model.config).tensors;
        self.engine_values(specs.iter().find(|spec| spec.name == name).unwrap(), format)
    }
}

#[test]
fn each_family_takes_its_architecture_and_its_order_of_rows() {
    let smollm3 = try_export("smollm3", Format::Native, |config| config["no_rope_layers"] = json!([1, 1])).unwrap();
    for (export, architecture, second_row) in [
        (export("qwen3"), "qwen3", 1),
        (export("qwen2"), "qwen2", 1),
        (smollm3, "smollm3", 32),
        (export("granite"), "granite", 32),
        (export("granitemoehybrid"), "granite", 32),
        (export("mistral"), "llama", 32),
        (export("ministral3"), "mistral3", 32),
        (export("mistral3"), "mistral3", 32),
    ] {
        assert_eq!(export.text("general.architecture"), architecture);
        export.assert_number(&format!("{architecture}.rope.freq_base"), 500.0);
        let ours = export.our_values("model.layers.1.self_attn.k_proj.weight", Format::Native);
        assert_eq!(export.tensor("blk.1.attn_k.weight").1[128..256], ours[second_row * 128..][..128], "{architecture}");
    }
}

#[test]
fn a_vision_tower_is_left_out() {
    let names = |name| export(name).content.tensor_infos.into_keys().collect::<std::collections::BTreeSet<_>>();
    assert_eq!(names("mistral3-untied"), names("mistral"));
}

#[test]
fn granite_4_gets_its_multipliers_and_separate_gate_and_up_matrices() {
    let export = try_export("granitemoehybrid", Format::Q4K, |_| {}).unwrap();
    for (key, value) in [
        ("attention.scale", 0.07),
        ("embedding_scale", 3.0),
        ("residual_scale", 0.6),
        ("logit_scale", 1.5),
        ("feed_forward_length", 256.0),
    ] {
        export.assert_number(&format!("granite.{key}"), value);
    }
    assert!(!export.has("granite.rope.scaling.finetuned"));

    let export = try_export("granitemoehybrid-nope", Format::Q8K, |_| {}).unwrap();
    assert!(!export.key("granite.rope.scaling.finetuned").to_bool().unwrap());
    assert_eq!(export.content.tensor_infos["blk.1.ffn_up.weight"].shape.dims(), [256, 128]);
    let parts = ["gate", "up"].map(|part| export.tensor(&format!("blk.1.ffn_{part}.weight")).1);
    assert_eq!(parts.concat(), export.our_values("model.layers.1.shared_mlp.input_linear.weight", Format::Q8K));
}

#[test]
fn qwen35_gets_llama_cpps_order_of_value_heads_and_its_forms_of_norms_and_decay() {
    let folder = TempDir::new().unwrap();
    TinyModel::qwen35().with("hidden_size", 256).with("num_attention_heads", 4).byte_level().write(folder.path());
    let export = Export::of_folder(folder, Format::Q4K).unwrap();
    let ours = |name: &str| export.our_values(&format!("model.layers.0.{name}"), Format::Q4K);
    let theirs = |name: &str| export.tensor(&format!("blk.0.{name}")).1;
    assert_eq!(theirs("post_attention_norm.weight")[5], 1.0 + ours("post_attention_layernorm.weight")[5]);
    assert_eq!(theirs("ssm_norm.weight"), ours("linear_attn.norm.weight"));
    // The second of llama.cpp's value heads is the first of the second key head's four.
    assert_eq!(theirs("ssm_a")[1], -ours("linear_attn.A_log")[4].exp());
    let value_row = |head: usize| (128 + 32 * head) * 256;
    let (qkv, our_qkv) = (theirs("attn_qkv.weight"), ours("linear_attn.in_proj_qkv.weight"));
    assert_eq!(qkv[..value_row(1)], our_qkv[..value_row(1)]);
    assert_eq!(qkv[value_row(1)..value_row(2)], our_qkv[value_row(4)..value_row(5)]);
    let (out, our_out) = (theirs("ssm_out.weight"), ours("linear_attn.out_proj.weight"));
    assert!(out[32..64].iter().zip(&our_out[128..]).all(|(theirs, ours)| (theirs - ours).abs() < 2e-4));
    assert!(export.notes[0].contains("`out_proj` in another order, so a GGUF holds 1 matrices as Q4_1"));
}

#[test]
fn the_usual_yarn_is_left_to_llama_cpp() {
    let export = export("qwen3-yarn");
    assert_eq!(export.text("qwen3.rope.scaling.type"), "yarn");
    export.assert_number("qwen3.rope.scaling.factor", 4.0);
    export.assert_number("qwen3.rope.scaling.original_context_length", 32.0);
    assert!(!export.has("qwen3.rope.scaling.attn_factor"));

    let export =
        try_export("qwen3-yarn", Format::Native, |config| config["rope_scaling"]["attention_factor"] = 2.into());
    export.unwrap().assert_number("qwen3.rope.scaling.attn_factor", 2.0 / (1.0 + 0.1 * 4_f32.ln()));
}

#[test]
fn ministral_gets_its_temperature_under_any_ramp() {
    let published = try_export("ministral3", Format::Native, |config| {
        for (key, value) in [("beta_fast", 32), ("beta_slow", 1), ("mscale", 1), ("mscale_all_dim", 1)] {
            config["rope_parameters"][key] = value.into();
        }
    });
    let (published, other) = (published.unwrap(), export("ministral3"));
    for export in [&published, &other] {
        export.assert_number("mistral3.attention.temperature_scale", 0.3);
        export.assert_number("mistral3.rope.scaling.original_context_length", 20.0);
    }
    published.assert_number("mistral3.rope.scaling.factor", 16.0);
    published.assert_number("mistral3.rope.scaling.yarn_log_multiplier", 1.0);

    assert!(!other.has("mistral3.rope.scaling.type") && !other.has("mistral3.rope.scaling.factor"));
    let growth = |mscale: f32| 1.0 + 0.1 * mscale * 16_f32.ln();
    other.assert_number("mistral3.rope.scaling.attn_factor", growth(0.5) / growth(1.5));
    let (_, divisors) = other.tensor("rope_freqs.weight");
    assert_eq!((divisors[0], divisors[31]), (1.0, 16.0));
}

#[test]
fn what_llama_cpp_cannot_compute_is_refused_by_key() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 32,
    });
    let with = |name, key: &str, value: Value| {
        try_export(name, Format::Native, |config| config["rope_scaling"][key] = value.clone())
    };
    for (result, key) in [
        (try_export("smollm3", Format::Native, |_| {}), "`no_rope_layers`"),
        (try_export("qwen2", Format::Native, |config| config["rope_scaling"] = llama3.clone()), "`rope_type`"),
        (try_export("qwen3_5_text", Format::Native, |_| {}), "`linear_value_head_dim`"),
        (with("qwen3-yarn", "truncate", false.into()), "`truncate`"),
        (with("qwen3-yarn", "beta_fast", 2.into()), "`beta_fast`"),
        (with("qwen3-yarn", "beta_slow", 3.into()), "`beta_slow`"),
    ] {
        let refusal = result.err().expect(key);
        assert!(refusal.is::<BadInput>() && refusal.to_string().contains(key), "{refusal}");
    }
}
