//! Values that are refused.

use std::fmt::Display;

use anyhow::Result;

use super::Recipe;
use crate::backend::draft::DraftLimit;
use crate::error::bad_input;

/// Far above real use, and low enough that no product of two counts overflows.
const LARGEST_COUNT: usize = 1 << 20;

pub(super) fn require(holds: bool, key: &str, value: impl Display, wanted: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(bad_input!("`{key}` is {value}, but must be {wanted}")) }
}

pub(super) fn count(key: &str, value: usize, least: usize) -> Result<()> {
    require((least..=LARGEST_COUNT).contains(&value), key, value, format_args!("from {least} to {LARGEST_COUNT}"))
}

fn positive(key: &str, value: f64) -> Result<()> {
    require(value > 0.0 && value.is_finite(), key, value, "a finite number above 0")
}

pub(super) fn not_negative(key: &str, value: f64) -> Result<()> {
    require(value >= 0.0 && value.is_finite(), key, value, "a finite number, 0 or more")
}

impl Recipe {
    pub fn validate(&self) -> Result<()> {
        for (key, value) in [
            ("steps", Some(self.steps)),
            ("eval.every", Some(self.eval.every)),
            ("eval.problems", self.eval.problems.map(|problems| problems as u64)),
            ("checkpoint.every", Some(self.checkpoint.every)),
            ("checkpoint.keep", Some(self.checkpoint.keep as u64)),
            ("memory.micro_batch_tokens", self.memory.micro_batch_tokens.map(|tokens| tokens as u64)),
            ("memory.kv_tokens", self.memory.kv_tokens.map(|tokens| tokens as u64)),
        ] {
            require(value != Some(0), key, 0, "at least 1")?;
        }
        self.memory.gib.map_or(Ok(()), |gib| positive("memory.gib", gib))?;
        self.data.validate()?;
        self.eval.validate()?;
        require(self.log.samples >= -1, "log.samples", self.log.samples, "0 or more, or -1 for all")?;
        require(!self.reward.is_empty() || self.agent.is_some(), "reward", "empty", "at least one reward")?;
        self.reward.iter().try_for_each(|reward| reward.validate(self.rollout.max_tokens))?;
        if let Some(lora) = &self.lora {
            require((1..=1024).contains(&lora.rank), "lora.rank", lora.rank, "from 1 to 1024")?;
            lora.alpha.map_or(Ok(()), |alpha| positive("lora.alpha", alpha))?;
        }
        self.validate_rollout()?;
        self.validate_agent()?;
        self.validate_supervision()?;
        self.validate_loss()?;
        self.validate_optimizer()
    }

    fn validate_rollout(&self) -> Result<()> {
        let rollout = &self.rollout;
        count("rollout.prompts", rollout.prompts, 1)?;
        let reason = "at least 2: an answer's advantage comes from comparing it with others to the same prompt";
        require(rollout.answers >= 2 || self.teacher.is_some(), "rollout.answers", rollout.answers, reason)?;
        count("rollout.answers", rollout.answers, 1)?;
        count("rollout.prompts x rollout.answers", rollout.prompts * rollout.answers, 1)?;
        count("rollout.max_tokens", rollout.max_tokens, 1)?;
        count("rollout.max_graph_batch", rollout.max_graph_batch, 0)?;
        let (draft, most) = (rollout.draft.tokens(), DraftLimit::MOST);
        require(draft <= most, "rollout.draft", draft, format_args!("\"auto\", or from 0 to {most}"))?;
        count("rollout.refill", rollout.refill, 0)?;
        let temperature = rollout.temperature;
        require((1e-3..=100.0).contains(&temperature), "rollout.temperature", temperature, "from 0.001 to 100")?;
        require(rollout.stop.iter().all(|text| !text.is_empty()), "rollout.stop", "given an empty string", "text")
    }

    fn validate_agent(&self) -> Result<()> {
        let Some(agent) = &self.agent else { return Ok(()) };
        if self.sft.is_some() {
            return Err(bad_input!("[agent] plays episodes, and [sft] samples none: leave one of them out"));
        }
        require(self.data.prefill.is_none(), "data.prefill", "set", "unset with [agent], whose replies start afresh")?;
        require(self.data.chat, "data.chat", false, "true with [agent], whose requests are chats")?;
        agent.validate()
    }

    fn validate_loss(&self) -> Result<()> {
        let (loss, prompts) = (&self.loss, self.rollout.prompts);
        require((0.0..=1.0).contains(&loss.clip_low()), "loss.clip_low", loss.clip_low(), "from 0 to 1")?;
        not_negative("loss.clip_high", loss.clip_high())?;
        not_negative("loss.kl", loss.kl)?;
        require(loss.mismatch_cap > 0.0, "loss.mismatch_cap", loss.mismatch_cap, "above 0")?;
        let divisor = format_args!("a divisor of `rollout.prompts` ({prompts})");
        require(prompts.is_multiple_of(loss.updates), "loss.updates", loss.updates, divisor)
    }

    fn validate_optimizer(&self) -> Result<()> {
        let optimizer = &self.optimizer;
        not_negative("optimizer.lr", optimizer.lr)?;
        let (betas, wanted) = (optimizer.betas, "two numbers from 0 up to, but not including, 1");
        require(betas.iter().all(|beta| (0.0..1.0).contains(beta)), "optimizer.betas", format!("{betas:?}"), wanted)?;
        // Adam runs in f32, where a smaller value is 0 and a zero gradient would give 0 / 0.
        require((1e-30..=1e30).contains(&optimizer.eps), "optimizer.eps", optimizer.eps, "from 1e-30 to 1e30")?;
        not_negative("optimizer.weight_decay", optimizer.weight_decay)?;
        require(optimizer.clip_norm > 0.0, "optimizer.clip_norm", optimizer.clip_norm, "above 0; inf never clips")
    }
}
