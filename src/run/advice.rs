//! Warnings about a run that is not learning, or is slower than it could be.

use serde_json::Value;

use super::{Collapse, RunFolder, Sampled, logs};
use crate::backend::{KvFormat, Precision};
use crate::console::ending;
use crate::quant::Quantization;
use crate::recipe::Recipe;
use crate::train::{Batch, Evaluation, Metrics, RolloutMetrics};

/// What else truncates an episode.
const EPISODE_LIMITS: &str = ", or `agent.max_turns` or `agent.max_context`";
/// Sixteen-bit rounding gives about 0.02 and q6_k about 0.07, and both learn well; unmatched q5_k gives 0.14.
pub const LARGE_GAP: f64 = 0.1;
pub const MANY_TRUNCATED: f64 = 0.2;
const STEPS_WITHOUT_SIGNAL: u32 = 3;

/// Says each thing once, except that an update was skipped.
#[derive(Default)]
pub struct Advisor {
    steps_without_signal: u32,
    told_of_signal: bool,
    told_of_gap: bool,
    told_of_pool: bool,
    told_of_collapse: bool,
    told_of_truncation: bool,
    told_of_range: bool,
    /// The whole run so far.
    steps: Vec<Sampled>,
}

/// Whether a warning that `applies` has yet to be given. It then counts as `told`.
fn first_time(applies: bool, told: &mut bool) -> bool {
    let is_new = applies && !*told;
    *told |= applies;
    is_new
}

impl Advisor {
    /// Knows the steps that the run has logged before.
    pub fn new(folder: &RunFolder) -> Self {
        let mut advisor = Self::default();
        logs::whole_lines(&folder.metrics()).iter().for_each(|line| advisor.remember(line));
        advisor
    }

    fn remember(&mut self, line: &Value) {
        if let (Some(step), Some(metrics)) = (line["step"].as_u64(), line.as_object()) {
            self.steps.extend(Sampled::of(step, metrics));
        }
    }

    pub fn review_evaluation(&mut self, recipe: &Recipe, evaluation: &Evaluation) -> Vec<String> {
        let mut warnings = Vec::new();
        if first_time(evaluation.truncated > MANY_TRUNCATED, &mut self.told_of_truncation) {
            warnings.push(format!(
                "{:.0}% of the evaluation's answers were truncated, so its accuracy partly measures length. {}",
                100.0 * evaluation.truncated,
                evaluation_cure(recipe)
            ));
        }
        let mut rewards = evaluation.answers.iter().filter_map(|answer| answer.reward);
        if first_time(rewards.any(|reward| !(0.0..=1.0).contains(&reward)), &mut self.told_of_range) {
            warnings.push(
                "accuracy is the mean of a reward that goes outside 0 to 1, so it is no share of right answers. \
                 `eval.reward` names another"
                    .into(),
            );
        }
        warnings
    }

    pub fn review(&mut self, recipe: &Recipe, batch: Option<&Batch>, metrics: &Metrics) -> Vec<String> {
        let mut warnings = Vec::new();
        if metrics.updates_skipped > 0 {
            warnings.push(format!("step {}: the gradient was not finite, so its update was skipped", metrics.step));
        }
        let Some((batch, rollout)) = batch.zip(metrics.rollout.as_ref()) else { return warnings };
        let learned_nothing = (rollout.groups_with_signal == 0.0 && recipe.teacher.is_none())
            || metrics.tokens_trained + metrics.updates_skipped == 0;
        self.steps_without_signal = if learned_nothing { self.steps_without_signal + 1 } else { 0 };
        if first_time(self.steps_without_signal >= STEPS_WITHOUT_SIGNAL, &mut self.told_of_signal) {
            warnings.push(no_signal(batch, rollout));
        }
        let gap = metrics.logprob_gap.unwrap_or(0.0);
        if first_time(gap > LARGE_GAP, &mut self.told_of_gap) {
            warnings.push(format!(
                "logprob_gap is {gap:.3}: the engine samples from another model than the one being trained, and \
                 above {LARGE_GAP} a run learns poorly. Set {}",
                gap_cure(recipe)
            ));
        }
        if first_time(batch.decoding.queued, &mut self.told_of_pool) {
            warnings.push(format!(
                "the KV pool is too small for all answers at once, so some wait and the rollout is slower. {}",
                pool_cure(recipe)
            ));
        }
        self.remember(&serde_json::to_value(metrics).unwrap_or_default());
        if !self.told_of_collapse
            && let Some(collapse) = Collapse::find(&self.steps, Some(recipe))
        {
            self.told_of_collapse = true;
            warnings.push(format!("step {}: {collapse} {}", metrics.step, Collapse::CURE));
        }
        warnings
    }
}

