//! Answers every request on its own, for `grpo serve`.

use std::collections::BTreeMap;
use std::sync::mpsc::Receiver;

use anyhow::Result;

use super::{Call, Pending, Rules};
use crate::backend::Engine;
use crate::conversation::Conversation;
use crate::rollout::TurnScheduler;

/// Until the endpoint is gone. `temperature` and `max_tokens` are for requests that name none.
pub fn serve(
    engine: &mut dyn Engine,
    calls: &Receiver<Call>,
    rules: &Rules<'_>,
    temperature: f32,
    max_tokens: usize,
) -> Result<()> {
    let dialect = &rules.dialect;
    let mut scheduler = TurnScheduler::new(engine, dialect.tokenizer, dialect.stop_ids);
    let mut open = BTreeMap::new();
    let mut owners = 0..;
    loop {
        let awaited = if scheduler.is_idle() {
            let Ok(call) = calls.recv() else { return Ok(()) };
            Some(call)
        } else {
            None
        };
        for (mut call, owner) in awaited.into_iter().chain(calls.try_iter()).zip(&mut owners) {
            call.request.default_to_max_tokens(max_tokens);
            let seed = call.request.seed.map_or_else(rand::random, |seed| seed as u64);
            match call.request.sampling(temperature) {
                Err(error) => call.responder.refuse(error),
                Ok(sampling) => {
                    if let Ok((pending, turn)) = Pending::start(call, &Conversation::default(), rules, sampling, seed) {
                        scheduler.submit(owner, turn);
                        open.insert(owner, pending);
                    }
                }
            }
        }
        open.extract_if(.., |_, pending| pending.has_hung_up()).for_each(|(owner, _)| scheduler.forget(owner));
        if scheduler.is_idle() {
            continue;
        }
        for (owner, sampled) in scheduler.advance()? {
            scheduler.forget(owner);
            open.remove(&owner).expect("each turn has its request").finish(dialect, sampled)?;
        }
        open.iter_mut().try_for_each(|(&owner, pending)| pending.show(dialect, scheduler.reply(owner)))?;
    }
}
