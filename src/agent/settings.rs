//! The recipe's `[agent]` table.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::error::bad_input;
use crate::python::Target;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentSettings {
    pub tools: Option<Vec<String>>,
    pub environment: Option<String>,
    pub function: Option<String>,
    pub command: Option<Vec<String>>,
    pub max_turns: usize,
    /// Tokens in one sequence.
    pub max_context: usize,
    /// The time that an episode may take, without that in which it waits for the model.
    pub timeout_s: f64,
    pub workers: usize,
    pub repeatable: bool,
}

impl Default for AgentSettings {
    fn default() -> Self {
        Self {
            tools: None,
            environment: None,
            function: None,
            command: None,
            max_turns: 8,
            max_context: 8192,
            timeout_s: 600.0,
            workers: 1,
            repeatable: true,
        }
    }
}

impl AgentSettings {
    /// Those of the four kinds of agent that are set.
    pub fn kinds(&self) -> Vec<&'static str> {
        let kinds = [
            ("tools", self.tools.is_some()),
            ("environment", self.environment.is_some()),
            ("function", self.function.is_some()),
            ("command", self.command.is_some()),
        ];
        kinds.into_iter().filter_map(|(key, is_set)| is_set.then_some(key)).collect()
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout_s)
    }

    pub fn validate(&self) -> Result<()> {
        if let [first, second, ..] = self.kinds()[..] {
            return Err(bad_input!("[agent] has both `{first}` and `{second}`, but takes only one of them"));
        } else if self.tools.as_ref().is_some_and(Vec::is_empty) {
            return Err(bad_input!("`agent.tools` is empty: list functions, as in [\"tools.py:calculator\"]"));
        } else if self.command.as_ref().is_some_and(|command| command.first().is_none_or(String::is_empty)) {
            return Err(bad_input!("`agent.command` is empty: list a program and its arguments"));
        } else if !(self.timeout_s > 0.0 && self.timeout_s <= 1e9) {
            return Err(bad_input!("`agent.timeout_s` is {}, but must be above 0 and at most 1e9", self.timeout_s));
        }
        for (key, value, least, most) in [
            ("max_turns", self.max_turns, 1, 10_000),
            ("max_context", self.max_context, 2, 1 << 20),
            ("workers", self.workers, 1, 1024),
        ] {
            if !(least..=most).contains(&value) {
                return Err(bad_input!("`agent.{key}` is {value}, but must be from {least} to {most}"));
            }
        }
        let tools = self.tools.iter().flatten().map(|tool| ("each of agent.tools", tool));
        let environment = self.environment.iter().map(|class| ("agent.environment", class));
        let function = self.function.iter().map(|function| ("agent.function", function));
        tools.chain(environment).chain(function).try_for_each(|(key, target)| Target::parse(key, target).map(drop))
    }
}
