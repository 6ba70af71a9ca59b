//! What the commands make of models and data, and `grpo score`.

pub mod common;

use common::jobs::{job, mark_as_version_1, resume};
use common::{Outcome, Project, TinyModel};

fn with_math_reward() -> Project {
    let project = Project::new(&TinyModel::qwen2());
    let recipe = String::from_utf8(project.read("recipe.toml")).unwrap();
    project.write("recipe.toml", recipe.split_once("[[reward]]").unwrap().0);
    project
}

#[test]
fn score_prints_one_reward_a_line() {
    let project = Project::new(&TinyModel::qwen2());
    let lines = r#"{"completion": "\\boxed{123456789012345678901}", "answer": 123456789012345678901}
{"completion": "", "answer": 0}
{"completion": "So 3/4", "answer": 0.75}
{"completion": "So 3/4", "answer": 0.75, "truncated": true}
"#;
    project.write("answers.jsonl", lines);
    assert_eq!(project.grpo(&["score", "answers.jsonl"]).succeeds().stdout, "1\n0\n1\n0\n");
    project.write("answers.jsonl", format!("{lines}{{\"completion\": \"1\"}}"));
    project.grpo(&["score", "answers.jsonl"]).is_refused("answers.jsonl: line 5: it has no `answer`");
    for nothing in ["", "\u{feff}\r\n"] {
        project.write("answers.jsonl", nothing);
        project.grpo(&["score", "answers.jsonl"]).is_refused("answers.jsonl has no answers");
    }
}

