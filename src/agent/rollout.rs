//! Plays a rollout's episodes: hands them to the agent, and its requests to the scheduler.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use serde_json::value::to_raw_value;

use super::live::Live;
use super::protocol::{Assignment, Ending, Report};
use super::{Agent, Event};
use crate::backend::{Engine, Sampling};
use crate::console::{self, excerpt};
use crate::data::Problem;
use crate::endpoint::{ApiError, Rules};
use crate::random;
use crate::rollout::{Answer, Finished, Progress, Rollout, TurnScheduler};
use crate::train::RewardFailed;

/// Later episodes start as these end. A GPU's batch is no larger.
const MOST_OPEN_EPISODES: usize = 1024;
/// How often signals and timeouts are looked for, while nothing happens.
const POLL: Duration = Duration::from_millis(10);
const STALL: Duration = Duration::from_secs(10);
const STALLED: &str = "some episodes have not called the model after 10 s, and the others' requests wait for them. \
    If the agent plays only a few episodes at a time, set agent.repeatable = false";
const NEVER_CALLED: &str =
    "an episode ended without a reply from the model, so it has nothing to train and is left out";

/// A problem to play once for each seed.
pub struct Task<'a> {
    pub problem: &'a Problem,
    pub seeds: &'a [u64],
}

/// Which answer of the rollout an episode is.
#[derive(Clone, Copy)]
struct Place {
    task: usize,
    /// Among that task's seeds.
    answer: usize,
}

/// One rollout in progress. An episode's number is its index in `places`.
struct Play<'a> {
    agent: &'a mut Agent,
    scheduler: TurnScheduler<'a>,
    rules: &'a Rules<'a>,
    sampling: Sampling,
    tasks: &'a [Task<'a>],
    places: Vec<Place>,
    /// So many of them have been handed to the agent.
    started: usize,
    live: BTreeMap<usize, Live>,
    /// The episode of each ticket whose result is still owed.
    owed: HashMap<u64, usize>,
    answers: Vec<Vec<Option<Answer>>>,
    bursts: u64,
    watch: &'a mut dyn FnMut(Progress) -> Result<()>,
}

impl Agent {
    /// As `rollout::generate_each`, with an episode for each answer.
    pub fn play(
        &mut self,
        engine: &mut dyn Engine,
        tasks: &[Task<'_>],
        rules: &Rules<'_>,
        sampling: Sampling,
        watch: &mut dyn FnMut(Progress) -> Result<()>,
        on_finished: &mut dyn FnMut(&Finished) -> Result<()>,
    ) -> Result<Rollout> {
        let mut places = Vec::new();
        for (task, Task { seeds, .. }) in tasks.iter().enumerate() {
            places.extend((0..seeds.len()).map(|answer| Place { task, answer }));
        }
        let mut play = Play {
            agent: self,
            scheduler: TurnScheduler::new(engine, rules.dialect.tokenizer, rules.dialect.stop_ids),
            rules,
            sampling,
            tasks,
            places,
            started: 0,
            live: BTreeMap::new(),
            owed: HashMap::new(),
            answers: tasks.iter().map(|task| vec![None; task.seeds.len()]).collect(),
            bursts: 0,
            watch,
        };
        let mut groups = vec![Vec::new(); tasks.len()];
        while play.open_more()? {
            let admitted = play.choose()?;
            for finished in play.retire_ended(&admitted) {
                on_finished(&finished)?;
                groups[finished.request] = finished.answers;
            }
            play.start_turns(&admitted);
            play.decode()?;
        }
        let decoding = play.scheduler.decoding;
        self.pool.end_rollout();
        self.warn_of_losses(&groups);
        Ok(Rollout { groups, decoding })
    }

    fn warn_of_losses(&mut self, groups: &[Vec<Answer>]) {
        let episodes: Vec<_> = groups.iter().flatten().filter_map(|answer| answer.episode.as_deref()).collect();
        let failures: Vec<_> = episodes.iter().filter_map(|episode| episode.failure.as_ref()).collect();
        // If all failed, the run is about to end with the cause.
        if !failures.is_empty() && failures.len() < episodes.len() {
            console::warn(format!(
                "{} of {} episodes failed; the first, {}",
                failures.len(),
                episodes.len(),
                failures[0]
            ));
        }
        if episodes.iter().any(|episode| episode.failure.is_none() && !episode.counts()) {
            self.warn_once(NEVER_CALLED);
        }
    }
}

impl Play<'_> {
    /// Returns whether any episode is left to play.
    fn open_more(&mut self) -> Result<bool> {
        while self.started < self.places.len() && self.live.len() < MOST_OPEN_EPISODES {
            self.open(self.started, self.started % self.agent.settings.workers)?;
            self.started += 1;
        }
        Ok(!self.live.is_empty())
    }