fn no_signal(batch: &Batch, metrics: &RolloutMetrics) -> String {
    const SHOWN_CHARACTERS: usize = 300;
    let cause = no_signal_cause(metrics);
    let sample = &batch.groups[0].samples[0];
    format!(
        "no signal for {STEPS_WITHOUT_SIGNAL} steps, so nothing is being learned. {cause}. One answer, with reward \
         {}, ends: {:?}",
        sample.reward.map_or("none".into(), |reward| reward.to_string()),
        ending(&sample.text, SHOWN_CHARACTERS)
    )
}

fn no_signal_cause(metrics: &RolloutMetrics) -> String {
    let truncated = 100.0 * metrics.truncated;
    if metrics.groups_with_signal > 0.0 {
        "`loss.mask_truncated` takes out every answer that has an advantage: raise `rollout.max_tokens`".into()
    } else if metrics.reward.is_none() {
        let others = if metrics.episodes.is_some() { ", or its episode failed or never called the model" } else { "" };
        format!("Every answer is left out because a reward abstained (see `abstained/NAME` in metrics.jsonl){others}")
    } else if metrics.groups_all_right >= 0.5 {
        "The model already solves these problems: use harder ones".into()
    } else if metrics.truncated >= 0.5 {
        let others = if metrics.episodes.is_some() { EPISODE_LIMITS } else { "" };
        format!("{truncated:.0}% of the answers were truncated: raise `rollout.max_tokens`{others}")
    } else if metrics.groups_all_wrong >= 0.5 {
        "No answer earns a reward: check that the prompt asks for what the reward reads, or use easier problems".into()
    } else {
        "A prompt's answers all score the same: check the reward, or raise `rollout.temperature`".into()
    }
}

/// Names only what this recipe can still change.
pub fn pool_cure(recipe: &Recipe) -> String {
    let more_room = match (recipe.memory.kv_tokens, recipe.memory.gib) {
        (Some(_), _) => "Raise `memory.kv_tokens`, or lower",
        (None, Some(_)) => "Raise `memory.gib`, or lower",
        (None, None) => "Lower",
    };
    // A pool of a set number of tokens holds no more of them in int8.
    let int8_helps = recipe.rollout.kv == KvFormat::Native && recipe.memory.kv_tokens.is_none();
    let smaller_tokens = if int8_helps { ", or set `rollout.kv = \"int8\"`" } else { "" };
    let length = if recipe.agent.is_some() { "rollout.prompts" } else { "rollout.max_tokens" };
    format!("{more_room} `{length}`{smaller_tokens}")
}

pub fn evaluation_cure(recipe: &Recipe) -> String {
    let sample = if recipe.eval.temperature == 0.0 { ", or set `eval.temperature` if greedy answers loop" } else { "" };
    let others = if recipe.agent.is_some() { EPISODE_LIMITS } else { "" };
    format!("Raise `eval.max_tokens` from {}{others}{sample}", recipe.eval_max_tokens())
}

pub fn gap_cure(recipe: &Recipe) -> &'static str {
    let rollout = &recipe.rollout;
    if rollout.weights != Quantization::NATIVE && !recipe.matched() && recipe.quantized_base().is_none() {
        "`rollout.matched = true`, or give `rollout.weights` more bits"
    } else if rollout.kv == KvFormat::Int8 {
        "`rollout.kv = \"native\"`"
    } else if recipe.model.precision == Precision::Bf16 {
        "`model.precision = \"fp16\"`, which rounds less"
    } else {
        "`rollout.temperature` higher, since a low one magnifies rounding"
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::Source;

    #[test]
    fn truncation_is_blamed_only_where_it_costs_the_signal() {
        let cause = |groups_all_right, groups_with_signal| {
            let scored = RolloutMetrics { reward: Some(0.0), truncated: 1.0, ..RolloutMetrics::default() };
            no_signal_cause(&RolloutMetrics { groups_all_right, groups_with_signal, ..scored })
        };
        assert!(no_signal_cause(&RolloutMetrics { truncated: 1.0, ..RolloutMetrics::default() }).contains("abstained"));
        assert!(cause(1.0, 0.0).contains("already solves"));
        assert!(cause(0.0, 0.0).contains("100% of the answers were truncated"));
        assert!(cause(0.5, 0.5).contains("`loss.mask_truncated`"));
    }

    #[test]
    fn the_cure_for_a_small_pool_names_what_limits_it() {
        let cure = |setting: &str| pool_cure(&Source::Defaults.load(&[setting.to_owned()]).unwrap());
        assert_eq!(cure("rollout.kv=int8"), "Lower `rollout.max_tokens`");
        assert_eq!(cure("memory.kv_tokens=4096"), "Raise `memory.kv_tokens`, or lower `rollout.max_tokens`");
        assert_eq!(
            cure("memory.gib=8"),
            "Raise `memory.gib`, or lower `rollout.max_tokens`, or set `rollout.kv = \"int8\"`"
        );
    }
}
