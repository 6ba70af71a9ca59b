//! Agents: the user's programs, which play episodes by calling the model through the endpoint.

mod episode;
mod live;
mod pool;
mod protocol;
mod rollout;
mod settings;

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

pub use episode::{Episode, EpisodeMetrics, LoggedEpisode, ensure_one_succeeded};
pub use rollout::Task;
pub use settings::AgentSettings;

use crate::console;
use crate::conversation::Dialect;
use crate::endpoint::{Access, Call, Endpoint, Rules};
use crate::error::bad_input;
use crate::model::{Message, Model};
use crate::python::{self, Module};
use crate::recipe::Recipe;
use crate::workers::Program;
use pool::ProcessPool;
use protocol::{Abilities, Loaded};

const MODULES: [Module; 3] = [
    ("grpo_reward", include_str!("../../python/grpo_reward.py")),
    ("grpo_schema", include_str!("../../python/grpo_schema.py")),
    ("grpo_agent", include_str!("../../python/grpo_agent.py")),
];
/// Importing a large package from a network drive can take minutes.
const LEAST_START_TIMEOUT: Duration = Duration::from_secs(600);

enum Event {
    Call(Box<Call>),
    /// From one of the processes.
    Line(Vec<u8>),
    Exit {
        serial: u64,
        how: String,
    },
}

/// The endpoint and the processes of one run. They end when this is dropped.
pub struct Agent {
    settings: AgentSettings,
    pub abilities: Abilities,
    pool: ProcessPool,
    endpoint: Endpoint,
    events: Receiver<Event>,
    /// Each start of an episode has a ticket, which its process knows as the `id`.
    next_ticket: u64,
    /// Some process has shown that the program works.
    has_worked: bool,
    /// What `warn_once` has said.
    warned: Vec<&'static str>,
}

impl Agent {
    pub fn start(settings: &AgentSettings, recipe: &Recipe, model: &Model) -> Result<Self> {
        if settings.kinds().is_empty() {
            return Err(bad_input!("[agent] needs one of `tools`, `environment`, `function` and `command`"));
        }
        let dialect = Dialect::new(model, recipe.data.thinking)?;
        let (sender, events) = mpsc::channel();
        let calls = sender.clone();
        let deliver = move |call| drop(calls.send(Event::Call(Box::new(call))));
        let endpoint = Endpoint::start(0, &recipe.model.name, Access::ByKey, deliver)?;

        let (mut program, greeting) = match &settings.command {
            Some(command) => (Program::new("agent.command", command, recipe.folder()), None),
            None => (python::program(recipe, &MODULES), Some(json!(settings))),
        };
        program.environment.extend(no_proxy_variables());
        let pool = ProcessPool::start(program, greeting, settings.workers, sender)?;
        let abilities = match settings.command {
            Some(_) => Abilities { has_reward: true, tools: Vec::new() },
            None => wait_until_loaded(settings, &events)?,
        };

        if !abilities.has_reward && recipe.reward.is_empty() {
            return Err(bad_input!(
                "nothing scores the episodes: add a [[reward]], or give the environment a get_reward()"
            ));
        }
        let write = |tools| dialect.write(&[Message::new("user", "A made-up question")], tools).ok();
        if !abilities.tools.is_empty() && write(&abilities.tools) == write(&[]) {
            console::warn("the chat template leaves tools out of the prompt, so the model is not told of them");
        }
        // Python has loaded the user's code by now, while a command has yet to show anything.
        let has_worked = settings.command.is_none();
        Ok(Self {
            settings: settings.clone(),
            abilities,
            pool,
            endpoint,
            events,
            next_ticket: 0,
            has_worked,
            warned: Vec::new(),
        })
    }

    /// `max_tokens` bounds each reply.
    pub fn rules<'a>(&self, model: &'a Model, recipe: &'a Recipe, max_tokens: usize) -> Result<Rules<'a>> {
        let dialect = Dialect::new(model, recipe.data.thinking)?;
        Ok(Rules { dialect, max_context: self.settings.max_context, max_tokens, stop_strings: &recipe.rollout.stop })
    }

    fn warn_once(&mut self, warning: &'static str) {
        if !self.warned.contains(&warning) {
            self.warned.push(warning);
            console::warn(warning);
        }
    }
}

fn wait_until_loaded(settings: &AgentSettings, events: &Receiver<Event>) -> Result<Abilities> {
    let patience = settings.timeout().max(LEAST_START_TIMEOUT);
    let mut ready = Vec::new();
    while ready.len() < settings.workers {
        let fault = match events.recv_timeout(patience) {
            Ok(Event::Line(line)) => match serde_json::from_slice(&line) {
                Ok(Loaded::Ready(abilities)) => {
                    ready.push(abilities);
                    continue;
                }
                Ok(Loaded::Error(cause)) => cause,
                Err(_) => format!("`python` wrote {}", console::excerpt(&String::from_utf8_lossy(&line))),
            },
            Ok(Event::Exit { how, .. }) => format!("its process {how}"),
            Ok(Event::Call(_)) => unreachable!("no key has been granted"),
            Err(_) => format!("it is not ready after {} s", patience.as_secs()),
        };
        return Err(bad_input!("cannot load agent.{}: {fault}", settings.kinds()[0]));
    }
    Ok(ready.swap_remove(0))
}

/// Most HTTP clients would send even a request for 127.0.0.1 to the proxy that the environment names.
fn no_proxy_variables() -> [(&'static str, String); 2] {
    const NAMES: [&str; 2] = ["no_proxy", "NO_PROXY"];
    let hosts = match NAMES.iter().find_map(|name| std::env::var(name).ok().filter(|hosts| !hosts.is_empty())) {
        Some(all) if all == "*" => all,
        Some(hosts) => format!("{hosts},127.0.0.1"),
        None => "127.0.0.1".to_owned(),
    };
    NAMES.map(|name| (name, hosts.clone()))
}
