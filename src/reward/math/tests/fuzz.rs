//! No text makes the reward panic or hang.

use super::{Dice, boxed, right};
use crate::reward::math::{Reference, find};

const PIECES: &str = "\\boxed{ \\fbox <answer> </answer> #### the·answer·is Answer: <think> </think> { { } } ( ( ) ) [ ] \\{ \\} \\ \
                      \\frac \\sqrt \\text{ \\pi \\pm \\cup \\infty \\in ^ ^ _ * ** / - - + = , , . · · \n $ % e x or and for \
                      \\mp \\approx \\le < > \\ne : ; | ! ' & \\\\ \\begin{pmatrix} \\end{pmatrix} \\mathbb{R} \\setminus ^\\circ \
                      sin \\log \\tan gcd \\max \\binom \\choose \\lfloor \\rfloor \\overline \\vec i n y A m all is \
                      million cm 0 1 2 3 7 64 1000 ,000 0.5 99999999999 ½ ² √ − é 个 ３ \u{0} \u{a0} 🙂";

fn noise(dice: &mut Dice, pieces: usize) -> String {
    let choices: Vec<&str> = PIECES.split(' ').collect();
    (0..pieces).map(|_| dice.pick(&choices).replace('·', " ")).collect()
}

/// `GRPO_FUZZ_ROUNDS` makes it a longer search.
fn rounds() -> usize {
    std::env::var("GRPO_FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap())
}

#[test]
fn no_text_makes_it_panic() {
    let (mut dice, odd) = (Dice(2, 0), Reference::read("31337").unwrap());
    for round in 0..rounds() {
        let text = noise(&mut dice, 1 + round % 24);
        assert!(!odd.accepts(&text, false, round % 5 == 0) && !odd.accepts(&boxed(&text), false, false), "{text:?}");
        let unmarked = find::marked(&text, false).is_none() && !text.contains("think>") && !text.contains("</answer>");
        if let (Ok(itself), true) = (Reference::read(&text), unmarked) {
            assert!(itself.accepts(&format!("<answer>{text}</answer>"), false, false), "{text:?} differs from itself");
        }
    }
}

/// Random pieces seldom parse. These answers do, and are damaged in one place, so they reach the comparisons.
#[test]
fn no_damaged_answer_makes_it_panic() {
    let cases = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/reward-competition.jsonl"));
    let cases: Vec<serde_json::Value> = cases.lines().map(|case| serde_json::from_str(case).unwrap()).collect();
    let mut dice = Dice(3, 0);
    for _ in 0..rounds() / 4 {
        let case = dice.pick(&cases);
        let [completion, answer] =
            ["completion", "answer"].map(|name| damaged(&mut dice, case[name].as_str().unwrap()));
        if let Ok(reference) = Reference::read(&answer) {
            let score = || reference.accepts(&completion, false, false);
            assert_eq!(score(), score(), "{completion:?} for {answer:?}");
        }
    }
}

fn damaged(dice: &mut Dice, text: &str) -> String {
    let from = text.floor_char_boundary(dice.below(text.len() + 1));
    let to = text.floor_char_boundary(from + dice.below(3));
    let pieces = dice.below(2);
    [&text[..from], &noise(dice, pieces), &text[to..]].concat()
}

/// However deep or large, two different values stay different.
#[test]
fn deep_nesting_and_huge_numbers_are_refused() {
    let shells = [
        "(@)",
        "\\{@, 1\\}",
        "(@, \\pm 1)",
        "\\frac{x}{1+@}",
        "\\tanh(@)",
        "\\sqrt{2+@}",
        "9^{@}",
        "(@)!",
        "|@|+1",
        "x=y=(@)",
        "x \\ne (@)",
        "1:(@)",
        "\\binom{9^{99}}{@}",
        "\\lcm(@, n)",
    ];
    for shell in shells {
        for depth in [2, 15, 60, 500, 3000] {
            let (open, close) = shell.split_once('@').unwrap();
            let nested = |core: &str| [&open.repeat(depth), core, &close.repeat(depth)].concat();
            assert!(!right(&boxed(&nested("5")), &nested("7")), "{shell} {depth} times");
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
        "\\pm 1",
        "\\boxed{1}, ",
        "#### 1 ",
        "\\boxed{1} the answer is right ",
        "2 m ",
        "x < ",
        "\\begin{pmatrix}",
        "999!+",
        "$1",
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
