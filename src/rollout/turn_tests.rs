use std::collections::HashMap;

use anyhow::Result;

use super::{SampledTurn, Turn, TurnScheduler};
use crate::backend::{Append, Burst, Capacity, Engine, KvCache, PAGE_TOKENS, Paged, Row, Sampled, Sampling};
use crate::model::Tokenizer;
use crate::random::draw;
use crate::tiny_model::TinyModel;

const STOP: u32 = 0;

/// A token depends on all before it, so a page that is stale, or another's, changes the reply.
fn next_token(context: &[u32], seed: u64, sampled: usize) -> u32 {
    (context.iter().fold(draw(seed, sampled as u64), |hash, &token| draw(hash, token.into())) % 24) as u32
}

/// Keeps tokens in its pages, where a real engine keeps their keys and values, and in its slots all that a
/// recurrent state would have seen.
struct PagedEngine {
    capacity: Capacity,
    places: HashMap<(u32, usize), u32>,
    states: HashMap<u32, Vec<u32>>,
    appended_tokens: usize,
}

impl PagedEngine {
    fn new(pages: usize, batch: usize, append_tokens: usize) -> Self {
        Self {
            capacity: Capacity { pages, slots: None, batch, append_tokens, drafts: pages % 2 == 1 },
            places: HashMap::new(),
            states: HashMap::new(),
            appended_tokens: 0,
        }
    }

    fn place(&self, paged: Paged<'_>, index: usize) -> (u32, usize) {
        let page = paged.pages[index / PAGE_TOKENS];
        assert!((page as usize) < self.capacity.pages, "page {page} is outside the pool");
        (page, index % PAGE_TOKENS)
    }

    fn state(&self, cache: KvCache<'_>) -> Vec<u32> {
        cache.state_source().map_or_else(Vec::new, |slot| self.states[&slot].clone())
    }

    fn read(&self, cache: KvCache<'_>) -> Vec<u32> {
        let KvCache { prefix, own } = cache;
        assert_eq!(prefix.pages.len(), prefix.tokens.div_ceil(PAGE_TOKENS));
        let places = [prefix, own].into_iter().flat_map(|paged| (0..paged.tokens).map(move |at| self.place(paged, at)));
        let tokens: Vec<u32> = places.map(|place| self.places[&place]).collect();
        if self.capacity.slots.is_some() {
            assert_eq!(self.state(cache), tokens);
        }
        tokens
    }

    fn feed(&mut self, cache: KvCache<'_>, token: u32) {
        self.places.insert(self.place(cache.own, cache.own.tokens), token);
        if let Some(slots) = self.capacity.slots {
            assert!((cache.own.slot as usize) < slots, "slot {} is outside the pool", cache.own.slot);
            self.states.insert(cache.own.slot, [self.state(cache), vec![token]].concat());
        }
    }
}

impl Engine for PagedEngine {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn append(&mut self, appends: &[Append<'_>]) -> Result<()> {
        let tokens: usize = appends.iter().map(|append| append.tokens.len()).sum();
        assert!(tokens <= self.capacity.append_tokens && appends.iter().all(|append| !append.tokens.is_empty()));
        self.appended_tokens += tokens;
        appends.iter().for_each(|append| drop(self.read(append.cache)));
        for Append { cache, tokens } in appends {
            tokens.iter().enumerate().for_each(|(at, &token)| self.feed(cache.advanced(at), token));
        }
        Ok(())
    }

    fn decode(&mut self, rows: &[Row<'_>], stop_ids: &[u32]) -> Result<Burst> {
        assert!((1..=self.capacity.batch).contains(&rows.len()));
        let decode = |row: &Row<'_>| {
            let (mut context, mut token, mut sampled) = (self.read(row.cache), row.token, Vec::new());
            // A burst with drafts may end early.
            let steps = row.text.map_or(row.steps, |text| row.steps.min(1 + text.own.len() % 19));
            while sampled.len() < steps && (sampled.is_empty() || !stop_ids.contains(&token)) {
                self.feed(row.cache.advanced(sampled.len()), token);
                context.push(token);
                token = next_token(&context, row.seed, row.sampled + sampled.len());
                sampled.push(Sampled { token, logprob: -(token as f32) });
            }
            sampled
        };
        Ok(Burst { rows: rows.iter().map(decode).collect(), ..Burst::default() })
    }
}

fn tokenizer() -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    TinyModel::qwen2().write(folder.path());
    Tokenizer::open(folder.path(), 128).unwrap()
}

