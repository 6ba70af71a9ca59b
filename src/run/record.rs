//! `run.json`: what a run started from, what it ran on, and what it has written.

use std::fs;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::folder::RunFolder;
use super::logs;
use super::origin::Origin;
use crate::backend::MemoryPlan;
use crate::data::RowRules;
use crate::error::bad_input;
use crate::files::replace_file;
use crate::model::{Model, ModelFiles};
use crate::recipe::{Baseline, Recipe, Source};

pub const FORMAT_VERSION: u64 = 2;

/// What version 1 did not record is `None` or empty, until the run trains again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    #[serde(default)]
    pub format_version: u64,
    pub program_version: String,
    /// A hash of the executable.
    pub build: Option<String>,
    #[serde(flatten)]
    pub origin: Origin,
    pub stop_ids: Option<Vec<u32>>,
    pub device: String,
    /// The kernel path and the libraries.
    pub device_details: Option<Vec<String>>,
    pub on_gpu: bool,
    pub memory_plan: MemoryPlan,
    /// Tells a run that lost its checkpoints from one that never had any.
    #[serde(default)]
    pub has_saved: bool,
    /// The files in `starting-model/`.
    #[serde(default)]
    pub starting_files: Vec<String>,
    /// The step whose weights are in `model/`, once that is whole.
    pub model_step: Option<u64>,
    /// The files that the run wrote beside those weights.
    #[serde(default)]
    pub model_files: Vec<String>,
    /// As it was run. `recipe.toml` holds the same text, but users may edit that.
    pub recipe: Option<String>,
    pub baseline: Option<Baseline>,
}

impl Record {
    pub fn read(folder: &RunFolder) -> Result<Self> {
        let path = folder.record();
        let unreadable = |cause: String| bad_input!("cannot read {}: {cause}", path.display());
        let bytes = fs::read(&path).map_err(|cause| unreadable(cause.to_string()))?;
        let keys: Value = serde_json::from_slice(&bytes).map_err(|cause| unreadable(cause.to_string()))?;
        let version = keys["format_version"].as_u64().unwrap_or(1);
        if version > FORMAT_VERSION {
            let path = path.display();
            return Err(bad_input!(
                "{path} has format version {version}; this grpo reads {FORMAT_VERSION}: upgrade it"
            ));
        }
        let record: Self = serde_json::from_value(keys).map_err(|cause| unreadable(cause.to_string()))?;
        Ok(if version == 1 { record.migrated_from_version_1(folder) } else { record })
    }

    /// Version 1 forgot `model_step` when a run was extended, and logged a save when it began. A second save begins
    /// only when the first is whole.
    fn migrated_from_version_1(self, folder: &RunFolder) -> Self {
        let has_saved = self.model_step.is_some() || folder.model().exists() || logs::saves_begun(folder) > 1;
        let origin = Origin { row_rules: RowRules::Version1, ..self.origin };
        Self { format_version: FORMAT_VERSION, has_saved, origin, ..self }
    }

    pub fn write(&self, folder: &RunFolder) -> Result<()> {
        replace_file(&folder.record(), serde_json::to_string_pretty(self)? + "\n")
    }

    /// The defaults and built-in recipes that apply to this run.
    pub fn baseline(&self) -> Result<Baseline> {
        match (&self.baseline, &self.recipe) {
            (Some(baseline), Some(stored)) => baseline.clone().with_later_keys(stored),
            _ => Ok(Baseline::version_1()),
        }
    }

    /// The recipe that the checkpoints were trained with.
    pub fn recipe(&self, folder: &RunFolder) -> Result<Recipe> {
        let Some(text) = &self.recipe else { return self.edited_recipe(folder, &[]) };
        let read = || self.baseline()?.complete(text.parse()?);
        read().map_err(|cause| bad_input!("cannot read the recipe in {}: {cause}", folder.record().display()))
    }

    /// The run's `recipe.toml` as it stands now.
    pub fn edited_recipe(&self, folder: &RunFolder, assignments: &[String]) -> Result<Recipe> {
        Source::File(folder.recipe()).load_on(&mut self.baseline()?, assignments)
    }

    /// The ids that end this run's answers, whatever a new run on `model` would take. Version 1 took the EOS ids.
    pub fn stop_ids(&self, model: &Model) -> Vec<u32> {
        self.stop_ids.clone().unwrap_or_else(|| model.eos_ids.clone())
    }

    /// The contents of `starting-model/`, if that is whole.
    pub fn starting_files(&self, folder: &RunFolder) -> Result<Option<ModelFiles>> {
        let files = ModelFiles::read(&folder.starting_model())?;
        Ok((!self.starting_files.is_empty() && files.names() == self.starting_files).then_some(files))
    }

    /// The step of `model/`, if that is whole.
    pub fn whole_model_step(&self, folder: &RunFolder) -> Option<u64> {
        let mut names = self.model_files.iter().map(String::as_str).chain(["model.safetensors", "config.json"]);
        self.model_step.filter(|_| names.all(|name| folder.model().join(name).exists()))
    }
}

/// Builds share a version number, so the executable's bytes tell them apart.
pub fn this_build() -> Option<String> {
    let bytes = std::env::current_exe().and_then(fs::read).ok()?;
    Some(format!("{:016x}", xxh3_64(&bytes)))
}
