//! A run is never lost, and one that was stopped ends as if it had not been.
#![cfg(unix)]

pub mod common;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use common::jobs::{checkpoints, copy_folder, job, logged_steps, resume, reward_that_ends, run_until, signal};
use common::{Outcome, Project, TinyModel, agents};
use serde_json::Value;

/// Everything that has state: the data's epochs, warm-up, the reference, several updates, refill and the loss scale.
const STATEFUL: [&str; 9] = [
    "data.eval=test.jsonl",
    "eval.every=3",
    "optimizer.warmup_steps=4",
    "loss.kl=0.1",
    "loss.updates=2",
    "rollout.refill=1",
    "rollout.max_tokens=12",
    "model.precision=fp16",
    "checkpoint.every=1",
];

fn project() -> Project {
    Project::new(&TinyModel::qwen2())
}

#[track_caller]
fn assert_same_run(project: &Project, one: &str, other: &str) {
    let timeless = |run: &str| {
        let mut lines = project.json_lines(&format!("{run}/metrics.jsonl"));
        let varies = |key: &str| key.contains("time") || ["peak_memory_bytes", "agent_wait_s"].contains(&key);
        lines.iter_mut().for_each(|line: &mut Value| line.as_object_mut().unwrap().retain(|key, _| !varies(key)));
        lines
    };
    assert_eq!(timeless(one), timeless(other));
    let last = checkpoints(project, one).pop().unwrap();
    let state =
        ["weights", "first_moment", "second_moment"].map(|part| format!("checkpoints/{last}/{part}.safetensors"));
    for file in
        ["samples.jsonl", "eval.jsonl", "model/model.safetensors"].into_iter().chain(state.each_ref().map(|f| &**f))
    {
        assert!(project.read(&format!("{one}/{file}")) == project.read(&format!("{other}/{file}")), "{file} differs");
    }
}

/// Kills at random moments within two steps of the start, and at least a third of the time during a save.
fn killed_runs_end_as_unbroken_ones(model: &TinyModel, device: &str, kills: u64, more: &[&str]) {
    killed_runs_of(&Project::new(model), device, kills, more);
}

fn killed_runs_of(project: &Project, device: &str, kills: u64, more: &[&str]) {
    let (device, steps) = (format!("device={device}"), format!("steps={}", 2 * kills + 2));
    let settings = [&STATEFUL[..], &[&device, &steps], more].concat();
    let mut unbroken = run_until(job(project, "unbroken", &settings), "first rollout");
    let start = Instant::now();
    std::io::copy(unbroken.stderr.as_mut().unwrap(), &mut std::io::sink()).unwrap();
    assert!(unbroken.wait().unwrap().success());
    let two_steps = start.elapsed().div_f64(kills as f64 + 1.0);

    let finish_and_compare = || {
        let trained = !resume(project, "broken", &settings).succeeds().stderr.contains("already finished");
        assert_same_run(project, "unbroken", "broken");
        // Only a save prunes, so a kill in the last one may leave one more checkpoint.
        let (wanted, found) = (checkpoints(project, "unbroken"), checkpoints(project, "broken"));
        assert!(if trained { found == wanted } else { wanted.iter().all(|name| found.contains(name)) }, "{found:?}");
    };

    let workspace = project.path("broken/checkpoints/.partial");
    let (mut killed, mut in_saves) = (0, 0);
    // On a busy machine a kill can miss its save, or the whole run, so this goes by the kills that land.
    for attempt in 0..20 * kills {
        if killed >= kills && in_saves >= kills / 3 {
            break;
        }
        let mut child = run_until(job(project, "broken", &settings), "first rollout");
        let fraction = xxhash_rust::xxh3::xxh3_64(&attempt.to_le_bytes()) as f64 / u64::MAX as f64;
        std::thread::sleep(two_steps.mul_f64(fraction));
        // Saves are short, so a kill waits for one when they have had less than their share.
        while in_saves < (killed + 1) / 3 && !workspace.exists() && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(200));
        }
        child.kill().unwrap();
        if child.wait().unwrap().code().is_none() {
            killed += 1;
            in_saves += u64::from(workspace.exists());
        } else {
            finish_and_compare();
            fs::remove_dir_all(project.path("broken")).unwrap();
        }
    }
    assert!(killed >= kills && in_saves >= kills / 3, "{killed} kills, {in_saves} of them during a save");
    finish_and_compare();
}

#[test]
fn kills_change_nothing() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen3(), "cpu", 6, &[]);
}

#[test]
fn kills_change_nothing_with_recurrent_layers() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen35(), "cpu", 2, &["memory.kv_tokens=96"]);
}

