//! Deals sequences into micro-batches, with each prompt once where its sequences fit together.

use std::cmp::Reverse;

use super::minibatch::{Weighted, WeightedPrompt};
use crate::backend::{Packed, SharedPrompt};

#[derive(Debug)]
pub struct MicroBatch<'a> {
    pub packed: Packed,
    /// In the order of `packed`.
    pub sequences: Vec<&'a Weighted<'a>>,
}

/// A prompt with some of its sequences, which stay together.
struct Piece<'a> {
    prompt: &'a [u32],
    sequences: Vec<&'a Weighted<'a>>,
    rows: usize,
}

/// First fit, largest first, into micro-batches of at most `limit` rows.
pub fn pack<'a>(prompts: &'a [WeightedPrompt<'a>], limit: usize) -> Vec<MicroBatch<'a>> {
    let mut pieces: Vec<_> = prompts.iter().flat_map(|prompt| split(prompt, limit)).collect();
    pieces.sort_by_key(|piece| Reverse(piece.rows));
    let mut bins: Vec<Vec<Piece<'a>>> = Vec::new();
    for piece in pieces {
        let has_room =
            |bin: &&mut Vec<Piece<'a>>| bin.iter().map(|held| held.rows).sum::<usize>() + piece.rows <= limit;
        match bins.iter_mut().find(has_room) {
            Some(bin) => bin.push(piece),
            None => bins.push(vec![piece]),
        }
    }
    bins.into_iter().map(micro_batch).collect()
}

/// One piece or, where that is too large, several that each repeat the prompt.
fn split<'a>(shared: &'a WeightedPrompt<'a>, limit: usize) -> Vec<Piece<'a>> {
    let mut pieces: Vec<Piece<'a>> = Vec::new();
    for weighted in &shared.sequences {
        let rows = weighted.sequence.scored_len();
        match pieces.iter_mut().find(|piece| piece.rows + rows <= limit) {
            Some(piece) => {
                piece.sequences.push(weighted);
                piece.rows += rows;
            }
            None => {
                let prefix_rows = shared.prompt.len() - 1;
                pieces.push(Piece { prompt: shared.prompt, sequences: vec![weighted], rows: prefix_rows + rows });
            }
        }
    }
    pieces
}

fn micro_batch(pieces: Vec<Piece<'_>>) -> MicroBatch<'_> {
    let prompts = pieces.iter().map(|piece| SharedPrompt {
        prompt: piece.prompt,
        sequences: piece.sequences.iter().map(|weighted| weighted.sequence).collect(),
    });
    let packed = Packed::new(&prompts.collect::<Vec<_>>());
    MicroBatch { packed, sequences: pieces.into_iter().flat_map(|piece| piece.sequences).collect() }
}

#[test]
fn every_sequence_is_packed_once_within_the_limit() {
    let sequences: Vec<_> =
        (1..=6).map(|length| crate::sequence::Sequence::of(&vec![length; length as usize])).collect();
    let prompt = |chosen: &[usize]| WeightedPrompt {
        prompt: &[1, 2, 3],
        sequences: chosen
            .iter()
            .map(|&at| Weighted { sequence: &sequences[at], advantages: vec![], divisor: 1.0 })
            .collect(),
    };
    let prompts = [prompt(&[0, 1, 2, 3, 4, 5]), prompt(&[]), prompt(&[0, 2])];
    for limit in 8..40 {
        let batches = pack(&prompts, limit);
        for batch in &batches {
            let tokens: Vec<_> = batch.sequences.iter().flat_map(|weighted| weighted.sequence.tokens.clone()).collect();
            assert!(batch.packed.targets == tokens && batch.packed.rows() <= limit);
        }
        assert_eq!(batches.iter().map(|batch| batch.packed.targets.len()).sum::<usize>(), 21 + 4);
        let rows: usize = batches.iter().map(|batch| batch.packed.rows()).sum();
        assert_eq!(rows == 2 * 2 + 21 + 4, limit >= 23, "a prompt is repeated only when its sequences do not fit");
        assert_eq!(batches.len() == 1, limit >= 29);
    }
}
