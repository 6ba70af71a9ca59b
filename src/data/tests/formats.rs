//! Files as Python's libraries save them.

use super::*;

#[test]
fn what_python_writes_beyond_json_loads() {
    let clean = loaded("t.jsonl", CLEAN, "").hash;
    for extra in ["NaN", "[Infinity, -Infinity]", r#""cut \ud83d""#] {
        assert_eq!(
            loaded("t.jsonl", CLEAN.replace('}', &format!(", \"extra\": {extra}}}")), "").hash,
            clean,
            "{extra}"
        );
    }
    let in_text = r#"{"question": "Is \"NaN\" \\", "extra": NaN, "answer": "-Infinity"}"#;
    let problem = loaded("t.jsonl", in_text, "chat = false").problems.remove(0);
    assert_eq!((problem.prompt.as_str(), problem.answer.unwrap().as_str()), (r#"Is "NaN" \"#, "-Infinity"));
    assert_refused("t.jsonl", CLEAN.replace("\"2\"", "NaN"), "", "line 1: it has nothing in `answer`");
}

#[test]
fn parquet_in_lz4_loads() {
    let lz4 = include_bytes!("../../../tests/fixtures/lz4.parquet");
    assert_eq!(loaded("t.parquet", lz4, "").hash, loaded("t.jsonl", CLEAN, "").hash);
}

#[test]
fn a_format_that_is_not_read_says_how_to_convert_it() {
    assert_refused("t.parquet", include_bytes!("../../../tests/fixtures/brotli.parquet"), "", "to_parquet");
    assert_refused("data-00000-of-00001.arrow", "", "", "Dataset.from_file(FILE).to_parquet");
    assert_refused("t.jsonl.gz", "", "", "Unpack");

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("state.json"), "{}").unwrap();
    let refusal = load(folder.path().to_str().unwrap(), &DataSettings::default(), &TOKENIZER, MATH).err().unwrap();
    assert!(refusal.to_string().contains("load_from_disk"), "{refusal}");
}

#[test]
fn one_object_around_all_the_rows_loads() {
    let (first, second) = ("One, and one?", "Say \"7\".\nThen stop.");
    let rows = [json!({"question": first, "answer": "2"}), json!({"question": second, "answer": "007"})];
    for document in [
        json!({"question": {"10": first, "2": second}, "answer": {"2": "007", "10": "2"}}),
        json!({"note": "", "question": {"a": first, "b": second}, "answer": {"a": "2", "b": "007"}}),
        json!({"0": rows[0], "1": rows[1]}),
        json!({"one": rows[0], "two": rows[1]}),
        json!({"columns": ["question", "answer"], "index": [0, 1], "data": [[first, "2"], [second, "007"]]}),
        json!({"question": [first, second], "answer": ["2", "007"]}),
        json!({"version": 1, "data": rows}),
        json!({"authors": [{"name": "a"}], "examples": rows}),
    ] {
        assert_eq!(loaded("t.json", format!("{document:#}"), "").hash, loaded("t.jsonl", CLEAN, "").hash, "{document}");
    }
    let splits = json!({"train": rows, "test": rows}).to_string();
    assert_refused("t.json", splits, "", r#"several lists of rows, "train", "test""#);
    assert_refused("t.json", json!({"data": [{"q": 1}]}).to_string(), "", r#"The columns are "q"."#);

    let one_row = json!({"messages": [{"role": "user", "content": "a"}], "answer": ["1"]});
    assert_eq!(answers(&loaded("t.json", one_row.to_string(), "")), ["1"]);
}
