//! A step's scored answers, and their advantages.

use crate::recipe::Scale;
use crate::rollout::{Answer, Rollout};

#[derive(Clone, Debug)]
pub struct Sample {
    pub answer: Answer,
    pub text: String,
    /// Each reward's value, unweighted.
    pub rewards: Vec<f64>,
    /// Their weighted sum.
    pub reward: f64,
    pub advantage: f64,
}

/// One prompt's answers.
#[derive(Clone, Debug)]
pub struct Group {
    /// The problem's index in its task.
    pub problem: usize,
    pub prompt: Vec<u32>,
    pub samples: Vec<Sample>,
}

impl Group {
    pub fn has_signal(&self) -> bool {
        self.samples.iter().any(|sample| sample.reward != self.samples[0].reward)
    }

    fn rewards(&self) -> impl Iterator<Item = f64> + Clone {
        self.samples.iter().map(|sample| sample.reward)
    }
}

/// All that a step sampled.
#[derive(Debug, Default)]
pub struct Batch {
    /// The groups to train on.
    pub groups: Vec<Group>,
    /// Groups without signal whose places `refill` gave to others.
    pub replaced: Vec<Group>,
    pub graph_replays: usize,
    pub eager_steps: usize,
    /// Answers had to wait for room in the KV pool.
    pub queued: bool,
}

impl Batch {
    pub fn all_groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().chain(&self.replaced)
    }

    pub fn all_samples(&self) -> impl Iterator<Item = &Sample> {
        self.all_groups().flat_map(|group| &group.samples)
    }

    pub fn count_decoding(&mut self, rollout: &Rollout) {
        self.graph_replays += rollout.graph_replays;
        self.eager_steps += rollout.eager_steps;
        self.queued |= rollout.queued;
    }

    /// Gives the places of groups without signal to `fresh` ones, in order.
    pub fn refill(&mut self, fresh: Vec<Group>) {
        for (place, group) in self.groups.iter_mut().filter(|group| !group.has_signal()).zip(fresh) {
            self.replaced.push(std::mem::replace(place, group));
        }
    }

    pub fn assign_advantages(&mut self, scale: Scale) {
        let batch_deviation = deviation(self.groups.iter().flat_map(Group::rewards));
        // The mean of equal rewards can round to another number, so such a group keeps its exact zeros.
        for group in self.groups.iter_mut().filter(|group| group.has_signal()) {
            let centre = mean(group.rewards()).unwrap_or_default();
            let divisor = match scale {
                Scale::Group => deviation(group.rewards()) + 1e-6,
                Scale::Batch => batch_deviation + 1e-6,
                Scale::None => 1.0,
            };
            for sample in &mut group.samples {
                sample.advantage = (sample.reward - centre) / divisor;
            }
        }
    }
}

pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0_usize), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / count as f64)
}

pub fn share(flags: impl Iterator<Item = bool>) -> Option<f64> {
    mean(flags.map(f64::from))
}

/// The sample standard deviation.
fn deviation(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let (centre, count) = (mean(values.clone()).unwrap_or_default(), values.clone().count());
    (values.map(|value| (value - centre).powi(2)).sum::<f64>() / (count - 1) as f64).sqrt()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Answer `n` has `n + 1` tokens.
    pub fn group(rewards: &[f64]) -> Group {
        let sample = |(index, &reward): (usize, &f64)| Sample {
            answer: Answer { tokens: vec![7; index + 1], logprobs: vec![-1.0; index + 1], truncated: false },
            text: String::new(),
            rewards: vec![reward],
            reward,
            advantage: 0.0,
        };
        Group { problem: 0, prompt: vec![1, 2, 3], samples: rewards.iter().enumerate().map(sample).collect() }
    }

    fn advantages(groups: &[&[f64]], scale: Scale) -> Vec<f64> {
        let mut batch = Batch { groups: groups.iter().map(|rewards| group(rewards)).collect(), ..Batch::default() };
        batch.assign_advantages(scale);
        batch.all_samples().map(|sample| sample.advantage).collect()
    }

    #[test]
    fn equal_rewards_get_exactly_zero() {
        for scale in [Scale::Group, Scale::Batch, Scale::None] {
            assert_eq!(advantages(&[&[0.35; 7], &[0.1; 3]], scale), [0.0; 10]);
        }
    }

    #[test]
    fn each_scale_has_its_own_divisor() {
        let groups: [&[f64]; 2] = [&[1.0, 0.0], &[0.0, 0.0]];
        for (scale, wanted) in [(Scale::Group, 0.5_f64.sqrt()), (Scale::Batch, 1.0), (Scale::None, 0.5)] {
            let found = advantages(&groups, scale);
            assert!((found[0] - wanted).abs() < 1e-5 && found[1] == -found[0], "{scale:?}: {found:?}");
        }
    }

    #[test]
    fn refill_replaces_only_groups_without_signal() {
        let mut batch = Batch { groups: vec![group(&[1.0, 1.0]), group(&[1.0, 0.0])], ..Batch::default() };
        batch.refill(vec![group(&[0.0, 2.0])]);
        let rewards: Vec<_> = batch.all_samples().map(|sample| sample.reward).collect();
        assert_eq!((rewards, batch.replaced.len()), (vec![0.0, 2.0, 1.0, 0.0, 1.0, 1.0], 1));
    }
}
