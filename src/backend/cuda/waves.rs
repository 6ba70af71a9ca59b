//! Orders packed rows for DeltaNet's scans: a prefix runs first and hands its state to its answers through a slot, and
//! in the backward pass they hand their gradients back. Slots are few, so the groups go through them in waves.

use std::collections::BTreeMap;
use std::ops::Range;

use super::ops::{DeltaChunk, DeltaSegment};
use crate::backend::{Append, Segment};

#[derive(Debug, Default)]
pub struct Waves {
    pub segments: Vec<DeltaSegment>,
    pub chunks: Vec<DeltaChunk>,
    pub waves: Vec<Wave>,
}

/// Ranges of `Waves::segments` and of `Waves::chunks`.
#[derive(Clone, Debug, PartialEq)]
pub struct Wave {
    /// They wait for no other segment.
    pub roots: Range<usize>,
    /// Their answers, by launch. There is one launch, unless a group alone has more answers than slots.
    pub rounds: Vec<Range<usize>>,
    pub chunks: Range<usize>,
}

impl Wave {
    pub fn answers(&self) -> Range<usize> {
        self.roots.end..self.rounds.last().unwrap_or(&self.roots).end
    }
}

struct Group<'a> {
    root: &'a Range<usize>,
    answers: Vec<&'a Range<usize>>,
}

impl Group<'_> {
    fn slots(&self) -> usize {
        if self.answers.is_empty() { 0 } else { 1 + self.answers.len() }
    }
}

impl Waves {
    /// For the learner, with at least two slots.
    pub fn new(segments: &[Segment], slots: usize) -> Self {
        let (roots, answers): (Vec<&Segment>, _) =
            segments.iter().filter(|segment| !segment.rows.is_empty()).partition(|segment| segment.prefix.is_empty());
        let mut by_prefix: BTreeMap<usize, Vec<_>> = BTreeMap::new();
        answers.iter().for_each(|answer| by_prefix.entry(answer.prefix.start).or_default().push(&answer.rows));

        let (mut waves, mut groups, mut taken) = (Self::default(), Vec::new(), 0);
        for root in roots {
            let group = Group { root: &root.rows, answers: by_prefix.remove(&root.rows.start).unwrap_or_default() };
            if taken > 0 && taken + group.slots() > slots {
                waves.push_groups(&groups, slots);
                (groups, taken) = (Vec::new(), 0);
            }
            taken += group.slots();
            groups.push(group);
        }
        waves.push_groups(&groups, slots);
        waves
    }

    /// For the engine, where each sequence brings its slots.
    pub fn of_appends(appends: &[Append<'_>]) -> Self {
        let (mut waves, mut start) = (Self::default(), 0);
        for Append { cache, tokens } in appends {
            waves.push_segment(DeltaSegment {
                source: cache.state_source().unwrap_or(DeltaSegment::NONE),
                target: cache.own.slot,
                ..DeltaSegment::alone(&(start..start + tokens.len()))
            });
            start += tokens.len();
        }
        waves.waves.push(Wave { roots: 0..appends.len(), rounds: Vec::new(), chunks: 0..waves.chunks.len() });
        waves
    }

    fn push_groups(&mut self, groups: &[Group<'_>], slots: usize) {
        let (roots, first_chunk) = (self.segments.len()..self.segments.len() + groups.len(), self.chunks.len());
        let (mut answers, mut next_slot, round) = (Vec::new(), 0, slots - 1);
        for group in groups {
            self.push_segment(DeltaSegment {
                target: if group.answers.is_empty() { DeltaSegment::NONE } else { next_slot },
                first_follower: (roots.end + answers.len()) as u32,
                followers: group.answers.len() as u32,
                follower_slots: group.answers.len().min(round) as u32,
                ..DeltaSegment::alone(group.root)
            });
            answers.extend(group.answers.iter().enumerate().map(|(index, rows)| DeltaSegment {
                source: next_slot,
                prefix_end: group.root.end as u32,
                prefix_rows: group.root.len() as u32,
                gradient_slot: next_slot + 1 + (index % round) as u32,
                adds_gradient: u32::from(index >= round),
                ..DeltaSegment::alone(rows)
            }));
            next_slot += group.slots() as u32;
        }
        answers.into_iter().for_each(|answer| self.push_segment(answer));
        let end = self.segments.len();
        let rounds = (roots.end..end).step_by(round).map(|first| first..end.min(first + round)).collect();
        self.waves.push(Wave { roots, rounds, chunks: first_chunk..self.chunks.len() });
    }

    fn push_segment(&mut self, segment: DeltaSegment) {
        let chunk = |offset| DeltaChunk { segment: self.segments.len() as u32, offset };
        self.chunks.extend((0..segment.rows).step_by(DeltaChunk::ROWS).map(chunk));
        self.segments.push(segment);
    }
}

#[test]
fn groups_share_a_wave_while_slots_last_and_a_large_one_goes_in_rounds() {
    use crate::backend::{Packed, SharedPrompt};

    let answer = crate::sequence::Sequence::of(&[0; 65]);
    let group = |(prompt, answers)| SharedPrompt { prompt: &[0; 9][..prompt], sequences: vec![&answer; answers] };
    let packed = Packed::new(&[(9, 1), (3, 1), (2, 5), (1, 1)].map(group));
    let Waves { segments, waves, .. } = Waves::new(&packed.segments, 4);
    let ends = |wave: &Wave| (wave.roots.end, Vec::from_iter(wave.rounds.iter().map(|at| at.end)), wave.chunks.end);
    assert_eq!(Vec::from_iter(waves.iter().map(ends)), [(2, vec![4], 6), (5, vec![8, 10], 17), (11, vec![], 19)]);
    let slots = |at: &DeltaSegment| [at.source, at.target, at.gradient_slot, at.adds_gradient].map(|slot| slot as i32);
    assert_eq!(
        [1, 3, 7, 8].map(|at| slots(&segments[at])),
        [[-1, 2, -1, 0], [2, -1, 3, 0], [0, -1, 3, 0], [0, -1, 1, 1]]
    );
    assert_eq!((segments[4].first_follower, segments[4].followers, segments[4].follower_slots), (5, 5, 3));
}
