//! `grpo eval`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{ArgGroup, Args};
use serde_json::Value;

use super::Overrides;
use super::weights::RunWeights;
use crate::backend;
use crate::console;
use crate::data::Split;
use crate::error::bad_input;
use crate::inputs::{Inputs, Splits};
use crate::interrupt::Interrupt;
use crate::progress::Progress;
use crate::recipe::{Recipe, Source};
use crate::run::{Record, RunFolder, Trained, load_engine, lost_adapter_warning};
use crate::train::{Graded, evaluate};

const EXAMPLES: &str = "\
Examples:
  grpo eval runs/sums --step best --out answers.jsonl
  grpo eval runs/sums --set eval.answers=8 --set eval.temperature=1
  grpo eval --recipe sums --set rollout.weights=q4_k";

/// Measure the accuracy of a run, or of any model, on the recipe's data.eval
#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(group(ArgGroup::new("settings").args(["run", "recipe"]).required(true).multiple(true)))]
#[command(group(ArgGroup::new("subject").args(["run", "model"])))]
pub struct Eval {
    /// A run's folder
    run: Option<PathBuf>,
    /// A recipe file, or the name of a built-in recipe [default: the run's]
    #[arg(long)]
    recipe: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// A model folder, a run or a hub id [default: the recipe's model]
    #[arg(long, value_name = "DIR|RUN|ID")]
    model: Option<String>,
    #[command(flatten)]
    weights: RunWeights,
    /// Write every answer to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl Eval {
    pub fn run(self, interrupt: &Interrupt) -> Result<()> {
        if let Some(file) = &self.out {
            check_out(file)?;
        }
        let run = self.run_folder()?;
        let mut recipe = match (&self.recipe, &run) {
            (None, Some(folder)) => self.recipe_of(folder)?,
            (Some(name), _) => self.overrides.apply_to(&Source::find(name)?)?,
            (None, None) => unreachable!("clap requires a run or a recipe"),
        };
        let trained = match self.run.as_deref().or(self.model.as_deref().map(Path::new)) {
            Some(model) => self.weights.open(model, &recipe, &self.overrides)?,
            None => self.weights.refuse_flags("the recipe's model").map(|()| None)?,
        };
        if let Some(trained) = &trained {
            console::note(format!("Evaluating step {}", trained.step));
        } else {
            if let Some(name) = &self.model {
                recipe.model.name.clone_from(name);
            }
            lost_adapter_warning(&recipe).iter().for_each(console::warn);
        }
        if let Some(warning) = recipe.eval.warning() {
            console::warn(warning);
        }

        let (device, inputs) = backend::open_beside(recipe.device, None, || {
            Inputs::load_with(&recipe, Splits::EvalOnly, trained.as_ref().map(Trained::open_model).transpose()?)
        });
        let (mut inputs, device) = (inputs?, device?);
        let mut backend =
            load_engine(&*device, &recipe, &inputs.model, trained.as_ref(), |recipe| inputs.setup_for(recipe))?;
        inputs.rewards.begin_evaluation(trained.as_ref().map_or(0, |trained| trained.step));
        let progress = Progress::new(0, 0);
        let evaluation =
            evaluate(&mut *backend.engine(), inputs.problem_set(Split::Eval), &mut progress.watch("eval", interrupt))?;
        drop(progress);
        console::result(serde_json::to_string(&evaluation)?)?;
        let Some(file) = &self.out else { return Ok(()) };
        fs::write(file, evaluation.answers_text()?)
            .map_err(|cause| bad_input!("cannot write {}: {cause}", file.display()))
    }

    fn run_folder(&self) -> Result<Option<RunFolder>> {
        let Some(path) = &self.run else { return Ok(None) };
        let shown = path.display();
        let folder = RunFolder::at(path);
        if folder.holds_run() {
            return Ok(Some(folder));
        }
        folder.refuse_if_checkpoint()?;
        Err(bad_input!("{shown} is not a run folder: give another model as in --recipe RECIPE --model {shown}"))
    }

    /// With the hub's data at the commit that the run used.
    fn recipe_of(&self, folder: &RunFolder) -> Result<Recipe> {
        console::note(format!("Using {}, stored with the run", Source::File(folder.recipe())));
        let record = Record::read(folder)?;
        Ok(record.origin.pin(&record.edited_recipe(folder, &self.overrides.set)?, &record.recipe(folder)?))
    }
}

/// A slip must cost neither the evaluation nor a file of data or logs, so only earlier answers are written over.
fn check_out(file: &Path) -> Result<()> {
    let shown = file.display();
    if file.is_dir() || !Path::new(".").join(file).parent().is_some_and(Path::is_dir) {
        return Err(bad_input!("cannot write {shown}: --out takes a file, in a folder that exists"));
    }
    let first_line = || BufReader::new(File::open(file).ok()?).lines().next();
    let is_answer = |line: String| {
        let keys: Value = serde_json::from_str(&line).unwrap_or_default();
        keys.get("step").is_none() && keys.get("rewards").is_some() && serde_json::from_value::<Graded>(keys).is_ok()
    };
    if file.is_file() && first_line().is_some_and(|line| !line.is_ok_and(is_answer)) {
        return Err(bad_input!("{shown} exists, and holds something other than answers: choose another --out"));
    }
    Ok(())
}
