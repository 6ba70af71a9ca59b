//! On-policy distillation.

pub mod common;

use common::jobs::resume;
use common::{Project, TinyModel, tiny_model};

const PURE: [&str; 3] = ["teacher.name=teacher", "reward.weight=0", "rollout.max_tokens=8"];

/// The teacher has another family and shape, and a head with more spare rows.
fn project() -> Project {
    let project = Project::new(&TinyModel::qwen2());
    TinyModel::llama().with("vocab_size", 192).write(&project.path("teacher"));
    project
}

fn metric(project: &Project, run: &str, name: &str) -> Vec<f64> {
    project.json_lines(&format!("{run}/metrics.jsonl")).iter().map(|line| line[name].as_f64().unwrap()).collect()
}

#[test]
fn a_student_moves_towards_its_teacher_without_any_reward() {
    let project = project();
    let outcome = project.train("run", &[&PURE[..], &["steps=16", "rollout.prompts=32", "rollout.answers=1"]].concat());
    assert!(!outcome.succeeds().says("teacher KL").stderr.contains("no signal"));
    let divergence = metric(&project, "run", "teacher_kl");
    assert!(divergence[12..].iter().sum::<f64>() < 0.8 * divergence[..4].iter().sum::<f64>(), "{divergence:?}");
    assert_eq!(metric(&project, "run", "tokens_trained"), metric(&project, "run", "tokens_generated"));
    assert!(metric(&project, "run", "reward/regex").iter().any(|&accuracy| accuracy > 0.0));
}

#[test]
fn refill_without_rewards_earns_a_warning() {
    project().train("run", &[&PURE[..], &["steps=1", "rollout.refill=1"]].concat()).succeeds().says("only costs time");
}

#[test]
fn self_is_the_starting_model_unquantized() {
    let project = project();
    project.train("native", &["teacher.name=self"]).succeeds();
    project.train("quantized", &["teacher.name=self", "rollout.weights=q3_k", "steps=1"]).succeeds();
    let native = metric(&project, "native", "teacher_kl");
    assert!(native[0] == 0.0 && native[1] > 0.0, "{native:?}");
    assert!(metric(&project, "quantized", "teacher_kl")[0] > 0.0);
}

#[test]
fn another_vocabulary_is_refused() {
    let project = project();
    tiny_model::add_special_tokens(&project.path("teacher"), &["<think>"]);
    project.train("run", &PURE).is_refused("\"<think>\", and the student's unused");
    project.train("run", &["model.name=teacher", "teacher.name=model"]).is_refused("`vocab_size` is 128");
    project.train("run", &["teacher.weight=2"]).is_refused("[teacher] has no `name`");
}

#[test]
fn a_resume_notices_another_teacher() {
    let project = project();
    project.train("run", &PURE).succeeds();
    TinyModel { seed: 1, ..TinyModel::llama() }.write(&project.path("teacher"));
    resume(&project, "run", &[&PURE[..], &["steps=3"]].concat()).is_refused("teacher.name: its weights' hash was");
}
