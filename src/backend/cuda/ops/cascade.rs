//! Shared-prefix (cascade) attention: neighbouring answers to one long prompt attend to it together. Alone, each would
//! read all of it from L2.

use anyhow::Result;
use bytemuck::Zeroable;

use super::Workspace;
use super::decode_attention::{MAX_SLOTS, partial_width};
use crate::backend::Paged;
use crate::backend::cuda::runtime::{Buffer, Carver, Gpu, device_struct};
use crate::model::Heads;

device_struct! {
    /// How many rows of its cascade lie before and after a row. All zeros is a row alone.
    pub struct CascadeMember {
        before: u32,
        after: u32,
    }
}

/// The cascades of one batch.
#[derive(Clone, Copy)]
pub struct Cascades {
    /// `[rows]`
    pub members: Buffer<CascadeMember>,
    pub workspace: Workspace,
}

impl Cascades {
    /// As many as fill a block's slots with their queries.
    pub fn max_rows(heads: Heads) -> usize {
        (MAX_SLOTS / heads.group()).max(1)
    }

    pub fn can_form(heads: Heads, longest_prefix: usize) -> bool {
        let max_rows = Self::max_rows(heads);
        max_rows > 1 && longest_prefix >= min_prefix_tokens(max_rows)
    }

    pub fn carve(carver: &mut Carver, heads: Heads, rows: usize) -> Self {
        let partials = carver.take(rows * heads.query * Self::max_rows(heads) * partial_width(heads));
        Self { members: carver.take(rows), workspace: Workspace { partials, arrivals: carver.take(rows * heads.kv) } }
    }

    /// For a batch that is padded to `padded` rows. `None` if all its rows are alone.
    pub fn form(self, gpu: &Gpu, heads: Heads, prefixes: &[Paged<'_>], padded: usize) -> Result<Option<Self>> {
        let mut members = members(prefixes, Self::max_rows(heads));
        if members.iter().all(|member| member.after == 0) {
            return Ok(None);
        }
        members.resize(padded, CascadeMember::zeroed());
        // The learner has used these bytes since the last rollout.
        gpu.clear(self.workspace.arrivals)?;
        Ok(Some(Self { members: gpu.upload(&members, self.members)?, ..self }))
    }
}

/// A shorter prefix saves too few reads to pay for merging the members' results.
fn min_prefix_tokens(max_rows: usize) -> usize {
    if max_rows >= 4 { 256 } else { 384 }
}

fn members(prefixes: &[Paged<'_>], max_rows: usize) -> Vec<CascadeMember> {
    let groups = prefixes.chunk_by(|a, b| a.tokens >= min_prefix_tokens(max_rows) && a.pages == b.pages);
    let sizes = groups.flat_map(|group| group.chunks(max_rows)).map(|cascade| cascade.len() as u32);
    sizes.flat_map(|size| (0..size).map(move |before| CascadeMember { before, after: size - 1 - before })).collect()
}

#[test]
fn only_neighbours_with_the_same_long_prefix_form_a_cascade() {
    let prefix = |tokens, pages| Paged { tokens, pages, slot: 0 };
    let (first, second, short) = (prefix(400, &[1, 2]), prefix(400, &[3, 4]), prefix(100, &[5]));
    let found = members(&[first, first, first, first, second, second, short, short], 3);
    let found: Vec<_> = found.iter().map(|member| (member.before, member.after)).collect();
    assert_eq!(found, [(0, 2), (1, 1), (2, 0), (0, 0), (0, 1), (1, 0), (0, 0), (0, 0)]);
}

#[test]
fn larger_cascades_form_on_shorter_prefixes() {
    let prefixes = [Paged { tokens: 300, pages: &[1], slot: 0 }; 4];
    assert_eq!([2, 4].map(|max_rows| members(&prefixes, max_rows)[0].after), [0, 3]);
}
