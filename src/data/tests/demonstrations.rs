//! The tokens that `[sft]` learns.

use serde_json::Value;

use super::*;
use crate::model::Model;
use crate::sequence::Transcript;

const CHAT: &str = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}\
                    {% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>;{% endfor %}\
                    {% if add_generation_prompt %}<s>assistant:{% endif %}";

struct Reader {
    model: Model,
    folder: tempfile::TempDir,
    completion_field: Option<&'static str>,
    settings: DataSettings,
}

impl Reader {
    fn new(template: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        TinyModel { chat_template: Some(template.into()), ..TinyModel::qwen2().byte_level() }.write(folder.path());
        let model = Model::open(folder.path()).unwrap();
        Self { model, folder, completion_field: None, settings: DataSettings::default() }
    }

    fn load_file(&self, path: &str, split: Split) -> Result<Dataset> {
        let supervision = Supervision::new(&self.model, self.completion_field, 200)?;
        let train = OneOrMany::One(path.to_owned());
        let settings = &DataSettings { eval: Some(train.clone()), train, ..self.settings.clone() };
        let tokenizer = &self.model.tokenizer;
        Loader { settings, tokenizer, needs: MATH, supervision: Some(&supervision), row_rules: RowRules::Current }
            .load_split(split)
    }

    fn load(&self, rows: &[Value], split: Split) -> Result<Dataset> {
        let path = self.folder.path().join("rows.json");
        std::fs::write(&path, json!(rows).to_string()).unwrap();
        self.load_file(path.to_str().unwrap(), split)
    }

    /// Each transcript's text, with what is learned between « and ».
    fn marked(&self, problem: &Problem) -> Vec<String> {
        let text = |ids: &[u32]| self.model.tokenizer.decode_with_special_tokens(ids).unwrap();
        let mark = |Transcript { prompt, sequence }: &Transcript| {
            let (mut marked, mut end) = (text(prompt), 0);
            for span in &sequence.sampled {
                marked += &text(&sequence.tokens[end..span.start]);
                marked += &format!("«{}»", text(&sequence.tokens[span.clone()]));
                end = span.end;
            }
            marked + &text(&sequence.tokens[end..])
        };
        problem.demonstration.iter().map(mark).collect()
    }

    fn learned(&self, row: Value) -> Vec<String> {
        self.marked(&self.load(&[row], Split::Train).unwrap().problems[0])
    }

    #[track_caller]
    fn refuses(&self, row: Value, cause: &str) {
        let error = self.load(&[row], Split::Train).err().expect(cause);
        assert!(error.is::<BadInput>() && error.to_string().contains(cause), "{error}");
    }
}

/// The user and the assistant, in turn.
fn chat(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].iter().cycle();
    texts.iter().zip(roles).map(|(text, role)| json!({"role": role, "content": text})).collect()
}

#[test]
fn each_reply_is_learned_with_its_stop_token() {
    let reader = Reader::new(CHAT);
    assert_eq!(
        reader.learned(json!({"prompt": "Q", "messages": chat(&["Q", " é ", "R", "B", "Thanks"])})),
        ["<s>user:Q</s>;<s>assistant:« é </s>»;<s>user:R</s>;<s>assistant:«B</s>»"]
    );
    let with_a_call = json!([
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "A"},
    ]);
    let wanted =
        r#"<s>user:Q</s>;<s>assistant:«{"name": "f", "arguments": {"x": 1}}</s>»;<s>tool:2</s>;<s>assistant:«A</s>»"#;
    assert_eq!(reader.learned(json!({"messages": with_a_call})), [wanted]);
    Reader::new(&CHAT.replace("m.tool_calls", "[]")).refuses(json!({"messages": with_a_call}), "`tool_calls` out");
}

#[test]
fn beside_a_completion_the_prompt_is_not_learned() {
    let mut reader = Reader::new(CHAT);
    let wanted = ["<s>user:Q</s>;<s>assistant:A</s>;<s>user:R</s>;<s>assistant:«B</s>»"];
    for completion in [json!("B"), json!("B</s>"), json!([{"role": "assistant", "content": "B"}])] {
        assert_eq!(reader.learned(json!({"prompt": chat(&["Q", "A", "R"]), "completion": completion})), wanted);
    }
    reader.completion_field = Some("solution");
    reader.settings.chat = false;
    // The space and the digit are one token.
    assert_eq!(reader.learned(json!({"question": "Q: ", "completion": "B", "solution": 1})), ["<s>Q:« 1</s>»"]);
}

#[test]
fn turns_that_the_template_rewrites_are_learned_as_they_would_be_sampled() {
    let row = json!({"messages": chat(&["Q", "hm|A", "R", "so|B"])});
    let forgets_thoughts = CHAT.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]");
    assert_eq!(
        Reader::new(&forgets_thoughts).learned(row.clone()),
        [
            "<s>user:Q</s>;<s>assistant:«hm|A</s>»",
            "<s>user:Q</s>;<s>assistant:A</s>;<s>user:R</s>;<s>assistant:«so|B</s>»"
        ]
    );
    let marks_the_last_question =
        CHAT.replace("{{ m.content", "{{ '!' if loop.last and m.role == 'user' }}{{ m.content");
    assert_eq!(Reader::new(&marks_the_last_question).learned(row.clone())[0], "<s>user:!Q</s>;<s>assistant:«hm|A</s>»");
    let ends_no_turn = CHAT.replace("</s>;", " ");
    assert_eq!(
        Reader::new(&ends_no_turn).learned(row)[1],
        "<s>user:Q <s>assistant:hm|A <s>user:R <s>assistant:«so|B</s>»"
    );
}

