//! What an answer is worth.

mod command;
mod grader;
mod math;
mod settings;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use regex::Regex;

pub use grader::MathGrader;
pub use settings::{RewardKind, RewardSettings};

use crate::data::{Needs, Problem};
use crate::error::bad_input;
use crate::interrupt::Interrupt;
use command::{GoOn, Program};

const DEFAULT_TIMEOUT_S: f64 = 600.0;

/// One sampled answer to a problem.
#[derive(Clone, Copy)]
pub struct Attempt<'step> {
    pub problem: &'step Problem,
    pub completion: &'step str,
    pub tokens: usize,
    /// Whether it ran into `max_tokens`.
    pub truncated: bool,
}

/// What these rewards need of each data row.
pub fn needs(rewards: &[RewardSettings]) -> Needs {
    let uses = |kind| rewards.iter().any(|reward| reward.kind == kind);
    Needs { reference: uses(RewardKind::Math).then_some(MathGrader::check), row: uses(RewardKind::Command) }
}

pub struct Rewards {
    names: Vec<String>,
    weights: Vec<f64>,
    scorers: Vec<Scorer>,
    interrupt: Option<Interrupt>,
}

impl Rewards {
    /// Starts any reward programs, in `folder`. They end when this is dropped.
    pub fn start(settings: &[RewardSettings], max_tokens: usize, folder: &Path) -> Result<Self> {
        let mut names: Vec<String> = Vec::new();
        for (index, reward) in settings.iter().enumerate() {
            let earlier = settings[..index].iter().filter(|other| other.name.is_none() && other.kind == reward.kind);
            let name = reward.name.clone().unwrap_or_else(|| match earlier.count() {
                0 => reward.kind.name().to_owned(),
                count => format!("{}_{}", reward.kind.name(), count + 1),
            });
            if names.contains(&name) {
                return Err(bad_input!("two rewards have the reward.name {name:?}"));
            }
            names.push(name);
        }
        let scorers = settings.iter().map(|reward| Scorer::start(reward, max_tokens, folder)).collect::<Result<_>>()?;
        let weights = settings.iter().map(|reward| reward.weight).collect();
        Ok(Self { names, weights, scorers, interrupt: None })
    }

    /// Lets a signal end the wait for a slow reward program.
    pub fn stop_on(&mut self, interrupt: &Interrupt) {
        self.interrupt = Some(interrupt.clone());
    }

    /// One for each reward, all different.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn weights(&self) -> &[f64] {
        &self.weights
    }

    /// For each reward, one unweighted value an attempt.
    pub fn score(&mut self, attempts: &[Attempt]) -> Result<Vec<Vec<f64>>> {
        let go_on = || self.interrupt.as_ref().map_or(Ok(()), Interrupt::check);
        self.scorers.iter_mut().map(|scorer| scorer.score(attempts, &go_on)).collect()
    }
}

enum Scorer {
    Math,
    Regex(Regex),
    Length { soft_limit: usize, max_tokens: usize },
    Command(Program),
}

impl Scorer {
    fn start(reward: &RewardSettings, max_tokens: usize, folder: &Path) -> Result<Self> {
        reward.validate(max_tokens)?;
        Ok(match reward.kind {
            RewardKind::Math => Self::Math,
            RewardKind::Regex => Self::Regex(settings::compile(reward.pattern.as_deref().unwrap_or_default())?),
            RewardKind::Length => Self::Length { soft_limit: reward.soft_limit.unwrap_or_default(), max_tokens },
            RewardKind::Command => {
                let timeout = Duration::from_secs_f64(reward.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S));
                Self::Command(Program::start(reward.command.as_deref().unwrap_or_default(), folder, timeout)?)
            }
        })
    }

    fn score(&mut self, attempts: &[Attempt], go_on: GoOn) -> Result<Vec<f64>> {
        match self {
            Self::Math => math_rewards(attempts),
            Self::Regex(pattern) => {
                Ok(attempts.iter().map(|attempt| f64::from(pattern.is_match(attempt.completion))).collect())
            }
            Self::Length { soft_limit, max_tokens } => {
                let (limit, end) = (*soft_limit as f64, *max_tokens as f64);
                Ok(attempts.iter().map(|attempt| ((limit - attempt.tokens as f64) / (end - limit)).min(0.0)).collect())
            }
            Self::Command(program) => program.score(attempts, go_on),
        }
    }
}

fn math_rewards(attempts: &[Attempt]) -> Result<Vec<f64>> {
    let mut rewards = Vec::with_capacity(attempts.len());
    // A problem's attempts stand together, so its references are read once for them all.
    for group in attempts.chunk_by(|first, second| std::ptr::eq(first.problem, second.problem)) {
        let problem = group[0].problem;
        let grader = MathGrader::new(&problem.prompt, problem.references()).map_err(|fault| anyhow!(fault))?;
        rewards.extend(group.iter().map(|attempt| f64::from(grader.accepts(attempt.completion, attempt.truncated))));
    }
    Ok(rewards)
}
