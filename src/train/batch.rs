//! What a step collected: its scored answers.

use crate::rollout::{Answer, Decoding};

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

impl Sample {
    /// The tokens that the model sampled.
    pub fn tokens(&self) -> usize {
        self.answer.sequence.sampled_tokens()
    }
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

    pub fn rewards(&self) -> impl Iterator<Item = f64> + Clone {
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
    pub decoding: Decoding,
}

impl Batch {
    pub fn all_groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().chain(&self.replaced)
    }

    pub fn all_samples(&self) -> impl Iterator<Item = &Sample> {
        self.all_groups().flat_map(|group| &group.samples)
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
        let sample = |(index, &reward): (usize, &f64)| Sample {
            answer: Answer { sequence: Sequence::of(&vec![7; index + 1]), truncated: false },
            text: String::new(),
            rewards: vec![reward],
            reward,
            advantage: 0.0,
        };
        Group { problem: 0, prompt: vec![1, 2, 3], samples: rewards.iter().enumerate().map(sample).collect() }
    }

    #[test]
    fn refill_replaces_only_groups_without_signal() {
        let mut batch = Batch { groups: vec![group(&[1.0, 1.0]), group(&[1.0, 0.0])], ..Batch::default() };
        batch.add(vec![group(&[0.0, 2.0])]);
        let rewards: Vec<_> = batch.all_samples().map(|sample| sample.reward).collect();
        assert_eq!((rewards, batch.replaced.len()), (vec![0.0, 2.0, 1.0, 0.0, 1.0, 1.0], 1));
    }
}
