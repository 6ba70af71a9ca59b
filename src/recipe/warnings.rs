//! Settings that do nothing, or that are unlikely to learn.

use super::{EvalSettings, LossKind, LossSettings, Recipe};
use crate::quant::Quantization;

impl Recipe {
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.eval.warning());
        let has_eval_schedule = self.eval.problems.is_some() || self.eval.every != EvalSettings::default().every;
        if has_eval_schedule && !self.data.has_eval() {
            warnings.push("[eval] has no effect without `data.eval` or `data.holdout`".into());
        }
        if self.sft.is_none() {
            warnings.extend(self.loss_warnings());
            warnings.extend(self.signal_warnings());
        } else if self.loss != LossSettings::default() || self.rollout.refill > 0 {
            warnings.push("[loss] and `rollout.refill` have no effect with [sft], which samples no answers".into());
        }
        warnings.extend(self.format_warnings());
        if self.optimizer.lr == 0.0 {
            warnings.push("`optimizer.lr` is 0, so the weights will not change".into());
        }
        if self.optimizer.warmup_steps > self.steps {
            warnings.push("`optimizer.warmup_steps` is above `steps`, so the run never reaches `optimizer.lr`".into());
        }
        warnings
    }

    fn loss_warnings(&self) -> Vec<String> {
        let loss = &self.loss;
        let mut warnings = Vec::new();
        if loss.updates == 1 {
            let reason = "with `loss.updates = 1` the ratio is always 1";
            match loss.kind {
                LossKind::Gspo => warnings.push(format!("`gspo` has no effect beyond `grpo`: {reason}")),
                LossKind::Cispo => warnings.push(format!("`cispo` has no effect beyond `dapo`: {reason}")),
                _ => {}
            }
            let defaults = LossSettings { kind: loss.kind, ..Default::default() };
            if loss.clip_low() != defaults.clip_low() || loss.clip_high() != defaults.clip_high() {
                warnings.push(format!("`loss.clip_low` and `loss.clip_high` have no effect: {reason}"));
            }
        } else if loss.kind == LossKind::Cispo && loss.clip_low.is_some() {
            warnings.push("`loss.clip_low` has no effect: `cispo` caps the ratio only from above".into());
        }
        if loss.kl > 0.0 && self.lora.as_ref().is_some_and(|lora| lora.start.is_some()) {
            warnings
                .push("`loss.kl` pulls towards the model without its adapter, and so away from `lora.start`".into());
        }
        warnings
    }

    fn signal_warnings(&self) -> Vec<String> {
        let rollout = &self.rollout;
        let mut warnings = Vec::new();
        let has_no_rewards = self.agent.is_none() && self.reward.iter().all(|reward| reward.weight == 0.0);
        if rollout.refill > 0 && (has_no_rewards || (self.agent.is_none() && rollout.answers == 1)) {
            warnings
                .push("`rollout.refill` only costs time: no group can have signal, so all are sampled again".into());
        }
        if has_no_rewards && self.teacher.as_ref().is_none_or(|teacher| teacher.weight == 0.0) {
            warnings.push("no reward or teacher has a `weight`, so nothing is learned".into());
        } else if self.teacher.as_ref().is_some_and(|teacher| teacher.weight == 0.0) {
            warnings.push("`teacher.weight` is 0, so the teacher has no effect but the metric `teacher_kl`".into());
        }
        warnings
    }

    fn format_warnings(&self) -> Vec<String> {
        let rollout = &self.rollout;
        let mut warnings = Vec::new();
        if rollout.weights == Quantization::NATIVE && rollout.matched == Some(true) {
            warnings.push("`rollout.matched` has no effect: `native` weights are not quantized".into());
        }
        if let Some(base) = self.quantized_base() {
            if ![Quantization::NATIVE, base].contains(&rollout.weights) {
                warnings.push(format!("`rollout.weights` has no effect: the engine reads `lora.base`, in {base}"));
            }
        } else if rollout.needs_matching() && !self.matched() {
            warnings.push(format!(
                "{} rollouts stray far from an unquantized trainer; `rollout.matched = true` learns better",
                rollout.weights
            ));
        }
        warnings
    }
}
