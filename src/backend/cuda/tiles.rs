//! Cuts packed rows into flash attention's tiles.

use std::cmp::Reverse;
use std::ops::Range;

use super::ops::AttentionTile;
use crate::backend::Segment;

/// A segment's tiles stay together, so that they read each other's rows from L2. Apart from that the longest work comes
/// first, so that the card's last blocks are short.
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
        let segment_order = |tile: &AttentionTile| (Reverse(tile.linked_rows + tile.segment_rows), tile.segment);
        tiles.queries.sort_by_key(|tile| (segment_order(tile), Reverse(tile.offset)));
        tiles.keys.sort_by_key(|tile| (segment_order(tile), tile.offset));
        tiles
    }
}

#[test]
fn tiles_go_segment_by_segment_with_the_longest_work_first() {
    let tiles = Tiles::new(&[
        Segment { rows: 0..10, prefix: 0..0, followers: 10..180 },
        Segment { rows: 10..80, prefix: 0..10, followers: 0..0 },
        Segment { rows: 80..180, prefix: 0..10, followers: 0..0 },
    ]);
    let summary = |tiles: &[AttentionTile]| -> Vec<_> {
        tiles.iter().map(|tile| (tile.segment + tile.offset, tile.linked, tile.linked_rows)).collect()
    };
    assert_eq!(summary(&tiles.queries), [(144, 0, 10), (80, 0, 10), (74, 0, 10), (10, 0, 10), (0, 0, 0)]);
    assert_eq!(summary(&tiles.keys), [(0, 10, 170), (80, 0, 0), (144, 0, 0), (10, 0, 0), (74, 0, 0)]);
}
