use std::path::Path;

use serde_json::json;

use crate::common::jobs::{checkpoints, copy_folder, job, logged_steps, resume};
use crate::common::{Outcome, TinyModel};
use crate::{edit_json, json, project, remove, replace_in};

#[test]
fn a_changed_config_or_stop_id_needs_permission() {
    let project = project();
    project.train("run", &["steps=1"]).succeeds();
    // Saved another way, the file is the same.
    let config = json(&project, "model/config.json");
    project.write("model/config.json", format!("\u{feff}{config}\r\n"));
    resume(&project, "run", &[]).succeeds();
    project.write("model/config.json", config.to_string());

    edit_json(&project, "model/config.json", "rope_theta", 500.0);
    resume(&project, "run", &["steps=3"]).is_refused("config.json: `rope_theta` was 10000.0, now 500.0");
    edit_json(&project, "model/config.json", "rope_theta", 10_000.0);
    project.write("model/generation_config.json", r#"{"eos_token_id": [2, 7]}"#);
    resume(&project, "run", &["steps=3"]).is_refused("the stop ids were [2], now [2, 7]");
    Outcome::of(job(&project, "run", &["steps=3"]).arg("--allow-changes")).succeeds();
    resume(&project, "run", &["steps=4"]).succeeds();
    assert_eq!(json(&project, "run/model/generation_config.json")["eos_token_id"], json!([2, 7]));
}

#[test]
fn a_run_keeps_the_stop_ids_that_it_recorded() {
    let project = project();
    project.train("run", &["steps=1"]).succeeds();
    // As if another release had found other ids in the same files: these end every answer at once.
    edit_json(&project, "run/run.json", "stop_ids", Vec::from_iter(0..128));
    resume(&project, "run", &[]).succeeds();
    assert_eq!(project.json_lines("run/metrics.jsonl")[1]["response_tokens"], 1.0);
    let evaluated =
        project.grpo(&["eval", "--recipe", "recipe.toml", "--set", "data.eval=test.jsonl", "--model", "run"]);
    assert!(evaluated.succeeds().stdout.contains(r#""truncated":0.0"#));
}

#[test]
fn only_new_runs_stop_at_the_templates_end_of_turn() {
    let project = project();
    let chat_template = Some("{% for m in messages %}<s> {{ m.content }}<unk>{% endfor %}".into());
    TinyModel { chat_template, ..TinyModel::qwen2() }.write(&project.path("model"));
    project.train("run", &["steps=1"]).succeeds();
    assert_eq!(json(&project, "run/run.json")["stop_ids"], json!([0, 2]));
    assert!(project.path("run/model/generation_config.json").exists());

    // Version 1 recorded none.
    edit_json(&project, "run/run.json", "stop_ids", ());
    resume(&project, "run", &[]).succeeds();
    assert_eq!(json(&project, "run/run.json")["stop_ids"], json!([2]));
    assert!(!project.path("run/model/generation_config.json").exists());
}

#[test]
fn an_edited_stored_recipe_needs_permission_and_changes_no_export() {
    let project = project();
    project.train("run", &["lora.rank=2", "lora.alpha=6"]).succeeds();
    replace_in(&project, "run/recipe.toml", "steps = 2", "steps = 3");
    project.grpo(&["train", "--out", "run", "--resume"]).succeeds();

    replace_in(&project, "run/recipe.toml", "alpha = 6.0", "alpha = 60.0");
    project.grpo(&["train", "--out", "run", "--resume"]).is_refused("lora.alpha: was 6.0, now 60.0");
    project.grpo(&["export", "run", "--to", "exported"]).succeeds();
    assert!(project.read("exported/model.safetensors") == project.read("run/model/model.safetensors"));
    remove(&project, "run/checkpoints");
    project.grpo(&["train", "--out", "run", "--resume"]).is_refused("lora.alpha");
}

#[test]
fn another_build_or_kernel_path_earns_a_notice() {
    let project = project();
    project.train("run", &["steps=1"]).succeeds();
    assert!(!resume(&project, "run", &[]).succeeds().stderr.contains("rounding"));
    edit_json(&project, "run/run.json", "build", "0");
    edit_json(&project, "run/run.json", "device_details", json!(["the Hopper kernels"]));
    resume(&project, "run", &["steps=3"]).succeeds().says("Another build").says("They were: the Hopper kernels");

    edit_json(&project, "run/run.json", "format_version", 3);
    resume(&project, "run", &["steps=4"]).is_refused("format version 3");
}

#[test]
fn only_like_evaluations_are_ranked() {
    for change in ["eval.problems=1", "rollout.max_tokens=2", "eval.temperature=1"] {
        let project = project();
        let each_step = ["data.eval=test.jsonl", "eval.every=1", "checkpoint.every=1"];
        let set_accuracies = |accuracies: &[f64]| {
            let mut lines = project.json_lines("run/eval.jsonl");
            lines.iter_mut().zip(accuracies).for_each(|(line, &accuracy)| line["accuracy"] = accuracy.into());
            project.write("run/eval.jsonl", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
        };
        let train_to = |steps| {
            Outcome::of(job(&project, "run", &[&each_step[..], &[change, steps]].concat()).arg("--allow-changes"))
        };
        project.train("run", &each_step).succeeds();
        set_accuracies(&[0.0, 3.0, 0.0]);
        train_to("steps=3").succeeds();
        set_accuracies(&[0.0, 3.0, 0.0, 4.0]);
        train_to("steps=6").succeeds();
        assert_eq!(checkpoints(&project, "run"), ["step-000001", "step-000003", "step-000005", "step-000006"]);

        set_accuracies(&[0.0, 3.0, 0.0, 2.0]);
        let summary = train_to("steps=6");
        assert!(summary.succeeds().stdout.starts_with("Accuracy  200.0% at step 3"), "{}", summary.stdout);
        assert!(project.grpo(&["export", "run", "--step", "best", "--to", "best"]).stdout.contains("step 3 "));
        assert!(project.grpo(&["report", "run"]).succeeds().stdout.contains("% at step 3"));
    }
}

#[test]
fn a_version_1_run_exports_evaluates_and_migrates() {
    let project = project();
    copy_folder(Path::new("tests/fixtures/version-1"), &project.path("old"));
    let record = project.read("old/run/run.json");
    project.grpo(&["export", "old/run", "--to", "exported", "--dtype", "f32"]).succeeds();
    let weights = project.read("old/run/checkpoints/step-000002/weights.safetensors");
    assert!(project.read("exported/model.safetensors") == weights);
    let evaluate = |model| {
        project.grpo(&[
            "eval",
            "--recipe",
            "old/run/recipe.toml",
            "--set",
            "data.eval=old/train.jsonl",
            "--model",
            model,
        ])
    };
    assert_eq!(evaluate("old/run").succeeds().stdout, evaluate("exported").succeeds().stdout);
    assert_eq!(project.read("old/run/run.json"), record);

    project.grpo(&["train", "--out", "old/run", "--resume"]).succeeds().says("Another build");
    let migrated = json(&project, "old/run/run.json");
    assert!(migrated["format_version"] == 2 && migrated["stop_ids"] == json!([2]), "{migrated}");
    assert_eq!(project.read("old/run/starting-model/config.json"), project.read("old/model/config.json"));

    // Version 1 left an extended run with a `model/`, and with no `model_step`.
    project.write("old/run/run.json", record);
    remove(&project, "old/run/checkpoints");
    project.grpo(&["train", "--out", "old/run", "--resume"]).is_refused("its checkpoints are gone");
    assert_eq!(logged_steps(&project, "old/run"), [1, 2, 3, 4]);
}
