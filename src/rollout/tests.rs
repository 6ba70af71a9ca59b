use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};

use super::{Answer, Options, Progress, Request, Rollout, Scheduler, Script, StopStrings, generate};
use crate::backend::{Append, Burst, Capacity, Engine, KvCache, PAGE_TOKENS, Row, Sampled, Sampling};
use crate::model::Tokenizer;
use crate::random::draw;
use crate::sequence::Sequence;
use crate::tiny_model::TinyModel;

const STOP: u32 = 0;

/// Remembers who wrote each page last, and fails when a row reads a page that is no longer its own.
struct MockEngine {
    capacity: Capacity,
    /// Token number `n` of the answer with a seed.
    script: Box<dyn Fn(u64, usize) -> u32>,
    writers: HashMap<u32, Writer>,
    /// By slot. Here the second field counts tokens.
    states: HashMap<u32, Writer>,
    prefill_calls: usize,
    prefilled: HashSet<u32>,
    /// The seeds of each burst's rows.
    bursts: Vec<Vec<u64>>,
}

/// A prompt is known by its tokens, which are all the same. The second field counts its pages.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Writer {
    Prompt(u32, usize),
    Answer(u64, usize),
}

impl MockEngine {
    fn new(pages: usize, batch: usize, script: impl Fn(u64, usize) -> u32 + 'static) -> Self {
        let (capacity, script) =
            (Capacity { pages, slots: None, batch, append_tokens: 100, drafts: false }, Box::new(script));
        let (writers, states, prefill_calls, prefilled, bursts) = Default::default();
        Self { capacity, script, writers, states, prefill_calls, prefilled, bursts }
    }

    fn write(&mut self, page: u32, writer: Writer) {
        assert!((page as usize) < self.capacity.pages, "page {page} is outside the pool");
        self.writers.insert(page, writer);
    }

    fn write_state(&mut self, slot: u32, writer: Writer) {
        assert!(self.capacity.slots.is_none_or(|slots| (slot as usize) < slots), "slot {slot} is outside the pool");
        self.states.insert(slot, writer);
    }

    fn check(&self, row: &Row<'_>) {
        let KvCache { prefix, own } = row.cache;
        assert_eq!(prefix.pages.len(), prefix.tokens.div_ceil(PAGE_TOKENS));
        assert_eq!((own.pages.len(), own.tokens), ((own.tokens + row.steps).div_ceil(PAGE_TOKENS), row.sampled));
        for (index, page) in prefix.pages.iter().enumerate() {
            assert_eq!(self.writers[page], Writer::Prompt(group_of(row.seed), index));
        }
        for (index, page) in own.pages.iter().enumerate() {
            assert_eq!(self.writers[page], Writer::Answer(row.seed, index));
        }
        if let Some(slot) = row.cache.state_source() {
            let prompt = Writer::Prompt(group_of(row.seed), prefix.tokens);
            assert_eq!(self.states[&slot], if own.tokens > 0 { Writer::Answer(row.seed, own.tokens) } else { prompt });
        }
        let newest = row.sampled.checked_sub(1).map(|index| (self.script)(row.seed, index));
        assert_eq!(row.token, newest.unwrap_or(group_of(row.seed)));
    }
}

