//! Accuracy on held-out problems, with the engine's weights.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::batch::{Group, Sample};
use super::metrics::{each_reward, each_source};
use super::statistics::{deviation, mean, share};
use super::task::{Draw, ProblemSet, RewardFailed, Task, Watch};
use crate::agent::{EpisodeMetrics, ensure_one_succeeded};
use crate::backend::Engine;
use crate::data::Problem;
use crate::error::bad_input;
use crate::model::Message;
use crate::random::{self, Stream};
use crate::recipe::Recipe;

/// The first four figures leave out the answers for which the accuracy's reward abstained.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The mean of that reward over all answers, unweighted.
    pub accuracy: Option<f64>,
    /// Of the mean over problems: one problem's answers are not independent.
    pub standard_error: Option<f64>,
    /// The share of problems with a right answer.
    pub pass_at_k: Option<f64>,
    #[serde(flatten)]
    each_source: Map<String, Value>,
    pub problems: usize,
    /// A share of the answers.
    pub truncated: f64,
    response_tokens: f64,
    /// Empty where it would only repeat `accuracy`.
    #[serde(flatten)]
    each_reward: Map<String, Value>,
    #[serde(flatten)]
    episodes: Option<EpisodeMetrics>,
    #[serde(skip)]
    pub answers: Vec<Graded>,
}

/// One line of an evaluation's saved answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Graded {
    pub row: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    pub prompt: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    prefill: String,
    pub completion: String,
    /// The reference.
    pub answer: Option<String>,
    /// The one that is the accuracy, unweighted.
    pub reward: Option<f64>,
    #[serde(default)]
    rewards: Map<String, Value>,
    #[serde(default)]
    pub truncated: bool,
    /// An episode's whole conversation.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub messages: Vec<Message>,
}

impl Graded {
    fn new(problem: &Problem, sample: &Sample, names: &[String], reward: usize) -> Self {
        Self {
            row: problem.number,
            source: problem.source.clone(),
            prompt: sample.prompt(problem).to_owned(),
            prefill: problem.prefill.clone(),
            completion: sample.text.clone(),
            answer: problem.answer.clone(),
            reward: sample.scores[reward].value,
            rewards: sample.rewards_by_name(names),
            truncated: sample.answer.truncated,
            messages: sample.answer.episode.as_ref().map_or_else(Vec::new, |episode| episode.messages.clone()),
        }
    }

    pub fn is_wrong(&self) -> bool {
        self.reward.is_some_and(|value| !is_right(value))
    }
}

fn is_right(value: f64) -> bool {
    value >= 1.0
}

/// Which of the rewards with these `names` is the accuracy.
pub fn accuracy_reward(recipe: &Recipe, names: &[String]) -> Result<usize> {
    let Some(wanted) = &recipe.eval.reward else { return Ok(0) };
    let unknown = || bad_input!("`eval.reward` is {wanted:?}, but the rewards are named {}", names.join(", "));
    names.iter().position(|name| name == wanted).ok_or_else(unknown)
}

pub fn evaluate(engine: &mut dyn Engine, mut set: ProblemSet<'_>, watch: &mut Watch<'_>) -> Result<Evaluation> {
    let draws = draws(set.recipe, set.problems.len());
    let rollout = set.roll_out(engine, &draws, watch)?;
    let mut logprobs = rollout.groups.iter().flatten().flat_map(|answer| &answer.sequence.logprobs);
    ensure!(logprobs.all(|logprob| logprob.is_finite()), "cannot evaluate: the model's logits are not finite");
    let episodes = rollout.groups.iter().flatten().filter_map(|answer| answer.episode.as_deref());
    ensure_one_succeeded(episodes).context(RewardFailed)?;
    let groups = set.score(&draws, rollout.groups)?;
    let names = set.reward_names();
    Ok(Evaluation::new(&groups, set.problems, &names, accuracy_reward(set.recipe, &names)?))
}

/// Every evaluation of a run has the same seeds, so that only the weights differ between them.
fn draws(recipe: &Recipe, problems: usize) -> Vec<Draw> {
    let draw = |problem| {
        let group_seed = random::draw(Stream::Evaluation.seed(recipe.seed), problem as u64);
        Draw::new(problem, group_seed, recipe.eval.answers)
    };
    (0..problems).map(draw).collect()
}