    fn open(&mut self, number: usize, slot: usize) -> Result<()> {
        let Place { task, answer } = self.places[number];
        let Task { problem, seeds } = self.tasks[task];
        let seed = seeds[answer];
        let agent = &mut *self.agent;
        let ticket = agent.next_ticket;
        let key = agent.endpoint.grant(ticket);
        agent.next_ticket += 1;
        let line = Assignment {
            id: ticket,
            row: problem.row.as_deref(),
            base_url: &agent.endpoint.base_url,
            api_key: &key,
            // 31 bits, which every language's generators take.
            seed: random::draw(!seed, problem.number as u64) >> 33,
            messages: agent.settings.command.is_none().then_some(&problem.messages),
        };
        agent.pool.assign(slot, ticket, to_raw_value(&line)?).context(RewardFailed)?;
        self.owed.insert(ticket, number);
        self.live.insert(number, Live::new(ticket, key, seed, agent.settings.timeout(), self.bursts));
        Ok(())
    }

    /// The episodes whose next request, or end, is taken up now. Their numbers ascend.
    fn choose(&mut self) -> Result<Vec<usize>> {
        self.listen(Duration::ZERO)?;
        if self.agent.settings.repeatable { self.choose_by_counts() } else { self.choose_ready() }
    }

    /// Whichever have called or ended by now. It waits only while the engine has nothing to do.
    fn choose_ready(&mut self) -> Result<Vec<usize>> {
        let is_ready = |live: &Live| live.is_between_turns() && !live.is_silent();
        self.wait_until(|play| !play.scheduler.is_idle() || play.live.values().any(is_ready))?;
        Ok(self.numbers(is_ready))
    }

    /// Chooses without regard to timing, and then waits for each one chosen.
    ///
    /// An episode is due if it was answered before the last burst, so that its tools ran beside that burst. Those that
    /// are due go in once they are half as many as the turns that still decode, and no turn waits for a row of the batch.
    fn choose_by_counts(&mut self) -> Result<Vec<usize>> {
        let is_busy = !self.scheduler.is_idle();
        let decoding = if is_busy { self.scheduler.unfinished_rows } else { 0 };
        let due = self.numbers(|live| live.is_between_turns() && (decoding == 0 || live.answered_at < self.bursts));
        if 2 * due.len() < decoding || (is_busy && self.scheduler.was_full) {
            return Ok(Vec::new());
        }
        self.wait_until(|play| due.iter().all(|number| !play.live[number].is_silent()))?;
        Ok(due)
    }

    fn numbers(&self, test: impl Fn(&Live) -> bool) -> Vec<usize> {
        self.live.iter().filter(|(_, live)| test(live)).map(|(&number, _)| number).collect()
    }

    /// Takes out the `admitted` episodes that have ended, and returns the groups that they complete.
    fn retire_ended(&mut self, admitted: &[usize]) -> Vec<Finished> {
        let has_ended =
            |number: &usize, live: &mut Live| admitted.binary_search(number).is_ok() && live.ending.is_some();
        let ended: Vec<_> = self.live.extract_if(.., has_ended).collect();
        let dialect = &self.rules.dialect;
        let ended: Vec<_> = ended.into_par_iter().map(|(number, live)| (number, live.into_answer(dialect))).collect();
        let mut finished = Vec::new();
        for (number, answer) in ended {
            self.scheduler.forget(number);
            let place = self.places[number];
            let group = &mut self.answers[place.task];
            group[place.answer] = Some(answer);
            if group.iter().all(Option::is_some) {
                finished
                    .push(Finished { request: place.task, answers: mem::take(group).into_iter().flatten().collect() });
            }
        }
        finished
    }

    /// Renders and tokenizes the next request of each `admitted` episode, on all cores, and submits it.
    fn start_turns(&mut self, admitted: &[usize]) {
        let Self { rules, sampling, bursts, .. } = *self;
        let max_turns = self.agent.settings.max_turns;
        let asking: Vec<_> =
            self.live.iter_mut().filter(|(number, _)| admitted.binary_search(number).is_ok()).collect();
        let start =
            |(&number, live): (&usize, &mut Live)| Some((number, live.start_turn(rules, max_turns, sampling, bursts)?));
        let turns: Vec<_> = asking.into_par_iter().filter_map(start).collect();
        for (number, turn) in turns {
            self.scheduler.submit(number, turn);
        }
    }

