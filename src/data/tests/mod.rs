mod demonstrations;
mod formats;
mod mixtures;
mod prompts;
mod references;

use std::sync::LazyLock;

use serde_json::json;

use anyhow::Result;

use super::*;
use crate::error::BadInput;
use crate::model::Tokenizer;
use crate::reward::MathGrader;
use crate::tiny_model::{BOS, TinyModel};

const MATH: Needs = Needs { reference: Some(MathGrader::check), row: false, own_prompt: false, own_tools: false };
const CLEAN: &str = r#"{"question": "One, and one?", "answer": "2"}
{"question": "Say \"7\".\nThen stop.", "answer": "007"}
"#;
const MESSAGES: &[u8] = include_bytes!("../../../tests/fixtures/messages.parquet");
const TYPES: &[u8] = include_bytes!("../../../tests/fixtures/types.parquet");

fn tokenizer_of(model: TinyModel) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    model.write(folder.path());
    crate::model::Model::open(folder.path()).unwrap().tokenizer
}

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| tokenizer_of(TinyModel::qwen2().byte_level()));

fn load(source: &str, settings: &DataSettings, tokenizer: &Tokenizer, needs: Needs) -> Result<Dataset> {
    let settings = &DataSettings { train: OneOrMany::One(source.into()), ..settings.clone() };
    Loader { settings, tokenizer, needs, supervision: None, row_rules: RowRules::Current }.load_split(Split::Train)
}

/// `settings` is the text of a `[data]` table.
fn load_with(name: &str, contents: &[u8], settings: &str, tokenizer: &Tokenizer, needs: Needs) -> Result<Dataset> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, contents).unwrap();
    load(path.to_str().unwrap(), &toml::from_str(settings).unwrap(), tokenizer, needs)
}

#[track_caller]
fn loaded(name: &str, contents: impl AsRef<[u8]>, settings: &str) -> Dataset {
    load_with(name, contents.as_ref(), settings, &TOKENIZER, MATH).unwrap()
}

#[track_caller]
fn assert_refused(name: &str, contents: impl AsRef<[u8]>, settings: &str, cause: &str) {
    let error = load_with(name, contents.as_ref(), settings, &TOKENIZER, MATH).err().expect(cause);
    let message = error.to_string();
    assert!(error.is::<BadInput>() && message.contains(name) && message.contains(cause), "{message}\nlacks {cause}");
}

fn answers(dataset: &Dataset) -> Vec<&str> {
    dataset.problems.iter().map(|problem| problem.answer.as_deref().unwrap()).collect()
}

#[test]
fn the_built_in_sums_load() {
    let count = |source| load(source, &DataSettings::default(), &TOKENIZER, MATH).map(|data| data.problems.len());
    assert_eq!((count("builtin:sums/train").unwrap(), count("builtin:sums/test").unwrap()), (4000, 500));
    assert!(count("builtin:sums").unwrap_err().to_string().contains("builtin:sums/train"));
}

#[test]
fn the_same_rows_saved_another_way_are_the_same_data() {
    let csv = "question,answer\n\"One, and one?\",2\n\"Say \"\"7\"\".\nThen stop.\",007\n";
    let with =
        |separator: &str| csv.replace("n,a", &format!("n{separator}a")).replace("\",", &format!("\"{separator}"));
    let utf16 = format!("\u{feff}{}", with("\t")).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let texts = [
        ("windows.JSONL", format!("\u{feff}{}", CLEAN.replace('\n', "\r\n\r\n"))),
        ("array.json", format!("[\n{}]", CLEAN.replacen('\n', ",\n", 1))),
        ("lines.json", CLEAN.replace("question", "Problem").replace("answer", "Final Answer")),
        ("plain.csv", csv.to_owned()),
        ("windows.csv", format!("\u{feff}{}", csv.replace('\n', "\r\n"))),
        ("mac.csv", csv.replace('\n', "\r")),
        ("semicolons.csv", format!("sep=;\n{};\n\n", with(";"))),
        ("tabs.tsv", with("\t")),
        (
            "titled.csv",
            format!(
                "Question,\n\"Saved on Monday, by hand\"\n,\n{}",
                csv.replace("question,answer", " QUESTION , Answer,")
            ),
        ),
        ("pandas.csv", csv.replace("question", ",question").replace("\n\"", "\n0,\"")),
        ("joined.csv", csv.replace("2\n", "2\nquestion,answer\n")),
    ];
    let clean = loaded("clean.jsonl", CLEAN, "");
    assert_eq!(answers(&clean), ["2", "007"]);
    let files = texts.iter().map(|(name, text)| (*name, text.as_bytes()));
    for (name, contents) in files.chain([("unicode.txt", utf16.as_slice()), ("messages.parquet", MESSAGES)]) {
        assert_eq!(loaded(name, contents, "").hash, clean.hash, "{name}");
    }
    assert_ne!(loaded("other.jsonl", CLEAN.replace("007", "8"), "").hash, clean.hash);
}

