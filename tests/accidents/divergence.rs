use crate::common::jobs::{checkpoints, finish, job, reward_that_ends, run_until, signal};
use crate::common::{Outcome, Project};
use crate::{ANSWERS, project};

const KEEP_ONE: &str = "checkpoint.keep=1";
/// Rewards so large that the gradient overflows, whatever the weights.
const OVERFLOW: [&str; 2] = ["loss.scale=none", "reward.weight=1e300"];

fn go_on(project: &Project, settings: &[&str]) -> Outcome {
    Outcome::of(job(project, "run", &[&[KEEP_ONE], settings].concat()).arg("--allow-changes"))
}

#[test]
fn a_run_whose_last_steps_diverge_fails_and_keeps_what_was_sound() {
    let project = project();
    project.train("run", &["steps=1", KEEP_ONE]).succeeds();
    let model = project.read("run/model/model.safetensors");
    let faults: [&[&str]; 4] = [
        &["optimizer.lr=1e30"],
        &["optimizer.lr=1e39"],
        &["optimizer.lr=1e39", "data.eval=test.jsonl"],
        &["steps=3", OVERFLOW[0], OVERFLOW[1]],
    ];
    for fault in faults {
        assert_eq!(go_on(&project, fault).says("not finite").code, Some(1), "{fault:?}");
        assert_eq!(checkpoints(&project, "run"), ["step-000001"]);
        assert!(project.read("run/model/model.safetensors") == model);
    }
    go_on(&project, &[]).succeeds();
}

#[test]
fn weights_beyond_the_16_bit_type_make_no_model() {
    let project = project();
    let outcome = project.train("run", &["steps=1", "model.precision=fp16", "optimizer.lr=1e5"]);
    assert_eq!(outcome.says("not finite").code, Some(1));
    assert!(!project.path("run/model").exists());
}

#[test]
fn a_model_with_a_nan_is_neither_exported_nor_evaluated() {
    let project = project();
    let mut weights = project.read("model/model.safetensors");
    let middle = weights.len() / 4 * 2;
    weights[middle..middle + 2].fill(0xff);
    project.write("model/model.safetensors", weights);
    let quantized = ["--set", "data.eval=test.jsonl", "--set", "rollout.weights=q4_k"];
    for arguments in
        [&["export", "model", "--to", "out"][..], &[&["eval", "--recipe", "recipe.toml"], &quantized[..]].concat()]
    {
        assert_eq!(project.grpo(arguments).says("not finite").code, Some(1));
    }
    assert!(!project.path("out").exists());
}

#[test]
fn a_signal_after_a_skipped_update_prunes_nothing() {
    let project = project();
    let hangs = reward_that_ends(&project, 1 + ANSWERS, "echo hanging >&2; cat >/dev/null; exit");
    project.train("run", &[hangs, "steps=1", KEEP_ONE]).succeeds();
    let mut command = job(&project, "run", &[hangs, "steps=9", KEEP_ONE, OVERFLOW[0], OVERFLOW[1]]);
    command.arg("--allow-changes");
    let child = run_until(command, "hanging");
    signal(&child, "TERM");
    assert_eq!(finish(child).code, Some(143));
    assert_eq!(project.json_lines("run/metrics.jsonl")[1]["updates_skipped"], 1);
    assert_eq!(checkpoints(&project, "run"), ["step-000001", "step-000002"]);
}
