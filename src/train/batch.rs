//! What a step collected: its scored answers.

use serde_json::{Map, Value};

use crate::agent::Episode;
use crate::data::Problem;
use crate::reward::Score;
use crate::rollout::{Answer, Decoding};

#[derive(Clone, Debug)]
pub struct Sample {
    pub answer: Answer,
    pub text: String,
    /// One for each reward.
    pub scores: Vec<Score>,
    /// Their weighted sum. `None` leaves the answer out of its group, and of the loss.
    pub reward: Option<f64>,
    pub advantage: f64,
}

impl Sample {
    /// Not yet scored.
    pub fn new(answer: Answer, text: String) -> Self {
        Self { answer, text, scores: Vec::new(), reward: None, advantage: 0.0 }
    }

    /// Scored by a single reward.
    pub fn with_reward(answer: Answer, reward: f64) -> Self {
        Self { scores: vec![reward.into()], reward: Some(reward), ..Self::new(answer, String::new()) }
    }

    /// As the model saw it.
    pub fn prompt<'a>(&'a self, problem: &'a Problem) -> &'a str {
        self.answer.episode.as_ref().and_then(|episode| episode.prompt.as_deref()).unwrap_or(&problem.prompt)
    }

    /// Each reward's unweighted value, or null where it abstained.
    pub fn rewards_by_name(&self, names: &[String]) -> Map<String, Value> {
        names.iter().cloned().zip(self.scores.iter().map(|score| score.value.into())).collect()
    }

    /// The tokens that the model sampled.
    pub fn tokens(&self) -> usize {
        self.answer.sequences(&[]).map(|(_, sequence)| sequence.sampled_tokens()).sum()
    }
}

/// One prompt's answers.
#[derive(Clone, Debug)]
pub struct Group {
    /// The problem's index in its task.
    pub problem: usize,
    /// The part of the data that the problem belongs to.
    pub source: Option<String>,
    pub prompt: Vec<u32>,
    pub samples: Vec<Sample>,
}

impl Group {
    /// Sets each sample's reward from its scores. A reward that abstains for the whole group adds nothing. One that
    /// abstains for only some answers leaves those out, as their sums could not be compared with the others'.
    pub fn add_up(&mut self, weights: &[f64]) {
        let takes_part = |&reward: &usize| self.values(reward).next().is_some();
        let rewards: Vec<usize> = (0..weights.len()).filter(takes_part).collect();
        for sample in &mut self.samples {
            let terms = rewards.iter().map(|&reward| Some(sample.scores[reward].value? * weights[reward]));
            let is_lost = sample.answer.episode.as_ref().is_some_and(|episode| !episode.counts());
            sample.reward = if rewards.is_empty() || is_lost { None } else { terms.sum() };
        }
    }

    pub fn has_signal(&self) -> bool {
        let mut rewards = self.rewards();
        rewards.next().is_some_and(|first| rewards.any(|reward| reward != first))
    }

    /// Of the answers that are not left out.
    pub fn rewards(&self) -> impl Iterator<Item = f64> + Clone {
        self.samples.iter().filter_map(|sample| sample.reward)
    }

    /// One reward's unweighted values, where it did not abstain.
    pub fn values(&self, reward: usize) -> impl Iterator<Item = f64> + Clone {
        self.samples.iter().filter_map(move |sample| sample.scores.get(reward)?.value)
    }
}

/// All that a step sampled.
#[derive(Debug, Default)]
pub struct Batch {
    /// The groups to train on.
    pub groups: Vec<Group>,
    /// Groups without signal whose places `refill` gave to others.
    pub replaced: Vec<Group>,
    pub decoding: Decoding,
}

impl Batch {
    pub fn all_groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().chain(&self.replaced)
    }

    pub fn all_samples(&self) -> impl Iterator<Item = &Sample> {
        self.all_groups().flat_map(|group| &group.samples)
    }

    pub fn episodes(&self) -> impl Iterator<Item = &Episode> {
        self.all_samples().filter_map(|sample| sample.answer.episode.as_deref())
    }

    /// The first groups fill the batch. Later ones take the places of those without signal, in order.
    pub fn add(&mut self, fresh: Vec<Group>) {
        if self.groups.is_empty() {
            self.groups = fresh;
            return;
        }
        for (place, group) in self.groups.iter_mut().filter(|group| !group.has_signal()).zip(fresh) {
            self.replaced.push(std::mem::replace(place, group));
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::sequence::Sequence;

    /// Answer `n` has `n + 1` tokens.
    pub fn group(rewards: &[f64]) -> Group {
        let sample = |(index, &reward): (usize, &f64)| {
            Sample::with_reward(Answer { sequence: Sequence::of(&vec![7; index + 1]), ..Answer::default() }, reward)
        };
        Group {
            problem: 0,
            source: None,
            prompt: vec![1, 2, 3],
            samples: rewards.iter().enumerate().map(sample).collect(),
        }
    }

    #[test]
    fn an_abstention_leaves_an_answer_out_unless_the_whole_group_has_one() {
        let added_up = |values: [[Option<f64>; 2]; 3]| {
            let mut group = group(&[0.0; 3]);
            for (sample, values) in group.samples.iter_mut().zip(values) {
                sample.scores = values.map(|value| Score { value, ..Score::default() }).into();
            }
            group.add_up(&[1.0, 0.5]);
            (group.samples.iter().map(|sample| sample.reward).collect::<Vec<_>>(), group.has_signal())
        };
        let (one, two, three) = (Some(1.0), Some(2.0), Some(3.0));
        assert_eq!(added_up([[one, None], [two, None], [one, None]]), (vec![one, two, one], true));
        assert_eq!(added_up([[one, None], [two, two], [two, two]]), (vec![None, three, three], false));
        assert_eq!(added_up([[None; 2]; 3]), (vec![None; 3], false));
    }

    #[test]
    fn refill_replaces_only_groups_without_signal() {
        let mut batch = Batch { groups: vec![group(&[1.0, 1.0]), group(&[1.0, 0.0])], ..Batch::default() };
        batch.add(vec![group(&[0.0, 2.0])]);
        let rewards: Vec<_> = batch.all_groups().flat_map(Group::rewards).collect();
        assert_eq!((rewards, batch.replaced.len()), (vec![0.0, 2.0, 1.0, 0.0, 1.0, 1.0], 1));
    }
}
