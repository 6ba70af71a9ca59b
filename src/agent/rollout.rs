//! Plays a rollout's episodes: hands them to the agent, and its requests to the scheduler.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::live::{Ending, Live};
use super::{Agent, Event};
use crate::backend::{Engine, Sampling};
use crate::console::{self, excerpt};
use crate::data::Problem;
use crate::endpoint::{ApiError, Rules};
use crate::model::Message;
use crate::random;
use crate::reward::Score;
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

#[derive(Serialize)]
struct Assignment<'a> {
    id: u64,
    row: Option<&'a RawValue>,
    base_url: &'a str,
    api_key: &'a str,
    seed: u64,
    /// The row's prompt, for the Python runner.
    #[serde(skip_serializing_if = "Option::is_none")]
    messages: Option<&'a [Message]>,
}

#[derive(Deserialize)]
struct Line {
    id: Option<u64>,
    error: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// An episode's number is its place among all of the rollout's.
struct Play<'a> {
    agent: &'a mut Agent,
    scheduler: TurnScheduler<'a>,
    rules: &'a Rules<'a>,
    sampling: Sampling,
    tasks: &'a [Task<'a>],
    /// Each episode's task, and its place among that task's seeds.
    places: Vec<(usize, usize)>,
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
        let places = tasks.iter().enumerate().flat_map(|(at, task)| (0..task.seeds.len()).map(move |seed| (at, seed)));
        let mut play = Play {
            agent: self,
            scheduler: TurnScheduler::new(engine, rules.dialect.tokenizer, rules.dialect.stop_ids),
            rules,
            sampling,
            tasks,
            places: places.collect(),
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
            for finished in play.admit(&admitted) {
                on_finished(&finished)?;
                groups[finished.request] = finished.answers;
            }
            play.decode()?;
        }
        let decoding = play.scheduler.decoding;
        self.crew.end_rollout();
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
        let (agent, (task, place)) = (&mut *self.agent, self.places[number]);
        let (problem, seed) = (self.tasks[task].problem, self.tasks[task].seeds[place]);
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
        agent.crew.assign(slot, ticket, to_raw_value(&line)?).context(RewardFailed)?;
        self.owed.insert(ticket, number);
        self.live.insert(number, Live::new(ticket, key, seed, agent.settings.timeout(), self.bursts));
        Ok(())
    }

    /// The episodes whose next request, or end, is taken up now.
    ///
    /// A repeatable run chooses them by counts alone, and then waits for each. It takes those that were answered before
    /// the last burst, so that their tools ran beside it, once they are half as many as the turns that still decode,
    /// and no turn waits for a row of the batch.
    fn choose(&mut self) -> Result<Vec<usize>> {
        self.listen(Duration::ZERO)?;
        if !self.agent.settings.repeatable {
            let is_ready = |live: &Live| live.is_between_turns() && !live.is_silent();
            self.wait_until(|play| !play.scheduler.is_idle() || play.live.values().any(is_ready))?;
            return Ok(self.numbers(is_ready));
        }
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

    /// Starts their turns, and returns the groups that their ends complete. `numbers` ascend.
    fn admit(&mut self, numbers: &[usize]) -> Vec<Finished> {
        let is_admitted = |number: &usize| numbers.binary_search(number).is_ok();
        let ended: Vec<_> =
            self.live.extract_if(.., |number, live| is_admitted(number) && live.ending.is_some()).collect();
        let dialect = &self.rules.dialect;
        let ended: Vec<_> = ended.into_par_iter().map(|(number, live)| (number, live.into_answer(dialect))).collect();
        let mut finished = Vec::new();
        for (number, answer) in ended {
            self.scheduler.forget(number);
            let (request, place) = self.places[number];
            let group = &mut self.answers[request];
            group[place] = Some(answer);
            if group.iter().all(Option::is_some) {
                finished.push(Finished { request, answers: mem::take(group).into_iter().flatten().collect() });
            }
        }

        let (rules, max_turns, sampling, bursts) =
            (self.rules, self.agent.settings.max_turns, self.sampling, self.bursts);
        let asking: Vec<_> = self.live.iter_mut().filter(|(number, _)| is_admitted(number)).collect();
        let start =
            |(&number, live): (&usize, &mut Live)| Some((number, live.start_turn(rules, max_turns, sampling, bursts)?));
        let turns: Vec<_> = asking.into_par_iter().filter_map(start).collect();
        turns.into_iter().for_each(|(number, turn)| self.scheduler.submit(number, turn));
        finished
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
        let (finished, answers) = (self.started - self.live.len(), self.places.len());
        (self.watch)(Progress { finished, answers, tokens: self.scheduler.sampled_tokens })
    }

    fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !holds(self) {
            self.listen(POLL)?;
            self.report()?;
            let playing = || self.live.values().filter(|live| live.ending.is_none());
            let only_some_called = || playing().any(Live::has_called) && !playing().all(Live::has_called);
            if self.agent.settings.repeatable && start.elapsed() > STALL && only_some_called() {
                self.agent.warn_once(STALLED);
            }
        }
        self.scheduler.decoding.agent_wait += start.elapsed();
        Ok(())
    }

    /// Takes in all that has happened, after waiting so long for the first of it.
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
            let (ticket, seconds) = (self.live[&number].ticket, self.agent.settings.timeout_s);
            self.agent.crew.release(ticket, true);
            self.end(ticket, Err(format!("it ran past agent.timeout_s = {seconds}")));
        }
        Ok(())
    }

    fn read(&mut self, line: &[u8]) -> Result<()> {
        let (ticket, ending) = match serde_json::from_slice(line) {
            Ok(Line { id: None, rest, .. }) if rest.contains_key("ready") => return Ok(()),
            Ok(Line { id: None, error: Some(cause), .. }) => bail!("the agent cannot go on: {cause}"),
            Ok(Line { id, error: Some(cause), .. }) => (id, Some(Err(cause))),
            Ok(Line { id, rest, .. }) => (id, Score::from_reply(rest).map(Ok)),
            Err(_) => (None, None),
        };
        let Some((ticket, ending)) = ticket.filter(|&ticket| ticket < self.agent.next_ticket).zip(ending) else {
            bail!(
                "the agent wrote {}, which is not {{\"id\": an episode's id, \"reward\": a finite number or null}}. \
                 Other output belongs on standard error",
                excerpt(String::from_utf8_lossy(line).trim_end())
            );
        };
        self.agent.has_worked = true;
        self.end(ticket, ending);
        Ok(())
    }

    /// An episode that has timed out may still report, which changes nothing.
    fn end(&mut self, ticket: u64, ending: Ending) {
        let Some(number) = self.owed.remove(&ticket) else { return };
        let row = self.tasks[self.places[number].0].problem.number;
        let live = self.live.get_mut(&number).expect("it has not ended");
        live.ending = Some(ending.map_err(|cause| format!("on row {row}: {cause}")));
        self.agent.endpoint.revoke(&live.key);
        self.agent.crew.release(ticket, false);
    }

    /// A process takes all its episodes with it. They start again, half in each of two new processes, until the one
    /// at fault is alone.
    fn recover(&mut self, serial: u64, how: &str) -> Result<()> {
        let tickets = self.agent.crew.remove_exited(serial);
        let may_restart = tickets.len() > 1 && self.agent.has_worked;
        let slots = if may_restart { self.agent.crew.spare_slots() } else { None };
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
