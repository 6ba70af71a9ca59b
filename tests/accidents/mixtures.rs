//! Runs on several files, on disk and on the hub.

use std::collections::BTreeMap;
use std::fs;

use crate::common::hub::Mishap;
use crate::common::jobs::{job, mark_as_version_1, resume};
use crate::common::{Hub, Outcome, Project, TinyModel};
use crate::remove;

const PARQUET_COPY: &str = "refs/convert/parquet";
const ROWS: &str = "datasets/org/rows";
/// Each has two problems.
const SHARD: &[u8] = include_bytes!("../fixtures/messages.parquet");

fn shards(paths: &[&str]) -> BTreeMap<String, Vec<u8>> {
    paths.iter().map(|&path| (path.to_owned(), SHARD.to_vec())).collect()
}

fn check(project: &Project, hub: &Hub, settings: &[&str]) -> Outcome {
    let mut command = project.command(&["check", "--recipe", "recipe.toml"]);
    Outcome::of(hub.connect(command.args(settings.iter().flat_map(|setting| ["--set", setting]))))
}

#[track_caller]
fn assert_counts(outcome: &Outcome, train: usize, eval: Option<usize>) {
    let count = |key: &str| outcome.stdout.split_once(key).map(|(_, rest)| rest.split(' ').next().unwrap().parse());
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    assert_eq!((count("data.train: "), count("data.eval: ")), (Some(Ok(train)), eval.map(Ok)));
}

