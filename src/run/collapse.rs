//! Recognises a run whose answers suddenly became short, and which learned little afterwards.
//!
//! A short answer has fewer tokens to get wrong, so leaving out the working can pay at first. Once no answer has any,
//! nothing leads back to it. Healthy runs shorten too, but their reward climbs meanwhile.

use std::fmt;

use serde_json::{Map, Value};

use crate::recipe::Recipe;
use crate::reward::RewardKind;
use crate::trend::{Trend, mean};

/// Lengths are means over this many steps.
const WINDOW: usize = 5;
/// A sharp fall takes at most this many steps.
const FALL_STEPS: usize = 10;
/// It leaves at most this share of the length. On `sums`, collapses leave under half, and healthy runs about two thirds.
const SHARP_FALL: f64 = 0.55;
/// With this share back, the run has recovered.
const RECOVERED: f64 = 0.75;
/// Where more answers were being cut off, shorter ones are what the model had to learn.
const FEW_TRUNCATED: f64 = 0.1;
/// Rewards are noisier than lengths.
const REWARD_WINDOW: usize = 10;
/// A stalled reward has covered less than this share of its way to 1 since the fall.
const LITTLE_GAIN: f64 = 0.5;
/// Above this there is little left to learn, and brevity does no harm.
const SOLVED: f64 = 0.8;

/// What the rule reads of a line of `metrics.jsonl`.
#[derive(Clone, Copy)]
pub struct Sampled {
    step: u64,
    tokens: f64,
    truncated: f64,
    /// The first reward, unweighted, for which 1 is right.
    reward: f64,
}

impl Sampled {
    /// `None` for a step that sampled or scored nothing.
    pub fn of(step: u64, metrics: &Map<String, Value>) -> Option<Self> {
        let first_reward = metrics.iter().find(|(key, _)| key.starts_with("reward/")).map(|(_, value)| value);
        Some(Self {
            step,
            tokens: metrics.get("response_tokens")?.as_f64()?,
            truncated: metrics.get("truncated")?.as_f64()?,
            reward: first_reward.or(metrics.get("reward"))?.as_f64()?,
        })
    }
}

#[derive(Debug)]
pub struct Collapse {
    /// A step shortly before the fall.
    step: u64,
    /// Before the fall, and now.
    tokens: [f64; 2],
    reward: [f64; 2],
    has_fallen: bool,
}

impl Collapse {
    pub const CURE: &str = "The model may have stopped showing its working: see `samples.jsonl`. That seldom comes \
                            back, so start again with a lower `rollout.temperature`, at which a long answer slips less.";

    /// Whether the run is collapsed at the last of its `steps`.
    pub fn find(steps: &[Sampled], recipe: Option<&Recipe>) -> Option<Self> {
        let asks_for_brevity = |recipe: &Recipe| recipe.reward.iter().any(|reward| reward.kind == RewardKind::Length);
        if recipe.is_some_and(asks_for_brevity) {
            return None;
        }
        let (before, since) = last_sharp_fall(steps)?;
        let tokens = [length(last(before, WINDOW)), length(last(since, WINDOW))];
        let (earlier, lately) = (rewards(last(before, REWARD_WINDOW)), rewards(last(since, REWARD_WINDOW)));
        let reward @ [was, is] = [mean(&earlier)?, mean(&lately)?];

        let has_fallen = Trend::between(&earlier, &lately) == Some(Trend::Falling);
        let has_stalled = since.len() >= 2 * REWARD_WINDOW
            && Trend::between(&rewards(&last(since, 2 * REWARD_WINDOW)[..REWARD_WINDOW]), &lately)
                != Some(Trend::Rising)
            && is - was < LITTLE_GAIN * (1.0 - was)
            && is < SOLVED;
        let is_still_short = tokens[1] < RECOVERED * tokens[0];
        if is_still_short && (has_fallen || has_stalled) {
            Some(Self { step: before.last()?.step, tokens, reward, has_fallen })
        } else {
            None
        }
    }
}

impl fmt::Display for Collapse {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, tokens: [long, short], reward: [was, is], has_fallen } = self;
        write!(formatter, "Answers collapsed from {long:.0} to {short:.0} tokens after step {step}, and the reward ")?;
        if *has_fallen {
            write!(formatter, "fell from {was:.2} to {is:.2}.")
        } else {
            write!(formatter, "has stalled at {is:.2}.")
        }
    }
}

/// The steps before it, and those after. The run's first steps, in which most models stop rambling, are never before.
fn last_sharp_fall(steps: &[Sampled]) -> Option<(&[Sampled], &[Sampled])> {
    let around = |start: usize| (&steps[..start], &steps[start + FALL_STEPS..]);
    let share_left = |start: usize| {
        let (before, since) = around(start);
        length(&since[..WINDOW]) / length(last(before, WINDOW))
    };
    let is_sharp = |&start: &usize| share_left(start) <= SHARP_FALL;
    let starts = (2 * WINDOW..=steps.len().checked_sub(FALL_STEPS + WINDOW)?).rev();
    // Neighbouring starts see the same fall.
    let same_fall = starts.skip_while(|start| !is_sharp(start)).take_while(is_sharp);
    let (before, since) = around(same_fall.min_by(|&a, &b| share_left(a).total_cmp(&share_left(b)))?);
    (average(last(before, WINDOW), |step| step.truncated) <= FEW_TRUNCATED).then_some((before, since))
}