impl Engine for MockEngine {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn append(&mut self, prefixes: &[Append<'_>]) -> Result<()> {
        self.prefill_calls += 1;
        assert!(prefixes.iter().map(|prefix| prefix.tokens.len()).sum::<usize>() <= self.capacity.append_tokens);
        for prefix in prefixes {
            assert!(self.prefilled.insert(prefix.tokens[0]), "a prompt is prefilled twice");
            self.write_state(prefix.cache.own.slot, Writer::Prompt(prefix.tokens[0], prefix.tokens.len()));
            for (index, &page) in prefix.cache.own.pages.iter().enumerate() {
                self.write(page, Writer::Prompt(prefix.tokens[0], index));
            }
        }
        Ok(())
    }

    fn decode(&mut self, rows: &[Row<'_>], stop_ids: &[u32]) -> Result<Burst> {
        assert!((1..=self.capacity.batch).contains(&rows.len()));
        assert!(rows.is_sorted_by_key(|row| row.seed), "a group's rows are not adjacent");
        self.bursts.push(rows.iter().map(|row| row.seed).collect());
        for row in rows {
            for (index, &page) in
                row.cache.own.pages.iter().enumerate().skip(row.cache.own.tokens.div_ceil(PAGE_TOKENS))
            {
                self.write(page, Writer::Answer(row.seed, index));
            }
        }
        let decode = |row: &Row<'_>| {
            self.check(row);
            // With drafts, each row has a pace of its own.
            let pace = |_| 1 + draw(row.seed % 3, row.sampled as u64 / 50) as usize % (2 * row.steps);
            let steps = row.sampled..row.sampled + row.text.map_or(row.steps, pace).min(row.steps);
            let all: Vec<_> = steps.map(|n| Sampled { token: (self.script)(row.seed, n), logprob: n as f32 }).collect();
            let sampled = all.split_inclusive(|step| stop_ids.contains(&step.token)).next().unwrap().to_vec();
            self.write_state(row.cache.own.slot, Writer::Answer(row.seed, row.sampled + sampled.len()));
            sampled
        };
        Ok(Burst { rows: rows.iter().map(decode).collect(), graph_replays: 3, eager_steps: 1, accepted_drafts: 0 })
    }
}

fn group_of(seed: u64) -> u32 {
    (seed / 100) as u32
}

fn prompts(lengths: &[usize]) -> Vec<Vec<u32>> {
    lengths.iter().zip(0..).map(|(&length, group)| vec![group; length]).collect()
}

fn requests(prompts: &[Vec<u32>], answers: u64) -> Vec<Request<'_>> {
    let seeds = |group: u32| (0..answers).map(|index| u64::from(group) * 100 + index).collect();
    prompts.iter().map(|prompt| Request { prompt, seeds: seeds(prompt[0]), scripts: None }).collect()
}

fn script(length: usize) -> Script {
    Script { length, ..Script::default() }
}

fn options(max_tokens: usize) -> Options<'static> {
    Options { max_tokens, sampling: Sampling::at(1.0), stop_ids: &[STOP], stop_text: None }
}

