//! What a run computes, logs and says. `checks/parity.py` holds the maths against PyTorch.

pub mod common;

use std::collections::BTreeMap;

use common::{Project, TinyModel};
use safetensors::SafeTensors;
use serde_json::{Value, json};

fn project() -> Project {
    Project::new(&TinyModel::qwen2())
}

fn column(lines: &[Value], key: &str) -> Vec<f64> {
    lines.iter().map(|line| line[key].as_f64().unwrap_or_else(|| panic!("no number {key} in {line}"))).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The tensors of an f32 or bf16 file.
fn tensors(project: &Project, file: &str) -> BTreeMap<String, Vec<f32>> {
    let bytes = project.read(file);
    let widen = |bytes: &[u8]| f32::from_le_bytes([&[0, 0], bytes].concat()[bytes.len() - 2..].try_into().unwrap());
    let values =
        |view: safetensors::tensor::TensorView| view.data().chunks(view.dtype().bitsize() / 8).map(widen).collect();
    SafeTensors::deserialize(&bytes).unwrap().iter().map(|(name, view)| (name.into(), values(view))).collect()
}

#[test]
fn a_run_learns_and_tells_how_it_went() {
    let project = project();
    let outcome = project.train("run", &["steps=12", "data.eval=test.jsonl", "eval.every=5", "rollout.max_tokens=4"]);
    outcome.succeeds().says("Memory plan:").says("step 12/12  reward ").says("  grad ");
    assert!(outcome.stderr.starts_with("Using the recipe file recipe.toml\n") && !outcome.stderr.contains('\x1b'));
    assert!(["at step 0", "at step 12", "rollout", "run/model"].iter().all(|text| outcome.stdout.contains(text)));

    let (metrics, evaluations) = (project.json_lines("run/metrics.jsonl"), project.json_lines("run/eval.jsonl"));
    let rewards = column(&metrics, "reward");
    assert!(mean(&rewards[9..]) > mean(&rewards[..3]) + 0.15, "{rewards:?}");
    assert_eq!(column(&evaluations, "step"), [0.0, 5.0, 10.0, 12.0]);
    assert!(metrics[0]["kl"].is_null() && metrics[0]["eval_time_s"].is_null() && metrics[4]["eval_time_s"].is_f64());
    // An engine that kept old weights would drift away from the trainer. A step that trains no token has no gap.
    let trained: Vec<_> = metrics.iter().filter(|line| line["tokens_trained"] != 0).cloned().collect();
    let gaps = column(&trained, "logprob_gap");
    assert!(gaps.len() > 6 && gaps.iter().all(|&gap| gap < 1e-4), "{gaps:?}");

    let evaluated = project.grpo(&["eval", "--recipe", "run/recipe.toml", "--model", "run"]);
    let mut wanted = evaluations[3].clone();
    wanted.as_object_mut().unwrap().retain(|key, _| key != "step" && key != "conditions");
    assert_eq!(serde_json::from_str::<Value>(&evaluated.succeeds().stdout).unwrap(), wanted);
}

#[test]
fn every_token_of_an_answer_with_an_advantage_is_trained_with_its_stop_token() {
    let project = project();
    project.train("run", &["steps=1", "rollout.prompts=8", "rollout.temperature=1.7"]).succeeds();
    let (samples, metrics) = (project.json_lines("run/samples.jsonl"), &project.json_lines("run/metrics.jsonl")[0]);
    let ids = |sample: &Value| sample["completion_ids"].as_array().unwrap().clone();
    let stopped: Vec<_> = samples.iter().filter(|sample| sample["truncated"] == false).collect();
    assert!(!stopped.is_empty() && stopped.iter().all(|sample| ids(sample).last().unwrap() == common::tiny_model::EOS));
    let trained = samples.iter().filter(|sample| sample["advantage"] != 0.0);
    assert_eq!(metrics["tokens_trained"], trained.map(|sample| ids(sample).len()).sum::<usize>());
    assert!(metrics["logprob_gap"].as_f64().unwrap() < 1e-4);
}

#[test]
fn updates_too_small_for_bf16_add_up() {
    let project = project();
    project.train("run", &["steps=3", "optimizer.lr=1e-6"]).succeeds();
    let norm = |file| tensors(&project, file).remove("model.norm.weight").unwrap();
    let (before, after) = (norm("model/model.safetensors"), norm("run/checkpoints/step-000003/weights.safetensors"));
    let farthest = before.iter().zip(after).map(|(before, after)| (after - before).abs()).fold(0.0, f32::max);
    assert!((2e-6..4e-6).contains(&farthest), "{farthest}");
}

#[test]
fn a_fully_masked_batch_stays_finite_and_earns_a_warning() {
    let project = project();
    let settings = ["steps=3", "rollout.max_tokens=1", "loss.mask_truncated=true"];
    project.train("run", &settings).succeeds().says("no signal").says("raise `rollout.max_tokens`").says("One answer");
    for line in project.json_lines("run/metrics.jsonl") {
        assert!(line["loss"] == 0.0 && line["grad_norm"] == 0.0 && line["entropy"].is_null(), "{line}");
    }
    assert!(tensors(&project, "run/model/model.safetensors").values().flatten().all(|value| value.is_finite()));
}

#[test]
fn a_reward_that_is_always_zero_earns_a_warning() {
    project()
        .train("run", &["steps=3", "reward.pattern=never", "rollout.stop=['a']"])
        .succeeds()
        .says("No answer earns");
}

#[test]
fn gradients_that_are_not_finite_are_skipped_and_then_stop_the_run() {
    let project = project();
    let overflow = ["loss.scale=none", "reward.weight=1e300"];
    project.train("once", &[overflow[0], overflow[1], "steps=1"]).succeeds().says("its update was skipped");
    assert!(tensors(&project, "once/model/model.safetensors") == tensors(&project, "model/model.safetensors"));

    for (out, fault, cause) in
        [("rewards", &overflow[..], "3 updates in a row"), ("weights", &["optimizer.lr=1e30"], "not finite")]
    {
        project.train(out, &["steps=1"]).succeeds();
        let mut command = project.command(&["train", "--out", out, "--resume", "--allow-changes"]);
        command.args(["steps=9", "checkpoint.every=1"].iter().chain(fault).flat_map(|setting| ["--set", setting]));
        assert_eq!(common::Outcome::of(&mut command).says(cause).code, Some(1));
        project.grpo(&["export", out, "--step", "1", "--to", &format!("{out}-export")]).succeeds();
    }
}

#[test]
fn the_loss_scale_changes_no_result_and_falls_without_losing_a_step() {
    let project = project();
    project.train("plain", &[]).succeeds();
    project.train("scaled", &["model.precision=fp16"]).succeeds();
    let weights = |run: &str| project.read(&format!("{run}/checkpoints/step-000002/weights.safetensors"));
    assert!(weights("plain") == weights("scaled"));

    project.train("large", &["model.precision=fp16", "loss.scale=none", "reward.weight=1e38"]).succeeds();
    let metrics = |run: &str| project.json_lines(&format!("{run}/metrics.jsonl"));
    assert_eq!(column(&metrics("large"), "updates_skipped"), [0.0, 0.0]);
    assert!(column(&metrics("large"), "loss_scale")[0] < column(&metrics("scaled"), "loss_scale")[0]);
}

#[test]
fn refill_replaces_groups_without_signal_and_reports_all_that_was_sampled() {
    let project = project();
    project.train("run", &["steps=1", "rollout.answers=2", "rollout.refill=30", "rollout.max_tokens=3"]).succeeds();
    let (samples, metrics) = (project.json_lines("run/samples.jsonl"), project.json_lines("run/metrics.jsonl"));
    let (kept, replaced) = samples.split_at(8);
    assert!(kept.iter().all(|sample| sample["advantage"] != 0.0));
    assert!(!replaced.is_empty() && replaced.iter().all(|sample| sample["replaced"] == true));
    assert_eq!(metrics[0]["reward"], mean(&column(&samples, "reward")));
    assert_eq!(metrics[0]["groups_with_signal"], 8.0 / samples.len() as f64);
}

#[test]
fn a_stop_string_ends_an_answer_and_stays_in_it() {
    let project = project();
    project.train("run", &["steps=1", "rollout.stop=['k', 'z']", "data.chat=false"]).succeeds();
    let samples = project.json_lines("run/samples.jsonl");
    let stops = |sample: &Value| -> Vec<bool> {
        sample["completion"].as_str().unwrap().split(' ').map(|word| word.contains(['k', 'z'])).collect()
    };
    assert!(samples.iter().all(|sample| !stops(sample).iter().rev().skip(1).any(|&stop| stop)));
    assert!(samples.iter().filter(|sample| stops(sample).ends_with(&[true])).count() > 10);
}

#[test]
fn weighted_rewards_add_up_and_are_logged_apart() {
    let project = project();
    let length = ["reward.1.kind=length", "reward.1.soft_limit=10", "reward.1.weight=0.5"];
    project.train("run", &[&length[..], &["data.eval=test.jsonl", "reward.0.weight=2"]].concat()).succeeds();
    for line in project.json_lines("run/metrics.jsonl") {
        let [total, regex, length] = ["reward", "reward/regex", "reward/length"].map(|key| line[key].as_f64().unwrap());
        assert!(length < 0.0 && (total - 2.0 * regex - 0.5 * length).abs() < 1e-12);
    }
    let evaluation = &project.json_lines("run/eval.jsonl")[0];
    assert!(evaluation["accuracy"] == evaluation["reward/regex"] && evaluation["reward/length"].is_f64());
}

#[test]
fn a_large_gap_names_its_cure_and_the_cure_works() {
    let project = Project::new(&TinyModel::qwen3());
    let unmatched = project.train("unmatched", &["steps=1", "rollout.weights=q2_k", "rollout.matched=false"]);
    unmatched.succeeds().says("logprob_gap is").says("Set `rollout.matched = true`");
    assert!(!project.train("matched", &["steps=1", "rollout.weights=q2_k"]).succeeds().stderr.contains("warning"));
    assert!(column(&project.json_lines("matched/metrics.jsonl"), "logprob_gap")[0] < 1e-4);
}

#[test]
fn a_small_pool_warns_and_a_recipe_that_cannot_fit_leaves_nothing_behind() {
    let project = project();
    project.train("slow", &["memory.kv_tokens=128"]).succeeds().says("the KV pool is too small");
    project.train("none", &["memory.gib=0.0001"]).is_refused("memory.gib");
    project.train("none", &["steps=9000000000000", "checkpoint.keep=9000000000000"]).is_refused("of disk free");
    project.train("none", &["reward=[{kind='command', command=['false']}]"]).says("false");
    assert!(!project.path("none").exists());
}

#[test]
fn a_lora_run_saves_only_its_adapter_and_exports_it_merged_or_alone() {
    let project = project();
    project.train("run", &["lora.rank=2", "lora.alpha=6"]).succeeds();
    let saved = tensors(&project, "run/checkpoints/step-000002/weights.safetensors");
    assert!(saved.len() == 2 * 7 * 2 && saved.values().all(|factor| factor.iter().any(|&value| value != 0.0)));
    project.grpo(&["export", "run", "--to", "merged", "--dtype", "f32"]).succeeds();
    project.grpo(&["export", "run", "--to", "adapter", "--adapter"]).succeeds();

    let [base, merged, adapter] = ["model/model", "merged/model", "adapter/adapter_model"]
        .map(|stem| tensors(&project, &format!("{stem}.safetensors")));
    let up = "model.layers.1.mlp.up_proj";
    let [a, b] = ["A", "B"].map(|factor| &adapter[&format!("base_model.model.{up}.lora_{factor}.weight")]);
    for (index, (before, after)) in
        base[&format!("{up}.weight")].iter().zip(&merged[&format!("{up}.weight")]).enumerate()
    {
        let change: f32 = (0..2).map(|rank| b[index / 128 * 2 + rank] * a[rank * 128 + index % 128]).sum();
        assert!((before + 3.0 * change - after).abs() < 1e-7);
    }
    assert!(base["model.embed_tokens.weight"] == merged["model.embed_tokens.weight"]);

    TinyModel { seed: 1, ..TinyModel::qwen2() }.write(&project.path("model"));
    project.grpo(&["export", "run", "--to", "other"]).is_refused("not the ones that this adapter was trained on");
}

#[test]
fn nothing_of_the_users_is_overwritten() {
    let project = project();
    project.train("run", &["steps=1"]).succeeds();
    project.train("run", &[]).is_refused("already holds a run");
    project.train(".", &[]).is_refused("would overwrite");
    project.grpo(&["export", "run", "--to", "model"]).is_refused("already holds a model");
    project.grpo(&["export", "run", "--to", "out", "--adapter"]).is_refused("needs a run with `[lora]`");
    project.grpo(&["export", "run", "--to", "out", "--step", "7"]).is_refused("it has [1]");
    project.grpo(&["export", ".", "--to", "out"]).is_refused("not a run folder");
}

#[test]
fn bench_runs_the_traces_lengths_and_skips_groups_without_signal() {
    let project = project();
    let groups = json!([
        {"prompt_tokens": 9, "response_tokens": [3, 40], "rewards": [1, 0]},
        {"prompt_tokens": 1, "response_tokens": [17, 5], "rewards": [1, 1]},
    ]);
    project.write("trace.json", json!({"max_response_tokens": 40, "groups": groups}).to_string());
    let bench = |set| project.grpo(&["bench", "--config", "model/config.json", "--trace", "trace.json", "--set", set]);
    let line: Value = serde_json::from_str(&bench("device=cpu").succeeds().stdout).unwrap();
    assert!(line["tokens_generated"] == 65 && line["tokens_trained"] == 43 && line["truncated"] == 0.25, "{line}");
    assert!(line["grad_norm"].as_f64().unwrap() > 0.0);
    bench("rollout.prompts=3").is_refused("the trace");
}

#[test]
fn check_shows_the_inputs_and_writes_nothing() {
    let project = project();
    let outcome = project.grpo(&["check", "--recipe", "recipe.toml", "--set", "data.max_prompt_tokens=20"]);
    for text in ["Device: cpu", "data.train: 12 problems", "8 left out", "<s> bab", "Memory plan: micro-batches"] {
        assert!(outcome.succeeds().stdout.contains(text), "{}\nlacks {text}", outcome.stdout);
    }
    assert!(!project.path("runs").exists());
}

#[test]
fn a_built_in_recipe_trains_from_any_folder_unless_a_file_has_its_name() {
    let project = Project::new(&TinyModel::qwen2().byte_level());
    let small = ["model.name=model", "device=cpu", "steps=1", "rollout.max_tokens=2", "eval.problems=2"];
    let mut command = project.command(&["train"]);
    let outcome = common::Outcome::of(command.args(small.iter().flat_map(|setting| ["--set", setting])));
    assert!(outcome.succeeds().stderr.starts_with("Using the built-in recipe sums-cpu, the default without a GPU"));
    assert_eq!(project.json_lines("runs/sums-cpu/eval.jsonl")[1]["problems"], 2);

    assert_eq!(project.grpo(&["recipes"]).succeeds().stdout.lines().count(), 6);
    project.write("sums.toml", &project.grpo(&["recipes", "sums"]).succeeds().stdout);
    let checked = project.grpo(&["check", "--recipe", "sums.toml", "--set", small[0], "--set", small[1]]);
    checked.succeeds().says("Using the recipe file sums.toml");
    project.grpo(&["train", "--recipe", "other.toml"]).is_refused("the built-in recipes are gsm8k");
}

#[test]
fn help_has_examples_and_completions_know_the_flags() {
    let project = project();
    for command in ["train", "check", "eval", "export", "recipes", "bench", "completions"] {
        assert!(project.grpo(&[command, "--help"]).succeeds().stdout.contains("\nExample"), "{command}");
    }
    assert!(project.grpo(&["completions", "bash"]).succeeds().stdout.contains("--allow-changes"));
    assert_eq!(project.grpo(&["--version"]).stdout, format!("grpo {}\n", env!("CARGO_PKG_VERSION")));
}