#[test]
fn kills_change_nothing_with_lora() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen3(), "cpu", 3, &["lora.rank=8", "optimizer.schedule=cosine"]);
}

#[test]
#[ignore = "needs a GPU"]
fn kills_change_nothing_with_a_quantized_base_on_cuda() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen3(), "cuda", 3, &["lora.base=q4_k"]);
}

const WARM_START: [&str; 3] = ["sft.batch=6", "loss.kl=0", "sft.completion_field=question"];

#[test]
fn kills_change_nothing_in_a_warm_start() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen2(), "cpu", 2, &WARM_START);
}

#[test]
#[ignore = "needs a GPU"]
fn kills_change_nothing_in_a_warm_start_on_cuda() {
    let matched = [&WARM_START[..], &["rollout.weights=q4_k"]].concat();
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen3(), "cuda", 3, &matched);
}

const SELF_TAUGHT: [&str; 3] = ["teacher.name=self", "teacher.weights=q8_k", "rollout.weights=q4_k"];

#[test]
fn kills_change_nothing_with_a_teacher() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen2(), "cpu", 2, &SELF_TAUGHT[..2]);
}

#[test]
#[ignore = "needs a GPU"]
fn kills_change_nothing_with_a_teacher_on_cuda() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen3(), "cuda", 3, &SELF_TAUGHT);
}

/// Its tools reply after random delays, and its KV pool is short.
fn killed_episodes_end_as_unbroken_ones(device: &str, kills: u64) {
    let more = ["loss.updates=3", "memory.kv_tokens=640", "agent.workers=2", "rollout.refill=0", "eval.problems=2"];
    killed_runs_of(&agents::project(TinyModel::qwen2()), device, kills, &[&agents::WITH_TOOLS[..], &more].concat());
}

#[test]
#[ignore = "needs Python"]
fn kills_change_nothing_with_tools_in_python() {
    killed_episodes_end_as_unbroken_ones("cpu", 20);
}

#[test]
#[ignore = "needs a GPU, and Python"]
fn kills_change_nothing_with_tools_on_cuda() {
    killed_episodes_end_as_unbroken_ones("cuda", 20);
}

#[test]
#[ignore = "takes a minute"]
fn fifty_kills_change_nothing() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen3(), "cpu", 50, &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn kills_change_nothing_on_cuda() {
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen3(), "cuda", 6, &["model.precision=bf16", "rollout.weights=q4_k"]);
    killed_runs_end_as_unbroken_ones(&TinyModel::qwen3(), "cuda", 3, &["lora.rank=8"]);
}

/// Long prompts, and a batch that fills the card, make answers attend in cascades, whose members finish in any order.
#[test]
#[ignore = "needs a GPU"]
fn kills_change_nothing_with_long_prompts_on_cuda() {
    let model = TinyModel::qwen3().with("num_attention_heads", 8).with("num_key_value_heads", 4);
    let template = format!("data.template={}{{{{ question }}}}", "bab dod ".repeat(300));
    for kv in ["rollout.kv=native", "rollout.kv=int8"] {
        killed_runs_end_as_unbroken_ones(&model, "cuda", 3, &[&template, "rollout.answers=30", kv]);
    }
}

#[test]
fn a_moved_run_goes_on_with_its_stored_recipe_at_an_epochs_edge() {
    let project = project();
    project.train("unbroken", &["steps=7", "optimizer.warmup_steps=6"]).succeeds();
    project.train("first", &["steps=5", "optimizer.warmup_steps=6"]).succeeds();
    fs::rename(project.path("first"), project.path("moved")).unwrap();
    project.grpo(&["train", "--out", "moved", "--resume", "--set", "steps=7"]).succeeds().says("Resuming after step 5");
    assert_same_run(&project, "unbroken", "moved");

    let samples = project.json_lines("moved/samples.jsonl");
    let first_epoch: std::collections::BTreeSet<_> = samples[..80].iter().map(|line| line["prompt"].as_str()).collect();
    assert_eq!(first_epoch.len(), 20);
}

#[test]
fn resume_says_what_it_found() {
    let project = project();
    project.grpo(&["train", "--out", "run", "--resume"]).is_refused("add --recipe");
    resume(&project, "run", &[]).succeeds().says("no run to resume: starting at step 1");

    let model = project.read("run/model/model.safetensors");
    resume(&project, "run", &[]).succeeds().says("already finished");
    fs::remove_dir_all(project.path("run/model")).unwrap();
    resume(&project, "run", &[]).succeeds().says("already finished").says("Completing");
    fs::remove_dir_all(project.path("run/checkpoints")).unwrap();
    resume(&project, "run", &[]).succeeds().says("already finished");
    resume(&project, "run", &["steps=3"]).is_refused("its checkpoints are gone");
    assert!(project.read("run/model/model.safetensors") == model);

    let mut child = run_until(job(&project, "unsaved", &["steps=1000", "checkpoint.every=1000"]), "reward");
    child.kill().and_then(|()| child.wait()).unwrap();
    resume(&project, "unsaved", &[]).succeeds().says("never saved a checkpoint: starting at step 1");
    assert_eq!(logged_steps(&project, "unsaved"), [1, 2]);
}

