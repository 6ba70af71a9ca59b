//! Admits answers in order, as far as each can surely be finished, and runs them a burst at a time.

use std::mem;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::pages::{Demand, Pool};
use super::{Answer, Options, Progress, Request, Rollout};
use crate::backend::{Capacity, Engine, PAGE_TOKENS, Prefix, Row, Sampling};

pub struct Scheduler<'a> {
    capacity: Capacity,
    options: &'a Options<'a>,
    pool: Pool,
    groups: Vec<Group<'a>>,
    /// The first group with answers that wait. It alone can be partly admitted.
    next_group: usize,
    /// In the order of admission, which keeps a group's rows adjacent.
    running: Vec<Running>,
    pub progress: Progress,
    pub rollout: Rollout,
}

struct Group<'a> {
    request: &'a Request<'a>,
    prefix_pages: Vec<u32>,
    admitted: usize,
    finished: usize,
}

struct Running {
    group: usize,
    /// Which of the group's answers it is.
    index: usize,
    limit: usize,
    pages: Vec<u32>,
    answer: Answer,
    stopped: bool,
}

impl Group<'_> {
    fn prefix(&self) -> Prefix<'_> {
        Prefix { tokens: &self.request.prompt[..self.request.prompt.len() - 1], pages: &self.prefix_pages }
    }

    fn waiting(&self) -> usize {
        self.request.seeds.len() - self.admitted
    }

    /// The pages that admitting one more answer takes for the prefix.
    fn missing_pages(&self) -> usize {
        self.prefix().tokens.len().div_ceil(PAGE_TOKENS) - self.prefix_pages.len()
    }
}

