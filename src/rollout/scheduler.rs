//! Admits answers in order, as far as each can surely be finished, and runs them a burst at a time.

use std::mem;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::pages::{Demand, LEAD_PAGES, Pool};
use super::slots::Slots;
use super::{Answer, Decoding, Finished, Options, Progress, Request};
use crate::backend::draft::Text;
use crate::backend::{Append, Capacity, Engine, KvCache, MOST_ROW_STEPS, PAGE_TOKENS, Paged, Row, Sampling};
use crate::sequence::Sequence;

pub struct Scheduler<'a> {
    engine: &'a mut dyn Engine,
    capacity: Capacity,
    options: &'a Options<'a>,
    pool: Pool,
    slots: Slots,
    groups: Vec<Group<'a>>,
    /// The first group with answers that wait. It alone can be partly admitted.
    next_group: usize,
    /// In the order of admission, which keeps a group's rows adjacent.
    running: Vec<Running>,
    pub progress: Progress,
    pub decoding: Decoding,
}

struct Group<'a> {
    request: &'a Request<'a>,
    prefix_pages: Vec<u32>,
    /// Only until each answer has copied it, in its first burst.
    prefix_slot: Option<u32>,
    admitted: usize,
    finished: usize,
    answers: Vec<Answer>,
}

struct Running {
    group: usize,
    /// Which of the group's answers it is.
    index: usize,
    /// It ends when it has sampled this many tokens.
    limit: usize,
    pages: Vec<u32>,
    slot: u32,
    sequence: Sequence,
    /// So many of its tokens complete no stop string.
    checked: usize,
    stopped: bool,
}

impl Group<'_> {
    /// The prompt without its last token, cached once for all its answers. Each of them feeds that token itself.
    fn prefix(&self) -> &[u32] {
        &self.request.prompt[..self.request.prompt.len() - 1]
    }

    /// Each answer's tokens, to draft from. Those of an answer that has not ended are empty.
    fn finished_tokens(&self) -> Vec<&[u32]> {
        self.answers.iter().map(|answer| &answer.sequence.tokens[..]).collect()
    }

    fn waiting(&self) -> usize {
        self.request.seeds.len() - self.admitted
    }

    fn cached_prefix(&self) -> Paged<'_> {
        Paged { tokens: self.prefix().len(), pages: &self.prefix_pages, slot: self.prefix_slot.unwrap_or_default() }
    }

    /// The pages that admitting one more answer takes for the prefix.
    fn missing_pages(&self) -> usize {
        self.prefix().len().div_ceil(PAGE_TOKENS) - self.prefix_pages.len()
    }
}

