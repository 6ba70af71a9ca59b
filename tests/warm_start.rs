//! `[sft]`.

pub mod common;

use common::{Project, TinyModel};

const TEMPLATE: &str = "{% for m in messages %}\
    {% if m.role == 'assistant' %}bab {{ m.content }} </s> {% else %}<s> {{ m.content }} {% endif %}\
    {% endfor %}{% if add_generation_prompt %}bab{% endif %}";

#[test]
fn a_warm_start_teaches_the_datas_replies_and_logs_no_rollout() {
    let project = Project::new(&TinyModel { chat_template: Some(TEMPLATE.into()), ..TinyModel::qwen2() });
    let row = |question| format!("{{\"question\": \"{question}\", \"completion\": \"dod fuf\"}}\n");
    project.write("replies.jsonl", ["kak", "zoz gug", "fuf kak kak"].map(row).concat());
    let settings =
        ["data.train=replies.jsonl", "data.eval=test.jsonl", "sft.batch=3", "steps=8", "rollout.max_tokens=4"];
    project.train("run", &settings).succeeds().says("  loss ");

    let metrics = project.json_lines("run/metrics.jsonl");
    let loss = |step: usize| metrics[step]["loss"].as_f64().unwrap();
    assert!(loss(7) < 0.2 * loss(0), "{} to {}", loss(0), loss(7));
    // Two words and the stop token.
    assert_eq!(metrics[0]["tokens_trained"], 3 * 3);
    assert!(["reward", "response_tokens", "tokens_generated"].iter().all(|key| metrics[0].get(key).is_none()));
    assert_eq!(project.json_lines("run/eval.jsonl")[1]["accuracy"], 1.0);
    project.grpo(&["report", "run"]).succeeds();
}