fn run(engine: &mut MockEngine, requests: &[Request<'_>], options: &Options<'_>) -> Rollout {
    generate(engine, requests, options, &mut |_| Ok(())).unwrap()
}

#[test]
fn any_pool_and_batch_give_the_same_answers_on_pages_and_slots_of_their_own() {
    for case in 0..2000 {
        let pick = |index, most: usize| 1 + draw(case, index) as usize % most;
        let lengths: Vec<usize> = (0..pick(0, 9) as u64).map(|group| pick(10 + group, 70)).collect();
        let (max_tokens, odds) = (pick(1, 130), pick(2, 200) as u64);
        let least = (lengths.iter().max().unwrap() - 1).div_ceil(PAGE_TOKENS) + max_tokens.div_ceil(PAGE_TOKENS);
        let script = move |seed, n: usize| (draw(seed ^ case << 20, n as u64) % odds) as u32;
        let mut engine = MockEngine::new(least + pick(3, pick(4, 100)) - 1, pick(5, 30), script);
        engine.capacity.drafts = case % 2 == 1;
        engine.capacity.slots = (case % 4 >= 2).then(|| 1 + pick(7, pick(8, 30)));
        let prompts = prompts(&lengths);
        let requests = requests(&prompts, pick(6, 6) as u64);
        let expected = |&seed: &u64| {
            let all: Vec<u32> = (0..max_tokens).map(|n| script(seed, n)).collect();
            let tokens = all.split_inclusive(|&token| token == STOP).next().unwrap().to_vec();
            let logprobs = (0..tokens.len()).map(|n| n as f32).collect();
            Answer {
                sequence: Sequence { logprobs, ..Sequence::of(&tokens) },
                truncated: !tokens.contains(&STOP),
                episode: None,
            }
        };
        let expected: Vec<Vec<_>> =
            requests.iter().map(|request| request.seeds.iter().map(expected).collect()).collect();
        let rollout = run(&mut engine, &requests, &options(max_tokens));
        assert_eq!(rollout.groups, expected, "case {case}");
        assert_eq!(
            (rollout.decoding.graph_replays, rollout.decoding.eager_steps),
            (3 * engine.bursts.len(), engine.bursts.len())
        );
    }
}

#[test]
fn only_a_pool_that_is_short_counts_as_queueing() {
    let prompts = prompts(&[33; 4]);
    let exact = 4 * (2 + 3 * 4);
    for (pages, batch, queued, bursts) in [(exact, 12, false, 4), (exact - 1, 12, true, 5), (exact, 6, false, 8)] {
        let mut engine = MockEngine::new(pages, batch, |_, _| 1);
        assert_eq!(run(&mut engine, &requests(&prompts, 3), &options(64)).decoding.queued, queued);
        assert_eq!((engine.bursts.len(), engine.prefill_calls), (bursts, 2));
    }
}

#[test]
fn a_prompts_slot_is_free_again_once_its_answers_have_started() {
    let mut engine = MockEngine::new(99, 8, |_, _| 1);
    engine.capacity.slots = Some(4);
    assert!(run(&mut engine, &requests(&prompts(&[5, 5]), 2), &options(48)).decoding.queued);
    assert_eq!(engine.bursts, [&[0, 1][..], &[0, 1, 100], &[0, 1, 100], &[100, 101], &[101], &[101]]);
}

#[test]
fn a_young_answer_counts_on_the_pages_that_an_old_one_will_return() {
    // Two answers of 4 pages fit in 6 when they are two bursts apart.
    let mut engine = MockEngine::new(6, 8, |_, _| 1);
    run(&mut engine, &requests(&prompts(&[1]), 2), &options(64));
    assert_eq!(engine.bursts, [&[0][..], &[0], &[0, 1], &[0, 1], &[1], &[1]]);
}

#[test]
fn forced_lengths_end_answers_but_admit_no_more() {
    let (prompts, mut engine) = (prompts(&[1]), MockEngine::new(4, 8, |_, _| 1));
    let (mut requests, scripts) = (requests(&prompts, 3), [3, 16, 64].map(script));
    requests[0].scripts = Some(&scripts);
    let answers = run(&mut engine, &requests, &options(64)).groups.remove(0);
    let ends: Vec<_> = answers.iter().map(|answer| (answer.sequence.tokens.len(), answer.truncated)).collect();
    assert_eq!(ends, [(3, false), (16, false), (64, true)]);
    assert!(engine.bursts.iter().all(|rows| rows.len() == 1));
}

#[test]
fn a_group_is_yielded_in_the_burst_that_ends_its_last_answer() {
    let (prompts, options, mut engine) = (prompts(&[5, 5, 5]), options(64), MockEngine::new(99, 8, |_, _| 1));
    let mut requests = requests(&prompts, 2);
    let scripts = [[3, 40], [16, 2], [33, 48]].map(|lengths| lengths.map(script));
    for (request, scripts) in requests.iter_mut().zip(&scripts) {
        request.scripts = Some(scripts);
    }
    let mut scheduler = Scheduler::new(&mut engine, &requests, &options).unwrap();
    let mut burst = || scheduler.advance().unwrap().iter().map(|finished| finished.request).collect::<Vec<_>>();
    assert_eq!([burst(), burst(), burst()], [&[1][..], &[], &[0, 2]]);
    assert!(scheduler.is_done());
}

#[test]
fn a_pool_below_the_smallest_is_an_error_not_a_hang() {
    let result =
        generate(&mut MockEngine::new(4, 8, |_, _| 1), &requests(&prompts(&[2]), 1), &options(64), &mut |_| Ok(()));
    assert!(result.unwrap_err().to_string().contains("4 KV pages"));
}

#[test]
fn the_watcher_sees_progress_and_can_cancel() {
    let mut engine = MockEngine::new(99, 8, |seed, n| u32::from(seed > 0 || n < 4));
    let result = generate(&mut engine, &requests(&prompts(&[5]), 2), &options(64), &mut |progress| {
        assert_eq!(progress, Progress { finished: 1, answers: 2, tokens: 5 + 16 });
        bail!("cancelled")
    });
    assert_eq!((result.unwrap_err().to_string().as_str(), engine.bursts.len()), ("cancelled", 1));
}

#[test]
fn a_stop_string_cuts_at_the_token_that_completes_it_wherever_the_bursts_end() {
    let folder = tempfile::tempdir().unwrap();
    TinyModel::llama().byte_level().write(folder.path());
    let tokenizer = Tokenizer::open(folder.path(), 320).unwrap();
    let strings = ["</答>", " ba", "<s>"].map(String::from);
    let options = Options { stop_text: StopStrings::new(&tokenizer, &strings), ..options(40) };
    // ` bab` is one token, and `答` is three.
    for (ending, lead) in
        ["</答>", " bab", "<s>"].into_iter().flat_map(|ending| (0..42).map(move |lead| (ending, lead)))
    {
        let kept = tokenizer.encode(&format!("{}{ending}", "x".repeat(lead)), false).unwrap();
        let script = kept.clone();
        let mut engine = MockEngine::new(9, 8, move |_, n| script[n % script.len()]);
        let answer = run(&mut engine, &requests(&prompts(&[1]), 1), &options).groups.remove(0).remove(0);
        assert_eq!(answer.sequence.tokens, kept[..kept.len().min(40)]);
        assert_eq!((answer.sequence.logprobs.len(), answer.truncated), (answer.sequence.tokens.len(), kept.len() > 40));
    }
}