#[test]
fn a_weighted_list_with_a_holdout_resumes_to_the_same_bytes() {
    let project = Project::new(&TinyModel::qwen2());
    fs::create_dir(project.path("more")).unwrap();
    project.write("more/a.jsonl", project.read("test.jsonl"));
    let settings = |steps| {
        ["data.train=['train.jsonl', 'more']", "data.weights=[1, 3]", "data.holdout=3", "rollout.max_tokens=4", steps]
    };
    resume(&project, "whole", &settings("steps=3")).succeeds().says("on 3 problems");
    resume(&project, "broken", &settings("steps=1")).succeeds();
    resume(&project, "broken", &settings("steps=3")).succeeds();
    for file in ["model/model.safetensors", "samples.jsonl"] {
        assert!(project.read(&format!("whole/{file}")) == project.read(&format!("broken/{file}")), "{file}");
    }
    let questions = project.json_lines("more/a.jsonl");
    let is_from_more = |sample: &&serde_json::Value| {
        questions.iter().any(|row| sample["prompt"] == format!("<s> {} bab", row["question"].as_str().unwrap()))
    };
    let samples = project.json_lines("whole/samples.jsonl");
    assert_eq!(4 * samples.iter().filter(is_from_more).count(), 3 * samples.len());

    let changed = |setting| resume(&project, "broken", &[&settings("steps=4")[..], &[setting]].concat());
    changed("data.weights=[1, 1]").is_refused("data.weights: was");
    changed("data.holdout=4").is_refused("data.holdout: was 3, now 4");
    changed("data.prefill=dad").is_refused("data.prefill: was unset");
    project.write("more/b.jsonl", r#"{"question": "dad"}"#);
    changed("steps=4").is_refused("data.train: the data's hash was");
}

#[test]
fn a_data_set_on_the_hub_is_read_by_config_and_split() {
    let (project, hub) = (Project::new(&TinyModel::qwen2()), Hub::start());
    let check = |more: &[&str]| check(&project, &hub, &[&["data.train=hf://datasets/org/rows"], more].concat());
    hub.publish(ROWS, &project.path(""));
    check(&[]).is_refused("the hub has no Parquet copy of org/rows");

    let main = ["main/train/0000.parquet", "main/train/0001.parquet", "main/test/0000.parquet"];
    hub.commit(ROWS, PARQUET_COPY, shards(&main));
    hub.spoil("GET", "/tree/", 1, Mishap::Cut(50));
    assert_counts(&check(&[]), 4, None);
    assert!(hub.take_requests().iter().all(|request| !request.path.contains("/test/")));
    assert_counts(&check(&["data.eval=hf://datasets/org/rows"]), 4, Some(2));
    assert_counts(&check(&["data.train_split=test", "data.eval_split=train"]), 2, Some(4));
    check(&["data.eval_split=dev"]).is_refused(r#"has no split "dev". Set data.eval_split to one of test, train"#);

    hub.commit(ROWS, PARQUET_COPY, shards(&[&main[..], &["large/partial-train/0000.parquet"]].concat()));
    remove(&project, "hub");
    check(&[]).is_refused("it has several configs. Set data.config to one of large, main");
    check(&["data.config=mian"]).is_refused(r#"it has no config "mian""#);
    assert_counts(check(&["data.config=large"]).says("only the first part of this split"), 2, None);
    let offline = ["check", "--recipe", "recipe.toml", "--set", "data.train=hf://datasets/org/rows"];
    assert_counts(&project.grpo(&[&offline[..], &["--set", "data.config=large"]].concat()), 2, None);
}

#[test]
fn folders_and_patterns_work_on_the_hub() {
    let (project, hub) = (Project::new(&TinyModel::qwen2()), Hub::start());
    let files = ["README.md", "data/train-0.parquet", "data/train-1.parquet", "data/x/train-2.parquet", "z/a.parquet"];
    hub.commit(ROWS, "main", shards(&files));
    let check = |path: &str| check(&project, &hub, &[&format!("data.train=hf://datasets/org/rows/{path}")]);
    for (path, problems) in [("data/train-*.parquet", 4), ("data/", 4), ("**/*.parquet", 8), ("z", 2)] {
        assert_counts(&check(path), problems, None);
    }
    check("data/test-*").is_refused("matches no file. The data set's files are data/train-0.parquet, ");
    check("*").is_refused("README.md: name a folder, or a file that ends in");
    assert!(hub.take_requests().iter().all(|request| !request.path.contains("README")));
}

#[test]
fn each_entry_from_the_hub_keeps_to_its_commit() {
    let (project, hub) = (Project::new(&TinyModel::qwen2()), Hub::start());
    let list = "data.train=['hf://datasets/org/rows', 'train.jsonl', 'hf://datasets/org/rows/*.parquet']";
    let train = |steps| {
        let settings = [list, "data.eval_split=test", "rollout.max_tokens=2", steps];
        Outcome::of(hub.connect(&mut job(&project, "run", &settings)))
    };
    hub.commit(ROWS, "main", shards(&["a.parquet"]));
    hub.commit(ROWS, PARQUET_COPY, shards(&["default/train/0000.parquet", "default/test/0000.parquet"]));
    train("steps=1").succeeds();
    hub.commit(ROWS, "main", shards(&["a.parquet", "b.parquet"]));
    hub.commit(ROWS, PARQUET_COPY, shards(&["other/validation/0000.parquet"]));
    train("steps=2").succeeds();
    remove(&project, "hub");
    train("steps=3").succeeds().says("on 2 problems");
}

#[test]
fn a_run_that_began_without_its_tools_goes_on_without_them() {
    let template = "{% if tools %}dod {% endif %}{{ messages[0].content }} bab";
    let project = Project::new(&TinyModel { chat_template: Some(template.into()), ..TinyModel::qwen2() });
    let settings = |steps| ["rollout.max_tokens=2", steps];
    let prompts_with_tools =
        || String::from_utf8(project.read("run/samples.jsonl")).unwrap().matches("dod dad").count();
    // Version 1 saw no more of the second row than this.
    project.write("train.jsonl", r#"{"question": "dad"}"#);
    resume(&project, "run", &settings("steps=1")).succeeds();
    project.write("train.jsonl", r#"{"question": "dad", "tools": [{"name": "add"}]}"#);
    resume(&project, "run", &settings("steps=2")).is_refused("the data's hash was");
    mark_as_version_1(&project, "run");
    resume(&project, "run", &settings("steps=2")).succeeds().says("goes on without them");
    assert_eq!(prompts_with_tools(), 0);
    Outcome::of(job(&project, "run", &settings("steps=3")).arg("--allow-changes")).succeeds();
    assert_eq!(prompts_with_tools(), 16);
    resume(&project, "run", &settings("steps=4")).succeeds();
}
