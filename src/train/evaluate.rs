//! Greedy accuracy, with the engine's weights.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::batch::Sample;
use super::metrics::each_reward;
use super::statistics::{mean, share};
use super::task::{Draw, ProblemSet, Task, Watch};
use crate::backend::Engine;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evaluation {
    /// The mean of the first reward, unweighted.
    pub accuracy: f64,
    pub problems: usize,
    /// A share of the answers.
    pub truncated: f64,
    /// Empty where `accuracy` is the only reward.
    #[serde(flatten, skip_deserializing)]
    each_reward: Map<String, Value>,
}

pub fn evaluate(engine: &mut dyn Engine, mut set: ProblemSet<'_>, watch: &mut Watch<'_>) -> Result<Evaluation> {
    let draws: Vec<_> = (0..set.problems.len()).map(|problem| Draw { problem, seeds: vec![0] }).collect();
    let rollout = set.roll_out(engine, &draws, watch)?;
    let groups = set.score(&draws, rollout.groups)?;
    let samples: Vec<&Sample> = groups.iter().flat_map(|group| &group.samples).collect();
    let names = set.reward_names();
    Ok(Evaluation {
        accuracy: mean(samples.iter().map(|sample| sample.rewards[0])).unwrap_or_default(),
        problems: samples.len(),
        truncated: share(samples.iter().map(|sample| sample.answer.truncated)).unwrap_or_default(),
        each_reward: if names.len() > 1 { each_reward(&names, &samples) } else { Map::new() },
    })
}
