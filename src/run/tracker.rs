//! `log.tracker`: the metrics again, for trackio or wandb. Whatever goes wrong here is only a warning.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::RunFolder;
use crate::python::{self, Module};
use crate::recipe::{Recipe, TrackerKind};
use crate::workers::{Event, Workers};
use crate::{console, tensorboard};

const RUNNER: Module = ("grpo_tracker", include_str!("../../python/grpo_tracker.py"));
/// How long the end of a run waits for the tracker to send what it holds.
const PATIENCE: Duration = Duration::from_secs(60);

/// Does nothing where the recipe has no tracker, or once that has failed.
#[derive(Default)]
pub struct Tracker {
    process: Option<Workers>,
}

impl Tracker {
    pub fn start(recipe: &Recipe, folder: &RunFolder, resumed: bool) -> Self {
        if recipe.log.tracker == TrackerKind::None {
            return Self::default();
        }
        let start = || -> Result<Workers> {
            let folder = RunFolder::at(&folder.path.canonicalize()?);
            let setup = json!({
                "tracker": recipe.log.tracker,
                "folder": folder.tracker().to_string_lossy(),
                "name": folder.path.file_name().unwrap_or_default().to_string_lossy(),
                "config": recipe.effective_values()?,
                "resumed": resumed,
            });
            let process = Workers::start(&python::program(recipe, &[RUNNER]), 1)?;
            process.send(0, &setup)?;
            Ok(process)
        };
        Self { process: start().map_err(|error| warn(&format!("{error:#}"))).ok() }
    }

    /// Sends one line of a log, unless an earlier launch has. Never waits.
    pub fn record(&mut self, section: &str, line: &Value) {
        let Some(process) = &mut self.process else { return };
        let scalars: Map<_, _> = tensorboard::scalars(section, line).map(|(tag, value)| (tag, value.into())).collect();
        process.send(0, &json!({"section": section, "step": line["step"], "scalars": scalars})).ok();
        if let Some((_, event)) = process.poll_for(Duration::ZERO) {
            warn(&cause(event));
            self.process = None;
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let Some(process) = &mut self.process else { return };
        let is_clean = process.close(PATIENCE);
        match process.poll() {
            Some((_, event)) if !is_clean || matches!(event, Event::Line(_)) => warn(&cause(event)),
            None if !is_clean => warn(&format!("it did not finish within {} s", PATIENCE.as_secs())),
            _ => {}
        }
    }
}

/// The process writes nothing but why it has failed.
fn cause(event: Event) -> String {
    match event {
        Event::Line(line) => serde_json::from_slice(&line).unwrap_or_else(|_| String::from_utf8_lossy(&line).into()),
        Event::Ended(how) => format!("its process {how}"),
    }
}

fn warn(cause: &str) {
    console::warn(format!("log.tracker has stopped, which does not affect training: {cause}"));
}