fn given(seed: u64, len: usize) -> Vec<u32> {
    (0..len as u64).map(|index| 30 + (draw(seed, index) % 50) as u32).collect()
}

fn turn(context: Vec<u32>, prompt_tokens: usize, seed: u64) -> Turn {
    Turn { context, prompt_tokens, max_tokens: 36, sampling: Sampling::at(1.0), seed, stop_strings: Vec::new() }
}

fn expected(turn: &Turn) -> SampledTurn {
    let (mut context, mut tokens) = (turn.context.clone(), Vec::new());
    while tokens.len() < turn.max_tokens && tokens.last() != Some(&STOP) {
        tokens.push(next_token(&context, turn.seed, tokens.len()));
        context.extend(tokens.last());
    }
    let logprobs = tokens.iter().map(|&token| -(token as f32)).collect();
    SampledTurn { truncated: tokens.last() != Some(&STOP), tokens, logprobs }
}

/// Mostly a continuation; sometimes a retry, or a rewritten history.
fn follow(last: &Turn, reply: &[u32], seed: u64) -> Turn {
    let context = match seed % 6 {
        0 => last.context.clone(),
        1 => {
            let kept = &last.context[..draw(seed, 0) as usize % last.context.len()];
            let prompt = [kept, &given(seed, 3)].concat();
            return turn(prompt.clone(), prompt.len(), seed);
        }
        _ => [&last.context, reply, &given(seed, draw(seed, 0) as usize % 20)].concat(),
    };
    turn(context, last.prompt_tokens, seed)
}

#[test]
fn any_pool_batch_and_pace_give_the_same_replies() {
    const TURNS: usize = 3;
    let (tokenizer, mut cramped) = (tokenizer(), 0);
    for case in 0..150 {
        let pick = |index, most: usize| draw(case, index) as usize % most;
        let least = (40 + TURNS * (36 + 20)).div_ceil(PAGE_TOKENS) + 1;
        let mut engine = PagedEngine::new(least + pick(0, 1 + pick(1, 80)), 1 + pick(2, 10), 1 + pick(3, 90));
        engine.capacity.slots = (case % 3 == 0).then(|| 2 + pick(5, 1 + pick(6, 20)));
        let mut scheduler = TurnScheduler::new(&mut engine, &tokenizer, &[STOP]);
        // For each conversation: its turn, how many it has had, and the burst at which its tool answers.
        let start = |owner: u64| {
            let prompt = given(owner / 3, 1 + pick(10 + owner / 3, 40));
            (turn(prompt.clone(), prompt.len(), draw(case, owner)), 0, Some(owner % 4))
        };
        let mut all: Vec<(Turn, usize, Option<u64>)> = (0..=pick(4, 9) as u64).map(start).collect();
        for burst in 0.. {
            assert!(burst < 500, "case {case} does not end");
            for (owner, (turn, _, due)) in all.iter_mut().enumerate() {
                if due.take_if(|due| *due <= burst).is_some() {
                    scheduler.submit(owner, turn.clone());
                }
            }
            for (owner, reply) in if scheduler.is_idle() { Vec::new() } else { scheduler.advance().unwrap() } {
                let (turn, count, due) = &mut all[owner];
                assert_eq!(reply, expected(turn), "case {case}");
                *count += 1;
                if *count == TURNS {
                    scheduler.forget(owner);
                } else {
                    *turn = follow(turn, &reply.tokens, draw(turn.seed, 99));
                    *due = Some(burst + turn.seed % 5);
                }
            }
            if all.iter().all(|(_, count, _)| *count == TURNS) {
                break;
            }
        }
        cramped += usize::from(scheduler.decoding.queued);
    }
    assert!((20..130).contains(&cramped), "{cramped} pools were short");
}

