//! What an answer is worth.

mod command;
mod grader;
mod math;
mod pool;
mod python;
#[cfg(test)]
mod python_tests;
mod round;
mod score;
mod scorer;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::de::IgnoredAny;

pub use grader::MathGrader;
pub use round::{Attempt, Attempts};
pub use score::Score;
pub use settings::{RewardKind, RewardSettings};

use crate::data::{Needs, Problem};
use crate::error::bad_input;
use crate::interrupt::Interrupt;
use crate::recipe::Recipe;
use pool::Pool;
use round::Round;
use scorer::Scorer;

const AGENT: &str = "agent";

/// What these rewards need of each data row.
pub fn needs(rewards: &[RewardSettings]) -> Needs {
    let uses = |kind| rewards.iter().any(|reward| reward.kind == kind);
    let row = rewards.iter().any(RewardSettings::runs_elsewhere);
    Needs { reference: uses(RewardKind::Math).then_some(MathGrader::check), row, ..Needs::default() }
}

pub struct Rewards {
    names: Vec<String>,
    weights: Vec<f64>,
    /// The first name and weight are then the agent's, which has no scorer.
    has_agents_score: bool,
    scorers: Vec<Scorer>,
    pools: Vec<Pool>,
    round: Round,
    interrupt: Option<Interrupt>,
}

impl Rewards {
    /// Starts any reward programs. They end when this is dropped.
    pub fn start(recipe: &Recipe) -> Result<Self> {
        recipe.reward.iter().try_for_each(|reward| reward.validate(recipe.rollout.max_tokens))?;
        let names = names(&recipe.reward)?;
        let mut scorers = Vec::new();
        let mut pools = Vec::new();
        for reward in &recipe.reward {
            scorers.push(Scorer::start(reward, recipe, &scorers, &mut pools)?);
        }
        let weights = recipe.reward.iter().map(|reward| reward.weight).collect();
        Ok(Self { names, weights, has_agents_score: false, scorers, pools, round: Round::default(), interrupt: None })
    }

    /// Makes what each episode's agent returns the first reward.
    pub fn start_with_agents_score(&mut self) -> Result<()> {
        if self.names.iter().any(|name| name == AGENT) {
            return Err(bad_input!("a reward is named {AGENT:?}, as the agent's own is: give it another reward.name"));
        }
        self.names.insert(0, AGENT.into());
        self.weights.insert(0, 1.0);
        self.has_agents_score = true;
        Ok(())
    }

    /// A Python function is given every column of these problems' rows, as `None` where a row lacks it.
    pub fn find_columns<'a>(&mut self, problems: impl Iterator<Item = &'a Problem>) -> Result<()> {
        let mut columns = BTreeSet::new();
        for row in problems.filter_map(|problem| problem.row.as_deref()) {
            columns.extend(serde_json::from_str::<BTreeMap<String, IgnoredAny>>(row.get())?.into_keys());
        }
        self.round.columns = columns.into_iter().collect();
        Ok(())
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

    /// The answers that follow are this step's.
    pub fn begin_step(&mut self, step: u64) {
        self.round.begin(step, false);
    }

    /// The answers that follow evaluate the weights after this step.
    pub fn begin_evaluation(&mut self, step: u64) {
        self.round.begin(step, true);
    }

    /// Whether some reward is computed by other processes, which can work while the engine does.
    pub fn can_start_early(&self) -> bool {
        !self.pools.is_empty()
    }

    /// Sets those processes going on the group that will be at `place` in the next call of `score`. Never waits.
    pub fn start_early(&mut self, place: usize, group: Attempts) -> Result<()> {
        let Self { scorers, pools, round, .. } = self;
        round.groups.insert(place, group.with_prefill());
        scorers.iter_mut().try_for_each(|scorer| scorer.send_ready(round, place, pools))
    }

    /// Each group's scores: for each of its answers, one a reward.
    pub fn score(&mut self, groups: Vec<Attempts>) -> Result<Vec<Vec<Vec<Score>>>> {
        let Self { has_agents_score, scorers, pools, round, interrupt, .. } = self;
        let count = groups.len();
        round.groups = groups.into_iter().map(Attempts::with_prefill).enumerate().collect();
        round.is_complete = true;
        for place in 0..count {
            scorers.iter_mut().try_for_each(|scorer| scorer.send_ready(round, place, pools))?;
        }
        let go_on = || interrupt.as_ref().map_or(Ok(()), Interrupt::check);
        pools.iter_mut().try_for_each(|pool| pool.wait(&go_on))?;

        let mut all = Vec::with_capacity(count);
        for (&place, group) in &round.groups {
            let mut by_answer = vec![Vec::new(); group.answers.len()];
            if *has_agents_score {
                for (scores, answer) in by_answer.iter_mut().zip(&group.answers) {
                    scores.push(answer.agents_score.clone());
                }
            }
            for scorer in scorers.iter_mut() {
                let scores = scorer.scores(round, place, pools)?;
                by_answer.iter_mut().zip(scores).for_each(|(answer, score)| answer.push(score));
            }
            all.push(by_answer);
        }
        round.end();
        Ok(all)
    }
}

/// Rewards that would have one name by default are numbered.
fn names(rewards: &[RewardSettings]) -> Result<Vec<String>> {
    let mut names: Vec<String> = Vec::new();
    for (index, reward) in rewards.iter().enumerate() {
        let default = reward.default_name();
        let earlier = rewards[..index].iter().filter(|other| other.name.is_none() && other.default_name() == default);
        let name = reward.name.clone().unwrap_or_else(|| match earlier.count() {
            0 => default.to_owned(),
            count => format!("{default}_{}", count + 1),
        });
        if names.contains(&name) {
            return Err(bad_input!("two rewards have the reward.name {name:?}"));
        }
        names.push(name);
    }
    Ok(names)
}
