//! One reward at work.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use regex::Regex;

use super::command;
use super::grader::MathGrader;
use super::pool::Pool;
use super::python::{self, Function};
use super::round::{Attempt, Attempts, Round};
use super::score::Score;
use super::settings::{self, RewardKind, RewardSettings};
use crate::recipe::Recipe;
use crate::workers::Program;

pub enum Scorer {
    Math,
    Regex(Regex),
    Length { soft_limit: usize, max_tokens: usize },
    Remote(Remote),
}

/// A reward that other processes compute.
pub struct Remote {
    /// `None` for a command.
    function: Option<Function>,
    /// Its place among the pools.
    pool: usize,
    workers: usize,
    /// The first id of each group that has been sent, by the group's place in the round.
    sent: BTreeMap<usize, usize>,
}

impl Scorer {
    /// `earlier` are those of the recipe's rewards before this one. Adds to `pools` if it needs processes of its own.
    pub fn start(reward: &RewardSettings, recipe: &Recipe, earlier: &[Self], pools: &mut Vec<Pool>) -> Result<Self> {
        let mut add = |pool| {
            pools.push(pool);
            pools.len() - 1
        };
        let remote =
            |function, pool| Self::Remote(Remote { function, pool, workers: reward.workers(), sent: BTreeMap::new() });
        Ok(match reward.kind {
            RewardKind::Math => Self::Math,
            RewardKind::Regex => Self::Regex(settings::compile(reward.pattern.as_deref().unwrap_or_default())?),
            RewardKind::Length => Self::Length {
                soft_limit: reward.soft_limit.unwrap_or_default(),
                max_tokens: recipe.rollout.max_tokens,
            },
            RewardKind::Command => {
                let command = reward.command.as_deref().unwrap_or_default();
                let label = format!("the reward command `{}`", command.join(" "));
                let program = Program::new("reward.command", command, recipe.folder());
                remote(None, add(Pool::start(label, &program, reward.workers(), reward.timeout())?))
            }
            RewardKind::Python => {
                let in_same_file = |other: &&RewardSettings| other.python_file() == reward.python_file();
                let pool = match earlier.iter().zip(&recipe.reward).find(|(_, other)| in_same_file(other)) {
                    Some((Self::Remote(shared), _)) => shared.pool,
                    _ => add(python::start_pool(&Vec::from_iter(recipe.reward.iter().filter(in_same_file)), recipe)?),
                };
                remote(Some(Function::new(reward, recipe)), pool)
            }
        })
    }

    /// Sets the workers going on whatever the group at `place` has made ready.
    pub fn send_ready(&mut self, round: &Round, place: usize, pools: &mut [Pool]) -> Result<()> {
        let Self::Remote(Remote { function, pool, workers, sent }) = self else { return Ok(()) };
        match function {
            Some(function) => function.send_ready(&mut pools[*pool], *workers, round, place, sent),
            None => command::send_ready(&mut pools[*pool], *workers, round, place, sent),
        }
    }

    /// One for each answer of the group at `place`, once the pools have been waited for.
    pub fn scores(&mut self, round: &Round, place: usize, pools: &mut [Pool]) -> Result<Vec<Score>> {
        let Attempts { problem, answers } = &round.groups[&place];
        let each = |value: &dyn Fn(&Attempt) -> f64| answers.iter().map(|answer| value(answer).into()).collect();
        Ok(match self {
            Self::Math => {
                let grader = MathGrader::new(&problem.prompt, problem.references()).map_err(|fault| anyhow!(fault))?;
                each(&|answer| grader.accepts(&answer.completion, answer.truncated).into())
            }
            Self::Regex(pattern) => each(&|answer| pattern.is_match(&answer.completion).into()),
            Self::Length { soft_limit, max_tokens } => {
                let (limit, end) = (*soft_limit as f64, *max_tokens as f64);
                each(&|answer| ((limit - (answer.ids.len() - answer.earlier_ids) as f64) / (end - limit)).min(0.0))
            }
            Self::Remote(Remote { pool, sent, .. }) => {
                let first_id = sent.remove(&place).expect("every group has been sent");
                (first_id..first_id + answers.len()).map(|id| pools[*pool].take(id)).collect()
            }
        })
    }
}
