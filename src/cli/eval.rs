//! `grpo eval`.

use std::path::Path;

use anyhow::Result;
use clap::Args;

use super::RecipeArgs;
use crate::backend::{self, Setup};
use crate::console;
use crate::inputs::{Inputs, Splits};
use crate::interrupt::Interrupt;
use crate::model::{StoredType, WeightSource};
use crate::progress::Progress;
use crate::run::{Finite, RunFolder, Trained};
use crate::train::evaluate;

const EXAMPLES: &str = "\
Examples:
  grpo eval --recipe sums
  grpo eval --recipe sums --model runs/sums --set rollout.weights=q4_k";

/// Measure greedy accuracy on the recipe's data.eval
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Eval {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// A model folder, a run (its newest checkpoint) or a hub id [default: the recipe's model]
    #[arg(long, value_name = "DIR|RUN|ID")]
    model: Option<String>,
    /// Where a LoRA run's starting model is, if it has moved
    #[arg(long, value_name = "DIR|ID", requires = "model")]
    base: Option<String>,
}

impl Eval {
    pub fn run(self, interrupt: &Interrupt) -> Result<()> {
        let mut recipe = self.recipe.load()?;
        let run = self.model.as_ref().map(|name| RunFolder::at(Path::new(name))).filter(RunFolder::holds_run);
        let mut trained = run.map(|folder| Trained::open(folder, None)).transpose()?;
        if let Some(trained) = &mut trained {
            console::note(format!("Evaluating step {}", trained.step));
            if let Some(base) = &self.base {
                trained.set_base(base)?;
            } else if trained.has_lost_base() && Path::new(&recipe.model.name).exists() {
                // A project that moved took its recipe and its model along. The weights' hash tells if this is it.
                trained.set_base(&recipe.model.name)?;
            }
        } else if let Some(name) = self.model {
            recipe.model.name = name;
        }

        let (device, inputs) = backend::open_beside(recipe.device, None, || {
            Inputs::load_with(&recipe, Splits::EvalOnly, trained.as_ref().map(Trained::open_model).transpose()?)
        });
        let (mut inputs, device) = (inputs?, device?);
        let setup_of = |recipe: &_| Setup { training: None, ..inputs.setup_for(recipe) };
        let (setup, plan) = (setup_of(&recipe), crate::fit::plan_aloud(&*device, &recipe, setup_of)?);
        let mut backend = {
            let merged = trained.as_ref().map(|trained| trained.weights(&inputs.model)).transpose()?;
            let weights: &dyn WeightSource = merged.as_deref().unwrap_or(&inputs.model);
            // Quantizing could hide a NaN from the engine.
            device.load(&setup, plan, &Finite { weights, dtype: StoredType::F32 })?
        };
        let progress = Progress::new(0, 0);
        let evaluation =
            evaluate(&mut *backend.engine(), inputs.evaluation_set(), &mut progress.watch("eval", interrupt))?;
        drop(progress);
        console::result(serde_json::to_string(&evaluation)?)
    }
}
