//! The workers of a reward, and the scores that they owe.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::score::Score;
use crate::console::excerpt;
use crate::error::BadInput;
use crate::workers::{Event, Program, Workers};

/// An error from it ends the wait for the workers.
pub type GoOn<'run> = &'run dyn Fn() -> Result<()>;

#[derive(Deserialize)]
struct Reply {
    id: usize,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// A worker's own account of why it cannot go on.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Failure {
    error: String,
    #[serde(default)]
    bad_input: bool,
}

pub struct Pool {
    /// What messages call it.
    label: String,
    workers: Workers,
    timeout: Duration,
    /// Ids never repeat, so a surplus reply cannot pass for one of the next round.
    next_id: usize,
    owed: BTreeSet<usize>,
    scores: BTreeMap<usize, Score>,
}

impl Pool {
    pub fn start(label: String, program: &Program, workers: usize, timeout: Duration) -> Result<Self> {
        let workers = Workers::start(program, workers)?;
        Ok(Self { label, workers, timeout, next_id: 0, owed: BTreeSet::new(), scores: BTreeMap::new() })
    }

    /// Sends a line that has no reply.
    pub fn tell(&self, worker: usize, message: &impl Serialize) -> Result<()> {
        self.workers.send(worker, message)
    }

    /// Sends a request for the scores of `count` answers. Returns the first of their ids, which `request` is given too.
    pub fn ask<R: Serialize>(
        &mut self,
        worker: usize,
        count: usize,
        request: impl FnOnce(usize) -> R,
    ) -> Result<usize> {
        let first_id = self.next_id;
        self.next_id += count;
        self.owed.extend(first_id..self.next_id);
        self.workers.send(worker, &request(first_id))?;
        Ok(first_id)
    }

    /// Until no score is owed.
    pub fn wait(&mut self, go_on: GoOn) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        while !self.owed.is_empty() {
            let event = self.workers.poll();
            go_on()?;
            match event {
                Some((_, Event::Line(line))) => self.accept(&line)?,
                Some((_, Event::Ended(how))) => bail!("{} {how}, {}", self.label, self.progress()),
                None if Instant::now() < deadline => {}
                None => bail!(
                    "{} ran past reward.timeout_s = {}, {}. Is it stuck, or does it not flush each line?",
                    self.label,
                    self.timeout.as_secs_f64(),
                    self.progress()
                ),
            }
        }
        Ok(())
    }

    /// After `wait`.
    pub fn take(&mut self, id: usize) -> Score {
        self.scores.remove(&id).expect("each score is waited for, and taken once")
    }

    fn accept(&mut self, line: &[u8]) -> Result<()> {
        if let Ok(Failure { error, bad_input }) = serde_json::from_slice(line) {
            return Err(if bad_input { BadInput(error).into() } else { anyhow!(error) });
        }
        let label = &self.label;
        let reply: Option<Reply> = serde_json::from_slice(line).ok();
        let Some((id, score)) = reply.and_then(|Reply { id, rest }| Some((id, Score::from_reply(rest)?))) else {
            bail!(
                "{label} wrote {}, which is not {{\"id\": the id, \"reward\": a finite number or null}}. \
                 Other output belongs on standard error",
                excerpt(String::from_utf8_lossy(line).trim_end())
            );
        };
        ensure!(id < self.next_id, "{label} answered id {id}, which it was never sent");
        ensure!(self.owed.remove(&id), "{label} answered id {id} twice");
        self.scores.insert(id, score);
        Ok(())
    }

    fn progress(&self) -> String {
        format!("after {} of {} rewards", self.scores.len(), self.scores.len() + self.owed.len())
    }
}
