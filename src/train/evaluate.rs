//! Greedy accuracy, with the engine's weights.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value};

use super::batch::Sample;
use super::metrics::{each_reward, each_source};
use super::statistics::{mean, share};
use super::task::{Draw, ProblemSet, Task, Watch};
use crate::backend::Engine;

#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The mean of the first reward, unweighted.
    pub accuracy: f64,
    pub problems: usize,
    /// A share of the answers.
    pub truncated: f64,
    /// Empty where `accuracy` says it all.
    #[serde(flatten)]
    each_reward: Map<String, Value>,
    #[serde(flatten)]
    each_source: Map<String, Value>,
}

pub fn evaluate(engine: &mut dyn Engine, mut set: ProblemSet<'_>, watch: &mut Watch<'_>) -> Result<Evaluation> {
    let draws: Vec<_> = (0..set.problems.len()).map(|problem| Draw { problem, seeds: vec![0] }).collect();
    let rollout = set.roll_out(engine, &draws, watch)?;
    let mut logprobs = rollout.groups.iter().flatten().flat_map(|answer| &answer.sequence.logprobs);
    ensure!(logprobs.all(|logprob| logprob.is_finite()), "cannot evaluate: the model's logits are not finite");
    let groups = set.score(&draws, rollout.groups)?;
    let samples: Vec<&Sample> = groups.iter().flat_map(|group| &group.samples).collect();
    let is_plain = |sample: &&Sample| matches!(&*sample.scores, [only] if only.is_plain());
    Ok(Evaluation {
        accuracy: mean(samples.iter().filter_map(|sample| sample.scores[0].value)).unwrap_or_default(),
        problems: samples.len(),
        truncated: share(samples.iter().map(|sample| sample.answer.truncated)).unwrap_or_default(),
        each_reward: if samples.iter().all(is_plain) { Map::new() } else { each_reward(&set.reward_names(), &samples) },
        each_source: each_source(&groups, |sample| sample.scores[0].value),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Append, Burst, Capacity, Row, Sampled, Sampling};
    use crate::data::Problem;
    use crate::model::Model;
    use crate::recipe::Recipe;
    use crate::reward::{RewardKind, RewardSettings, Rewards};
    use crate::tiny_model::{EOS, TinyModel};

    /// Ends every answer at once, with this log-prob. A GPU's engine gives NaN where its logits are not finite.
    struct Stopping(f32);

    impl Engine for Stopping {
        fn capacity(&self) -> Capacity {
            Capacity { pages: 1000, batch: 1, append_tokens: 16 }
        }

        fn append(&mut self, _: &[Append<'_>]) -> Result<()> {
            Ok(())
        }

        fn decode(&mut self, rows: &[Row<'_>], _: &[u32]) -> Result<Burst> {
            Ok(Burst { rows: vec![vec![Sampled { token: EOS, logprob: self.0 }]; rows.len()], ..Burst::default() })
        }
    }

    #[test]
    fn logits_that_are_not_finite_are_a_failure_and_no_accuracy() {
        let folder = tempfile::tempdir().unwrap();
        TinyModel::qwen2().write(folder.path());
        let (model, recipe) = (Model::open(folder.path()).unwrap(), Recipe::default());
        let problems = [Problem { prompt_ids: vec![5, 6], ..Problem::default() }];
        let reward = RewardSettings { kind: RewardKind::Regex, pattern: Some("b".into()), ..RewardSettings::default() };
        let mut rewards = Rewards::start(&Recipe { reward: vec![reward], ..Recipe::default() }).unwrap();
        let mut evaluate_with = |logprob| {
            let set = ProblemSet {
                recipe: &recipe,
                model: &model,
                problems: &problems,
                rewards: &mut rewards,
                sampling: Sampling::GREEDY,
            };
            evaluate(&mut Stopping(logprob), set, &mut |_| Ok(()))
        };
        assert_eq!(evaluate_with(-1.0).unwrap().accuracy, 0.0);
        assert!(evaluate_with(f32::NAN).unwrap_err().to_string().contains("not finite"));
    }
}
