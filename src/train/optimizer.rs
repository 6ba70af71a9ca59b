//! The learning rate, fp16's loss scale, and where LoRA starts.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, StatePart};
use crate::model::Layout;
use crate::random::{self, Stream};
use crate::recipe::{OptimizerSettings, Schedule};

/// The rate of `step`, counted from 1. Neither the first step nor the last is wasted on a rate of 0.
pub fn learning_rate(settings: &OptimizerSettings, step: u64, steps: u64) -> f64 {
    let warmup = settings.warmup_steps;
    if step <= warmup {
        return settings.lr * (step as f64 / warmup as f64);
    }
    let elapsed = (step - warmup - 1) as f64 / (steps - warmup) as f64;
    match settings.schedule {
        Schedule::Constant => settings.lr,
        Schedule::Linear => settings.lr * (1.0 - elapsed),
        Schedule::Cosine => settings.lr * 0.5 * (1.0 + (std::f64::consts::PI * elapsed).cos()),
    }
}

/// Keeps fp16 gradients in range. The scale is a power of two, so applying and undoing it rounds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    /// A token with an advantage of 1 gets a gradient near `2^exponent`, whatever the size of the batch.
    exponent: i32,
    updates_since_change: u32,
}

impl LossScale {
    const GROWTH_INTERVAL: u32 = 100;
    const LARGEST_EXPONENT: i32 = 8;

    pub fn factor(&self, tokens: usize) -> f64 {
        tokens.next_power_of_two() as f64 * 2_f64.powi(self.exponent)
    }

    /// Smaller and smaller scales to try on one update, starting with this one.
    pub fn and_fallbacks(self) -> impl Iterator<Item = Self> {
        let lowered = move |drop| Self { exponent: self.exponent - drop, updates_since_change: 0 };
        std::iter::once(self).chain([2, 4, 8, 16].map(lowered))
    }

    pub fn after_success(self) -> Self {
        let updates_since_change = self.updates_since_change + 1;
        if updates_since_change < Self::GROWTH_INTERVAL {
            return Self { updates_since_change, ..self };
        }
        Self { exponent: (self.exponent + 1).min(Self::LARGEST_EXPONENT), updates_since_change: 0 }
    }
}

/// As in `peft`: `A` is uniform within `1 / sqrt(columns)` and `B` stays 0, so the model starts unchanged.
pub fn start_adapter(backend: &mut dyn Backend, layout: &Layout, seed: u64) -> Result<()> {
    let seed = Stream::Adapter.seed(seed);
    // The layout lists each matrix's `A`, and then its `B`.
    for factor in layout.tensors.iter().step_by(2) {
        let bound = (factor.shape[1] as f32).sqrt().recip();
        let value = |index: usize| bound * (2.0 * random::unit(random::draw(seed, index as u64)) - 1.0);
        backend.write_state(StatePart::Weights, factor.offset, &factor.range().map(value).collect::<Vec<_>>())?;
    }
    backend.update_weights()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schedules_warm_up_and_then_fall() {
        let rates = |schedule| {
            let settings = OptimizerSettings { lr: 1.0, warmup_steps: 2, schedule, ..OptimizerSettings::default() };
            [1, 2, 3, 4, 5, 6].map(|step| (learning_rate(&settings, step, 6) * 1000.0).round())
        };
        assert_eq!(rates(Schedule::Constant), [500.0, 1000.0, 1000.0, 1000.0, 1000.0, 1000.0]);
        assert_eq!(rates(Schedule::Linear), [500.0, 1000.0, 1000.0, 750.0, 500.0, 250.0]);
        assert_eq!(rates(Schedule::Cosine), [500.0, 1000.0, 1000.0, 854.0, 500.0, 146.0]);
    }

    #[test]
    fn the_loss_scale_doubles_every_hundred_updates_up_to_a_limit() {
        let after = |updates| (0..updates).fold(LossScale::default(), |scale, _| scale.after_success()).factor(1000);
        assert_eq!([after(99), after(100), after(5000)], [1024.0, 2048.0, 1024.0 * 256.0]);
    }
}
