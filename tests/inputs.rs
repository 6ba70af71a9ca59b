//! `grpo score`.

pub mod common;

use common::{Project, TinyModel};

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
}
