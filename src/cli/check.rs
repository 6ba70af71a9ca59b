//! `grpo check`.

use anyhow::Result;
use clap::Args;

use super::RecipeArgs;
use crate::inputs::{Inputs, Splits};
use crate::model::Layout;
use crate::{backend, console};

/// Without training: show the device, the data's counts, one rendered prompt and the memory plan
#[derive(Args)]
#[command(after_help = "Examples:\n  grpo check --recipe mine.toml\n  grpo check --recipe gsm8k --set memory.gib=16")]
pub struct Check {
    #[command(flatten)]
    recipe: RecipeArgs,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let recipe = self.recipe.load()?;
        let (device, inputs) = backend::open_beside(recipe.device, None, || Inputs::load(&recipe, Splits::Both));
        let show = |text: String| console::result(console::printable(&text));
        let device = device?;
        show(format!("Device: {}", device.name()))?;
        device.details().iter().try_for_each(|line| show(format!("  {line}")))?;

        let inputs = inputs?;
        inputs.warnings().iter().for_each(console::warn);
        let (setup, name) = (inputs.setup(), &recipe.model.name);
        let (weights, trained) = (Layout::model(&setup.config).elements(), setup.trained_layout().elements());
        let revision = inputs.revision.as_ref().map_or(String::new(), |revision| format!(" at {revision}"));
        show(format!("Model: {name}{revision}, {:?}, {weights} weights, {trained} trained", setup.config.family))?;
        for (key, dataset) in [("data.train", &inputs.train), ("data.eval", &inputs.eval)] {
            let Some(dataset) = dataset else { continue };
            let longest = dataset.problems.iter().map(|problem| problem.prompt_ids.len()).max().unwrap_or(0);
            let (count, too_long) = (dataset.problems.len(), dataset.too_long);
            show(format!(
                "{key}: {count} problems, the longest prompt {longest} tokens; {too_long} left out as too long"
            ))?;
        }
        if let Some(problem) = inputs.train_problems().first() {
            show(format!("The first prompt, {} tokens:\n{}", problem.prompt_ids.len(), problem.prompt))?;
            problem.answer.iter().try_for_each(|answer| show(format!("Its answer: {answer}")))?;
        }
        show(format!("Memory plan: {}", device.plan(&setup)?))
    }
}
