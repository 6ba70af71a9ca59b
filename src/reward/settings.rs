//! One `[[reward]]` of a recipe.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::error::bad_input;
use crate::python::Target;

const DEFAULT_TIMEOUT_S: f64 = 600.0;
const MOST_WORKERS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RewardKind {
    #[default]
    Math,
    Regex,
    Length,
    Command,
    Python,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RewardSettings {
    pub kind: RewardKind,
    pub weight: f64,
    /// What the logs call it; the kind or the function if unset.
    pub name: Option<String>,
    pub pattern: Option<String>,
    pub soft_limit: Option<usize>,
    pub command: Option<Vec<String>>,
    pub function: Option<String>,
    /// Whether the function gets lists of messages even where a row's prompt is text.
    pub messages: Option<bool>,
    pub workers: Option<usize>,
    pub timeout_s: Option<f64>,
}

impl Default for RewardSettings {
    fn default() -> Self {
        Self {
            kind: RewardKind::Math,
            weight: 1.0,
            name: None,
            pattern: None,
            soft_limit: None,
            command: None,
            function: None,
            messages: None,
            workers: None,
            timeout_s: None,
        }
    }
}

impl RewardKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Math => "math",
            Self::Regex => "regex",
            Self::Length => "length",
            Self::Command => "command",
            Self::Python => "python",
        }
    }
}

impl RewardSettings {
    /// Whether other processes compute it.
    pub fn runs_elsewhere(&self) -> bool {
        matches!(self.kind, RewardKind::Command | RewardKind::Python)
    }

    pub fn default_name(&self) -> &str {
        self.target().and_then(|target| target.name.rsplit('.').next()).unwrap_or(self.kind.name())
    }

    /// The file or module of its function.
    pub fn python_file(&self) -> Option<&Path> {
        Some(self.target()?.place)
    }

    fn target(&self) -> Option<Target<'_>> {
        Target::parse("reward.function", self.function.as_deref()?).ok()
    }

    pub fn workers(&self) -> usize {
        self.workers.unwrap_or(1)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S))
    }

    /// `max_tokens` is the rollout's.
    pub fn validate(&self, max_tokens: usize) -> Result<()> {
        use RewardKind::{Command, Length, Python, Regex};
        let kind = self.kind.name();
        let optional_keys = ["messages", "workers", "timeout_s"];
        let keys: [(&str, &[RewardKind], bool); 7] = [
            ("pattern", &[Regex], self.pattern.is_some()),
            ("soft_limit", &[Length], self.soft_limit.is_some()),
            ("command", &[Command], self.command.is_some()),
            ("function", &[Python], self.function.is_some()),
            ("messages", &[Python], self.messages.is_some()),
            ("workers", &[Command, Python], self.workers.is_some()),
            ("timeout_s", &[Command, Python], self.timeout_s.is_some()),
        ];
        for (key, owners, set) in keys {
            if set && !owners.contains(&self.kind) {
                let owners = owners.iter().map(|owner| format!("{:?}", owner.name())).collect::<Vec<_>>().join(" or ");
                return Err(bad_input!("reward.{key} belongs to kind = {owners}, not to \"{kind}\""));
            }
            if !set && owners.contains(&self.kind) && !optional_keys.contains(&key) {
                return Err(bad_input!("a {kind} reward needs reward.{key}"));
            }
        }
        self.function.as_deref().map(|text| Target::parse("reward.function", text)).transpose()?;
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
        if !(1..=MOST_WORKERS).contains(&self.workers()) {
            return Err(bad_input!("reward.workers must be from 1 to {MOST_WORKERS}, not {}", self.workers()));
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