impl<'a> Scheduler<'a> {
    pub fn new(engine: &'a mut dyn Engine, requests: &'a [Request<'a>], options: &'a Options<'a>) -> Result<Self> {
        ensure!(requests.iter().all(|request| !request.prompt.is_empty()), "a prompt has no tokens");
        let new_group = |request: &'a Request<'a>| {
            let answers = vec![Answer::default(); request.seeds.len()];
            Group { request, prefix_pages: Vec::new(), prefix_slot: None, admitted: 0, finished: 0, answers }
        };
        let answers = requests.iter().map(|request| request.seeds.len()).sum();
        Ok(Self {
            capacity: engine.capacity(),
            slots: Slots::new(engine.capacity().slots),
            engine,
            options,
            pool: Pool::new(),
            groups: requests.iter().map(new_group).collect(),
            next_group: 0,
            running: Vec::new(),
            progress: Progress { answers, ..Progress::default() },
            decoding: Decoding::default(),
        })
    }

    pub fn is_done(&self) -> bool {
        self.progress.finished == self.progress.answers
    }

    /// Runs one burst, and returns the groups whose last answer ended in it.
    pub fn advance(&mut self) -> Result<Vec<Finished>> {
        self.admit()?;
        self.decode()?;
        self.release_prefix_slots();
        self.cut_at_stop_strings()?;
        Ok(self.retire())
    }

    /// Starts the answers that fit, and prefills the prompts that are new among them.
    fn admit(&mut self) -> Result<()> {
        if self.next_group == self.groups.len() || self.running.len() == self.capacity.batch {
            return Ok(());
        }
        let mut demand = self.demand();
        let mut new_prefixes = Vec::new();
        while let Some(group) = self.groups.get_mut(self.next_group) {
            let wanted = group.waiting().min(self.capacity.batch - self.running.len());
            let prefix_pages = group.missing_pages();
            let free_slots = self.slots.free.saturating_sub(usize::from(prefix_pages > 0));
            let count = wanted.min(demand.room(self.capacity.pages, prefix_pages)).min(free_slots);
            self.decoding.queued |= count < wanted;
            if count > 0 && prefix_pages > 0 {
                group.prefix_pages.resize_with(prefix_pages, || self.pool.take());
                group.prefix_slot = Some(self.slots.take());
                new_prefixes.push(self.next_group);
            }
            demand.add(count, prefix_pages);
            for index in group.admitted..group.admitted + count {
                let forced = group.request.scripts.map(|scripts| scripts[index].length.max(1));
                let limit = forced.unwrap_or(usize::MAX).min(self.options.max_tokens);
                self.running.push(Running::new(self.next_group, index, limit, self.slots.take()));
            }
            group.admitted += count;
            if group.waiting() > 0 {
                break;
            }
            self.next_group += 1;
        }
        ensure!(
            !self.running.is_empty(),
            "{} KV pages cannot hold a prompt and an answer of {} tokens",
            self.capacity.pages,
            self.options.max_tokens
        );
        self.prefill(&new_prefixes)
    }

    fn demand(&self) -> Demand {
        let bursts = self.options.max_tokens.div_ceil(PAGE_TOKENS);
        let (mut answers, mut prefix_pages) = (vec![0; bursts], vec![0; bursts]);
        for rows in self.running.chunk_by(|left, right| left.group == right.group) {
            rows.iter().for_each(|row| answers[row.age()] += 1);
            if rows[0].group != self.next_group {
                let youngest = rows.iter().map(Running::age).min().unwrap_or(0);
                prefix_pages[youngest] += self.groups[rows[0].group].prefix_pages.len();
            }
        }
        // A partly admitted group keeps its prefix for the answers that wait.
        prefix_pages[0] += self.groups.get(self.next_group).map_or(0, |group| group.prefix_pages.len());
        Demand::new(&answers, &prefix_pages, if self.capacity.drafts { LEAD_PAGES } else { 0 })
    }

    fn prefill(&mut self, groups: &[usize]) -> Result<()> {
        let mut call = Vec::new();
        let mut call_tokens = 0;
        for group in groups.iter().map(|&group| &self.groups[group]) {
            let tokens = group.prefix();
            if call_tokens > 0 && call_tokens + tokens.len() > self.capacity.append_tokens {
                self.engine.append(&mem::take(&mut call))?;
                call_tokens = 0;
            }
            call_tokens += tokens.len();
            let own = Paged { tokens: 0, ..group.cached_prefix() };
            call.push(Append { cache: KvCache { prefix: Paged::default(), own }, tokens });
        }
        if call.is_empty() { Ok(()) } else { self.engine.append(&call) }
    }

    fn decode(&mut self) -> Result<()> {
        let may_draft = self.capacity.drafts && self.demand().fits(self.capacity.pages);
        for row in &mut self.running {
            let pages = (row.sequence.tokens.len() + row.steps(may_draft)).div_ceil(PAGE_TOKENS);
            row.pages.resize_with(pages, || self.pool.take());
        }
        let Options { sampling, stop_ids, .. } = *self.options;
        let of_groups = || self.running.chunk_by(|left, right| left.group == right.group);
        let finished: Vec<_> = of_groups().map(|rows| self.groups[rows[0].group].finished_tokens()).collect();
        let mut rows = Vec::new();
        for (running, finished) in of_groups().zip(&finished) {
            let group = &self.groups[running[0].group];
            let finished = may_draft.then_some(&finished[..]);
            rows.extend(running.iter().map(|row| row.for_engine(group, sampling, finished)));
        }
        let burst = self.engine.decode(&rows, stop_ids)?;
        self.decoding.count(&burst);
        ensure!(burst.rows.len() == rows.len(), "the engine decoded {} of {} rows", burst.rows.len(), rows.len());
        for (row, sampled) in self.running.iter_mut().zip(&burst.rows) {
            let due = if may_draft { 1 } else { row.steps(false) };
            sampled.iter().for_each(|step| row.sequence.push_sampled(step.token, step.logprob));
            row.stopped = sampled.last().is_some_and(|step| stop_ids.contains(&step.token));
            ensure!(row.stopped || sampled.len() >= due, "the engine ended an answer for no reason");
            self.pool.give_back(&mut row.pages.split_off(row.sequence.tokens.len().div_ceil(PAGE_TOKENS)));
            self.progress.tokens += sampled.len();
        }
        Ok(())
    }

    /// Once a whole group is admitted and has run a burst, each of its answers has a state of its own.
    fn release_prefix_slots(&mut self) {
        for row in self.running.iter().filter(|row| row.group < self.next_group) {
            if let Some(slot) = self.groups[row.group].prefix_slot.take() {
                self.slots.give_back(slot);
            }
        }
    }

    fn cut_at_stop_strings(&mut self) -> Result<()> {
        let Some(strings) = self.options.stop_text else { return Ok(()) };
        self.running.par_iter_mut().try_for_each(|row| {
            if let Some(end) = strings.end(&row.sequence.tokens, row.checked)? {
                row.sequence.truncate(end);
                row.stopped = true;
            }
            row.checked = row.sequence.tokens.len();
            Ok(())
        })
    }

    fn retire(&mut self) -> Vec<Finished> {
        let mut finished = Vec::new();
        for mut row in self.running.extract_if(.., |row| row.has_ended()) {
            let group = &mut self.groups[row.group];
            let truncated = !row.stopped && row.sequence.sampled_tokens() == self.options.max_tokens;
            group.answers[row.index] = Answer { sequence: row.sequence, truncated, episode: None };
            group.finished += 1;
            self.progress.finished += 1;
            self.pool.give_back(&mut row.pages);
            self.slots.give_back(row.slot);
            if group.finished == group.answers.len() {
                self.pool.give_back(&mut group.prefix_pages);
                finished.push(Finished { request: row.group, answers: mem::take(&mut group.answers) });
            }
        }
        finished
    }
}

impl Running {
    fn new(group: usize, index: usize, limit: usize, slot: u32) -> Self {
        Self { group, index, limit, pages: Vec::new(), slot, sequence: Sequence::default(), checked: 0, stopped: false }
    }