#[test]
fn rows_with_nothing_to_learn_are_refused() {
    let reader = Reader::new(CHAT);
    reader
        .refuses(json!({"question": "Q", "answer": 1}), r#"The columns are "question", "answer". Set sft.completion"#);
    reader.refuses(json!({"messages": chat(&["Q"])}), "row 1: it has no reply of the assistant's");
    reader.refuses(json!({"messages": chat(&["Q", " "])}), "a reply of the assistant's is empty");
    reader.refuses(json!({"messages": chat(&["Q", "A</s>B"])}), "goes on after \"</s>\"");
    Reader::new("{{ messages[0].content }}").refuses(json!({"messages": chat(&["Q", "A"])}), "assistant's reply out");
}

#[test]
fn long_rows_are_left_out_and_counted() {
    let rows = [3, 300].map(|length| json!({"prompt": "Q", "completion": "a".repeat(length)}));
    let dataset = Reader::new(CHAT).load(&rows, Split::Train).unwrap();
    assert_eq!((dataset.problems.len(), dataset.too_long), (1, 1));
    assert!(dataset.warnings[0].contains("rollout.max_tokens together, 200"), "{:?}", dataset.warnings);
}

#[test]
fn the_hash_covers_the_replies() {
    let reader = Reader::new(CHAT);
    let hash = |reply| reader.load(&[json!({"prompt": "Q", "completion": reply})], Split::Train).unwrap().hash;
    assert_ne!(hash("A"), hash("B"));
}

#[test]
fn an_evaluation_row_is_asked_without_its_reply_and_needs_an_answer() {
    let (reader, messages) = (Reader::new(CHAT), chat(&["Q", "A"]));
    let dataset = reader.load(&[json!({"messages": messages, "answer": 1})], Split::Eval).unwrap();
    assert_eq!(dataset.problems[0].prompt, "<s>user:Q</s>;<s>assistant:");
    let error = reader.load(&[json!({"messages": messages})], Split::Eval).err().unwrap();
    assert!(error.to_string().contains("data.answer_field"), "{error}");
}

#[test]
fn calls_in_parquet_keep_only_their_own_arguments() {
    let reader = Reader::new(&format!("{{{{ tools | tojson }}}}{CHAT}"));
    let dataset = reader.load_file("tests/fixtures/tools.parquet", Split::Train).unwrap();
    let wanted = r#"[{"name": "g", "parameters": {"y": "text"}}]<s>user:Q</s>;<s>assistant:«{"name": "g", "arguments": {"y": "b"}}</s>»"#;
    assert_eq!(reader.marked(&dataset.problems[1]), [wanted]);
}

#[test]
fn reasoning_that_the_template_drops_earns_a_warning() {
    let warnings = |template: &str, reply: Value| {
        let row = json!({"prompt": "Q", "completion": [reply]});
        Reader::new(template).load(&[row], Split::Train).unwrap().warnings.concat()
    };
    let in_content = json!({"role": "assistant", "content": "<think>Hm</think>A"});
    assert_eq!(warnings(CHAT, in_content.clone()), "");
    assert!(warnings(&CHAT.replace("m.content", "m.content.split('</think>')[-1]"), in_content).contains("reasoning"));
    for key in ["reasoning_content", "reasoning", "thinking"] {
        assert!(warnings(CHAT, json!({"role": "assistant", "content": "A", key: "Hm"})).contains("reasoning"), "{key}");
    }
}

#[test]
fn a_reply_of_weight_zero_is_read_but_not_learned() {
    let mut messages = chat(&["A", "B", "C", "D"]);
    messages[1]["weight"] = 0.into();
    messages[3]["weight"] = 1.into();
    assert_eq!(
        Reader::new(CHAT).learned(json!({"messages": messages})),
        ["<s>user:A</s>;<s>assistant:B</s>;<s>user:C</s>;<s>assistant:«D</s>»"]
    );
}

#[test]
fn one_sharegpt_row_is_not_read_as_a_column() {
    let reader = Reader::new(CHAT);
    let path = reader.folder.path().join("one.jsonl");
    let row = json!({"conversations": [{"from": "human", "value": "A"}, {"from": "gpt", "value": "B"}]});
    std::fs::write(&path, row.to_string()).unwrap();
    let dataset = reader.load_file(path.to_str().unwrap(), Split::Train).unwrap();
    assert_eq!(reader.marked(&dataset.problems[0]), ["<s>user:A</s>;<s>assistant:«B</s>»"]);
}

#[test]
fn a_reply_under_another_role_earns_a_warning() {
    let mut misnamed = chat(&["A", "B", "C", "D"]);
    misnamed[1]["role"] = "model".into();
    let rows = [json!({"messages": chat(&["A", "B"])}), json!({"messages": misnamed})];
    let warnings = Reader::new(CHAT).load(&rows, Split::Train).unwrap().warnings;
    assert!(matches!(&*warnings, [only] if only.contains("has the role \"model\"")), "{warnings:?}");
}
