mod cases;
mod fuzz;
mod rearrangements;
mod spellings;

use super::Reference;
use crate::random::draw;

fn right(completion: &str, reference: &str) -> bool {
    Reference::read(reference).unwrap_or_else(|fault| panic!("{reference:?} {fault}")).accepts(completion, false, false)
}

fn boxed(answer: &str) -> String {
    format!("So it is $\\boxed{{{answer}}}$.")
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
