//! What happens around a run: signals, moved and edited folders, new releases, and weights that diverge.
#![cfg(unix)]

mod changes;
#[path = "../common/mod.rs"]
pub mod common;
mod divergence;
mod exports;
mod folders;
mod mixtures;
mod releases;
mod revisions;
mod signals;
mod starting_models;

use std::process::Child;

use common::jobs::{job, reward_that_ends, run_until};
use common::{Project, TinyModel};
use serde_json::Value;

/// Answers in one step. A reward program also scores one at launch.
const ANSWERS: usize = 16;

/// Short answers keep these tests quick.
fn project() -> Project {
    let project = Project::new(&TinyModel::qwen2());
    replace_in(&project, "recipe.toml", "max_tokens = 40", "max_tokens = 3");
    project
}

#[track_caller]
fn replace_in(project: &Project, file: &str, old: &str, new: &str) {
    let text = String::from_utf8(project.read(file)).unwrap();
    assert!(text.contains(old), "{file} lacks {old}");
    project.write(file, text.replace(old, new));
}

fn json(project: &Project, file: &str) -> Value {
    serde_json::from_slice(&project.read(file)).unwrap()
}

fn edit_json(project: &Project, file: &str, key: &str, value: impl Into<Value>) {
    let mut keys = json(project, file);
    keys[key] = value.into();
    project.write(file, keys.to_string());
}

fn rename(project: &Project, from: &str, to: &str) {
    std::fs::rename(project.path(from), project.path(to)).unwrap();
}

fn remove(project: &Project, folder: &str) {
    std::fs::remove_dir_all(project.path(folder)).unwrap();
}

/// A reward that waits in the second step until the file `go` exists, or a failed test has removed the project.
fn pausing_reward(project: &Project) -> &'static str {
    let pause = "[ -e go ] || echo paused >&2; while [ ! -e go ] && [ -e reward.sh ]; do sleep 0.02; done";
    reward_that_ends(project, 1 + ANSWERS, pause)
}

/// A run in `run` that has done one step, and waits for `go`.
fn paused_run(project: &Project, settings: &[&str]) -> Child {
    run_until(job(project, "run", &[&[pausing_reward(project)], settings].concat()), "paused")
}
