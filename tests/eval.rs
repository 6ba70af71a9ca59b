//! Evaluation: its sampling and figures, `grpo eval RUN`, and the saved answers.

pub mod common;

use std::fs;

use common::jobs::{checkpoints, names_in, resume, reward_that_ends};
use common::{Outcome, Project, TinyModel};
use serde_json::{Value, json};

const SAMPLED: [&str; 4] = ["data.eval=test.jsonl", "rollout.max_tokens=3", "eval.answers=4", "eval.temperature=1"];

fn eval(project: &Project, arguments: &[&str], settings: &[&str]) -> Outcome {
    let mut command = project.command(&[&["eval"], arguments].concat());
    Outcome::of(command.args(settings.iter().flat_map(|setting| ["--set", setting])))
}

/// The figures and the answers of the untrained model.
fn untrained(project: &Project, settings: &[&str]) -> (Value, Vec<Value>) {
    let outcome = eval(project, &["--recipe", "recipe.toml", "--out", "out.jsonl"], &[&SAMPLED, settings].concat());
    (serde_json::from_str(&outcome.succeeds().stdout).unwrap(), project.json_lines("out.jsonl"))
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[test]
fn the_figures_follow_from_the_saved_answers() {
    let project = Project::new(&TinyModel::qwen2());
    let rewards = "reward=[{kind='regex', pattern='^$'}, {kind='regex', pattern='^b', name='b', weight=0.0}]";
    let (figures, answers) = untrained(&project, &[rewards, "eval.reward=b"]);
    let is_right = |answer: &Value| f64::from(answer["completion"].as_str().unwrap().starts_with('b'));
    for (index, answer) in answers.iter().enumerate() {
        assert!(answer["row"] == index / 4 + 1 && answer["reward"] == is_right(answer), "{answer}");
        assert_eq!(answer["answer"], (1 + index / 4 % 2).to_string());
    }
    let means: Vec<f64> = answers.chunks(4).map(|group| group.iter().map(is_right).sum::<f64>() / 4.0).collect();
    let variance = means.iter().map(|value| (value - mean(&means)).powi(2)).sum::<f64>() / 5.0;
    let passed = mean(&Vec::from_iter(means.iter().map(|value| value.ceil())));
    assert!(answers.len() == 24 && passed > mean(&means), "{means:?}");
    for (key, wanted) in
        [("accuracy", mean(&means)), ("standard_error", (variance / 6.0).sqrt()), ("pass_at_k", passed)]
    {
        assert!((figures[key].as_f64().unwrap() - wanted).abs() < 1e-12, "{key} is not {wanted} in {figures}");
    }
    eval(&project, &["--recipe", "recipe.toml"], &[SAMPLED[0], rewards, "eval.reward=c"]).is_refused("named regex, b");
}

#[test]
fn sampling_follows_its_keys_and_the_seed() {
    let project = Project::new(&TinyModel::qwen2());
    let answers = |settings: &[&str]| untrained(&project, settings).1;
    let (greedy, sampled) = (answers(&["eval.temperature=0"]), answers(&[]));
    assert!(sampled != greedy && sampled != answers(&["seed=1"]));
    assert_eq!(answers(&["eval.top_k=0", "eval.top_p=1"]), sampled);
    assert_eq!(answers(&["eval.top_k=1"]), greedy);
    assert_eq!(answers(&["eval.top_p=1e-6"]), greedy);
    eval(&project, &["--recipe", "recipe.toml"], &SAMPLED[..3]).succeeds().says("`eval.answers` has no effect");
}

#[test]
fn a_longer_evaluation_fits_the_plan_and_changes_no_training() {
    let project = Project::new(&TinyModel::qwen2());
    let small = ["steps=1", "rollout.prompts=1", "data.eval=test.jsonl", "rollout.max_tokens=3", "eval.problems=2"];
    project.train("short", &small).succeeds();
    project.train("long", &[&small[..], &["eval.max_tokens=150", "eval.temperature=1"]].concat()).succeeds();
    assert!(project.json_lines("long/eval.jsonl")[0]["response_tokens"].as_f64().unwrap() > 16.0);
    assert_eq!(project.json_lines("long/eval.jsonl")[0]["settings"], json!({"temperature": 1.0, "max_tokens": 150}));
    assert!(project.read("long/model/model.safetensors") == project.read("short/model/model.safetensors"));
}

#[test]
fn a_run_evaluates_again_to_what_it_logged() {
    let project = Project::new(&TinyModel::qwen2());
    project
        .train("run", &[&SAMPLED[..], &["optimizer.lr=0.05", "eval.every=1", "checkpoint.every=1"]].concat())
        .succeeds();
    fs::remove_file(project.path("recipe.toml")).unwrap();
    let logged = project.json_lines("run/eval.jsonl");
    for (arguments, step) in [(&["run", "--step", "1"][..], 1), (&["run", "--out", "out.jsonl"], 2)] {
        let figures: Value = serde_json::from_str(&eval(&project, arguments, &[]).succeeds().stdout).unwrap();
        assert!(figures.as_object().unwrap().iter().all(|(key, value)| logged[step][key] == *value), "{figures}");
    }
    assert!(project.read("out.jsonl") == project.read("run/eval-answers/step-000002.jsonl"));
    assert!(project.read("out.jsonl") != project.read("run/eval-answers/step-000000.jsonl"));
    let best = if logged[1]["accuracy"].as_f64() > logged[2]["accuracy"].as_f64() { 1 } else { 2 };
    eval(&project, &["run", "--step", "best"], &["eval.problems=1"])
        .succeeds()
        .says(&format!("Evaluating step {best}"));

    eval(&project, &["run", "--step", "7"], &[]).is_refused("no checkpoint of step 7");
    eval(&project, &["model"], &[]).is_refused("--model model");
    eval(&project, &["--recipe", "sums", "--model", "model", "--step", "1"], &[]).is_refused("--step needs a run");
    eval(&project, &["--recipe", "sums", "--model", "model", "--base", "model"], &[]).is_refused("--base needs a run");
    eval(&project, &["run/checkpoints/step-000002"], &[]).is_refused("with --step N");
    eval(&project, &["run"], &["model.name=other"]).succeeds().says("has no effect");
    eval(&project, &["run", "--out", "missing/out.jsonl"], &[]).is_refused("a folder that exists");
    for file in ["test.jsonl", "run/samples.jsonl", "run/eval.jsonl", "model/model.safetensors"] {
        eval(&project, &["run", "--out", file], &[]).is_refused("something other than answers");
    }
}

#[test]
fn a_resumed_run_keeps_the_answers_that_an_unbroken_one_does() {
    let project = Project::new(&TinyModel::qwen2());
    let settings = |steps| [&SAMPLED[..], &["eval.every=1", "checkpoint.every=2", steps]].concat();
    let kept = |run: &str| names_in(&project, &format!("{run}/eval-answers"));
    resume(&project, "whole", &settings("steps=4")).succeeds();
    assert_eq!(kept("whole"), ["step-000000.jsonl", "step-000004.jsonl"]);

    // What a kill leaves after step 3's evaluation, and in the middle of the next one's save.
    resume(&project, "run", &settings("steps=2")).succeeds();
    for name in ["step-000003.jsonl", "step-000005.jsonl.partial", "notes.jsonl"] {
        project.write(&format!("run/eval-answers/{name}"), "{");
    }
    resume(&project, "run", &settings("steps=4")).succeeds();
    assert_eq!(kept("run"), ["notes.jsonl", "step-000000.jsonl", "step-000004.jsonl"]);
    for file in ["eval.jsonl", "eval-answers/step-000000.jsonl", "eval-answers/step-000004.jsonl"] {
        assert!(project.read(&format!("run/{file}")) == project.read(&format!("whole/{file}")), "{file}");
    }
}

#[cfg(unix)]
#[test]
fn a_killed_run_still_has_the_answers_of_its_checkpoint() {
    let project = Project::new(&TinyModel::qwen2());
    let settings = ["data.eval=test.jsonl", "rollout.max_tokens=3", "eval.every=1", "checkpoint.every=3", "steps=6"];
    // Each step scores 16 answers, and each evaluation 6. The kill comes in step 6.
    let reward = reward_that_ends(&project, 1 + 6 + 5 * (16 + 6), "kill -KILL $PPID; exit");
    assert_eq!(resume(&project, "run", &[&settings[..], &[reward]].concat()).code, None);
    let kept = names_in(&project, "run/eval-answers");
    let saved = checkpoints(&project, "run").into_iter().rfind(|name| name.starts_with("step-"));
    for step in ["step-000000", "step-000005", saved.as_deref().unwrap_or("step-000000")] {
        assert!(kept.contains(&format!("{step}.jsonl")), "{kept:?} lacks {step}");
    }
}

#[test]
fn an_evaluation_of_version_1_is_not_ranked_against_a_sampled_one() {
    let project = Project::new(&TinyModel::qwen2());
    project.train("run", &["steps=1", SAMPLED[0], SAMPLED[1]]).succeeds();
    let line = |step: u32| format!("{}\n", json!({"step": step, "accuracy": 2.0, "problems": 6, "truncated": 0.0}));
    project.write("run/eval.jsonl", line(0) + &line(1));
    resume(&project, "run", &SAMPLED).succeeds();
    eval(&project, &["run", "--step", "best"], &[]).succeeds().says("Evaluating step 2");
}