fn last(steps: &[Sampled], count: usize) -> &[Sampled] {
    &steps[steps.len().saturating_sub(count)..]
}

fn average(steps: &[Sampled], value: fn(&Sampled) -> f64) -> f64 {
    steps.iter().map(value).sum::<f64>() / steps.len() as f64
}

fn length(steps: &[Sampled]) -> f64 {
    average(steps, |step| step.tokens)
}

fn rewards(steps: &[Sampled]) -> Vec<f64> {
    steps.iter().map(|step| step.reward).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::normal;
    use crate::recipe::Source;

    /// A step, with its length and its reward.
    type Corner = (u64, f64, f64);

    const HEALTHY: [Corner; 6] =
        [(1, 110.0, 0.1), (3, 72.0, 0.12), (6, 54.0, 0.2), (16, 45.0, 0.4), (30, 45.0, 0.64), (90, 50.0, 0.72)];

    /// Straight lines between the corners, with about the noise of a step of `sums`.
    fn run(corners: &[Corner], seed: u64) -> Vec<Sampled> {
        let mut noise = normal(seed, 1.0).map(f64::from);
        let mut steps = Vec::new();
        for (from, to) in corners.iter().zip(&corners[1..]) {
            for step in from.0..to.0 {
                let along = (step - from.0) as f64 / (to.0 - from.0) as f64;
                let tokens = (from.1 + along * (to.1 - from.1)) * (1.0 + 0.06 * noise.next().unwrap());
                let reward = from.2 + along * (to.2 - from.2) + 0.06 * noise.next().unwrap();
                steps.push(Sampled { step, tokens, truncated: 0.0, reward });
            }
        }
        steps
    }

    /// Of 100 runs, those that are told of a collapse at some step.
    fn warned_of(corners: &[Corner]) -> usize {
        let is_warned = |steps: &Vec<_>| (0..=steps.len()).any(|end| Collapse::find(&steps[..end], None).is_some());
        (0..100).map(|seed| run(corners, seed)).filter(is_warned).count()
    }

    /// Likewise, for runs that begin as a healthy one.
    fn warned(ending: &[Corner]) -> usize {
        warned_of(&[&HEALTHY[..4], ending].concat())
    }

    #[test]
    fn a_sharp_fall_with_a_stalled_or_fallen_reward_is_a_collapse() {
        assert_eq!(warned(&[(20, 42.0, 0.45), (24, 20.0, 0.45), (61, 20.0, 0.5)]), 100);
        assert_eq!(warned(&[(45, 42.0, 0.7), (49, 20.0, 0.45), (61, 20.0, 0.45)]), 100);
    }

    /// Shaped after two runs of `sums` on an H100, of which the first was stopped at step 30.
    #[test]
    fn a_slide_from_the_first_steps_is_told_from_a_healthy_pause() {
        let slide =
            [(1, 74.0, 0.1), (8, 40.0, 0.15), (18, 22.0, 0.3), (28, 18.0, 0.4), (35, 18.0, 0.45), (61, 18.0, 0.47)];
        assert_eq!(warned_of(&slide), 100);
        let pause =
            [(1, 66.0, 0.3), (8, 59.0, 0.4), (13, 43.0, 0.5), (18, 38.0, 0.52), (28, 40.0, 0.52), (45, 42.0, 0.75)];
        assert_eq!(warned_of(&pause), 0);
    }

    #[test]
    fn neither_shortening_nor_a_stall_is_one_alone() {
        assert_eq!(warned(&HEALTHY[4..]), 0);
        assert_eq!(warned(&[(90, 45.0, 0.4)]), 0, "a stall");
        assert_eq!(warned(&[(90, 20.0, 0.4)]), 0, "slow shortening");
        assert_eq!(warned(&[(20, 20.0, 0.5), (35, 20.0, 0.75), (90, 20.0, 0.75)]), 0, "a fall that helps");
    }

    #[test]
    fn brevity_that_was_needed_or_asked_for_or_that_passed_is_none() {
        let corners =
            [(1, 40.0, 0.5), (20, 40.0, 0.5), (22, 20.0, 0.3), (60, 20.0, 0.3), (70, 40.0, 0.3), (80, 40.0, 0.3)];
        let steps = run(&corners, 0);
        assert!((10..=21).contains(&Collapse::find(&steps[..59], None).unwrap().step));
        assert!(Collapse::find(&steps, None).is_none());

        let recipe = Source::Defaults.load(&["reward=[{}, {kind='length', soft_limit=10}]".into()]).unwrap();
        assert!(Collapse::find(&steps[..59], Some(&recipe)).is_none());
        let cut_off = Vec::from_iter(steps[..59].iter().map(|&step| Sampled { truncated: 0.3, ..step }));
        assert!(Collapse::find(&cut_off, None).is_none());
    }
}
