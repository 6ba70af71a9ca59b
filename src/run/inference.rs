//! Loads a model, or a run's step, only to generate from it.

use anyhow::Result;

use super::{Finite, Trained};
use crate::backend::{Backend, Device, Setup, Training};
use crate::fit;
use crate::model::{Formats, Model, StoredType, WeightSource};
use crate::quant::Quantization;
use crate::recipe::Recipe;

/// With `trained`, `model` is that of its `open_model`. `setup_of` gives the work, as for `fit::plan_aloud`.
pub fn load_engine(
    device: &dyn Device,
    recipe: &Recipe,
    model: &Model,
    trained: Option<&Trained>,
    setup_of: impl Fn(&Recipe) -> Setup,
) -> Result<Box<dyn Backend>> {
    let setup_of = |recipe: &Recipe| {
        let setup = Setup { training: None, ..setup_of(recipe) };
        match (trained, model.stored_formats()) {
            (Some(trained), _) => trained.inference_setup(setup, recipe.rollout.weights, model),
            (None, Some(formats)) if setup.weights == Formats::NATIVE => setup.with_frozen_weights(formats),
            (None, _) => setup,
        }
    };
    let setup = setup_of(recipe);
    let plan = fit::plan_aloud(device, recipe, setup_of)?;
    // Quantizing could hide a NaN from the engine.
    let load = |weights: &dyn WeightSource| device.load(&setup, plan, &Finite { weights, dtype: StoredType::F32 });
    let Some(trained) = trained else { return load(model) };
    let merged = trained.weights(model)?;
    if let Some(checkpoint) = &trained.checkpoint
        && setup.unmerged_lora().is_some()
    {
        let mut backend = load(model)?;
        checkpoint.restore(&mut *backend, &setup.trained_layout())?;
        return Ok(backend);
    }
    load(&*merged)
}

impl Trained {
    /// An adapter stays beside a quantized base, as in training, unless another format is `asked` for: merged in and
    /// quantized again, most of it would be rounded away.
    fn inference_setup(&self, setup: Setup, asked: Quantization, model: &Model) -> Setup {
        let is_as_trained =
            self.checkpoint.is_some() && [Quantization::NATIVE, self.recipe.rollout.weights].contains(&asked);
        match self.quantized_base(model, &model.config) {
            Some(formats) if is_as_trained => {
                let training = Some(Training { lora: self.recipe.lora(), ..Training::default() });
                Setup { training, teacher: None, ..setup }.with_frozen_weights(formats)
            }
            _ => Setup { weights: Formats::new(asked, &model.config), ..setup },
        }
    }
}