fn finish(scheduler: &mut TurnScheduler<'_>) -> Vec<(usize, SampledTurn)> {
    let mut ended = Vec::new();
    while !scheduler.is_idle() {
        ended.extend(scheduler.advance().unwrap());
    }
    ended
}

#[test]
fn a_prompt_is_prefilled_once_and_a_later_turn_appends_only_what_is_new() {
    let (tokenizer, mut engine) = (tokenizer(), PagedEngine::new(99, 8, 64));
    engine.capacity.slots = Some(5);
    let mut scheduler = TurnScheduler::new(&mut engine, &tokenizer, &[STOP]);
    (0..4).for_each(|owner| scheduler.submit(owner, turn(given(0, 50), 50, owner as u64)));
    for (owner, reply) in finish(&mut scheduler) {
        scheduler.submit(owner, turn([given(0, 50), reply.tokens, given(1, 7)].concat(), 50, 9));
    }
    assert_eq!(finish(&mut scheduler).len(), 4);
    assert!(!scheduler.decoding.queued);
    assert_eq!(engine.appended_tokens, 49 + 4 * 7);
}

#[test]
fn a_rewritten_reply_costs_a_recurrent_model_all_but_its_prompt() {
    for (slots, appended) in [(None, 2), (Some(2), 1 + 9 + 2)] {
        let (tokenizer, mut engine) = (tokenizer(), PagedEngine::new(98, 8, 64));
        engine.capacity.slots = slots;
        let mut scheduler = TurnScheduler::new(&mut engine, &tokenizer, &[]);
        scheduler.submit(0, turn(given(0, 50), 50, 1));
        let reply = finish(&mut scheduler).remove(0).1.tokens;
        scheduler.submit(0, turn([&given(0, 50), &reply[..9], &given(1, 3)].concat(), 50, 2));
        finish(&mut scheduler);
        assert_eq!(engine.appended_tokens, 49 + appended);
    }
}

#[test]
fn a_conversation_that_never_returns_cannot_block_the_others() {
    let (tokenizer, mut engine) = (tokenizer(), PagedEngine::new(7, 8, 64));
    let mut scheduler = TurnScheduler::new(&mut engine, &tokenizer, &[STOP]);
    for owner in 0..3 {
        let turn = turn(given(owner as u64, 60), 60, 0);
        scheduler.submit(owner, turn.clone());
        assert_eq!(finish(&mut scheduler), [(owner, expected(&turn))]);
    }
    scheduler.submit(3, turn(given(3, 200), 200, 0));
    assert!(scheduler.advance().unwrap_err().to_string().contains("7 KV pages"));
}

#[test]
fn a_stop_string_ends_the_turn_at_its_token() {
    let (tokenizer, mut engine) = (tokenizer(), PagedEngine::new(99, 8, 64));
    let mut scheduler = TurnScheduler::new(&mut engine, &tokenizer, &[]);
    let plain = turn(given(0, 5), 5, 1);
    scheduler.submit(0, plain.clone());
    let whole = finish(&mut scheduler).remove(0).1.tokens;
    let stop_strings = vec![tokenizer.decode_with_special_tokens(&whole[14..19]).unwrap()];
    scheduler.submit(0, Turn { stop_strings, ..plain });
    let cut = finish(&mut scheduler).remove(0).1;
    assert_eq!((&cut.tokens[..], cut.logprobs.len(), cut.truncated), (&whole[..19], 19, false));
}
