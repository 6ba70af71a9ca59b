//! Cuts packed rows into flash attention's tiles.

use std::cmp::Reverse;
use std::ops::Range;

use super::ops::AttentionTile;
use crate::backend::Segment;

/// Both lists have the longest work first, so that the card's last blocks are short.
#[derive(Debug, Default)]
pub struct Tiles {
    /// Each is linked to the prefix that it attends to.
    pub queries: Vec<AttentionTile>,
    /// Each is linked to the rows of other segments that attend to it.
    pub keys: Vec<AttentionTile>,
}

impl Tiles {
    pub fn new(segments: &[Segment]) -> Self {
        let mut tiles = Self::default();
        for segment in segments {
            for offset in (0..segment.rows.len()).step_by(AttentionTile::ROWS) {
                let tile = |linked: &Range<usize>| AttentionTile {
                    segment: segment.rows.start as u32,
                    segment_rows: segment.rows.len() as u32,
                    offset: offset as u32,
                    linked: linked.start as u32,
                    linked_rows: linked.len() as u32,
                };
                tiles.queries.push(tile(&segment.prefix));
                tiles.keys.push(tile(&segment.followers));
            }
        }
        tiles.queries.sort_by_key(|tile| Reverse(tile.linked_rows + tile.offset));
        tiles.keys.sort_by_key(|tile| Reverse(tile.linked_rows + tile.segment_rows - tile.offset));
        tiles
    }
}

#[test]
fn tiles_cover_their_segments_with_the_longest_work_first() {
    let tiles = Tiles::new(&[
        Segment { rows: 0..10, prefix: 0..0, followers: 10..110 },
        Segment { rows: 10..110, prefix: 0..10, followers: 0..0 },
    ]);
    let summary = |tiles: &[AttentionTile]| -> Vec<_> {
        tiles.iter().map(|tile| (tile.segment + tile.offset, tile.linked, tile.linked_rows)).collect()
    };
    assert_eq!(summary(&tiles.queries), [(74, 0, 10), (10, 0, 10), (0, 0, 0)]);
    assert_eq!(summary(&tiles.keys), [(0, 10, 100), (10, 0, 0), (74, 0, 0)]);
}
