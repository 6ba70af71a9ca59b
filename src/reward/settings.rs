//! One `[[reward]]` of a recipe.

use anyhow::Result;
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::error::bad_input;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RewardKind {
    #[default]
    Math,
    Regex,
    Length,
    Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RewardSettings {
    pub kind: RewardKind,
    pub weight: f64,
    /// What the logs call it; the kind if unset.
    pub name: Option<String>,
    pub pattern: Option<String>,
    pub soft_limit: Option<usize>,
    pub command: Option<Vec<String>>,
    pub timeout_s: Option<f64>,
}

impl Default for RewardSettings {
    fn default() -> Self {
        let kind = RewardKind::Math;
        Self { kind, weight: 1.0, name: None, pattern: None, soft_limit: None, command: None, timeout_s: None }
    }
}

impl RewardKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Math => "math",
            Self::Regex => "regex",
            Self::Length => "length",
            Self::Command => "command",
        }
    }
}

impl RewardSettings {
    /// `max_tokens` is the rollout's.
    pub fn validate(&self, max_tokens: usize) -> Result<()> {
        let kind = self.kind.name();
        let keys = [
            ("pattern", RewardKind::Regex, self.pattern.is_some(), true),
            ("soft_limit", RewardKind::Length, self.soft_limit.is_some(), true),
            ("command", RewardKind::Command, self.command.is_some(), true),
            ("timeout_s", RewardKind::Command, self.timeout_s.is_some(), false),
        ];
        for (key, owner, set, required) in keys {
            if set && owner != self.kind {
                return Err(bad_input!("reward.{key} belongs to kind = \"{}\", not to \"{kind}\"", owner.name()));
            }
            if required && !set && owner == self.kind {
                return Err(bad_input!("a {kind} reward needs reward.{key}"));
            }
        }
        if !self.weight.is_finite() {
            return Err(bad_input!("reward.weight must be a finite number, not {}", self.weight));
        }
        let plain = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        if let Some(name) = self.name.as_ref().filter(|name| !plain(name)) {
            return Err(bad_input!("reward.name {name:?} must be made of letters, digits, _ and -"));
        }
        if let Some(limit) = self.soft_limit.filter(|&limit| limit >= max_tokens) {
            return Err(bad_input!("reward.soft_limit = {limit} must be below rollout.max_tokens = {max_tokens}"));
        }
        if self.command.as_ref().is_some_and(Vec::is_empty) {
            return Err(bad_input!("reward.command must name a program, as in [\"python3\", \"reward.py\"]"));
        }
        if let Some(seconds) = self.timeout_s.filter(|&seconds| !(seconds > 0.0 && seconds <= 1e9)) {
            return Err(bad_input!("reward.timeout_s must be above 0 and at most 1e9, not {seconds}"));
        }
        self.pattern.as_deref().map(compile).transpose().map(drop)
    }
}

pub fn compile(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| bad_input!("reward.pattern: {error}"))
}
