//! `run.json`: what a run started from and ran on, which the recipe does not say.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::folder::RunFolder;
use crate::backend::MemoryPlan;
use crate::error::bad_input;
use crate::files::replace_file;
use crate::inputs::Inputs;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub program_version: String,
    #[serde(flatten)]
    pub origin: Origin,
    pub device: String,
    pub on_gpu: bool,
    pub memory_plan: MemoryPlan,
    /// The step whose weights are in `model/`, once that is whole.
    pub model_step: Option<u64>,
}

impl Record {
    pub fn read(folder: &RunFolder) -> Result<Self> {
        let read = || -> Result<Self> { Ok(serde_json::from_slice(&std::fs::read(folder.record())?)?) };
        read().map_err(|cause| bad_input!("cannot read {}: {cause}", folder.record().display()))
    }

    pub fn write(&self, folder: &RunFolder) -> Result<()> {
        replace_file(&folder.record(), serde_json::to_string_pretty(self)? + "\n")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub model_revision: Option<String>,
    pub weights_hash: String,
    pub train_hash: Option<String>,
    pub eval_hash: Option<String>,
}

impl Origin {
    pub fn of(inputs: &Inputs<'_>) -> Self {
        Self {
            model_revision: inputs.revision.clone(),
            weights_hash: inputs.model.fingerprint(),
            train_hash: inputs.train.as_ref().map(|dataset| dataset.hash.clone()),
            eval_hash: inputs.eval.as_ref().map(|dataset| dataset.hash.clone()),
        }
    }

    /// One line for each difference that needs `--allow-changes`.
    pub fn changes_from(&self, earlier: &Self) -> Vec<String> {
        let show = |value: &Option<String>| value.clone().unwrap_or("none".into());
        let mut changes = Vec::new();
        if self.weights_hash != earlier.weights_hash {
            let describe =
                |origin: &Self| format!("{} (revision {})", origin.weights_hash, show(&origin.model_revision));
            changes.push(format!(
                "model.name: the starting weights' hash was {}, now {}",
                describe(earlier),
                describe(self)
            ));
        }
        for (key, before, now) in
            [("data.train", &earlier.train_hash, &self.train_hash), ("data.eval", &earlier.eval_hash, &self.eval_hash)]
        {
            if before != now {
                changes.push(format!("{key}: the data's hash was {}, now {}", show(before), show(now)));
            }
        }
        changes
    }
}
