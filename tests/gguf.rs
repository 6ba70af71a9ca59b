//! `grpo export` to GGUF. The unit tests of `gguf` check what the file holds.

pub mod common;

use std::io::Cursor;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Content;
use common::{Project, TinyModel};

fn matrix_type(project: &Project, file: &str) -> GgmlDType {
    Content::read(&mut Cursor::new(project.read(file))).unwrap().tensor_infos["blk.0.ffn_up.weight"].ggml_dtype
}

#[test]
fn a_gguf_takes_the_runs_format_and_any_other_warns() {
    let project = Project::new(&TinyModel::qwen3().byte_level());
    project.train("run", &["steps=1", "rollout.max_tokens=4", "rollout.weights=q4_k"]).succeeds();
    let export = |arguments: &[&str]| project.grpo(&[&["export", "run", "--to"], arguments].concat());

    assert_eq!(export(&["new/a.gguf"]).succeeds().stderr, "");
    assert_eq!(matrix_type(&project, "new/a.gguf"), GgmlDType::Q4K);
    export(&["b.GGUF", "--quant", "Q8_K"]).succeeds().says("written as Q8_0").says("--quant q4_k");
    assert_eq!(matrix_type(&project, "b.GGUF"), GgmlDType::Q8_0);
    export(&["c.gguf", "--dtype", "f16"]).succeeds().says("--quant q4_k");
    assert_eq!(matrix_type(&project, "c.gguf"), GgmlDType::F16);
    export(&["folder"]).succeeds().says("--quant q4_k");

    export(&["c.gguf"]).is_refused("c.gguf already exists");
    export(&["other", "--quant", "q4_k"]).is_refused("ends in .gguf");
    export(&["d.gguf", "--adapter"]).is_refused("--adapter");
    export(&["d.gguf", "--quant", "q4_k_m"]).is_refused("q4_k, q3_k");
}

#[test]
fn rows_that_gguf_cannot_hold_are_reported_before_step_1_and_at_export() {
    let project = Project::new(&TinyModel::llama().byte_level());
    let outcome = project.train("run", &["steps=1", "rollout.max_tokens=4", "rollout.weights=q4_k", "lora.rank=4"]);
    assert!(outcome.succeeds().stderr.split("step 1/1").next().unwrap().contains("rows of 192 weights"));
    project.grpo(&["export", "run", "--to", "a.gguf"]).succeeds().says("rows of 192 weights");
    assert_eq!(matrix_type(&project, "a.gguf"), GgmlDType::Q4_1);
}
