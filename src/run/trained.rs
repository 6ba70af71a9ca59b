//! A run's weights at one step, as a model to export or evaluate.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};

use super::checkpoint::Checkpoint;
use super::folder::RunFolder;
use super::merged::Merged;
use super::record::Record;
use super::store::Store;
use super::superseded::Superseded;
use crate::backend::StatePart;
use crate::error::bad_input;
use crate::model::{Config, Formats, Layout, Model, Overlay, Rounded, Stored, StoredType, TensorSpec, WeightSource};
use crate::open::Request;
use crate::recipe::Recipe;
use crate::{console, hub};

#[derive(Clone, Copy, Debug)]
pub enum Which {
    Step(u64),
    Best,
}

impl FromStr for Which {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "best" {
            Ok(Self::Best)
        } else {
            text.parse().map(Self::Step).or(Err("expected a number or `best`"))
        }
    }
}

/// One of a run's checkpoints, or else its `model/`, with the recipe that made it.
pub struct Trained {
    pub(super) folder: RunFolder,
    /// As it stood when this step was trained.
    pub(super) record: Record,
    /// The folder of that record: the run's, unless a resume with changes has superseded it.
    record_folder: RunFolder,
    pub recipe: Recipe,
    pub step: u64,
    /// `None` where only `model/` still has the step.
    pub(super) checkpoint: Option<Checkpoint>,
    /// Where the starting model is now: a folder, or a hub id at the run's commit.
    pub(super) base: String,
}

impl Trained {
    /// By default the newest sound weights. It changes nothing in the folder, so the run may be under way.
    pub fn open(folder: RunFolder, which: Option<Which>) -> Result<Self> {
        let latest = Record::read(&folder)?;
        let (step, checkpoint) = find_step(&folder, which, latest.whole_model_step(&folder))?;
        let record_folder = Superseded(&folder).describing(step)?;
        let record = Record::read(&record_folder)?;
        let recipe = record.recipe(&record_folder)?;
        let base = if record.origin.weights_hash == latest.origin.weights_hash {
            // The stored recipe may have been edited to say where the starting model went.
            let as_run = latest.recipe(&folder)?;
            let edited = latest.edited_recipe(&folder, &[]).unwrap_or_else(|_| as_run.clone());
            latest.origin.pin(&edited, &as_run).model.name
        } else {
            record.origin.pin(&recipe, &recipe).model.name
        };
        Ok(Self { folder, record, record_folder, recipe, step, checkpoint, base })
    }

    /// Whether the run's `model/` is whole, and no checkpoint is further on.
    pub fn is_finished(folder: &RunFolder) -> Result<bool> {
        let Some(model_step) = Record::read(folder)?.whole_model_step(folder) else { return Ok(false) };
        Ok(Store(folder).steps()?.iter().all(|&step| step <= model_step))
    }

    /// As a model to start from. `depth` counts the models that build on it.
    pub fn into_model(self, depth: usize) -> Result<Model> {
        let mut model = self.open_model_at(depth)?;
        self.check_starting_weights(&model)?;
        if let Some(checkpoint) = &self.checkpoint
            && self.needs_starting_weights(&model.config)
        {
            let hash = checkpoint.hash(StatePart::Weights);
            let config = model.config.clone();
            model.add_overlay(Box::new(CheckpointOverlay { trained: self, config, hash }));
        }
        Ok(model)
    }

    /// The run's config, tokenizer and stop ids, around the tensors that `weights` builds on.
    pub fn open_model(&self) -> Result<Model> {
        self.open_model_at(0)
    }

    fn open_model_at(&self, depth: usize) -> Result<Model> {
        let mut model = match &self.checkpoint {
            None => Model::open(&self.folder.model())?,
            Some(checkpoint) => {
                let config_folder = self.config_folder()?;
                if self.needs_starting_weights(&Config::read(&config_folder.join("config.json"))?) {
                    let request = Request { files: Some(&config_folder), depth: depth + 1, ..Request::default() };
                    request.open(&self.base).with_context(|| self.needs_base())?.model
                } else {
                    Model::open_parts(&config_folder, &checkpoint.file(StatePart::Weights))?
                }
            }
        };
        model.stop_ids = self.record.stop_ids(&model);
        Ok(model)
    }

    /// A checkpoint lacks what training leaves alone: LoRA's base, or what a wrapper holds beside its text model.
    fn needs_starting_weights(&self, config: &Config) -> bool {
        self.recipe.lora.is_some() || config.wrapped
    }

    /// Where the config and the tokenizer are. Runs of version 1 have no copy of their own until they finish.
    pub(super) fn config_folder(&self) -> Result<PathBuf> {
        if self.record.starting_files(&self.record_folder)?.is_some() {
            Ok(self.record_folder.starting_model())
        } else if self.record.whole_model_step(&self.record_folder).is_some() {
            Ok(self.record_folder.model())
        } else {
            self.base_folder()
        }
    }