impl Evaluation {
    /// `reward` is the index of the one that is the accuracy.
    fn new(groups: &[Group], problems: &[Problem], names: &[String], reward: usize) -> Self {
        let samples: Vec<&Sample> = groups.iter().flat_map(|group| &group.samples).collect();
        let problem_means: Vec<f64> = groups.iter().filter_map(|group| mean(group.values(reward))).collect();
        let standard_error = || deviation(problem_means.iter().copied()) / (problem_means.len() as f64).sqrt();
        let best_values = groups.iter().filter_map(|group| group.values(reward).reduce(f64::max));
        let is_plain = |sample: &&Sample| matches!(&*sample.scores, [only] if only.is_plain());
        let graded = groups.iter().flat_map(|group| {
            group.samples.iter().map(|sample| Graded::new(&problems[group.problem], sample, names, reward))
        });
        Self {
            accuracy: mean(groups.iter().flat_map(|group| group.values(reward))),
            standard_error: (problem_means.len() > 1).then(standard_error),
            pass_at_k: share(best_values.map(is_right)),
            each_source: each_source(groups, |sample| sample.scores[reward].value),
            problems: groups.len(),
            truncated: share(samples.iter().map(|sample| sample.answer.truncated)).unwrap_or_default(),
            response_tokens: mean(samples.iter().map(|sample| sample.tokens() as f64)).unwrap_or_default(),
            each_reward: if samples.iter().all(is_plain) { Map::new() } else { each_reward(names, &samples) },
            episodes: EpisodeMetrics::of(samples.iter().filter_map(|sample| sample.answer.episode.as_deref())),
            answers: graded.collect(),
        }
    }

    /// As JSON Lines.
    pub fn answers_text(&self) -> Result<String> {
        self.answers.iter().map(|answer| Ok(serde_json::to_string(answer)? + "\n")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Append, Burst, Capacity, Row, Sampled, Sampling};
    use crate::model::Model;
    use crate::reward::{RewardKind, RewardSettings, Rewards};
    use crate::tiny_model::{EOS, TinyModel};
    use crate::train::batch::tests::group;

    /// Ends every answer at once, with this log-prob. A GPU's engine gives NaN where its logits are not finite.
    struct Stopping(f32);

    impl Engine for Stopping {
        fn capacity(&self) -> Capacity {
            Capacity { pages: 1000, slots: None, batch: 1, append_tokens: 16, drafts: false }
        }

        fn append(&mut self, _: &[Append<'_>]) -> Result<()> {
            Ok(())
        }

        fn decode(&mut self, rows: &[Row<'_>], _: &[u32]) -> Result<Burst> {
            Ok(Burst { rows: vec![vec![Sampled { token: EOS, logprob: self.0 }]; rows.len()], ..Burst::default() })
        }
    }

    #[test]
    fn figures_are_over_answers_or_problems_and_leave_abstentions_out() {
        let problems = [Problem::default()];
        let from = |source: &str, values: [f64; 3]| Group { source: Some(source.into()), ..group(&values) };
        let mut groups = [from("a", [1.0, 0.0, 0.5]), from("a", [0.0; 3]), from("b", [1.0; 3]), from("c", [1.0; 3])];
        groups[2].samples[0].scores[0].value = None;
        groups[3].samples.iter_mut().for_each(|sample| sample.scores[0].value = None);

        let found = serde_json::to_value(Evaluation::new(&groups, &problems, &["math".into()], 0)).unwrap();
        // The problems' means are 0.5, 0 and 1.
        let wanted = serde_json::json!({
            "accuracy": 3.5 / 8.0, "standard_error": 0.5 / 3_f64.sqrt(), "pass_at_k": 2.0 / 3.0, "problems": 4,
            "source/a": 0.25, "source/b": 1.0, "source/c": null, "truncated": 0.0, "response_tokens": 2.0,
            "reward/math": 3.5 / 8.0, "abstained/math": 4,
        });
        assert_eq!(found, wanted);
        let unscored = Evaluation::new(&groups[3..], &problems, &["math".into()], 0);
        assert_eq!([unscored.accuracy, unscored.standard_error, unscored.pass_at_k], [None; 3]);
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
                agent: None,
                sampling: Sampling::GREEDY,
                max_tokens: 16,
            };
            evaluate(&mut Stopping(logprob), set, &mut |_| Ok(()))
        };
        assert_eq!(evaluate_with(-1.0).unwrap().accuracy, Some(0.0));
        assert!(evaluate_with(f32::NAN).unwrap_err().to_string().contains("not finite"));
    }
}
