//! Packs a micro-batch into rows without padding, and cuts those into attention's tiles.
//!
//! Prefixes come first, then answers. An answer starts with its prompt's last token, so each of its rows predicts one
//! of its tokens, and the rows that the head reads are the last ones.

use std::cmp::Reverse;
use std::ops::Range;

use super::ops::AttentionTile;
use crate::backend::PackedGroup;

#[derive(Debug, Default)]
pub struct Packed {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// What each answer row predicts.
    pub targets: Vec<u32>,
    /// Both lists are sorted with the longest work first, so that the card's last blocks are short.
    pub query_tiles: Vec<AttentionTile>,
    pub key_tiles: Vec<AttentionTile>,
}

impl Packed {
    pub fn of_groups(groups: &[PackedGroup<'_>]) -> Self {
        let mut packed = Self::default();
        let prefixes: Vec<_> =
            groups.iter().map(|group| packed.push(&group.prompt[..group.prompt.len() - 1], 0)).collect();
        for (group, prefix) in groups.iter().zip(prefixes) {
            let first_answer = packed.tokens.len();
            for answer in &group.answers {
                let fed = [&group.prompt[prefix.len()..], &answer[..answer.len() - 1]].concat();
                let rows = packed.push(&fed, prefix.len());
                packed.targets.extend_from_slice(answer);
                packed.cut(rows, prefix.clone(), 0..0);
            }
            packed.cut(prefix, 0..0, first_answer..packed.tokens.len());
        }
        packed.sorted()
    }

    pub fn of_prefixes<'a>(prefixes: impl Iterator<Item = &'a [u32]>) -> Self {
        let mut packed = Self::default();
        for prefix in prefixes {
            let rows = packed.push(prefix, 0);
            packed.cut(rows, 0..0, 0..0);
        }
        packed.sorted()
    }

    fn push(&mut self, tokens: &[u32], first_position: usize) -> Range<usize> {
        self.tokens.extend_from_slice(tokens);
        self.positions.extend((first_position as u32..).take(tokens.len()));
        self.tokens.len() - tokens.len()..self.tokens.len()
    }

    fn cut(&mut self, segment: Range<usize>, attends_to: Range<usize>, attended_by: Range<usize>) {
        for offset in (0..segment.len()).step_by(AttentionTile::ROWS) {
            let tile = |linked: &Range<usize>| AttentionTile {
                segment: segment.start as u32,
                segment_rows: segment.len() as u32,
                offset: offset as u32,
                linked: linked.start as u32,
                linked_rows: linked.len() as u32,
            };
            self.query_tiles.push(tile(&attends_to));
            self.key_tiles.push(tile(&attended_by));
        }
    }

    fn sorted(mut self) -> Self {
        self.query_tiles.sort_by_key(|tile| Reverse(tile.linked_rows + tile.offset));
        self.key_tiles.sort_by_key(|tile| Reverse(tile.linked_rows + tile.segment_rows - tile.offset));
        self
    }
}

#[test]
fn a_prompt_is_packed_once_and_linked_to_its_answers() {
    let packed = Packed::of_groups(&[
        PackedGroup { prompt: &[1, 2, 3], answers: vec![&[4, 5], &[6]] },
        PackedGroup { prompt: &[7], answers: vec![&[8, 9]] },
    ]);
    assert_eq!(packed.tokens, [1, 2, 3, 4, 3, 7, 8]);
    assert_eq!(packed.positions, [0, 1, 2, 3, 2, 0, 1]);
    assert_eq!(packed.targets, [4, 5, 6, 8, 9]);
    let links = |tiles: &[AttentionTile]| -> Vec<_> {
        tiles
            .iter()
            .filter(|tile| tile.linked_rows > 0)
            .map(|tile| (tile.segment, tile.linked, tile.linked_rows))
            .collect()
    };
    assert_eq!(links(&packed.query_tiles), [(2, 0, 2), (4, 0, 2)]);
    assert_eq!(links(&packed.key_tiles), [(0, 2, 3)]);
}
