//! Seeded property: a number is the same in any notation and after any marker.

use super::{Dice, boxed, right};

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
