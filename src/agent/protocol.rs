//! The JSON lines that an agent's processes read and write. `python/grpo_agent.py` is the other side.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::model::Message;
use crate::reward::Score;

/// The agent's score, or why it has none.
pub type Ending = Result<Score, String>;

/// What a Python process writes once it has loaded the user's code.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loaded {
    Ready(Abilities),
    Error(String),
}

#[derive(Deserialize)]
pub struct Abilities {
    /// Whether episodes end with a reward of their own.
    pub has_reward: bool,
    /// The schemas, where the runner offers the tools.
    pub tools: Vec<Value>,
}

/// Tells a process to play one episode.
#[derive(Serialize)]
pub struct Assignment<'a> {
    /// The episode's ticket.
    pub id: u64,
    pub row: Option<&'a RawValue>,
    pub base_url: &'a str,
    pub api_key: &'a str,
    pub seed: u64,
    /// The row's prompt, for the Python runner.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages: Option<&'a [Message]>,
}

/// What a process writes during a rollout.
pub enum Report {
    /// A Python process that was started in mid-run has loaded the user's code.
    Ready,
    /// The process can play no episode, for this reason.
    Fatal(String),
    Ended {
        ticket: u64,
        ending: Ending,
    },
}

impl Report {
    /// `None` for a line that is none of these.
    pub fn parse(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Fields {
            id: Option<u64>,
            error: Option<String>,
            #[serde(flatten)]
            rest: Map<String, Value>,
        }

        let Fields { id, error, rest } = serde_json::from_slice(line).ok()?;
        match (id, error) {
            (None, _) if rest.contains_key("ready") => Some(Self::Ready),
            (None, Some(cause)) => Some(Self::Fatal(cause)),
            (None, None) => None,
            (Some(ticket), Some(cause)) => Some(Self::Ended { ticket, ending: Err(cause) }),
            (Some(ticket), None) => Some(Self::Ended { ticket, ending: Ok(Score::from_reply(rest)?) }),
        }
    }
}
