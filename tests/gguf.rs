//! `grpo export` to GGUF. The unit tests of `gguf` check what the file holds.

pub mod common;

use std::io::Cursor;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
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
    export(&["d.gguf", "--adapter"]).is_refused("--adapter needs a run with `[lora]`");
    export(&["d.gguf", "--quant", "q4_k_s"]).is_refused("q4_k, q3_k");
}

#[test]
fn rows_that_gguf_cannot_hold_are_reported_before_step_1_and_at_export() {
    let project = Project::new(&TinyModel::llama().byte_level());
    let outcome = project.train("run", &["steps=1", "rollout.max_tokens=4", "rollout.weights=q4_k", "lora.rank=4"]);
    assert!(outcome.succeeds().stderr.split("step 1/1").next().unwrap().contains("rows of 192 weights"));
    project.grpo(&["export", "run", "--to", "a.gguf"]).succeeds().says("rows of 192 weights");
    assert_eq!(matrix_type(&project, "a.gguf"), GgmlDType::Q4_1);
}

#[test]
fn a_mix_is_trained_in_and_exported() {
    let project = Project::new(&TinyModel::qwen3().byte_level());
    let settings = ["rollout.weights=Q3_K_M", "teacher.name=self", "teacher.weights=q5_k_m"];
    project.train("run", &[&["steps=1", "rollout.max_tokens=4"], &settings[..]].concat()).succeeds();
    assert_eq!(project.grpo(&["export", "run", "--to", "a.gguf"]).succeeds().stderr, "");
    let tensors = Content::read(&mut Cursor::new(project.read("a.gguf"))).unwrap().tensor_infos;
    let types = ["attn_q", "attn_v", "ffn_down"].map(|name| tensors[&format!("blk.0.{name}.weight")].ggml_dtype);
    assert_eq!(types, [GgmlDType::Q3K, GgmlDType::Q5K, GgmlDType::Q4K]);
}

#[test]
fn an_adapter_in_a_gguf_adds_to_the_base_what_merging_does() {
    let project = Project::new(&TinyModel::llama().byte_level());
    let settings =
        ["steps=1", "rollout.max_tokens=4", "lora.rank=2", "lora.alpha=3", "teacher.name=self", "teacher.weights=q2_k"];
    project.train("run", &settings).succeeds();
    project.grpo(&["export", "run", "--adapter", "--to", "adapter.gguf"]).succeeds();
    project.grpo(&["export", "run", "--to", "merged.gguf", "--dtype", "f32"]).succeeds();
    project.grpo(&["export", "model", "--to", "base.gguf", "--dtype", "f32"]).succeeds();
    project.grpo(&["export", "run", "--adapter", "--to", "b.gguf", "--quant", "q4_k"]).is_refused("not quantized");
    let tensor = |file: &str, name: String| {
        let mut bytes = Cursor::new(project.read(file));
        Content::read(&mut bytes)
            .unwrap()
            .tensor(&mut bytes, &name, &Device::Cpu)
            .unwrap()
            .dequantize(&Device::Cpu)
            .unwrap()
    };
    for name in ["attn_q", "attn_k", "attn_v", "ffn_down"].map(|name| format!("blk.1.{name}.weight")) {
        let [a, b] = ["a", "b"].map(|factor| tensor("adapter.gguf", format!("{name}.lora_{factor}")));
        let change = (tensor("merged.gguf", name.clone()) - tensor("base.gguf", name.clone())).unwrap();
        let size = |values: &Tensor| values.abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap();
        let error = (&change - (b.matmul(&a).unwrap() * 1.5).unwrap()).unwrap();
        assert!(size(&error) < 0.01 * size(&change), "{name}");
    }
}

