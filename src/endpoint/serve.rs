//! Answers every request on its own, for `grpo serve`.

use std::collections::BTreeMap;
use std::sync::mpsc::Receiver;

use anyhow::Result;

use super::{Call, Pending, Rules};
use crate::backend::Engine;
use crate::conversation::Conversation;
use crate::model::Message;
use crate::rollout::{Turn, TurnScheduler};

/// For requests that name none of their own.
#[derive(Clone, Copy)]
pub struct Defaults<'a> {
    pub system: Option<&'a str>,
    pub temperature: f32,
    pub max_tokens: usize,
}

/// Until the endpoint is gone.
pub fn serve(engine: &mut dyn Engine, calls: &Receiver<Call>, rules: &Rules<'_>, defaults: Defaults<'_>) -> Result<()> {
    let dialect = &rules.dialect;
    let mut scheduler = TurnScheduler::new(engine, dialect.tokenizer, dialect.stop_ids);
    let mut open = BTreeMap::new();
    let mut next_owner = 0;
    loop {
        let mut arrived = Vec::new();
        if scheduler.is_idle() {
            let Ok(call) = calls.recv() else { return Ok(()) };
            arrived.push(call);
        }
        arrived.extend(calls.try_iter());
        for call in arrived {
            if let Some((pending, turn)) = start(call, rules, defaults) {
                scheduler.submit(next_owner, turn);
                open.insert(next_owner, pending);
                next_owner += 1;
            }
        }
        for (owner, _) in open.extract_if(.., |_, pending| pending.has_hung_up()) {
            scheduler.forget(owner);
        }
        if scheduler.is_idle() {
            continue;
        }
        for (owner, sampled) in scheduler.advance()? {
            scheduler.forget(owner);
            open.remove(&owner).expect("each turn has its request").finish(dialect, sampled)?;
        }
        for (&owner, pending) in &mut open {
            pending.show(dialect, scheduler.reply(owner))?;
        }
    }
}

/// `None` if the request was refused.
fn start(mut call: Call, rules: &Rules<'_>, defaults: Defaults<'_>) -> Option<(Pending, Turn)> {
    if let Some(system) = defaults.system {
        Message::add_default_system(&mut call.request.messages, system);
    }
    call.request.default_to_max_tokens(defaults.max_tokens);
    let seed = call.request.seed.map_or_else(rand::random, |seed| seed as u64);
    match call.request.sampling(defaults.temperature) {
        Ok(sampling) => Pending::start(call, &Conversation::default(), rules, sampling, seed).ok(),
        Err(error) => {
            call.responder.refuse(error);
            None
        }
    }
}
