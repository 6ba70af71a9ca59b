//! `grpo eval`.

use std::path::Path;

use anyhow::Result;
use clap::Args;

use super::RecipeArgs;
use crate::backend::{self, Setup};
use crate::console;
use crate::inputs::{Inputs, Splits};
use crate::interrupt::Interrupt;
use crate::progress::Progress;
use crate::run::{RunFolder, Trained};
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
}

impl Eval {
    pub fn run(self, interrupt: &Interrupt) -> Result<()> {
        let mut recipe = self.recipe.load()?;
        let run = self.model.as_ref().map(|name| RunFolder::at(Path::new(name))).filter(RunFolder::holds_run);
        let trained = run.map(|folder| Trained::open(folder, None)).transpose()?;
        if let Some(trained) = &trained {
            console::note(format!("Evaluating the checkpoint of step {}", trained.step()));
        }
        if let Some(name) = trained.as_ref().map(Trained::base_name).or(self.model) {
            recipe.model.name = name;
        }

        let (device, inputs) = backend::open_beside(recipe.device, None, || Inputs::load(&recipe, Splits::EvalOnly));
        let (mut inputs, device) = (inputs?, device?);
        let setup = Setup { training: None, ..inputs.setup() };
        let plan = backend::plan_aloud(&*device, &setup)?;
        let mut backend = match &trained {
            Some(trained) => device.load(&setup, plan, &*trained.weights(&inputs.model)?)?,
            None => device.load(&setup, plan, &inputs.model)?,
        };
        let progress = Progress::new(0, 0);
        let evaluation =
            evaluate(&mut *backend.engine(), inputs.evaluation_set(), &mut progress.watch("eval", interrupt))?;
        drop(progress);
        console::result(serde_json::to_string(&evaluation)?)
    }
}
