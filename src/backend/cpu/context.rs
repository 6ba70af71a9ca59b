//! Where packed rows stand, and which others each may read.

use std::sync::Arc;

use super::graph::Piece;
use crate::backend::Packed;

/// Queries in a piece of attention: few enough to stay in a core's cache.
const PIECE_QUERIES: usize = 64;

pub struct Context {
    pub positions: Vec<usize>,
    /// Each segment that has rows, after its prefix.
    pub segments: Arc<[Piece]>,
    /// The same rows, in pieces of at most `PIECE_QUERIES`.
    pub query_pieces: Arc<[Piece]>,
}

impl Context {
    pub fn new(packed: &Packed) -> Self {
        let pieces_of = |size: usize| {
            let pieces = packed.segments.iter().flat_map(|segment| {
                let context = |piece: &Piece| [segment.prefix.clone(), segment.rows.start..piece.rows.start];
                Piece::cover(segment.rows.clone(), size).map(move |piece| Piece { context: context(&piece), ..piece })
            });
            pieces.collect()
        };
        Self {
            positions: packed.positions.iter().map(|&position| position as usize).collect(),
            segments: pieces_of(packed.rows().max(1)),
            query_pieces: pieces_of(PIECE_QUERIES),
        }
    }
}
