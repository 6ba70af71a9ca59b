//! What does not reach the model, and what reaches it too often.

use super::*;

fn with_template(template: &str, rows: &str, settings: &str) -> Result<Dataset> {
    let tokenizer = tokenizer_of(TinyModel { chat_template: Some(template.into()), ..TinyModel::qwen2() });
    load_with("t.jsonl", rows.as_bytes(), settings, &tokenizer, MATH)
}

const USER_ONLY: &str = "{% for m in messages if m.role == 'user' %}{{ m.content | upper }}{% endfor %} bab";

#[test]
fn a_template_that_drops_the_question_is_refused() {
    let from_human = json!({"messages": [{"role": "human", "content": "dad"}], "answer": 1}).to_string();
    let wants_parts = "{% for part in messages[0].content %}{{ part.text }}{% endfor %} bab";
    for (template, rows) in [("bab", CLEAN), ("", CLEAN), (wants_parts, CLEAN), (USER_ONLY, &from_human)] {
        let error = with_template(template, rows, "").err().unwrap();
        assert!(error.is::<BadInput>() && error.to_string().contains("leaves the question"), "{template}: {error}");
    }
    assert_eq!(with_template(USER_ONLY, CLEAN, "").unwrap().warnings, [""; 0]);
}

#[test]
fn a_setting_that_the_template_ignores_earns_a_warning() {
    let warnings = |template: &str, settings| with_template(template, CLEAN, settings).unwrap().warnings.concat();
    assert!(warnings(USER_ONLY, "system = 'dad'").contains("the role \"system\" out of the prompt"));
    assert!(warnings(USER_ONLY, "thinking = true").contains("data.thinking has no effect"));
    for switch in ["enable_thinking", "thinking"] {
        let template = format!("{USER_ONLY}{{% if {switch} %}} dad{{% endif %}}");
        assert_eq!(warnings(&template, "thinking = false"), "", "{switch}");
    }
}

#[test]
fn repeated_prompts_are_counted_and_kept() {
    let (once, often) = (loaded("t.jsonl", CLEAN, ""), loaded("t.jsonl", CLEAN.repeat(100), ""));
    assert_eq!((once.warnings.len(), often.problems.len()), (0, 200));
    assert!(often.warnings[0].contains("198 of 200 rows repeat an earlier prompt, so there are only 2"));
}

fn first_problem(template: &str, row: &serde_json::Value, settings: &str) -> Problem {
    with_template(template, &row.to_string(), settings).unwrap().problems.remove(0)
}

#[test]
fn tools_and_their_calls_reach_the_template() {
    let template = "{{ tools | tojson }}{% for m in messages %} {{ m.content }}{% for call in m.tool_calls %}\
                    {{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}";
    let tools = json!([{"name": "add", "default": null}]);
    let messages = json!([
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"b": 1, "a": 2.5}}}]},
        {"role": "tool", "content": "3.5"},
    ]);
    let prompt = |tools| first_problem(template, &json!({"prompt": messages, "tools": tools, "answer": 1}), "").prompt;
    let wanted = r#"[{"name": "add", "default": null}] Go add{"b": 1, "a": 2.5} 3.5"#;
    let (schema, text) = (tools[0].clone(), tools[0].to_string());
    for written in [tools.clone(), json!(tools.to_string()), json!([text]), json!(text), schema] {
        assert_eq!(prompt(written.clone()), wanted, "{written}");
    }
    assert!(prompt(json!(["hammer"])).starts_with("null Go") && prompt(json!("saw")).starts_with("null Go"));

    let row = json!({"question": "dad", "tools": tools, "answer": 1}).to_string();
    assert!(with_template(USER_ONLY, &row, "").unwrap().warnings[0].contains("leaves the `tools` column out"));
}

#[test]
fn tools_that_are_not_read_earn_a_warning() {
    let warnings = |tools, needs| {
        let rows = format!("{CLEAN}\n{}", json!({"question": "bud", "tools": tools, "answer": 1}));
        load_with("t.jsonl", rows.as_bytes(), "", &TOKENIZER, needs).unwrap().warnings.concat()
    };
    assert!(warnings(json!(["hammer"]), MATH).contains("holds no JSON schemas"));
    assert_eq!([warnings(json!([]), MATH), warnings(json!("[]"), MATH)], [""; 2]);
    assert!(warnings(json!([{"name": "add"}]), Needs { own_tools: true, ..MATH }).contains("`agent.tools`"));
}

#[test]
fn messages_may_be_indented_json_or_in_sharegpts_form() {
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";
    let turns =
        |role: &str, content: &str, roles: [&str; 3]| json!(roles.map(|name| json!({role: name, content: "Q"})));
    for messages in
        [turns("role", "content", ["user", "assistant", "user"]), turns("from", "value", ["human", "gpt", "human"])]
    {
        for written in [json!(format!("{messages:#}")), messages] {
            let problem = first_problem(template, &json!({"prompt": written, "answer": 1}), "");
            assert_eq!(problem.prompt, "user:Q;assistant:Q;user:Q;", "{written}");
        }
    }
}

#[test]
fn a_role_that_the_template_drops_is_found_in_any_row() {
    let messages = json!([{"role": "user ", "content": "dad"}, {"role": "user", "content": "bud"}]);
    let rows = format!("{CLEAN}\n{}", json!({"question": messages, "answer": 1}));
    assert!(with_template(USER_ONLY, &rows, "").unwrap().warnings.concat().contains("the role \"user \" out"));
}

#[test]
fn a_rows_own_template_options_earn_a_warning() {
    let row = json!({"question": "dad", "answer": 1, "chat_template_kwargs": {"enable_thinking": false}});
    assert!(with_template(USER_ONLY, &row.to_string(), "").unwrap().warnings.concat().contains("`data.thinking`"));
}

#[test]
fn a_prefill_starts_the_reply() {
    let turns = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}";
    let plain = format!("{turns}{{% if add_generation_prompt %}}<s>assistant:{{% endif %}}");
    let thinking = plain.replace("assistant:", "assistant:<think> ");
    let asked = json!({"question": "Q", "answer": 1});
    let begun = |reply| json!({"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": reply}], "answer": 1});
    for (template, row, settings, prefill) in [
        (&plain, &asked, "prefill = 'So '", "So "),
        (&thinking, &asked, "prefill = '<think>Hm'", "<think>Hm"),
        (&plain, &asked, "prefill = true", ""),
        (&thinking, &begun("It is "), "prefill = true", "It is "),
        (&thinking, &begun("<think>Hm"), "prefill = true", "<think>Hm"),
    ] {
        let problem = first_problem(template, row, settings);
        assert_eq!((problem.prompt, &*problem.prefill), (format!("<s>user:Q</s><s>assistant:{prefill}"), prefill));
    }
    assert_eq!(first_problem(&plain, &begun(" It is"), "prefill = true\nchat = false").prompt, "Q It is");
    assert_refused("t.jsonl", begun("It is").to_string(), "prefill = 'So'", "data.prefill = true continues");
}

#[test]
fn an_image_is_refused_by_name() {
    let content = json!([{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "x"}}]);
    let row = json!({"prompt": [{"role": "user", "content": content}], "answer": 1});
    assert_refused("t.jsonl", row.to_string(), "", "\"image_url\": images, video and audio are not supported");
}