#[test]
fn a_damaged_checkpoint_is_named_renamed_and_passed_over() {
    type Spoil = fn(&mut Vec<u8>);
    let project = project();
    let settings = ["steps=3", "checkpoint.every=1"];
    project.train("unbroken", &settings).succeeds();
    project.train("run", &settings).succeeds();
    let damage = |file: &str, spoil: Spoil| {
        let file = format!("run/checkpoints/{file}");
        let mut bytes = project.read(&file);
        spoil(&mut bytes);
        project.write(&file, bytes);
    };
    let spoilers: [(&str, Spoil); 4] = [
        ("second_moment.safetensors", |bytes| bytes[100_000] ^= 1),
        ("weights.safetensors", Vec::clear),
        ("checkpoint.json", |bytes| bytes.truncate(40)),
        ("checkpoint.json", |bytes| *bytes = String::from_utf8_lossy(bytes).replace(": 12,", ": 13,").into_bytes()),
    ];
    for (file, spoil) in spoilers {
        damage(&format!("step-000003/{file}"), spoil);
        let outcome = resume(&project, "run", &settings);
        outcome.succeeds().says(&format!("step-000003 is damaged: {file}")).says("Resuming after step 2");
        assert_same_run(&project, "unbroken", "run");
    }
    assert_eq!(checkpoints(&project, "run")[0], "damaged-step-000003");

    damage("step-000002/weights.safetensors", Vec::clear);
    damage("step-000003/weights.safetensors", Vec::clear);
    for _ in 0..2 {
        resume(&project, "run", &settings).is_refused("every checkpoint");
    }
    damage("step-000003/checkpoint.json", |bytes| *bytes = br#"{"format_version": 2}"#.into());
    resume(&project, "run", &settings).is_refused("format version 2");
}

#[test]
fn a_save_that_runs_out_of_room_leaves_the_run_whole() {
    let project = project();
    let settings = ["steps=4", "checkpoint.every=1", "checkpoint.keep=1"];
    project.train("unbroken", &settings).succeeds();
    project.train("run", &["steps=2", settings[1], settings[2]]).succeeds();
    // A limit on file size fails a write half way, as a full disk does, and needs no privileges.
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 400; exec "$0" train --out run --resume --set steps=4"#]);
    let outcome = Outcome::of(limited.arg(common::binary()).current_dir(project.path(".")));
    assert_eq!(outcome.says("cannot save the checkpoint of step 3").code, Some(1));
    assert_eq!(checkpoints(&project, "run"), ["step-000002"]);
    resume(&project, "run", &settings).succeeds();
    assert_same_run(&project, "unbroken", "run");
    assert_eq!(checkpoints(&project, "run"), ["step-000004"]);
}

#[test]
fn a_signal_saves_the_last_whole_step_and_a_second_process_is_refused() {
    let project = project();
    let endless = ["steps=100000", "checkpoint.every=100000", "rollout.max_tokens=8"];
    for (name, code) in [("INT", 130), ("TERM", 143)] {
        let child = run_until(job(&project, "run", &endless), "  reward");
        resume(&project, "run", &endless).is_refused("another process");
        signal(&child, name);
        assert_eq!(child.wait_with_output().unwrap().status.code(), Some(code));
        let last = logged_steps(&project, "run").pop().unwrap();
        assert_eq!(checkpoints(&project, "run").pop().unwrap(), format!("step-{last:06}"));
    }
    let steps = format!("steps={}", logged_steps(&project, "run").len() + 1);
    resume(&project, "run", &[&steps, endless[2]]).succeeds();
    project.train("unbroken", &[&steps, endless[2]]).succeeds();
    assert_same_run(&project, "unbroken", "run");
}

#[test]
fn a_signal_does_not_wait_for_a_slow_reward() {
    let project = project();
    let hangs = reward_that_ends(&project, 1 + 16, "echo hanging >&2; cat >/dev/null; exit");
    let mut child = run_until(job(&project, "run", &[hangs, "reward.timeout_s=1e6"]), "hanging");
    signal(&child, "TERM");
    assert_eq!(child.wait().unwrap().code(), Some(143));
    assert_eq!(checkpoints(&project, "run"), ["step-000001"]);
}

#[test]
fn a_reward_that_dies_ends_the_run_with_its_cause_and_a_checkpoint() {
    let project = project();
    let dies = reward_that_ends(&project, 1 + 2 * 16 + 5, "exit 7");
    let outcome = project.train("run", &[dies, "steps=3"]);
    assert_ne!(outcome.says("reward.sh").says("7").says("Step 2 is saved").code, Some(0));
    // From another folder, the stored recipe still starts the program where it lives.
    let mut elsewhere = project.command(&["train", "--out", ".", "--resume"]);
    Outcome::of(elsewhere.current_dir(project.path("run"))).succeeds().says("Resuming after step 2");
    assert_eq!(logged_steps(&project, "run"), [1, 2, 3]);
}

#[test]
fn changes_are_shown_and_need_permission() {
    let project = project();
    project.train("run", &[]).succeeds();
    resume(&project, "run", &["steps=3", "optimizer.lr=0.5"]).is_refused("optimizer.lr: was 0.001, now 0.5");
    fs::copy(project.path("train.jsonl"), project.path("same.jsonl")).unwrap();
    let free = ["steps=3", "data.train=same.jsonl", "log.samples=1", "memory.micro_batch_tokens=99"];
    resume(&project, "run", &free).succeeds().says("memory plan has changed");

    project.write("train.jsonl", project.read("test.jsonl"));
    TinyModel { seed: 1, ..TinyModel::qwen2() }.write(&project.path("model"));
    resume(&project, "run", &["steps=4"]).is_refused("data.train: the data's hash").says("the starting weights");
    let allowed = |settings: &[&str]| Outcome::of(job(&project, "run", settings).arg("--allow-changes"));
    allowed(&["steps=4", "lora.rank=2"]).is_refused("cannot change in a run");
    allowed(&["steps=4"]).succeeds().says("data.train");
    resume(&project, "run", &["steps=5"]).succeeds();
    assert_eq!(logged_steps(&project, "run"), [1, 2, 3, 4, 5]);
}

#[test]
fn a_gpu_run_moves_to_the_cpu_only_when_told() {
    let project = project();
    project.train("run", &[]).succeeds();
    let record = String::from_utf8(project.read("run/run.json")).unwrap();
    project.write("run/run.json", record.replace(r#""on_gpu": false"#, r#""on_gpu": true"#));
    let mut without_cards = job(&project, "run", &["steps=3", "device=auto"]);
    Outcome::of(without_cards.env("CUDA_VISIBLE_DEVICES", "")).is_refused("--set device=cpu");
    resume(&project, "run", &["steps=3", "device=cpu"]).succeeds();
}

#[test]
fn the_best_checkpoint_is_kept_beside_the_newest_across_restarts() {
    let project = project();
    let settings =
        |steps| [steps, "data.eval=test.jsonl", "eval.every=1", "checkpoint.every=1", "rollout.max_tokens=4"];
    project.train("run", &settings("steps=2")).succeeds();
    let mut evaluations = project.json_lines("run/eval.jsonl");
    evaluations[1]["accuracy"] = 2.0.into();
    project.write("run/eval.jsonl", evaluations.iter().map(|line| format!("{line}\n")).collect::<String>());
    assert!(resume(&project, "run", &settings("steps=5")).succeeds().stdout.contains("best checkpoint"));
    assert_eq!(checkpoints(&project, "run"), ["step-000001", "step-000004", "step-000005"]);

    let exported = project.grpo(&["export", "run", "--step", "best", "--dtype", "f32", "--to", "best"]);
    assert!(exported.succeeds().stdout.contains("step 1 "));
    assert!(project.read("best/model.safetensors") == project.read("run/checkpoints/step-000001/weights.safetensors"));
}

/// Never regenerate this fixture: every release must resume what version 1 wrote.
#[test]
fn a_version_1_run_resumes() {
    let project = project();
    copy_folder(Path::new("tests/fixtures/version-1"), &project.path("old"));
    project.grpo(&["train", "--out", "old/run", "--resume"]).succeeds().says("Resuming after step 2");
    assert_eq!(logged_steps(&project, "old/run"), [1, 2, 3, 4]);

    // What the unbroken run measured, which depends on the weights, the moments and the counters.
    let wanted: Value = serde_json::from_slice(&project.read("old/step-4.json")).unwrap();
    let found = &project.json_lines("old/run/metrics.jsonl")[3];
    for (key, wanted) in wanted.as_object().unwrap() {
        let (found, wanted) = (found[key].as_f64().unwrap(), wanted.as_f64().unwrap());
        assert!((found - wanted).abs() <= 1e-3 * wanted.abs(), "{key} is {found}, not {wanted}");
    }
}
