//! Packs answers into micro-batches, with no padding and each prompt once where its answers fit together.

use std::cmp::Reverse;

use super::batch::{Group, Sample};
use crate::backend::PackedGroup;

#[derive(Debug, Default)]
pub struct MicroBatch<'a> {
    pub groups: Vec<PackedGroup<'a>>,
    /// The answers of `groups`, in the same order.
    pub samples: Vec<&'a Sample>,
    rows: usize,
}

impl<'a> MicroBatch<'a> {
    fn for_prompt(prompt: &'a [u32]) -> Self {
        Self { groups: vec![PackedGroup { prompt, answers: Vec::new() }], samples: Vec::new(), rows: prompt.len() - 1 }
    }

    pub fn answer_tokens(&self) -> usize {
        self.samples.iter().map(|sample| sample.answer.tokens.len()).sum()
    }
}

/// First fit, largest first, of the answers that are `wanted` into micro-batches of at most `limit` rows.
pub fn pack<'a>(groups: &'a [Group], wanted: impl Fn(&Sample) -> bool, limit: usize) -> Vec<MicroBatch<'a>> {
    let mut pieces: Vec<_> = groups.iter().flat_map(|group| split(group, &wanted, limit)).collect();
    pieces.sort_by_key(|piece| Reverse(piece.rows));
    let mut batches: Vec<MicroBatch<'a>> = Vec::new();
    for piece in pieces {
        match batches.iter_mut().find(|batch| batch.rows + piece.rows <= limit) {
            Some(batch) => {
                batch.groups.extend(piece.groups);
                batch.samples.extend(piece.samples);
                batch.rows += piece.rows;
            }
            None => batches.push(piece),
        }
    }
    batches
}

/// A group as one piece or, where that is too large, as several that each repeat the prompt.
fn split<'a>(group: &'a Group, wanted: impl Fn(&Sample) -> bool, limit: usize) -> Vec<MicroBatch<'a>> {
    let mut pieces: Vec<MicroBatch<'a>> = Vec::new();
    for sample in group.samples.iter().filter(|sample| wanted(sample)) {
        let tokens = &sample.answer.tokens;
        let index = pieces.iter().position(|piece| piece.rows + tokens.len() <= limit).unwrap_or_else(|| {
            pieces.push(MicroBatch::for_prompt(&group.prompt));
            pieces.len() - 1
        });
        let piece = &mut pieces[index];
        piece.groups[0].answers.push(tokens);
        piece.samples.push(sample);
        piece.rows += tokens.len();
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::batch::tests::group;

    #[test]
    fn every_wanted_answer_is_packed_once_within_the_limit() {
        let groups = [group(&[1.0; 6]), group(&[0.0; 4]), group(&[1.0, 0.0, 1.0])];
        for limit in 8..40 {
            let batches = pack(&groups, |sample| sample.reward == 1.0, limit);
            for batch in &batches {
                let answers: Vec<_> = batch.groups.iter().flat_map(|group| group.answers.clone()).collect();
                assert!(answers.iter().zip(&batch.samples).all(|(&a, b)| std::ptr::eq(a, &b.answer.tokens[..])));
                assert!(2 * batch.groups.len() + batch.answer_tokens() <= limit);
            }
            assert_eq!(batches.iter().map(MicroBatch::answer_tokens).sum::<usize>(), 21 + 4);
            let prompts: usize = batches.iter().map(|batch| batch.groups.len()).sum();
            assert_eq!(prompts == 2, limit >= 23, "a prompt is repeated only when its group does not fit");
            assert_eq!(batches.len() == 1, limit >= 29);
        }
    }
}