#[test]
fn score_pays_for_any_accepted_answer_as_training_did() {
    let project = with_math_reward();
    project.write("train.jsonl", r#"{"question": "dad", "answer": ["3", "2", "1"]}"#);
    project.train("run", &["steps=1", "rollout.max_tokens=300"]).succeeds();
    let rewards = project.json_lines("run/samples.jsonl").into_iter().map(|line| line["reward"].as_f64().unwrap());
    let rewards: String = rewards.map(|reward| format!("{reward}\n")).collect();
    assert!(rewards.contains('1'), "{rewards}");
    assert_eq!(project.grpo(&["score", "run/samples.jsonl"]).succeeds().stdout, rewards);

    project.write("answers.jsonl", r#"{"completion": "7", "answer": [5, 7]} {"completion": "7", "answer": "[5, 7]"}"#);
    assert_eq!(project.grpo(&["score", "answers.jsonl"]).succeeds().stdout, "1\n0\n");
}

#[test]
fn an_unused_adapter_and_evaluation_rows_in_training_earn_warnings() {
    let project = Project::new(&TinyModel::qwen2());
    let check = || project.grpo(&["check", "--recipe", "recipe.toml", "--set", "data.eval=test.jsonl"]);
    assert!(!check().succeeds().stderr.contains("warning"));

    project.write("model/adapter_config.json", "{}");
    project.write("test.jsonl", [project.read("test.jsonl"), project.read("train.jsonl")].concat());
    check().succeeds().says("also holds an adapter").says("20 of the 26 evaluated prompts are also in data.train");
}

#[test]
fn a_run_that_skipped_lists_of_answers_resumes_without_them() {
    let project = with_math_reward();
    let write_rows = |answer: &str| {
        let rows = format!(r#"{{"question": "dad", "answer": 1}} {{"question": "fog", "answer": {answer}}}"#);
        project.write("train.jsonl", rows);
    };
    let settings = |steps| ["data.skip_bad_rows=true", "rollout.max_tokens=2", steps];
    let prompts = || String::from_utf8(project.read("run/samples.jsonl")).unwrap().matches("<s> fog").count();
    // To version 1 a list was as bad as this.
    write_rows("null");
    project.train("run", &settings("steps=1")).succeeds();
    mark_as_version_1(&project, "run");
    write_rows("[1, 2]");
    for steps in ["steps=2", "steps=3"] {
        resume(&project, "run", &settings(steps)).succeeds().says("goes on without them");
    }
    assert_eq!(prompts(), 0);
    Outcome::of(job(&project, "run", &settings("steps=4")).arg("--allow-changes")).succeeds();
    assert_eq!(prompts(), 8);
}

#[test]
fn check_plans_for_an_absent_card_without_weights_and_its_advice_fits() {
    let project = Project::new(&TinyModel::qwen3());
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    project.write("model/config.json", std::fs::read("bench/qwen3-1.7b.json").unwrap());
    let check =
        |gib, more: &[&str]| project.grpo(&[&["check", "--recipe", "recipe.toml", "--gpu", gib], more].concat());
    assert!(!check("80", &[]).succeeds().stdout.contains("on the host"));
    assert!(check("16", &[]).succeeds().stdout.contains("the optimizer's state is on the host"));

    let refusal = check("8", &[]);
    let advice = refusal.is_refused("the card has free only 8.0 GiB").stderr.split_once("It fits with `").unwrap().1;
    check("8", &advice.split_once('`').unwrap().0.split(' ').collect::<Vec<_>>()).succeeds();
    check("0", &[]).is_refused("a number of GiB above 0");
    project.grpo(&["check", "--self-test", "--set", "device=cpu"]).is_refused("no NVIDIA card");
}

#[test]
fn rewards_see_the_prefill_in_front_of_each_completion() {
    let project = with_math_reward();
    let rewards = |run: &str, prefill: &str| {
        project.write("train.jsonl", r#"{"question": "dad", "answer": 7}"#);
        project.train(run, &["steps=1", "rollout.max_tokens=3", &format!("data.prefill='{prefill}'")]).succeeds();
        let samples = project.json_lines(&format!("{run}/samples.jsonl"));
        assert!(
            samples.iter().all(|line| line["prompt"] == format!("<s> dad bab{prefill}") && line["prefill"] == prefill)
        );
        let rewards: String = samples.iter().map(|line| format!("{}\n", line["reward"].as_f64().unwrap())).collect();
        assert_eq!(project.grpo(&["score", &format!("{run}/samples.jsonl")]).succeeds().stdout, rewards);
        rewards
    };
    // The model has no 7 of its own.
    assert!(rewards("answered", r" \boxed{7} ").contains('1'));
    assert!(!rewards("thinking", r" <think> \boxed{7} ").contains('1'));
}

#[test]
fn check_shows_each_source_and_what_a_row_teaches() {
    let project = with_math_reward();
    project.write("a.csv", "prompt,completion\ndad,fog 1\n");
    project.write("b.jsonl", r#"{"question": "bob", "completion": "2"} {"question": "bud", "completion": "1"}"#);
    let check =
        ["check", "--recipe", "recipe.toml", "--set", "data.train=['a.csv', 'b.jsonl']", "--set", "sft.batch=2"];
    let shown = project.grpo(&check).succeeds().stdout.clone();
    assert!(
        shown.contains("\n  a: 1\n  b: 2\n") && shown.contains("It learns the reply:\n<s> fog 1 </s>\n"),
        "{shown}"
    );
}

#[test]
fn large_key_biases_earn_a_warning_with_an_int8_cache() {
    let project = Project::new(&TinyModel::qwen2());
    let warns = |kv: &str| {
        let outcome = project.grpo(&["check", "--recipe", "recipe.toml", "--set", &format!("rollout.kv={kv}")]);
        outcome.succeeds().stderr.contains("key biases reach")
    };
    assert!(!warns("int8"));
    let mut file = project.read("model/model.safetensors");
    let (header_bytes, tensors) = safetensors::SafeTensors::read_metadata(&file).unwrap();
    let at = 8 + header_bytes + tensors.info("model.layers.1.self_attn.k_proj.bias").unwrap().data_offsets.0;
    file[at..at + 2].copy_from_slice(&half::bf16::from_f32(-300.0).to_le_bytes());
    project.write("model/model.safetensors", file);
    assert!(warns("int8") && !warns("native"));
}

/// Version 1 ignored the column, so its runs have the hash of the rows without it.
#[test]
fn a_tools_column_that_is_refused_does_not_stop_a_run_that_began_without_reading_it() {
    let project = Project::new(&TinyModel::qwen2());
    project.train("run", &["steps=1"]).succeeds();
    mark_as_version_1(&project, "run");
    let rows = String::from_utf8(project.read("train.jsonl")).unwrap();
    project.write("train.jsonl", rows.replace('}', r#", "tools": "[{"}"#));
    project.train("other", &[]).is_refused("tools");
    resume(&project, "run", &["steps=2"]).succeeds();
}
