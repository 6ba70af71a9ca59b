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