impl<'a> Scheduler<'a> {
    pub fn new(capacity: Capacity, requests: &'a [Request<'a>], options: &'a Options<'a>) -> Result<Self> {
        ensure!(requests.iter().all(|request| !request.prompt.is_empty()), "a prompt has no tokens");
        let new_group = |request| Group { request, prefix_pages: Vec::new(), admitted: 0, finished: 0 };
        let unanswered = requests.iter().map(|request| vec![Answer::default(); request.seeds.len()]);
        let answers = requests.iter().map(|request| request.seeds.len()).sum();
        Ok(Self {
            capacity,
            options,
            pool: Pool::new(),
            groups: requests.iter().map(new_group).collect(),
            next_group: 0,
            running: Vec::new(),
            progress: Progress { answers, ..Progress::default() },
            rollout: Rollout { groups: unanswered.collect(), ..Rollout::default() },
        })
    }

    pub fn is_done(&self) -> bool {
        self.progress.finished == self.progress.answers
    }

    /// Starts the answers that fit, and prefills the prompts that are new among them.
    pub fn admit(&mut self, engine: &mut dyn Engine) -> Result<()> {
        if self.next_group == self.groups.len() || self.running.len() == self.capacity.batch {
            return Ok(());
        }
        let mut demand = self.demand();
        let mut new_prefixes = Vec::new();
        while let Some(group) = self.groups.get_mut(self.next_group) {
            let wanted = group.waiting().min(self.capacity.batch - self.running.len());
            let prefix_pages = group.missing_pages();
            let count = wanted.min(demand.room(self.capacity.pages, prefix_pages));
            self.rollout.queued |= count < wanted;
            if count > 0 && prefix_pages > 0 {
                group.prefix_pages.resize_with(prefix_pages, || self.pool.take());
                new_prefixes.push(self.next_group);
            }
            demand.add(count, prefix_pages);
            for index in group.admitted..group.admitted + count {
                let forced = group.request.forced_lengths.map(|lengths| lengths[index].max(1));
                let limit = forced.unwrap_or(usize::MAX).min(self.options.max_tokens);
                let (pages, answer) = Default::default();
                self.running.push(Running { group: self.next_group, index, limit, pages, answer, stopped: false });
            }
            group.admitted += count;
            if group.waiting() > 0 {
                break;
            }
            self.next_group += 1;
        }
        let (pages, max_tokens) = (self.capacity.pages, self.options.max_tokens);
        ensure!(!self.running.is_empty(), "{pages} KV pages cannot hold a prompt and an answer of {max_tokens} tokens");
        self.prefill(engine, &new_prefixes)
    }

    fn demand(&self) -> Demand {
        let bursts = self.options.max_tokens.div_ceil(PAGE_TOKENS);
        let (mut answers, mut prefix_pages) = (vec![0; bursts], vec![0; bursts]);
        for rows in self.running.chunk_by(|left, right| left.group == right.group) {
            rows.iter().for_each(|row| answers[row.pages.len()] += 1);
            let youngest = &rows[rows.len() - 1];
            if youngest.group != self.next_group {
                prefix_pages[youngest.pages.len()] += self.groups[youngest.group].prefix_pages.len();
            }
        }
        // A partly admitted group keeps its prefix for the answers that wait.
        prefix_pages[0] += self.groups[self.next_group].prefix_pages.len();
        Demand::new(&answers, &prefix_pages)
    }

    fn prefill(&self, engine: &mut dyn Engine, groups: &[usize]) -> Result<()> {
        let (mut call, mut tokens) = (Vec::new(), 0);
        for prefix in groups.iter().map(|&group| self.groups[group].prefix()) {
            if tokens > 0 && tokens + prefix.tokens.len() > self.capacity.prefill_tokens {
                engine.prefill(&mem::take(&mut call))?;
                tokens = 0;
            }
            tokens += prefix.tokens.len();
            call.push(prefix);
        }
        if call.is_empty() { Ok(()) } else { engine.prefill(&call) }
    }

    /// Runs one burst, and retires the answers that ended in it.
    pub fn decode(&mut self, engine: &mut dyn Engine) -> Result<()> {
        self.running.iter_mut().for_each(|row| row.pages.push(self.pool.take()));
        let Options { temperature, stop_ids, stop_text, .. } = *self.options;
        let rows: Vec<Row<'_>> = self.running.iter().map(|row| row.for_engine(&self.groups[row.group])).collect();
        let burst = engine.decode(&rows, Sampling { temperature, stop_ids })?;
        self.rollout.graph_replays += burst.graph_replays;
        self.rollout.eager_steps += burst.eager_steps;
        ensure!(burst.rows.len() == rows.len(), "the engine decoded {} of {} rows", burst.rows.len(), rows.len());
        for (row, sampled) in self.running.iter_mut().zip(&burst.rows) {
            row.answer.tokens.extend(sampled.iter().map(|step| step.token));
            row.answer.logprobs.extend(sampled.iter().map(|step| step.logprob));
            row.stopped = sampled.last().is_some_and(|step| stop_ids.contains(&step.token));
            ensure!(row.has_ended() || sampled.len() == PAGE_TOKENS, "the engine ended an answer for no reason");
            self.progress.tokens += sampled.len();
        }
        if let Some(strings) = stop_text {
            self.running.par_iter_mut().try_for_each(|row| -> Result<()> {
                if let Some(end) = strings.end(&row.answer.tokens, (row.pages.len() - 1) * PAGE_TOKENS)? {
                    row.answer.tokens.truncate(end);
                    row.answer.logprobs.truncate(end);
                    row.stopped = true;
                }
                Ok(())
            })?;
        }
        self.retire();
        Ok(())
    }

    fn retire(&mut self) {
        for mut row in self.running.extract_if(.., |row| row.has_ended()) {
            let group = &mut self.groups[row.group];
            group.finished += 1;
            self.progress.finished += 1;
            self.pool.give_back(&mut row.pages);
            if group.finished == group.request.seeds.len() {
                self.pool.give_back(&mut group.prefix_pages);
            }
            row.answer.truncated = !row.stopped && row.answer.tokens.len() == self.options.max_tokens;
            self.rollout.groups[row.group][row.index] = row.answer;
        }
    }
}

impl Running {
    fn has_ended(&self) -> bool {
        self.stopped || self.answer.tokens.len() >= self.limit
    }

    fn for_engine<'a>(&'a self, group: &'a Group<'_>) -> Row<'a> {
        let prompt = group.request.prompt;
        Row {
            prefix: group.prefix(),
            token: *self.answer.tokens.last().unwrap_or(&prompt[prompt.len() - 1]),
            generated: self.answer.tokens.len(),
            pages: &self.pages,
            limit: self.limit,
            seed: group.request.seeds[self.index],
        }
    }
}
