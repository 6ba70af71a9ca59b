//! Python rewards, the tracker and their examples. These need `python3`: `cargo test -- --ignored in_python`.

pub mod common;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use common::jobs::{checkpoints, copy_folder, finish, job, logged_steps, resume, run_until, signal};
use common::{Outcome, Project, TinyModel};
use serde_json::{Value, json};

const REWARD: &str = "reward=[{kind='python', function='rewards.py:score', workers=2}]";
const WEIGHTS: &str = "model/model.safetensors";

fn project(rewards: &str) -> Project {
    let project = Project::new(&TinyModel::qwen2());
    project.write("rewards.py", rewards);
    project
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_slow_function_trains_to_the_same_bytes_as_the_same_rule_built_in() {
    let project = project(
        r#"
import random, time
def score(completions, answer, **_):
    time.sleep(random.random() / 20)
    return [{"reward": text.startswith(tuple("bdf")), "answer": int(own)} for text, own in zip(completions, answer)]"#,
    );
    project.train("regex", &["rollout.refill=1"]).succeeds();
    project.train("python", &["rollout.refill=1", REWARD, "data.eval=test.jsonl"]).succeeds();
    assert!(project.read(&format!("regex/{WEIGHTS}")) == project.read(&format!("python/{WEIGHTS}")));
    assert_eq!(project.json_lines("python/eval.jsonl")[0]["reward/score/answer"], 1.5);
}

#[test]
#[ignore = "needs python3"]
fn in_python_abstentions_and_sources_reach_the_logs() {
    let project = project("def score(answer): return [None if own == '1' else at for at, own in enumerate(answer)]");
    project.train("run", &[REWARD, "data.source_field=answer", "rollout.prompts=20", "steps=1"]).succeeds();
    let metrics = &project.json_lines("run/metrics.jsonl")[0];
    assert_eq!((&metrics["abstained/score"], &metrics["source/1"]), (&json!(40), &Value::Null));
    assert_eq!(metrics["source/2"].as_f64().unwrap(), metrics["reward"]);
    for sample in project.json_lines("run/samples.jsonl") {
        assert_eq!(sample["reward"].is_null(), sample["row"].as_u64().unwrap() % 2 == 1);
        assert_eq!(sample["rewards"], json!({"score": sample["reward"]}));
    }
}

#[test]
#[ignore = "needs python3"]
fn in_python_an_exception_is_shown_after_a_save() {
    let project = project(
        "def score(completions, trainer_state): return [1 / (1 - trainer_state.global_step)] * len(completions)",
    );
    let failed = project.train("run", &[REWARD]);
    failed.says("rewards.py:score failed on row ").says("line 1, in score").says("ZeroDivisionError");
    assert_eq!((failed.code, checkpoints(&project, "run")), (Some(1), vec!["step-000001".into()]));
    project.write("rewards.py", "def score(completions): return [0] * len(completions)");
    resume(&project, "run", &[REWARD, "reward.workers=1", "python=python3"]).succeeds();
    assert_eq!(logged_steps(&project, "run"), [1, 2]);
}

#[test]
#[ignore = "needs python3"]
fn in_python_check_shows_each_reward_or_what_is_missing() {
    let project = project("def score(completions): return [{'reward': None, 'size': len(completions)}] * 4");
    let check = |last| {
        project.grpo(&[
            "check",
            "--recipe",
            "recipe.toml",
            "--set",
            REWARD,
            "--set",
            "reward.1.kind=math",
            "--set",
            last,
        ])
    };
    let shown = &check("seed=1").succeeds().stdout.clone();
    assert!(shown.contains("completion \"1\":\n  score: abstains, size = 4\n  math: 1\n"), "{shown}");
    check("reward.0.function=other.py:score").is_refused("there is no file");
    check("reward.0.function=no_such_module:score").is_refused("has no module `no_such_module`");
    check("python=venv/bin/python").is_refused("python: cannot start");
}

#[test]
#[ignore = "needs python3"]
fn in_python_no_busy_worker_outlives_the_run() {
    let project = project(
        r#"
import time
def score(completions, trainer_state):
    if trainer_state.global_step:
        print("busy"), time.sleep(60), print("outlived")
    return [0] * len(completions)"#,
    );
    for name in ["KILL", "TERM"] {
        let child = run_until(job(&project, name, &[REWARD]), "busy");
        signal(&child, name);
        // The workers hold standard error open, so this reads all that they ever write.
        assert!(!finish(child).stderr.contains("outlived"));
    }
}

/// Trains with `source` in place of the package `wandb`.
fn train_tracked(project: &Project, source: &str, out: &str, steps: &str) -> Outcome {
    project.write("wandb.py", source);
    let mut command = job(project, out, &["log.tracker=wandb", "data.eval=test.jsonl", "eval.every=1", steps]);
    Outcome::of(command.env("PYTHONPATH", project.path(".")).env("PYTHONDONTWRITEBYTECODE", "1"))
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_tracker_gets_each_step_once_and_in_one_run() {
    let recorder = r#"
import json
def note(*line):
    with open("tracked.jsonl", "a") as file:
        print(json.dumps(line), file=file)
def init(id, config, **_): note(id, config["steps"])
def log(scalars, step): note(step, scalars.get("train/reward"), scalars.get("eval/accuracy"))
def finish(): note()"#;
    let project = project("");
    resume(&project, "run", &["steps=1", "data.eval=test.jsonl"]).succeeds();
    for steps in ["steps=2", "steps=3"] {
        assert!(!train_tracked(&project, recorder, "run", steps).succeeds().stderr.contains("log.tracker"));
    }
    let (metrics, evaluations) = (project.json_lines("run/metrics.jsonl"), project.json_lines("run/eval.jsonl"));
    let train = |step: usize| json!([step, metrics[step - 1]["reward"], null]);
    let eval = |step: usize| json!([step, null, evaluations[step]["accuracy"]]);
    let tracked = project.json_lines("tracked.jsonl");
    let id = &tracked[0][0];
    let wanted = json!([[id, 2], eval(0), train(1), eval(1), eval(2), train(2), [], [id, 3], eval(3), train(3), []]);
    assert_eq!(Value::from(tracked), wanted);

    let mut untracked = project.command(&["train", "--out", "run", "--resume", "--set", "steps=4"]);
    untracked.args(["--set", "log.tracker=none"]).env("PYTHONPATH", project.path("."));
    Outcome::of(&mut untracked).succeeds().says("Resuming after step 3");
    assert_eq!(Value::from(project.json_lines("tracked.jsonl")), wanted);
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_trackers_failure_is_one_warning() {
    let project = project("");
    for (out, source, cause) in [
        ("import", "import not_installed", "has no module `not_installed`"),
        ("log", "def init(**_): pass\ndef log(*_, step): raise OSError('no network')", "OSError: no network"),
        ("crash", "import os\nos._exit(3)", "exit status: 3"),
    ] {
        let outcome = train_tracked(&project, source, out, "steps=2");
        assert_eq!(outcome.succeeds().says(cause).stderr.matches("warning: log.tracker").count(), 1);
    }
}

/// Trains a copy of the example for one small step, on the tiny model.
fn example(project: &Project, name: &str, out: &str) -> Command {
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name), &project.path(name));
    let mut command = project.command(&["train", "--recipe", &format!("{name}/{name}.toml"), "--out", out]);
    let small = ["model.name=model", "device=cpu", "steps=1", "rollout.prompts=2", "rollout.max_tokens=20"];
    command.args(small.iter().chain(&["eval.problems=2", "reward.workers=2"]).flat_map(|setting| ["--set", setting]));
    command
}

#[test]
#[ignore = "needs python3"]
fn in_python_the_code_example_pays_for_passed_tests() {
    let project = project("");
    Outcome::of(&mut example(&project, "code", "run")).succeeds();
    assert_eq!(project.json_lines("run/metrics.jsonl")[0]["reward/unit_tests/all_passed"], 0.0);

    let script = r#"
from rewards import unit_tests
answers = ["So:\n```python\nsolve = abs\n```", "solve = int", "raise SystemExit(0)", "while True: pass", "no code"]
print([score["reward"] for score in unit_tests(answers, [["assert solve(1) == 1", "assert solve(-1) == 1"]] * 5)])"#;
    let scored = Outcome::of(Command::new("python3").args(["-c", script]).current_dir(project.path("code")));
    assert_eq!(scored.succeeds().stdout, "[1.0, 0.5, 0.0, 0.0, 0.0]\n");
}

#[test]
#[ignore = "needs python3"]
fn in_python_the_judge_example_takes_the_servers_grades() {
    let project = project("");
    let mut train = example(&project, "judge", "run");
    Outcome::of(train.env_remove("JUDGE_URL")).is_refused("set JUDGE_URL");

    let mut server =
        Command::new("python3").arg(project.path("judge/stand_in.py")).stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let trained = Outcome::of(train.env("JUDGE_URL", url).env("no_proxy", "*"));
    server.kill().and_then(|()| server.wait()).unwrap();
    trained.succeeds();
    for sample in project.json_lines("run/samples.jsonl") {
        let words = sample["completion"].as_str().unwrap().split_whitespace().count() as f64;
        assert!((sample["reward"].as_f64().unwrap() - words.min(12.0) / words.max(12.0)).abs() < 0.006, "{sample}");
    }
}
