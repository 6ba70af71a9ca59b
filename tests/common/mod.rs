//! Runs the real binary on a tiny model. Declare it as `pub mod common;`, so that unused helpers raise no warning.

pub mod agents;
pub mod hub;
pub mod jobs;
pub mod tiny_model;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

pub use hub::Hub;
use serde_json::{Value, json};
use tempfile::TempDir;
pub use tiny_model::TinyModel;

const RECIPE: &str = r#"steps = 2
device = "cpu"

[model]
name = "model"

[data]
train = "train.jsonl"

[rollout]
prompts = 4
answers = 4
max_tokens = 40

[optimizer]
lr = 1e-3

[log]
samples = -1

# Chance matches about half of the answers, so that nearly every step has a gradient.
[[reward]]
kind = "regex"
pattern = '^[bdf]'
"#;

/// `GRPO_BINARY` names the program where the tests run on another machine than the one that built them.
pub fn binary() -> PathBuf {
    std::path::absolute(std::env::var_os("GRPO_BINARY").unwrap_or(env!("CARGO_BIN_EXE_grpo").into())).unwrap()
}

/// A temporary working directory that holds `model/`, `train.jsonl` (20 rows), `test.jsonl` (6) and `recipe.toml`.
pub struct Project {
    folder: TempDir,
}

impl Project {
    pub fn new(model: &TinyModel) -> Self {
        let project = Self { folder: TempDir::new().unwrap() };
        model.write(&project.path("model"));
        let words = tiny_model::words();
        let row = |index: usize| {
            let question: Vec<_> =
                (0..3 + index * 7 % 31).map(|at| &*words[(index * 37 + at * 11) % words.len()]).collect();
            format!("{}\n", json!({"question": question.join(" "), "answer": (1 + index % 2).to_string()}))
        };
        project.write("train.jsonl", (0..20).map(row).collect::<String>());
        project.write("test.jsonl", (20..26).map(row).collect::<String>());
        project.write("recipe.toml", RECIPE);
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
    }

    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        serde_json::Deserializer::from_slice(&self.read(name)).into_iter().map(Result::unwrap).collect()
    }

    /// `grpo` in this folder, cut off from the hub and its cache.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command.args(arguments).current_dir(self.folder.path());
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hub")).env_remove("HF_HUB_CACHE");
        command
    }

    pub fn grpo(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    /// Trains `recipe.toml` into the folder `out`, with a `--set` for each of `settings`.
    pub fn train(&self, out: &str, settings: &[&str]) -> Outcome {
        let mut arguments = vec!["train", "--recipe", "recipe.toml", "--out", out];
        arguments.extend(settings.iter().flat_map(|setting| ["--set", setting]));
        self.grpo(&arguments)
    }
}

#[must_use]
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    /// Exit 2, with a message that holds `cause`.
    #[track_caller]
    pub fn is_refused(&self, cause: &str) -> &Self {
        assert_eq!(self.code, Some(2), "{}", self.stderr);
        self.says(cause)
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "standard error lacks {text:?}:\n{}", self.stderr);
        self
    }
}
