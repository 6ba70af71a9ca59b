//! Seeded properties: an expression equals its rearrangements, and differs from itself with one number changed.

use super::{Dice, boxed, right};

const SYMBOLS: [&str; 8] = ["\\pi", "x", "y", "n", "R", "r", "a_1", "\\theta"];

/// Every part is positive and matters to the whole, so that a changed number changes the value.
#[derive(Clone)]
enum Tree {
    Number(usize),
    Symbol(&'static str),
    Sum(Box<[Tree; 2]>),
    Product(Box<[Tree; 2]>),
    Quotient(Box<[Tree; 2]>),
    Square(Box<Tree>),
    Root(Box<Tree>),
    /// Of one more than its argument.
    Logarithm(Box<Tree>),
}

impl Tree {
    fn random(dice: &mut Dice, depth: usize) -> Self {
        let kind = if depth == 0 { dice.below(2) } else { dice.below(10) };
        let part = |dice: &mut Dice| Self::random(dice, depth - 1);
        match kind {
            0 => Self::Number(2 + dice.below(30)),
            1 => Self::Symbol(SYMBOLS[dice.below(SYMBOLS.len())]),
            2..=4 => Self::Sum(Box::new([part(dice), part(dice)])),
            5 => Self::Product(Box::new([part(dice), part(dice)])),
            6 => Self::Quotient(Box::new([part(dice), part(dice)])),
            7 => Self::Square(Box::new(part(dice))),
            8 => Self::Root(Box::new(part(dice))),
            _ => Self::Logarithm(Box::new(part(dice))),
        }
    }

    fn numbers(&mut self) -> Vec<&mut usize> {
        match self {
            Self::Number(number) => vec![number],
            Self::Symbol(_) => Vec::new(),
            Self::Sum(parts) | Self::Product(parts) | Self::Quotient(parts) => {
                parts.iter_mut().flat_map(Self::numbers).collect()
            }
            Self::Square(part) | Self::Root(part) | Self::Logarithm(part) => part.numbers(),
        }
    }

    /// One of many ways to write it. `#` and `@` stand for the parts.
    fn written(&self, dice: &mut Dice) -> String {
        let (forms, parts): (&[&str], &[Self]) = match self {
            Self::Number(n) => return dice.pick(&[format!("{n}"), format!("{n}.0"), format!("{}/3", 3 * n)]).clone(),
            Self::Symbol(symbol) => return (*symbol).to_owned(),
            Self::Sum(parts) => (&["# + @", "@ + #", "# - (-(@))", "\\frac{2(#) + 2(@)}{2}"], &parts[..]),
            Self::Product(parts) => {
                (&["(#)(@)", "(@) \\cdot (#)", "(# + 1)(@) - (@)", "-(i \\cdot (#))(i \\cdot (@))"], &parts[..])
            }
            Self::Quotient(parts) => (&["\\frac{#}{@}", "(#)/(@)", "(@)^{-1}(#)", "\\dfrac{# + @}{@} - 1"], &parts[..]),
            Self::Square(part) => (&["(#)^2", "(#)(#)", "(# + 1)(# - 1) + 1"], std::slice::from_ref(part)),
            Self::Root(part) => (&["\\sqrt{#}", "(#)^{1/2}", "\\frac{\\sqrt{4(#)}}{2}"], std::slice::from_ref(part)),
            Self::Logarithm(part) => {
                (&["\\ln(1 + #)", "\\log_e(# + 1)", "2\\ln\\left(\\sqrt{# + 1}\\right)"], std::slice::from_ref(part))
            }
        };
        let form = (*dice.pick(forms)).to_owned();
        parts.iter().zip(['#', '@']).fold(form, |form, (part, mark)| form.replace(mark, &part.written(dice)))
    }
}

/// The same values as an expression, an equation, a list, a matrix and an interval: the reference, then the answer.
const FRAMES: [(&str, &str); 6] = [
    ("@", "@"),
    ("@", "S = @"),
    ("w = z + @", "3w - 3(@) = 3z"),
    ("-1, @", "\\{@, -1\\}"),
    ("\\begin{pmatrix} @ \\\\ 0 \\end{pmatrix}", "(@, 0)"),
    ("[-1, @)", "@ > t \\ge -1"),
];

#[test]
fn an_expression_equals_its_rearrangements() {
    let mut dice = Dice(4, 0);
    for _ in 0..2000 {
        let (tree, (reference, answer)) = (Tree::random(&mut dice, 3), dice.pick(&FRAMES));
        let [reference, answer] = [reference, answer].map(|frame| frame.replace('@', &tree.written(&mut dice)));
        assert!(right(&boxed(&answer), &reference), "{answer} is {reference}");
    }
}

#[test]
fn an_expression_differs_from_itself_with_one_number_changed() {
    let (mut dice, mut tried) = (Dice(5, 0), 0);
    while tried < 2000 {
        let (tree, (reference, answer)) = (Tree::random(&mut dice, 3), dice.pick(&FRAMES));
        let mut changed = tree.clone();
        let mut numbers = changed.numbers();
        if numbers.is_empty() {
            continue;
        }
        *numbers.swap_remove(dice.below(numbers.len())) += 1;
        let reference = reference.replace('@', &tree.written(&mut dice));
        let answer = answer.replace('@', &changed.written(&mut dice));
        assert!(!right(&boxed(&answer), &reference), "{answer} is not {reference}");
        tried += 1;
    }
}

/// Floats alone would take each of these pairs for equal.
#[test]
fn a_change_too_small_for_floats_is_not_paid() {
    let mut dice = Dice(6, 0);
    for _ in 0..300 {
        let rest = Tree::random(&mut dice, 2);
        let huge = format!("{}^{{{}}}", 2 + dice.below(9), 60 + dice.below(3000));
        for form in ["# + 1 + @", "(# + 1)(@)", "@ + 1/#"] {
            let mut written = |form: &str| form.replace('#', &huge).replace('@', &rest.written(&mut dice));
            let (reference, answer) = (written(form), written(&form.replace('1', "2")));
            assert!(!right(&boxed(&answer), &reference), "{answer} is not {reference}");
        }
    }
}