    fn decode(&mut self) -> Result<()> {
        if !self.scheduler.is_idle() {
            self.bursts += 1;
            for (number, sampled) in self.scheduler.advance()? {
                let live = self.live.get_mut(&number).expect("an episode outlasts its turns");
                live.end_turn(&self.rules.dialect, sampled, self.bursts)?;
            }
        }
        self.report()
    }

    fn report(&mut self) -> Result<()> {
        let finished = self.started - self.live.len();
        (self.watch)(Progress { finished, answers: self.places.len(), tokens: self.scheduler.sampled_tokens })
    }

    fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !holds(self) {
            self.listen(POLL)?;
            self.report()?;
            if self.agent.settings.repeatable && start.elapsed() > STALL && self.only_some_have_called() {
                self.agent.warn_once(STALLED);
            }
        }
        self.scheduler.decoding.agent_wait += start.elapsed();
        Ok(())
    }

    fn only_some_have_called(&self) -> bool {
        let playing = || self.live.values().filter(|live| live.ending.is_none());
        playing().any(Live::has_called) && !playing().all(Live::has_called)
    }

    /// Handles the events that have come, after waiting up to `patience` for the first. Then ends overdue episodes.
    fn listen(&mut self, patience: Duration) -> Result<()> {
        let first = self.agent.events.recv_timeout(patience).ok();
        let now = Instant::now();
        for event in first.into_iter().chain(self.agent.events.try_iter()).collect::<Vec<_>>() {
            match event {
                Event::Call(call) => match call.ticket.and_then(|ticket| self.owed.get(&ticket)) {
                    Some(number) => {
                        self.agent.has_worked = true;
                        self.live.get_mut(number).expect("it has not ended").receive(*call);
                    }
                    None => call.responder.refuse(ApiError::wrong_key()),
                },
                Event::Line(line) => self.read(&line).context(RewardFailed)?,
                Event::Exit { serial, how } => self.recover(serial, &how)?,
            }
        }
        for number in self.numbers(|live| live.is_overdue(now)) {
            let ticket = self.live[&number].ticket;
            self.agent.pool.release(ticket, true);
            self.end(ticket, Err(format!("it ran past agent.timeout_s = {}", self.agent.settings.timeout_s)));
        }
        Ok(())
    }

    fn read(&mut self, line: &[u8]) -> Result<()> {
        match Report::parse(line) {
            Some(Report::Ready) => {}
            Some(Report::Fatal(cause)) => bail!("the agent cannot go on: {cause}"),
            Some(Report::Ended { ticket, ending }) if ticket < self.agent.next_ticket => {
                self.agent.has_worked = true;
                self.end(ticket, ending);
            }
            _ => bail!(
                "the agent wrote {}, which is not {{\"id\": an episode's id, \"reward\": a finite number or null}}. \
                 Other output belongs on standard error",
                excerpt(String::from_utf8_lossy(line).trim_end())
            ),
        }
        Ok(())
    }

    /// An episode that has timed out may still report, which changes nothing.
    fn end(&mut self, ticket: u64, ending: Ending) {
        let Some(number) = self.owed.remove(&ticket) else { return };
        let row = self.tasks[self.places[number].task].problem.number;
        let live = self.live.get_mut(&number).expect("it has not ended");
        live.ending = Some(ending.map_err(|cause| format!("on row {row}: {cause}")));
        self.agent.endpoint.revoke(&live.key);
        self.agent.pool.release(ticket, false);
    }

    /// A process takes all its episodes with it. They start again, half in each of two new processes, until the one
    /// at fault is alone.
    fn recover(&mut self, serial: u64, how: &str) -> Result<()> {
        let tickets = self.agent.pool.remove_exited(serial);
        let may_restart = tickets.len() > 1 && self.agent.has_worked;
        let slots = if may_restart { self.agent.pool.spare_slots() } else { None };
        for (index, &ticket) in tickets.iter().enumerate() {
            let number = self.owed[&ticket];
            self.end(ticket, Err(format!("the agent's process {how}")));
            if let Some(slots) = slots {
                self.scheduler.forget(number);
                self.open(number, slots[2 * index / tickets.len()])?;
            }
        }
        Ok(())
    }
}
