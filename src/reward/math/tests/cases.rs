use std::collections::HashMap;

use serde_json::value::RawValue;

use super::{boxed, right};
use crate::reward::math::{Reference, leaves_think_open};

/// The cases are model-written and model-labelled.
#[test]
fn every_labelled_case_gets_its_label() {
    for name in ["reward", "reward-symbolic", "reward-competition"] {
        let path = format!("{}/tests/fixtures/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
        let cases = std::fs::read_to_string(path).unwrap();
        assert!(cases.lines().count() > 90);
        assert_eq!(cases.lines().filter(|case| !gets_its_label(case)).collect::<Vec<_>>(), Vec::<&str>::new());
    }
}

fn gets_its_label(case: &str) -> bool {
    // A number stays as it is written, since a float would round it.
    let fields: HashMap<&str, &RawValue> = serde_json::from_str(case).unwrap();
    let text = |name: &str| serde_json::from_str(fields[name].get()).unwrap_or_else(|_| fields[name].get().to_owned());
    right(&text("completion"), &text("answer")) == (text("reward") == "1")
}

#[test]
fn a_prompt_can_open_the_think_block() {
    for prompt in ["<|im_start|>assistant\n<think>\n", "User: 2+2? Assistant: <think> Let me see."] {
        assert!(leaves_think_open(prompt), "{prompt}");
    }
    for prompt in ["assistant\n<think>\n\n</think>\n\n", "Reason in <think> tags.\nassistant\n", "2+2?"] {
        assert!(!leaves_think_open(prompt), "{prompt}");
    }
    let four = Reference::read("4").unwrap();
    assert!(!four.accepts("\\boxed{4}", true, false));
    assert!(four.accepts("Hm.</think>\\boxed{4}", true, false));
}

#[test]
fn a_truncated_answer_needs_a_finished_marker() {
    let twelve = Reference::read("12").unwrap();
    for unfinished in
        ["She has 12", "She has 12 left. Now", "The answer is 12", "The answer is 12.", "#### 12", "<answer>12"]
    {
        assert!(!twelve.accepts(unfinished, false, true), "{unfinished}");
    }
    for finished in ["\\boxed{12} and so", "#### 12\nNext", "The answer is 12. To check", "<answer>Answer: 12</answer>"]
    {
        assert!(twelve.accepts(finished, false, true), "{finished}");
    }
}

#[test]
fn references_without_a_value_are_refused() {
    let solution = "First we count the red ones, then we count the blue ones, and then we add them to get 12.";
    for reference in ["", " ", "\\boxed{}", "So \\boxed{1", "Add them.\n####", "$$", "NaN", "\\frac{1}{", "-", solution]
    {
        assert!(Reference::read(reference).is_err(), "{reference:?}");
    }
}

#[test]
fn integers_of_any_length_compare_exactly() {
    let digits = "123".repeat(30_000);
    assert!(right(&boxed(&format!("00{digits}.0")), &digits));
    assert!(right(&format!("It is {digits}."), &digits));
    assert!(!right(&boxed(&format!("{digits}4")), &format!("{digits}5")));
}
