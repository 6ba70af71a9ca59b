//! Answers to one long prompt that attend to it together. Alone, each would read all of it from L2.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::Spill;
use crate::backend::Paged;
use crate::backend::cuda::runtime::{Buffer, Carver, Gpu};
use crate::model::Heads;

/// Mirrors `Seat` in decode_row.cuh. All zeros is a row alone.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Seat {
    before: u32,
    after: u32,
}

#[derive(Clone, Copy)]
pub struct Teams {
    pub seats: Buffer<Seat>,
    pub spill: Spill,
}

impl Teams {
    /// As many as fill a block's eight queries.
    pub fn most_rows(heads: Heads) -> usize {
        (8 * heads.kv / heads.query).max(1)
    }

    pub fn can_form(heads: Heads, longest_prefix: usize) -> bool {
        Self::most_rows(heads) > 1 && longest_prefix >= least_prefix_tokens(Self::most_rows(heads))
    }

    pub fn carve(carver: &mut Carver, heads: Heads, rows: usize) -> Self {
        let sums = carver.take(rows * heads.query * Self::most_rows(heads) * (heads.dim + 4));
        Self { seats: carver.take(rows), spill: Spill { sums, arrivals: carver.take(rows * heads.kv) } }
    }

    /// Seats a batch that is padded to `padded` rows. `None` if all its rows are alone.
    pub fn form(self, gpu: &Gpu, heads: Heads, prefixes: &[Paged<'_>], padded: usize) -> Result<Option<Self>> {
        let mut seats = seats(prefixes, Self::most_rows(heads));
        if seats.iter().all(|seat| seat.after == 0) {
            return Ok(None);
        }
        seats.resize(padded, Seat::default());
        // The learner has used these bytes since the last rollout.
        gpu.clear(self.spill.arrivals)?;
        Ok(Some(Self { seats: gpu.upload(&seats, self.seats)?, ..self }))
    }
}

/// A shorter prefix saves too few reads to pay for merging the members' results.
fn least_prefix_tokens(most_rows: usize) -> usize {
    if most_rows >= 4 { 256 } else { 384 }
}

fn seats(prefixes: &[Paged<'_>], most_rows: usize) -> Vec<Seat> {
    let groups = prefixes.chunk_by(|a, b| a.tokens >= least_prefix_tokens(most_rows) && a.pages == b.pages);
    let sizes = groups.flat_map(|group| group.chunks(most_rows)).map(|team| team.len() as u32);
    sizes.flat_map(|size| (0..size).map(move |before| Seat { before, after: size - 1 - before })).collect()
}

#[test]
fn only_neighbours_with_the_same_long_prefix_form_a_team() {
    let prefix = |tokens, pages| Paged { tokens, pages };
    let (first, second, short) = (prefix(400, &[1, 2]), prefix(400, &[3, 4]), prefix(100, &[5]));
    let found = seats(&[first, first, first, first, second, second, short, short], 3);
    let found: Vec<_> = found.iter().map(|seat| (seat.before, seat.after)).collect();
    assert_eq!(found, [(0, 2), (1, 1), (2, 0), (0, 0), (0, 1), (1, 0), (0, 0), (0, 0)]);
}

#[test]
fn larger_teams_form_on_shorter_prefixes() {
    let prefixes = [Paged { tokens: 300, pages: &[1] }; 4];
    assert_eq!([2, 4].map(|most_rows| seats(&prefixes, most_rows)[0].after), [0, 3]);
}
