//! Warnings about a run that is not learning, or is slower than it could be.

use crate::backend::{KvFormat, Precision};
use crate::console::ending;
use crate::quant::Format;
use crate::recipe::Recipe;
use crate::train::{Batch, Metrics};

/// Sixteen-bit rounding gives about 0.02 and q6_k about 0.07, and both learn well; unmatched q5_k gives 0.14.
pub const LARGE_GAP: f64 = 0.1;
const STEPS_WITHOUT_SIGNAL: u32 = 3;

/// Says each thing once, except that an update was skipped.
#[derive(Default)]
pub struct Advisor {
    steps_without_signal: u32,
    told_of_signal: bool,
    told_of_gap: bool,
    told_of_pool: bool,
}

impl Advisor {
    pub fn review(&mut self, recipe: &Recipe, batch: &Batch, metrics: &Metrics) -> Vec<String> {
        let first_time = |applies: bool, told: &mut bool| applies && !std::mem::replace(told, true);
        let mut warnings = Vec::new();
        if metrics.updates_skipped > 0 {
            warnings.push(format!("step {}: the gradient was not finite, so its update was skipped", metrics.step));
        }
        let learned_nothing =
            metrics.groups_with_signal == 0.0 || metrics.tokens_trained + metrics.updates_skipped == 0;
        self.steps_without_signal = if learned_nothing { self.steps_without_signal + 1 } else { 0 };
        if first_time(self.steps_without_signal >= STEPS_WITHOUT_SIGNAL, &mut self.told_of_signal) {
            warnings.push(no_signal(batch, metrics));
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
            warnings.push(
                "the KV pool is too small for all answers at once, so some wait and the rollout is slower. Raise \
                 `memory.kv_tokens` or `memory.gib`, or set `rollout.kv = \"int8\"`"
                    .into(),
            );
        }
        warnings
    }
}

fn no_signal(batch: &Batch, metrics: &Metrics) -> String {
    const SHOWN_CHARACTERS: usize = 300;
    let cause = if metrics.truncated >= 0.5 {
        format!("{:.0}% of the answers were truncated: raise `rollout.max_tokens`", 100.0 * metrics.truncated)
    } else if metrics.groups_all_right >= 0.5 {
        "The model already solves these problems: use harder ones".into()
    } else if metrics.groups_all_wrong >= 0.5 {
        "No answer earns a reward: check that the prompt asks for what the reward reads, or use easier problems".into()
    } else {
        "A prompt's answers all score the same: check the reward, or raise `rollout.temperature`".into()
    };
    let sample = &batch.groups[0].samples[0];
    format!(
        "no signal for {STEPS_WITHOUT_SIGNAL} steps, so nothing is being learned. {cause}. One answer, with reward \
         {}, ends: {:?}",
        sample.reward,
        ending(&sample.text, SHOWN_CHARACTERS)
    )
}

pub fn gap_cure(recipe: &Recipe) -> &'static str {
    let rollout = &recipe.rollout;
    if rollout.weights != Format::Native && !rollout.matched() {
        "`rollout.matched = true`, or give `rollout.weights` more bits"
    } else if rollout.kv == KvFormat::Int8 {
        "`rollout.kv = \"native\"`"
    } else if recipe.model.precision == Precision::Bf16 {
        "`model.precision = \"fp16\"`, which rounds less"
    } else {
        "`rollout.temperature` higher, since a low one magnifies rounding"
    }
}
