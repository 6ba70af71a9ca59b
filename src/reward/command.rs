//! A reward computed by the user's own program, which reads and writes one JSON line an answer.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::value::RawValue;

use super::pool::Pool;
use super::round::{Attempt, Attempts, Round};

#[derive(Serialize)]
struct Request<'round> {
    id: usize,
    prompt: &'round str,
    completion: &'round str,
    truncated: bool,
    answer: Option<&'round str>,
    row: Option<&'round RawValue>,
    step: u64,
    group: usize,
    group_size: usize,
}

/// Sends the group at `place`, and those that waited for it. The workers take whole groups in turn, and each gets its
/// own in order, so a program that keeps state cannot tell which finished first. `sent` has each group's first id.
pub fn send_ready(
    pool: &mut Pool,
    workers: usize,
    round: &Round,
    place: usize,
    sent: &mut BTreeMap<usize, usize>,
) -> Result<()> {
    if place >= workers && !sent.contains_key(&(place - workers)) {
        return Ok(());
    }
    for place in (place..).step_by(workers) {
        let Some(Attempts { problem, answers }) = round.groups.get(&place) else { break };
        if sent.contains_key(&place) {
            break;
        }
        for Attempt { completion, truncated, .. } in answers {
            let id = pool.ask(place % workers, 1, |id| Request {
                id,
                prompt: &problem.prompt,
                completion,
                truncated: *truncated,
                answer: problem.answer.as_deref(),
                row: problem.row.as_deref(),
                step: round.step,
                group: round.earlier_groups + place,
                group_size: answers.len(),
            })?;
            sent.entry(place).or_insert(id);
        }
    }
    Ok(())
}
