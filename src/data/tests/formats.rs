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