#[test]
fn doubtful_tables_are_refused_by_line() {
    for (rows, cause) in [
        ("2,a\n3,\"b\n4,c\n", "line 3 has a stray or unclosed quote"),
        ("2,\"Hi\" said Bo\n", "line 2 has a stray"),
        ("2,a\n\n3,one, two\n", "line 4 has more cells than the header's 2"),
        ("2,a\n,Total\n", "line 3: it has nothing in `answer`"),
        ("\"2,5\",a\n", "decimal comma"),
        ("1.23457E+11,a\n", "lost digits"),
        ("2-Jan,a\n", "made a date"),
        ("#DIV/0!,a\n", "missing value"),
        ("2,\"[{'role': 'user', 'content': 'a'}]\"\n", "json.dumps"),
        ("", "no rows"),
    ] {
        assert_refused("t.csv", format!("answer,question\n{rows}"), "", cause);
    }
    assert_refused("t.csv", "question;answer\na;1.234\n", "", "line 2: the answer \"1.234\" is ambiguous");
    assert_refused("t.csv", "question,answer,answer\na,1,2\n", "", "two fields named `answer`");
    assert_refused("t.csv", b"question,answer\ncaf\xe9,1\n", "", "line 2 is not UTF-8");
}

#[test]
fn broken_files_are_refused_by_name() {
    assert_refused("t.jsonl", format!("{CLEAN}\n{{\"question\": \"a\n"), "", "not valid JSON from line 4 on");
    assert_refused("t.json", "[\n{\"answer\": None}]", "", r#"line 2 column 12, near "{\"answer\": None}]""#);
    assert_refused("t.json", "[1]", "", "row 1 is not a JSON object");
    assert_refused("t.xlsx", "", "", ".csv");
    assert_refused("t.parquet", &MESSAGES[..MESSAGES.len() / 2], "", "not a readable Parquet file");
}

#[test]
fn labels_never_pass_through_a_float() {
    let labels = ["9007199254740993", "123456789012345678901234567890", "0.10000000000000000001"];
    let lines = labels.map(|label| format!("{{\"question\": \"a\", \"answer\": {label}}}\n")).concat();
    assert_eq!(answers(&loaded("t.jsonl", lines, "")), labels);
    for (column, label) in [("long", "9007199254740993"), ("single", "0.1"), ("decimal", "12345678901234567890.5")] {
        assert_eq!(answers(&loaded("t.parquet", TYPES, &format!("answer_field = '{column}'"))), [label]);
    }
}

#[test]
fn an_empty_column_is_never_the_answer() {
    assert_eq!(answers(&loaded("t.parquet", TYPES, "")), ["So $\\boxed{3}$."]);
    assert_refused("t.parquet", TYPES, "answer_field = 'answer'", "no row has a value in `answer`");
}

#[test]
fn a_missing_field_lists_the_columns() {
    let row = r#"{"text": "a", "meta": {"gold": 1}}"#;
    assert_refused("t.jsonl", row, "", r#"The columns are "text", "meta.gold". Set data.prompt_field"#);
    assert_refused("t.csv", "Sums\nq;a\nb;1\n", "", r#"The columns are "q", "a"."#);
    assert_eq!(answers(&loaded("t.jsonl", row, "prompt_field = 'text'\nanswer_field = 'meta.gold'")), ["1"]);
}

#[test]
fn unreadable_references_are_reported_by_row() {
    let rows = format!("{CLEAN}{}\n{}\n", json!({"question": "a", "answer": "\\boxed{}"}), json!({"question": "b"}));
    assert_refused("t.jsonl", &rows, "", "2 of 4 rows cannot be used:\n  line 3: the answer");
    let kept = loaded("t.jsonl", &rows, "skip_bad_rows = true");
    assert_eq!(answers(&kept), ["2", "007"]);
    assert!(kept.warnings[0].contains("line 4: it has nothing in `answer`"));
}

#[test]
fn long_prompts_are_left_out_and_counted() {
    let long = [300, 1 << 20].map(|length| json!({"question": "a".repeat(length), "answer": 1}).to_string()).join("\n");
    let dataset = loaded("t.jsonl", format!("{CLEAN}{long}"), "max_prompt_tokens = 100");
    assert_eq!((dataset.problems.len(), dataset.too_long), (2, 2));
    assert_refused("t.jsonl", CLEAN, "max_prompt_tokens = 2", "every prompt is longer than data.max_prompt_tokens");
}

#[test]
fn rows_past_the_limits_are_refused() {
    let nested = format!("{{\"a\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    assert_refused("t.jsonl", nested, "", "line 1: it is nested more than 32 levels deep");
    loaded("t.jsonl", json!({"question": format!("\"{}", "[".repeat(40)), "answer": 1}).to_string(), "");
    assert_refused("t.csv", format!("question,answer\n{},1", "a".repeat(17 << 20)), "", "a row may have 16 MiB");
    assert_refused("t.csv", format!("question,answer\na,{}", "1".repeat(2 << 20)), "", "longer than 1 MiB");
}

#[test]
fn a_prompt_has_one_start_token_with_and_without_a_chat_template() {
    let chat = tokenizer_of(TinyModel::qwen2());
    let mut base = TinyModel::qwen2();
    base.chat_template = None;
    let row = br#"{"question": "dad", "answer": 1}"#;
    for (tokenizer, settings, prompt) in
        [(&chat, "", "<s> dad bab"), (&chat, "chat = false", "dad"), (&tokenizer_of(base), "", "dad")]
    {
        let problem = &load_with("t.jsonl", row, settings, tokenizer, MATH).unwrap().problems[0];
        assert_eq!(problem.prompt, prompt);
        assert_eq!(problem.prompt_ids.iter().rposition(|&id| id == BOS), Some(0));
    }
}

#[test]
fn message_lists_keep_their_own_system_message() {
    let row = |roles: &[&str]| {
        let messages: Vec<_> = roles.iter().map(|role| json!({"role": role, "content": [{"text": role}]})).collect();
        json!({"messages": messages, "answer": 1}).to_string()
    };
    let prompt = |roles| loaded("t.jsonl", row(roles), "system = 'ours'").problems.remove(0).prompt;
    assert_eq!(prompt(&["user"]), "<s> ours <s> user bab");
    assert_eq!(prompt(&["system", "user"]), "<s> system <s> user bab");
    assert_refused("t.jsonl", row(&["user", "assistant"]), "", "give the answer away");
    assert_refused("t.jsonl", row(&["system", "user"]), "chat = false", "needs a chat template");
}

#[test]
fn a_template_writes_the_prompt_from_several_fields() {
    let settings = r#"chat = false
        template = "Make {{ target }} from {{ nums | join(', ') }}{% if hint %} ({{ hint }}){% endif %}.\n""#;
    let rows = r#"{"Target": 123456789012345678901234567890123456789012, "nums": [1, 2.50, "<{{ x }}>"]}"#;
    let needs = Needs { row: true, ..Needs::default() };
    let problem = &load_with("t.jsonl", rows.as_bytes(), settings, &TOKENIZER, needs).unwrap().problems[0];
    assert_eq!(problem.prompt, "Make 123456789012345678901234567890123456789012 from 1, 2.50, <{{ x }}>.\n");
    assert_eq!(problem.row.as_ref().unwrap().get(), rows.replace(", ", ",").replace(": ", ":"));
    assert_refused("t.jsonl", CLEAN, "template = '{{ qestion }}'", "nothing in `qestion`");
}

#[test]
fn a_template_may_slice_a_field() {
    let row = r#"{"text": "abcdef", "meta": {"tags": ["x", "y"]}, "cut": 4, "answer": 1}"#;
    let settings = r#"chat = false
        template = "[note: 1] {{ text[1:cut] }} {{ meta.tags[:1] | join }}""#;
    assert_eq!(loaded("t.jsonl", row, settings).problems[0].prompt, "[note: 1] bcd x");
    assert_refused("t.jsonl", row, "template = '{{ txet[:3] }}'", "nothing in `txet`");
}

#[test]
fn only_the_math_reward_needs_an_answer_column() {
    let dataset = load_with("t.csv", b"Prompt\nSing.\n", "", &TOKENIZER, Needs::default()).unwrap();
    assert_eq!((dataset.problems.len(), &dataset.problems[0].answer), (1, &None));
    assert_refused("t.csv", "Prompt\nSing.\n", "", "data.answer_field");
}

#[test]
fn a_problem_knows_its_row_and_its_source() {
    let rows = "question,answer,data_source,level\na,1,sums,1\nb,,sums,2\nc,3,,3\n";
    let labels = |settings: &str| {
        let problems = loaded("t.csv", rows, &format!("skip_bad_rows = true\n{settings}")).problems;
        problems.into_iter().map(|problem| (problem.number, problem.source)).collect::<Vec<_>>()
    };
    assert_eq!(labels(""), [(1, Some("sums".into())), (3, None)]);
    assert_eq!(labels("source_field = 'level'"), [(1, Some("1".into())), (3, Some("3".into()))]);
    assert_refused("t.csv", rows, "source_field = 'topic'", "Set data.source_field");
}