    fn base_folder(&self) -> Result<PathBuf> {
        Ok(hub::model_folder(&self.base).with_context(|| self.needs_base())?.path)
    }

    pub(super) fn needs_base(&self) -> String {
        format!("the run needs its starting model, {} (if it has moved, give it with --base)", self.base)
    }

    /// `name` is a path or a hub id.
    pub fn set_base(&mut self, name: &str) -> Result<()> {
        let is_local = Path::new(name).exists();
        self.base = if is_local { std::path::absolute(name)?.to_string_lossy().into() } else { name.into() };
        Ok(())
    }

    /// Whether this is a LoRA run whose starting model was a folder, and is no longer there.
    pub fn has_lost_base(&self) -> bool {
        let base = Path::new(hub::split_commit(&self.base).0);
        self.recipe.lora.is_some() && base.is_absolute() && !base.exists()
    }

    /// Every tensor of the trained model, with any adapter merged in. `model` is `open_model`'s, or the starting one.
    pub fn weights<'a>(&'a self, model: &'a Model) -> Result<Box<dyn WeightSource + 'a>> {
        self.check_starting_weights(model)?;
        self.weights_over(model, &model.config)
    }

    fn check_starting_weights(&self, model: &Model) -> Result<()> {
        if self.checkpoint.is_some()
            && self.needs_starting_weights(&model.config)
            && !model.has_fingerprint(&self.record.origin.weights_hash)
        {
            let trained = if self.recipe.lora.is_some() { "adapter" } else { "run" };
            return Err(bad_input!(
                "the weights of {} are not the ones that this {trained} was trained on: give those with --base",
                self.base
            ));
        }
        Ok(())
    }

    /// The formats that a LoRA run held its starting weights in, unless they were 16-bit.
    pub fn quantized_base(&self, base: &dyn WeightSource, config: &Config) -> Option<Formats> {
        if self.recipe.lora.is_some() {
            base.stored_formats().or_else(|| Some(Formats::new(self.recipe.quantized_base()?, config)))
        } else {
            None
        }
    }

    fn weights_over<'a>(&'a self, base: &'a dyn WeightSource, config: &Config) -> Result<Box<dyn WeightSource + 'a>> {
        let Some(checkpoint) = &self.checkpoint else { return Ok(Box::new(base)) };
        let Some(lora) = self.recipe.lora() else {
            return Ok(Box::new(checkpoint.part(StatePart::Weights, &Layout::model(config))?));
        };
        let factors = checkpoint.part(StatePart::Weights, &Layout::adapter(config, lora.rank))?;
        let formats = self.quantized_base(base, config).unwrap_or(Formats::NATIVE);
        // A GPU holds a native base in the run's 16-bit type, whatever its file's. The CPU holds it in f32.
        let base_type =
            if self.record.on_gpu && formats == Formats::NATIVE { self.recipe.stored_type() } else { StoredType::F32 };
        Ok(Box::new(Merged { base: Rounded { source: base, formats }, base_type, factors, lora }))
    }
}

/// The step that `which` means, and its checkpoint unless only `model/`, which is of `model_step`, has that step.
fn find_step(folder: &RunFolder, which: Option<Which>, model_step: Option<u64>) -> Result<(u64, Option<Checkpoint>)> {
    let store = Store(folder);
    let shown = folder.path.display();
    let step = match which {
        Some(Which::Step(step)) => step,
        Some(Which::Best) => store.best()?.ok_or_else(|| {
            bad_input!("{shown} has no evaluated checkpoint, so none is best: that needs `data.eval`")
        })?,
        None => match store.newest_sound()? {
            Some(newest) if Some(newest.state.step) >= model_step => return Ok((newest.state.step, Some(newest))),
            _ => model_step.ok_or_else(|| bad_input!("{shown} has no checkpoint, and no finished model"))?,
        },
    };
    // A damaged checkpoint is an error only if it was asked for.
    if which.is_some() && store.path(step).exists() {
        let checkpoint = store.open(step)?;
        return Ok((checkpoint.state.step, Some(checkpoint)));
    }
    if model_step != Some(step) {
        return Err(bad_input!("{shown} has no checkpoint of step {step}; it has {:?}", store.steps()?));
    }
    console::note(format!("Step {step} has no checkpoint, so its weights come from {}", folder.model().display()));
    Ok((step, None))
}

/// A checkpoint's weights, laid over those of the run's starting model.
struct CheckpointOverlay {
    trained: Trained,
    config: Config,
    hash: u64,
}

impl Overlay for CheckpointOverlay {
    fn tensor(&self, base: &dyn WeightSource, spec: &TensorSpec) -> Result<Stored<'_>> {
        self.trained.weights_over(base, &self.config)?.tensor(spec).map(Stored::into_owned)
    }

    fn hash(&self) -> u64 {
        self.hash
    }
}
