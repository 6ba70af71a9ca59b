//! `lora.start`: an adapter that goes on from an earlier run's, beside the same base.

use std::path::Path;

use anyhow::{Context, Result};

use super::checkpoint::Checkpoint;
use super::{Record, RunFolder, Trained};
use crate::backend::{Backend, StatePart};
use crate::error::bad_input;
use crate::model::{Layout, Model};
use crate::open::names_gguf;
use crate::quant::Format;
use crate::recipe::Recipe;

pub struct StartingAdapter(Checkpoint);

impl StartingAdapter {
    /// `None` if the recipe has no `lora.start`. `model` is the recipe's.
    pub fn open(recipe: &Recipe, model: &Model) -> Result<Option<Self>> {
        let Some(path) = recipe.lora.as_ref().and_then(|lora| lora.start.as_deref()) else { return Ok(None) };
        Self::of_run(Path::new(path), recipe, model).map(Some).context("`lora.start`")
    }

    fn of_run(path: &Path, recipe: &Recipe, model: &Model) -> Result<Self> {
        let folder = RunFolder::at(path);
        let shown = path.display();
        if !folder.holds_run() {
            return Err(bad_input!("{shown} is not a run folder"));
        }
        let earlier = Trained::open(folder, None)?;
        let Some(lora) = earlier.recipe.lora() else {
            return Err(bad_input!("{shown} trained no adapter: give it as `model.name` instead"));
        };
        if recipe.lora().is_some_and(|own| own.rank != lora.rank || own.alpha != lora.alpha) {
            return Err(bad_input!(
                "set `lora.rank` to {} and `lora.alpha` to {}, as in {shown}",
                lora.rank,
                lora.alpha
            ));
        }
        if !model.has_fingerprint(&earlier.record.origin.weights_hash) {
            return Err(bad_input!("{shown} adapted other weights: set `model.name` to its own, {}", earlier.base));
        }
        earlier.checkpoint.map(Self).ok_or_else(|| bad_input!("{shown} has no checkpoint left of its last step"))
    }

    /// Adam's moments stay zero, as this run has another objective.
    pub fn load(&self, backend: &mut dyn Backend, layout: &Layout) -> Result<()> {
        self.0.restore_part(StatePart::Weights, backend, layout)?;
        backend.update_weights()
    }
}

/// If the recipe quantizes a model that is a quantized base with an adapter merged in. Such weights lie close to the
/// grid, so they round back to the base.
pub fn lost_adapter_warning(recipe: &Recipe) -> Option<String> {
    let format = recipe.engine_format();
    if format.bits() >= Format::Q8K.bits() {
        return None;
    }
    let path = Path::new(&recipe.model.name);
    let folder = RunFolder::at(if path.ends_with("model") { path.parent()? } else { path });
    let earlier = Record::read(&folder).ok()?.recipe(&folder).ok()?;
    if earlier.lora.is_none() || (earlier.quantized_base().is_none() && !names_gguf(&earlier.model.name)) {
        return None;
    }
    let run = folder.path.display();
    Some(format!(
        "{run} trained an adapter on a quantized base, and {format} rounds most of it away. To train that adapter \
         further, set `model.name` to {} and `lora.start` to {run}",
        earlier.model.name
    ))
}
