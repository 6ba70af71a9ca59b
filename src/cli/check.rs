//! `grpo check`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use super::Overrides;
use crate::backend::{self, Device, Planned, Setup, cuda, self_test};
use crate::conversation::Reader;
use crate::error::bad_input;
use crate::inputs::{Inputs, MADE_UP_ANSWER, Splits};
use crate::model::Layout;
use crate::recipe::{Recipe, Source};
use crate::run::StartingAdapter;
use crate::{console, fit};

const EXAMPLES: &str = "\
Examples:
  grpo check --recipe mine.toml
  grpo check --recipe gsm8k --gpu 12
  grpo check --self-test";

/// Without training: show the device, the data's counts, one rendered prompt and the memory plan
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    /// A recipe file, or the name of a built-in recipe
    #[arg(long, required_unless_present = "self_test")]
    recipe: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// Plan for a card with this many GiB free. Needs no card, and downloads no weights
    #[arg(long, value_name = "GIB", value_parser = parse_gib, conflicts_with = "self_test")]
    gpu: Option<f64>,
    /// Compare the card's results with the CPU's, on a small model with random weights
    #[arg(long)]
    self_test: bool,
}

fn parse_gib(text: &str) -> Result<f64, &'static str> {
    let gib = text.trim().parse().ok().filter(|&gib| gib > 0.0 && gib < 1e6);
    gib.ok_or("expected a number of GiB above 0, such as 24 or 7.5")
}

fn show(text: impl AsRef<str>) -> Result<()> {
    console::result(console::printable(text.as_ref()))
}

impl Check {
    pub fn run(self) -> Result<()> {
        let Some(name) = &self.recipe else {
            let device = backend::open(Source::Defaults.load(&self.overrides.set)?.device)?;
            show_device(&*device)?;
            return run_self_test(&*device);
        };
        let recipe = self.overrides.apply_to(&Source::find(name)?)?;
        if let Some(gib) = self.gpu {
            show(format!("Device: a card with {gib} GiB free"))?;
            return show_recipe(&recipe, &mut Inputs::load_without_weights(&recipe)?, |setup| {
                cuda::plan_for_size(setup, gib)
            });
        }
        let (device, inputs) = backend::open_beside(recipe.device, None, || Inputs::load(&recipe, Splits::Both));
        let device = device?;
        show_device(&*device)?;
        let mut inputs = inputs?;
        StartingAdapter::open(&recipe, &inputs.model)?;
        show_recipe(&recipe, &mut inputs, |setup| device.plan(setup))?;
        if self.self_test { run_self_test(&*device) } else { Ok(()) }
    }
}

fn show_device(device: &dyn Device) -> Result<()> {
    show(format!("Device: {}", device.name()))?;
    device.details().iter().try_for_each(|line| show(format!("  {line}")))
}

fn show_recipe(recipe: &Recipe, inputs: &mut Inputs<'_>, planner: impl Fn(&Setup) -> Result<Planned>) -> Result<()> {
    inputs.warnings().iter().for_each(console::warn);
    let name = &recipe.model.name;
    let setup = inputs.setup();
    let weights = Layout::model(&setup.config).elements();
    let trained = setup.trained_layout().elements();
    let revision = inputs.revision.as_ref().map_or(String::new(), |revision| format!(" at {revision}"));
    show(format!("Model: {name}{revision}, {:?}, {weights} weights, {trained} trained", setup.config.family))?;
    for (key, dataset) in [("data.train", &inputs.train), ("data.eval", &inputs.eval)] {
        let Some(dataset) = dataset else { continue };
        let longest = dataset.problems.iter().map(|problem| problem.prompt_ids.len()).max().unwrap_or(0);
        let (count, too_long) = (dataset.problems.len(), dataset.too_long);
        show(format!("{key}: {count} problems, the longest prompt {longest} tokens; {too_long} left out as too long"))?;
        dataset.by_source().iter().try_for_each(|(source, count)| show(format!("  {source}: {count}")))?;
    }
    if let Some(problem) = inputs.train_problems().first() {
        show(format!("The first prompt, {} tokens:\n{}", problem.prompt_ids.len(), problem.prompt))?;
        if let Some(answer) = &problem.answer {
            show(format!("Its answer: {answer}"))?;
        }
        for reply in problem.replies() {
            show(format!("It learns the reply:\n{}", inputs.model.tokenizer.decode_with_special_tokens(reply)?))?;
        }
    }
    for tool in inputs.agent.iter().flat_map(|agent| &agent.abilities.tools) {
        show(format!("The agent adds the tool {}", tool["function"]))?;
    }
    show_rewards(inputs)?;
    show(format!("Memory plan: {}", fit::plan(planner, recipe, |recipe| inputs.setup_for(recipe))?))
}

/// What each reward gives a made-up answer to the first prompt, and that prompt's own reference.
fn show_rewards(inputs: &mut Inputs<'_>) -> Result<()> {
    // An agent's own reward takes an episode, and so the model.
    let of_agent = usize::from(inputs.agent.as_ref().is_some_and(|agent| agent.abilities.has_reward));
    if inputs.rewards.names().len() == of_agent {
        return Ok(());
    }
    let Some(problem) = inputs.first_scored_problem() else { return Ok(()) };
    let reference = problem.references().first().cloned();
    // An answer inside an open think block would not count.
    let thought_end = Reader::thought_opened_by(&problem.prompt).unwrap_or_default();
    for answer in [MADE_UP_ANSWER.to_owned()].into_iter().chain(reference) {
        let completion = format!("{thought_end}{answer}");
        let scores = inputs.try_rewards(&completion)?;
        show(format!("Rewards for the completion {}:", console::excerpt(&completion)))?;
        let mut named = inputs.rewards.names().iter().zip(scores).skip(of_agent);
        named.try_for_each(|(name, score)| show(format!("  {name}: {score}")))?;
    }
    Ok(())
}

fn run_self_test(device: &dyn Device) -> Result<()> {
    if !device.is_gpu() {
        return Err(bad_input!("--self-test compares a GPU with the CPU, and no NVIDIA card is in use here"));
    }
    let comparisons = self_test::run(device)?;
    for comparison in &comparisons {
        let verdict = if comparison.passes() { "ok" } else { "FAILED" };
        show(format!(
            "{verdict:6} {}: off by {:.5}, at most {:.5}",
            comparison.what, comparison.error, comparison.bound
        ))?;
    }
    let failed = comparisons.iter().filter(|comparison| !comparison.passes()).count();
    ensure!(
        failed == 0,
        "{failed} of {} comparisons failed: do not trust runs on this card with these libraries",
        comparisons.len()
    );
    show("The self-test passed")
}
