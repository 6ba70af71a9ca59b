//! References that are more than one value.

use super::*;

fn rows(answers: &[serde_json::Value]) -> String {
    let row = |(index, answer)| format!("{}\n", json!({"question": format!("q{index}"), "answer": answer}));
    answers.iter().enumerate().map(row).collect()
}

#[test]
fn a_list_holds_accepted_answers_and_a_string_is_one() {
    let dataset = loaded("t.jsonl", rows(&[json!(["1/2", 0.4, null, ""]), json!(["7"]), json!("[1, 2]")]), "");
    let references: Vec<_> = dataset.problems.iter().map(Problem::references).collect();
    assert_eq!(references, [&["1/2", "0.4"][..], &["7"], &["[1, 2]"]]);
    assert_eq!(answers(&dataset), [r#"["1/2",0.4,null,""]"#, "7", "[1, 2]"]);

    assert_refused("t.jsonl", rows(&[json!(["1", "\\boxed{}"])]), "", "holds no value");
    assert_refused("t.jsonl", rows(&[json!([[1, 2], [3, 4]])]), "", "each member must be one string or number");
}

#[test]
fn a_record_is_refused_with_its_keys_and_no_advice_to_skip_it() {
    let record = json!({"value": "4", "aliases": ["four", "IV"]});
    let file = rows(&[record.clone(), record, json!("4")]);
    let message = load_with("t.jsonl", file.as_bytes(), "", &TOKENIZER, MATH).err().unwrap().to_string();
    let cause = r#"line 1 and 1 more: `answer` is a record with the keys "value", "aliases""#;
    assert!(message.contains(cause) && !message.contains("skip_bad_rows"), "{message}");

    let dataset = loaded("t.jsonl", &file, "answer_field = 'answer.aliases'\nskip_bad_rows = true");
    assert_eq!(dataset.problems[0].references(), ["four", "IV"]);
}

#[test]
fn a_table_holds_lists_as_pandas_writes_them() {
    let table = |cell: &str| format!("question,answer\na,\"{}\"\n", cell.replace('"', "\"\""));
    for (cell, references) in [
        ("['7']", &["7"][..]),
        (r"['\\frac{1}{2}', '50', 0.4, None]", &[r"\frac{1}{2}", "50", "0.4"]),
        ("['1, 2'\n '3']", &["1, 2", "3"]),
        (r#"["f'(x)", '\\tan x']"#, &["f'(x)", r"\tan x"]),
        ("[2, 3]", &["[2, 3]"]),
    ] {
        assert_eq!(loaded("t.csv", table(cell), "").problems[0].references(), references);
    }
    for cell in [r"['\frac{1}{2}']", "['7', ['8']]", "['7]"] {
        assert_refused("t.csv", table(cell), "", "looks like a list");
    }
    assert_refused("t.csv", table("[7 8]"), "", "may be a NumPy array");
}
