//! `lora.base`.

pub mod common;

use common::{Project, TinyModel};
use serde_json::Value;

/// What a step samples depends only on the weights, the seed and the step's number.
fn last_step(project: &Project, run: &str, step: u64) -> Vec<Value> {
    let samples = project.json_lines(&format!("{run}/samples.jsonl"));
    samples.into_iter().filter(|line| line["step"] == step).map(|line| line["logprobs"].clone()).collect()
}

#[test]
fn the_export_is_the_quantized_base_with_the_adapter() {
    let project = Project::new(&TinyModel::qwen2());
    project
        .train("run", &["lora.base=q4_k", "rollout.weights=q8_k", "checkpoint.every=1"])
        .succeeds()
        .says("no effect");
    assert!(project.json_lines("run/metrics.jsonl").iter().all(|line| line["logprob_gap"].as_f64().unwrap() < 1e-4));

    project.train("rounded", &["rollout.weights=q4_k", "steps=1"]).succeeds();
    assert_eq!(last_step(&project, "run", 1), last_step(&project, "rounded", 1));

    project.grpo(&["export", "run", "--step", "1", "--dtype", "f32", "--to", "export"]).succeeds();
    project.train("again", &["model.name=export", "optimizer.lr=0"]).succeeds();
    assert_eq!(last_step(&project, "run", 2), last_step(&project, "again", 2));

    project.grpo(&["export", "run", "--quant", "q4_k", "--to", "coarse.gguf"]).succeeds().says("rounds most");
}

#[test]
fn a_second_run_goes_on_with_the_adapter_beside_the_same_base() {
    let project = Project::new(&TinyModel::qwen2());
    let train = |run, settings: &[&str]| project.train(run, &[&["lora.base=q4_k"], settings].concat());
    train("first", &["checkpoint.every=1"]).succeeds();
    train("warm", &["steps=1"]).succeeds();
    train("second", &["lora.start=warm", "optimizer.lr=0"]).succeeds();
    assert_eq!(last_step(&project, "second", 2), last_step(&project, "first", 2));
    assert_ne!(last_step(&project, "second", 1), last_step(&project, "first", 1));

    for name in ["model.name=warm", "model.name=warm/model"] {
        let check = project.grpo(&["check", "--recipe", "recipe.toml", "--set", "lora.base=q4_k", "--set", name]);
        check.succeeds().says("rounds most of it away").says("`lora.start`");
    }
    train("refused", &["lora.start=warm", "lora.rank=4"]).is_refused("`lora.rank` to 16");
    train("refused", &["lora.start=warm", "model.name=first"]).is_refused("adapted other weights");
    train("refused", &["lora.start=model"]).is_refused("not a run folder");
    project.train("full", &["steps=1"]).succeeds();
    train("refused", &["lora.start=full"]).is_refused("trained no adapter");

    project.grpo(&["export", "second", "--adapter", "--to", "adapter"]).succeeds().says("in q4_k");
    std::fs::remove_dir_all(project.path("warm")).unwrap();
    project.grpo(&["train", "--out", "second", "--resume", "--set", "steps=3"]).succeeds();
}
