//! The `[eval]` table: when a run is evaluated, and how its answers are sampled.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Recipe;
use super::validate::{count, require};
use crate::backend::Sampling;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct EvalSettings {
    pub every: u64,
    /// Only the first so many problems of `data.eval`.
    pub problems: Option<usize>,
    pub answers: usize,
    pub temperature: f64,
    pub top_p: Option<f64>,
    pub top_k: Option<usize>,
    pub max_tokens: Option<usize>,
    /// The name of the reward that is the accuracy.
    pub reward: Option<String>,
}

impl Default for EvalSettings {
    fn default() -> Self {
        Self {
            every: 50,
            problems: None,
            answers: 1,
            temperature: 0.0,
            top_p: None,
            top_k: None,
            max_tokens: None,
            reward: None,
        }
    }
}

impl EvalSettings {
    pub fn sampling(&self) -> Sampling {
        if self.temperature == 0.0 {
            return Sampling::GREEDY;
        }
        Sampling {
            temperature: self.temperature as f32,
            top_k: self.top_k.filter(|&top_k| top_k > 0),
            top_p: self.top_p.map(|top_p| top_p as f32).filter(|&top_p| top_p < 1.0),
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        count("eval.answers", self.answers, 1)?;
        self.max_tokens.map_or(Ok(()), |tokens| count("eval.max_tokens", tokens, 1))?;
        self.top_k.map_or(Ok(()), |top_k| count("eval.top_k", top_k, 0))?;
        let (temperature, top_p) = (self.temperature, self.top_p.unwrap_or(1.0));
        let is_usable = temperature == 0.0 || (1e-3..=100.0).contains(&temperature);
        require(is_usable, "eval.temperature", temperature, "0 for greedy decoding, or from 0.001 to 100")?;
        require(top_p as f32 > 0.0 && top_p <= 1.0, "eval.top_p", top_p, "above 0, and at most 1")
    }

    pub fn warning(&self) -> Option<String> {
        let as_if_sampled = Self { temperature: 1.0, ..self.clone() }.sampling();
        let keys = [
            (self.answers > 1, "`eval.answers`"),
            (as_if_sampled.top_p.is_some(), "`eval.top_p`"),
            (as_if_sampled.top_k.is_some(), "`eval.top_k`"),
        ];
        let (_, key) = keys.into_iter().find(|&(is_set, _)| is_set && self.temperature == 0.0)?;
        Some(format!("{key} has no effect: with `eval.temperature = 0` every answer is the greedy one"))
    }
}

impl Recipe {
    pub fn eval_max_tokens(&self) -> usize {
        self.eval.max_tokens.unwrap_or(self.rollout.max_tokens)
    }

    /// How evaluation differs from one greedy answer within the rollout's limit.
    pub fn eval_sampling(&self) -> Map<String, Value> {
        let (eval, sampling) = (&self.eval, self.eval.sampling());
        let settings = [
            ("answers", eval.answers > 1, json!(eval.answers)),
            ("temperature", !sampling.is_greedy(), json!(eval.temperature)),
            ("top_p", sampling.top_p.is_some(), json!(eval.top_p)),
            ("top_k", sampling.top_k.is_some(), json!(eval.top_k)),
            ("max_tokens", self.eval_max_tokens() != self.rollout.max_tokens, json!(eval.max_tokens)),
        ];
        settings.into_iter().filter(|&(_, differs, _)| differs).map(|(key, _, value)| (key.into(), value)).collect()
    }
}
