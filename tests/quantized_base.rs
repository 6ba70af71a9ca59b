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