#[test]
fn a_gguf_is_the_frozen_base_of_a_run_that_resumes_evaluates_and_exports() {
    // Its rows of 192 make blocks that no recipe can ask for.
    let project = Project::new(&TinyModel::llama().byte_level());
    project.grpo(&["export", "model", "--to", "base.gguf", "--quant", "q4_k_m"]).succeeds();
    project.grpo(&["export", "base.gguf", "--to", "dequantized"]).succeeds();
    std::fs::remove_dir_all(project.path("model")).unwrap();
    let settings = |name, steps| [name, steps, "rollout.max_tokens=4", "lora.rank=2", "data.eval=test.jsonl"];
    project.train("plain", &settings("model.name=dequantized", "steps=2")).succeeds();
    project.train("run", &settings("model.name=base.gguf", "steps=1")).succeeds();
    common::jobs::resume(&project, "run", &settings("model.name=base.gguf", "steps=2")).succeeds();
    for file in ["samples.jsonl", "model/model.safetensors"] {
        assert!(project.read(&format!("run/{file}")) == project.read(&format!("plain/{file}")), "{file}");
    }

    let eval =
        |model| project.grpo(&["eval", "--recipe", "run/recipe.toml", "--model", model]).succeeds().stdout.clone();
    assert_eq!(eval("base.gguf"), eval("dequantized"));
    assert_eq!(eval("run"), eval("plain"));
    std::fs::rename(project.path("base.gguf"), project.path("moved")).unwrap();
    project.grpo(&["export", "run", "--to", "a.gguf"]).is_refused("--base");
    project.grpo(&["export", "run", "--to", "a.gguf", "--base", "moved"]).succeeds();
    assert_eq!(matrix_type(&project, "a.gguf"), GgmlDType::Q8_0);
}

#[test]
fn only_an_adapter_that_was_trained_merged_in_earns_a_warning_at_export() {
    let project = Project::new(&TinyModel::qwen3().byte_level());
    project.grpo(&["export", "model", "--to", "base.gguf", "--quant", "q4_k"]).succeeds();
    for (run, model, warns) in [("merged", "model.name=model", true), ("beside", "model.name=base.gguf", false)] {
        project
            .train(run, &[model, "steps=1", "rollout.max_tokens=2", "lora.rank=2", "rollout.weights=q4_k"])
            .succeeds();
        let outcome = project.grpo(&["export", run, "--adapter", "--to", &format!("{run}.gguf")]);
        assert_eq!(outcome.succeeds().stderr.contains("it is another model"), warns, "{run}");
    }
}

#[test]
fn a_gguf_comes_from_the_hub_at_the_runs_commit_and_may_borrow_a_tokenizer() {
    let (project, hub) = (Project::new(&TinyModel::qwen2()), common::Hub::start());
    let publish = |format| {
        std::fs::remove_dir_all(project.path("files")).ok();
        project.grpo(&["export", "model", "--to", "files/m.gguf", "--quant", format]).succeeds();
        hub.publish("org/tiny-GGUF", &project.path("files"));
    };
    publish("q4_k");
    hub.publish("org/tiny", &project.path("model"));
    let run = |command: &[&str], more: &[&str]| {
        let mut command = project.command(&[command, &["--recipe", "recipe.toml"]].concat());
        let settings = ["model.name=org/tiny-GGUF/m.gguf", "rollout.max_tokens=4", "lora.rank=2"];
        command.args(settings.iter().chain(more).flat_map(|setting| ["--set", setting]));
        common::Outcome::of(hub.connect(&mut command))
    };
    run(&["check"], &[]).is_refused("Set `model.tokenizer`");
    run(&["train", "--out", "run"], &["model.tokenizer=org/tiny", "steps=1"]).succeeds();
    publish("q6_k");
    run(&["train", "--out", "run", "--resume"], &["model.tokenizer=org/tiny"]).succeeds();
    assert!(hub.take_requests().iter().all(|request| !request.path.contains("safetensors")));
}

#[test]
fn an_evaluation_keeps_the_adapter_beside_its_quantized_base() {
    let project = Project::new(&TinyModel::llama());
    let settings = ["steps=1", "rollout.max_tokens=6", "lora.rank=2", "lora.base=q3_k", "data.eval=test.jsonl"];
    let teacher = ["teacher.name=self", "optimizer.lr=0.01"];
    project.train("run", &[&settings[..], &teacher].concat()).succeeds();
    project.grpo(&["export", "run", "--to", "merged", "--dtype", "f32"]).succeeds();
    let answers = |arguments: &[&str]| {
        project.grpo(&[&["eval", "--out", "answers.jsonl"], arguments].concat()).succeeds();
        project.read("answers.jsonl")
    };
    let merged = answers(&["--recipe", "run/recipe.toml", "--model", "merged", "--set", "lora.base=native"]);
    assert!(answers(&["run"]) == merged);
    assert!(answers(&["run", "--set", "rollout.weights=q3_k"]) != merged);
}
