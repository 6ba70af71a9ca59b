//! Where prompts come from, and how their answers are scored.

use std::fmt;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::batch::{Group, Sample};
use crate::backend::{Engine, Sampling};
use crate::data::{self, Problem};
use crate::model::Model;
use crate::random::Stream;
use crate::recipe::Recipe;
use crate::reward::{Attempt, Rewards};
use crate::rollout::{self, Answer, Options, Request, Rollout, StopStrings};

/// A problem to answer once for each seed.
pub struct Draw {
    pub problem: usize,
    pub seeds: Vec<u64>,
}

pub type Watch<'a> = dyn FnMut(rollout::Progress) -> Result<()> + 'a;

/// The part of a step that differs between training and the benchmark.
pub trait Task {
    /// The problem of a run's prompt number `position`.
    fn problem_at(&self, position: u64) -> usize;

    fn roll_out(&self, engine: &mut dyn Engine, draws: &[Draw], watch: &mut Watch<'_>) -> Result<Rollout>;

    fn score(&mut self, draws: &[Draw], answers: Vec<Vec<Answer>>) -> Result<Vec<Group>>;

    fn reward_names(&self) -> Vec<String>;
}

/// Marks an error that leaves the weights sound, so that the run saves them before it ends.
#[derive(Debug)]
pub struct RewardFailed;

impl fmt::Display for RewardFailed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("cannot score the answers")
    }
}

/// A data set's problems, with the recipe's rewards.
pub struct ProblemSet<'a> {
    pub recipe: &'a Recipe,
    pub model: &'a Model,
    pub problems: &'a [Problem],
    pub rewards: &'a mut Rewards,
    pub sampling: Sampling,
}

impl Task for ProblemSet<'_> {
    fn problem_at(&self, position: u64) -> usize {
        let weights = self.recipe.data.weights.as_deref();
        data::problem_at(Stream::Order.seed(self.recipe.seed), self.problems, weights, position)
    }

    fn roll_out(&self, engine: &mut dyn Engine, draws: &[Draw], watch: &mut Watch<'_>) -> Result<Rollout> {
        let request = |draw: &Draw| Request {
            prompt: &self.problems[draw.problem].prompt_ids,
            seeds: draw.seeds.clone(),
            forced_lengths: None,
        };
        let options = Options {
            max_tokens: self.recipe.rollout.max_tokens,
            sampling: self.sampling,
            stop_ids: &self.model.stop_ids,
            stop_text: StopStrings::new(&self.model.tokenizer, &self.recipe.rollout.stop),
        };
        rollout::generate(engine, &draws.iter().map(request).collect::<Vec<_>>(), &options, watch)
    }

    fn score(&mut self, draws: &[Draw], answers: Vec<Vec<Answer>>) -> Result<Vec<Group>> {
        let (model, problems) = (self.model, self.problems);
        let unscored = |(draw, answers): (&Draw, Vec<Answer>)| {
            let samples = answers.into_iter().map(|answer| {
                let text = completion(model, &answer.sequence.tokens)?;
                Ok(Sample { answer, text, rewards: Vec::new(), reward: 0.0, advantage: 0.0 })
            });
            let prompt = problems[draw.problem].prompt_ids.clone();
            Ok(Group { problem: draw.problem, prompt, samples: samples.collect::<Result<_>>()? })
        };
        let mut groups: Vec<Group> = draws.par_iter().zip(answers).map(unscored).collect::<Result<_>>()?;

        let attempts = groups.iter().flat_map(|group| {
            group.samples.iter().map(|sample| Attempt {
                problem: &problems[group.problem],
                completion: &sample.text,
                tokens: sample.tokens(),
                truncated: sample.answer.truncated,
            })
        });
        let values = self.rewards.score(&attempts.collect::<Vec<_>>()).context(RewardFailed)?;
        let weights = self.rewards.weights();
        for (index, sample) in groups.iter_mut().flat_map(|group| &mut group.samples).enumerate() {
            sample.rewards = values.iter().map(|reward| reward[index]).collect();
            sample.reward = sample.rewards.iter().zip(weights.iter()).map(|(value, weight)| value * weight).sum();
        }
        Ok(groups)
    }

    fn reward_names(&self) -> Vec<String> {
        self.rewards.names().to_vec()
    }
}

/// An answer's text, without its stop token.
fn completion(model: &Model, tokens: &[u32]) -> Result<String> {
    let stopped = tokens.last().is_some_and(|last| model.stop_ids.contains(last));
    model.tokenizer.decode(&tokens[..tokens.len() - usize::from(stopped)])
}
