use super::*;
use crate::data::read_json;
use crate::random::draw;

fn right(completion: &str, reference: &str) -> bool {
    Reference::read(reference).unwrap_or_else(|fault| panic!("{reference:?} {fault}")).accepts(completion, false, false)
}

fn boxed(answer: &str) -> String {
    format!("So it is $\\boxed{{{answer}}}$.")
}

/// The cases are model-written and model-labelled.
#[test]
fn every_labelled_case_gets_its_label() {
    let rows = read_json(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/reward.jsonl").as_ref()).unwrap();
    assert!(rows.len() > 100);
    let wrong = rows.iter().filter_map(|row| {
        let text = |name| row.cells.field(name).unwrap().unwrap().as_text().unwrap();
        (right(text("completion"), text("answer")) != (text("reward") == "1")).then(|| row.cells.to_json().to_string())
    });
    assert_eq!(wrong.collect::<Vec<_>>(), Vec::<String>::new());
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

struct Dice(u64, u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.1 += 1;
        draw(self.0, self.1) as usize % limit
    }

    fn pick<'items, T>(&mut self, items: &'items [T]) -> &'items T {
        &items[self.below(items.len())]
    }
}

/// Spellings of one random value, and a value close to it.
fn spellings(dice: &mut Dice) -> (Vec<String>, String) {
    let [a, b, k] = [990, 990, 20].map(|limit| dice.below(limit) + 2);
    match dice.below(5) {
        0 => {
            let n = a * 1000 + b % 1000;
            let grouped = |separator| format!("{a}{separator}{:03}", b % 1000);
            let mut forms = [",", "{,}", "\\,", ",\\!", " "].map(grouped).to_vec();
            forms.extend([format!("0{n}"), format!("\\${n}.00"), format!("x = {n}"), format!("{n} \\text{{ cm}}^2")]);
            forms.extend([format!("{}/{k}", n * k), format!("{}e3", grouped(".")), format!("\\sqrt{{{}}}", n * n)]);
            (forms, format!("{n}.0000000000000000000001"))
        }
        1 => {
            let mixed = format!("-{}\\frac{{{}}}{{{b}}}", a / b, a % b);
            let scaled = format!("\\dfrac{{{}}}{{-{}}}", a * k, b * k);
            (vec![format!("-{a}/{b}"), format!("−{a} \\cdot {b}^{{-1}}"), mixed, scaled], format!("{a}/{b}"))
        }
        2 => {
            let forms = [format!("{k}\\sqrt{{{a}}}"), format!("\\sqrt{{{}}}", k * k * a), format!("{k}*{a}^(1/2)")];
            let others =
                [format!("\\frac{{{}}}{{\\sqrt{{{a}}}}}", k * a), format!("\\sqrt[4]{{{}}}", (k * k * a).pow(2))];
            ([forms.as_slice(), &others].concat(), format!("\\sqrt{{{}}}", k * k * a + 1))
        }
        3 => {
            let conjugate = format!("\\frac{{{}}}{{\\sqrt{{{}}} - {k}}} + \\pi", a, k * k + a);
            (vec![format!("π + {k} + √{}", k * k + a), conjugate], format!("3.14159265358979 + {k} + √{}", k * k + a))
        }
        _ => {
            let forms = [
                format!("\\{{{a}, -{b}, {k}.5\\}}"),
                format!("-{b}, \\frac{{{}}}{{2}} \\text{{ and }} {a}", 2 * k + 1),
            ];
            (forms.to_vec(), format!("({a}, -{b}, {k}.5)"))
        }
    }
}

#[test]
fn equal_values_agree_however_they_are_written() {
    let mut dice = Dice(1, 0);
    let frames =
        ["\\boxed{@}", "<answer> $@$ </answer>", "2 + 2 = 4\n#### @\n", "The answer is \\(@\\).", "**Answer:**\n@"];
    for _ in 0..3000 {
        let (forms, near) = spellings(&mut dice);
        let (completion, reference) = (dice.pick(&frames).replace('@', dice.pick(&forms).as_str()), dice.pick(&forms));
        assert!(right(&completion, reference), "{completion} is {reference}");
        assert!(!right(&completion, &near), "{completion} is not {near}");
        assert!(!right(&boxed(&format!("{reference} or {near}")), reference), "a hedge on {reference}");
    }
}

const PIECES: &str = "\\boxed{ \\fbox <answer> </answer> #### the·answer·is Answer: <think> </think> { { } } ( ( ) ) [ ] \\{ \\} \\ \
                      \\frac \\sqrt \\text{ \\pi \\pm \\cup \\infty \\in ^ ^ _ * ** / - - + = , , . · · \n $ % e x or and for \
                      million cm 0 1 2 3 7 64 1000 ,000 0.5 99999999999 ½ ² √ − é 个 ３ \u{0} \u{a0} 🙂";

fn noise(dice: &mut Dice, pieces: usize) -> String {
    let choices: Vec<&str> = PIECES.split(' ').collect();
    (0..pieces).map(|_| dice.pick(&choices).replace('·', " ")).collect()
}

/// `GRPO_FUZZ_ROUNDS` makes it a longer search.
#[test]
fn no_text_makes_it_panic() {
    let rounds = std::env::var("GRPO_FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap());
    let (mut dice, odd) = (Dice(2, 0), Reference::read("31337").unwrap());
    for round in 0..rounds {
        let text = noise(&mut dice, 1 + round % 24);
        assert!(!odd.accepts(&text, false, round % 5 == 0) && !odd.accepts(&boxed(&text), false, false), "{text:?}");
        let unmarked = find::marked(&text, false).is_none() && !text.contains("think>") && !text.contains("</answer>");
        if let (Ok(itself), true) = (Reference::read(&text), unmarked) {
            assert!(itself.accepts(&format!("<answer>{text}</answer>"), false, false), "{text:?} differs from itself");
        }
    }
}

/// Quadratic work on any of these would take hours, so the test needs no clock.
#[test]
fn work_is_bounded_by_size() {
    let odd = Reference::read("31337").unwrap();
    let units = [
        "\\boxed{",
        "<answer>",
        "#### step 1",
        "answer:\n",
        "(",
        "-",
        "9",
        "9^",
        "1,000",
        "1, ",
        "\\frac",
        "\\sqrt",
        "x=",
        "a ",
        "\\frac{1",
        "1 for ",
        "\\pm 1,",
        "3^{4000}/7^{2000}+",
        "(1+\\sqrt2+\\sqrt3+\\pi)",
        "\\sqrt[9]{3^{4000}+2},",
    ];
    for unit in units {
        for bytes in [3_000, 200_000] {
            let text = unit.repeat(bytes / unit.len());
            for completion in [boxed(&text), format!("The answer is {text} ok"), text] {
                assert!(!odd.accepts(&completion, false, false), "{unit}");
            }
        }
    }
}