    fn has_ended(&self) -> bool {
        self.stopped || self.sequence.sampled_tokens() >= self.limit
    }

    /// The pages that it has filled.
    fn age(&self) -> usize {
        self.sequence.tokens.len() / PAGE_TOKENS
    }

    /// Without drafts, a burst fills its page.
    fn steps(&self, may_draft: bool) -> usize {
        let sampled = self.sequence.tokens.len();
        let in_one_burst = if may_draft { MOST_ROW_STEPS } else { PAGE_TOKENS - sampled % PAGE_TOKENS };
        in_one_burst.min(self.limit - sampled)
    }

    /// With the group's `finished` answers, it may draft.
    fn for_engine<'a>(
        &'a self,
        group: &'a Group<'_>,
        sampling: Sampling,
        finished: Option<&'a [&'a [u32]]>,
    ) -> Row<'a> {
        let sampled = self.sequence.sampled_tokens();
        let script = group.request.scripts.map(|scripts| &scripts[self.index]);
        Row {
            cache: KvCache {
                prefix: group.cached_prefix(),
                // The prompt's last token, and all of the sequence but its newest.
                own: Paged { tokens: self.sequence.tokens.len(), pages: &self.pages, slot: self.slot },
            },
            token: *self.sequence.tokens.last().unwrap_or(&group.request.prompt[group.prefix().len()]),
            steps: self.steps(finished.is_some()),
            sampling,
            seed: group.request.seeds[self.index],
            sampled,
            text: finished.map(|finished| Text { prompt: group.request.prompt, own: &self.sequence.tokens, finished }),
            forced: script.and_then(|script| script.tokens.get(sampled..)).unwrap_or_default(),
        }
    }
}
