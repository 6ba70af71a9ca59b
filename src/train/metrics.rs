//! What a step measures: one line of `metrics.jsonl`. `None` is written as `null`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Map, Value};

use super::batch::{Batch, Group, Sample};
use super::learn::Update;
use super::monitor::Times;
use super::statistics::{mean, share};
use crate::agent::EpisodeMetrics;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Metrics {
    pub step: u64,
    /// Seconds since 1970.
    pub timestamp: Option<f64>,
    /// A warm start has none.
    #[serde(flatten)]
    pub rollout: Option<RolloutMetrics>,
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: f64,
    pub entropy: Option<f64>,
    pub kl: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub teacher_kl: Option<f64>,
    pub clip_fraction: Option<f64>,
    pub logprob_gap: Option<f64>,
    pub loss_scale: Option<f64>,
    pub updates_skipped: usize,
    pub tokens_trained: usize,
    pub peak_memory_bytes: Option<u64>,
    #[serde(flatten)]
    pub times: Times,
}

/// These cover all that was sampled.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RolloutMetrics {
    pub reward: Option<f64>,
    #[serde(flatten)]
    pub each_reward: Map<String, Value>,
    #[serde(flatten)]
    pub each_source: Map<String, Value>,
    pub response_tokens: f64,
    pub truncated: f64,
    pub groups_all_right: f64,
    pub groups_all_wrong: f64,
    pub groups_with_signal: f64,
    #[serde(flatten)]
    pub episodes: Option<EpisodeMetrics>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_wait_s: Option<f64>,
    pub tokens_generated: usize,
    pub graph_replays: usize,
    pub eager_steps: usize,
    pub tokens_per_pass: f64,
    /// Answers had to wait for room in the KV pool.
    pub queued: bool,
}

impl RolloutMetrics {
    fn new(batch: &Batch, reward_names: &[String]) -> Self {
        let samples = |value: fn(&Sample) -> f64| mean(batch.all_samples().map(value)).unwrap_or_default();
        let groups = |test: fn(&Group) -> bool| share(batch.all_groups().map(test)).unwrap_or_default();
        Self {
            reward: mean(batch.all_groups().flat_map(Group::rewards)),
            each_reward: each_reward(reward_names, &batch.all_samples().collect::<Vec<_>>()),
            each_source: each_source(batch.all_groups(), |sample| sample.reward),
            response_tokens: samples(|sample| sample.tokens() as f64),
            truncated: samples(|sample| sample.answer.truncated.into()),
            groups_all_right: groups(|group| group.values(0).reduce(f64::min).is_some_and(|least| least >= 1.0)),
            groups_all_wrong: groups(|group| group.values(0).reduce(f64::max).is_some_and(|most| most <= 0.0)),
            groups_with_signal: groups(Group::has_signal),
            episodes: EpisodeMetrics::of(batch.episodes()),
            agent_wait_s: batch.episodes().next().map(|_| batch.decoding.agent_wait.as_secs_f64()),
            tokens_generated: batch.all_samples().map(Sample::tokens).sum(),
            graph_replays: batch.decoding.graph_replays,
            eager_steps: batch.decoding.eager_steps,
            tokens_per_pass: batch.decoding.tokens_per_pass(),
            queued: batch.decoding.queued,
        }
    }
}

impl Metrics {
    /// The updates' metrics are means over those that were applied.
    pub fn new(step: u64, batch: &Batch, reward_names: &[String], updates: &[Update]) -> Self {
        Self {
            rollout: Some(RolloutMetrics::new(batch, reward_names)),
            clip_fraction: per_token(updates, |update| Some(update.totals.clipped as f64)),
            logprob_gap: per_token(updates, |update| Some(update.totals.gap)),
            ..Self::of_updates(step, updates)
        }
    }

    /// What a step has even if it sampled nothing.
    pub fn of_updates(step: u64, updates: &[Update]) -> Self {
        let applied = || updates.iter().filter(|update| update.was_applied());
        let per_update = |value: fn(&Update) -> Option<f64>| mean(applied().filter_map(value));
        Self {
            step,
            timestamp: SystemTime::UNIX_EPOCH.elapsed().ok().map(|elapsed| elapsed.as_secs_f64()),
            loss: per_update(|update| Some(update.totals.loss)),
            grad_norm: per_update(|update| Some(update.grad_norm)),
            lr: updates[0].lr,
            entropy: per_token(updates, |update| Some(update.totals.entropy)),
            kl: per_token(updates, |update| update.has_reference.then_some(update.totals.kl)),
            teacher_kl: per_token(updates, |update| update.has_teacher.then_some(update.totals.teacher_kl)),
            loss_scale: per_update(|update| update.loss_scale),
            updates_skipped: updates.len() - applied().count(),
            tokens_trained: applied().map(|update| update.totals.tokens).sum(),
            ..Self::default()
        }
    }
}

fn per_token(updates: &[Update], sum: fn(&Update) -> Option<f64>) -> Option<f64> {
    let trained = updates.iter().filter(|update| update.was_applied() && update.totals.tokens > 0);
    mean(trained.filter_map(|update| Some(sum(update)? / update.totals.tokens as f64)))
}

/// Each reward's unweighted mean as `reward/NAME`, the means of its other numbers, and its abstentions.
pub fn each_reward(names: &[String], samples: &[&Sample]) -> Map<String, Value> {
    let mut metrics = Map::new();
    for (index, name) in names.iter().enumerate() {
        let scores = || samples.iter().map(|sample| &sample.scores[index]);
        metrics.insert(format!("reward/{name}"), mean(scores().filter_map(|score| score.value)).into());
        for key in scores().flat_map(|score| score.numbers.keys()).collect::<BTreeSet<_>>() {
            let numbers = scores().filter_map(|score| score.numbers.get(key).copied());
            metrics.insert(format!("reward/{name}/{key}"), mean(numbers).into());
        }
        metrics.insert(format!("abstained/{name}"), scores().filter(|score| score.value.is_none()).count().into());
    }
    metrics
}

/// The mean of `value` over each source's answers, as `source/NAME`.
pub fn each_source<'a>(
    groups: impl IntoIterator<Item = &'a Group>,
    value: impl Fn(&Sample) -> Option<f64>,
) -> Map<String, Value> {
    let mut sources: BTreeMap<&str, Vec<f64>> = BTreeMap::new();
    for group in groups {
        if let Some(source) = &group.source {
            sources.entry(source).or_default().extend(group.samples.iter().filter_map(&value));
        }
    }
    sources.into_iter().map(|(name, values)| (format!("source/{name}"), mean(values.into_iter()).into())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::train::batch::tests::group;

    #[test]
    fn each_source_has_the_mean_of_its_own_answers() {
        let from = |source: &str, rewards: &[f64]| Group { source: Some(source.into()), ..group(rewards) };
        let mut groups = [from("sums", &[1.0, 0.0]), from("code", &[9.0]), from("sums", &[2.0]), group(&[7.0])];
        groups[1].samples[0].reward = None;
        let found = each_source(&groups, |sample| sample.reward);
        assert_eq!(Value::from(found), json!({"source/code": null, "source/sums": 1.0}));
    }
}
