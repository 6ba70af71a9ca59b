//! Speculative decoding, on the CPU.

pub mod common;

use std::process::Command;

use common::{Outcome, Project, TinyModel};
use serde_json::{Value, json};

fn column(project: &Project, file: &str, key: &str) -> Vec<Value> {
    project.json_lines(file).iter().map(|line| line[key].clone()).collect()
}

#[test]
fn drafts_give_the_tokens_of_plain_decoding() {
    let project = Project::new(&TinyModel::qwen2());
    // A cold model repeats itself. In the small pool, only some bursts have room for drafts.
    for (run, draft, pool) in [("plain", "0", 4096), ("auto", "auto", 4096), ("cramped", "3", 400)] {
        let (draft, pool) = (format!("rollout.draft={draft}"), format!("memory.kv_tokens={pool}"));
        let settings = ["steps=1", "rollout.temperature=0.1", "rollout.max_tokens=70", "rollout.prompts=2"];
        project.train(run, &[&settings[..], &[&draft, &pool]].concat()).succeeds();
        let tokens = |run: &str| column(&project, &format!("{run}/samples.jsonl"), "completion_ids");
        assert_eq!(tokens(run), tokens("plain"), "{run}");
        let per_pass = column(&project, &format!("{run}/metrics.jsonl"), "tokens_per_pass")[0].as_f64().unwrap();
        assert!(if run == "plain" { per_pass == 1.0 } else { per_pass > 1.05 }, "{run}: {per_pass}");
    }
    project.train("run", &["rollout.draft=16"]).is_refused("`rollout.draft` is 16");
    project.train("run", &["rollout.draft=many"]).is_refused("\"auto\"");
}

#[test]
fn a_traces_text_is_drafted_from_only_once_it_is_written() {
    let project = Project::new(&TinyModel::qwen2());
    let bench = |response_ids: [Vec<u32>; 2]| {
        let group = json!({
            "prompt_tokens": 3, "prompt_ids": [1, 2, 3], "response_tokens": [40, 40], "response_ids": response_ids,
            "rewards": [0, 1],
        });
        project.write("trace.json", json!({ "max_response_tokens": 40, "groups": [group] }).to_string());
        let files = ["--config", "model/config.json", "--trace", "trace.json"];
        project.grpo(&[&["bench", "--steps", "1", "--set", "device=cpu"], &files[..]].concat())
    };
    let per_pass = |response_ids| {
        let line: Value = serde_json::from_str(&bench(response_ids).succeeds().stdout).unwrap();
        line["tokens_per_pass"].as_f64().unwrap()
    };
    let (fresh, repeating): (Vec<u32>, Vec<u32>) = (10..50).map(|token| (token, 10 + token % 5)).unzip();
    assert_eq!(per_pass([fresh.clone(), fresh.clone()]), 1.0);
    assert!(per_pass([repeating.clone(), repeating]) > 2.0);
    bench([fresh.clone(), vec![9999; 40]]).is_refused("the id 9999");
    bench([fresh, vec![5]]).is_refused("`response_ids` must have the lengths");
}

#[test]
#[ignore = "needs python3"]
fn in_python_a_recorded_step_replays_with_the_same_work_and_drafts() {
    let project = Project::new(&TinyModel::qwen2());
    let record = |run: &str| Outcome::of(Command::new("python3").arg("bench/record_trace.py").arg(project.path(run)));
    project.train("run", &["steps=1", "rollout.temperature=0.1", "rollout.max_tokens=70"]).succeeds();
    project.write("trace.json", &record("run").succeeds().stdout);
    let files = ["--config", "model/config.json", "--trace", "trace.json"];
    let replay = project.grpo(&[&["bench", "--steps", "1", "--set", "device=cpu"], &files[..]].concat());
    let replayed: Value = serde_json::from_str(&replay.succeeds().stdout).unwrap();
    let real = &project.json_lines("run/metrics.jsonl")[0];
    assert!(real["tokens_per_pass"].as_f64().unwrap() > 1.05);
    for key in ["tokens_generated", "tokens_trained", "tokens_per_pass", "reward"] {
        assert!(real[key].is_number() && replayed[key] == real[key], "{key}: {replayed} against {real}");
    }

    project.train("no-ids", &["steps=1", "log.samples=2"]).succeeds();
    record("no-ids").says("log.samples = -1");
}
