//! Which of a run's weights `eval` and `serve` take.

use std::fmt::Display;
use std::path::Path;

use anyhow::Result;
use clap::Args;

use super::Overrides;
use crate::console;
use crate::error::bad_input;
use crate::recipe::Recipe;
use crate::run::{RunFolder, Trained, Which};

#[derive(Args)]
pub struct RunWeights {
    /// Which of the run's checkpoints [default: the newest]
    #[arg(long, value_name = "N|best")]
    step: Option<Which>,
    /// Where a LoRA run's starting model is, if it has moved
    #[arg(long, value_name = "DIR|ID")]
    base: Option<String>,
}

impl RunWeights {
    /// `None` if `model` names no run. `recipe` has the `overrides` already.
    pub fn open(&self, model: &Path, recipe: &Recipe, overrides: &Overrides) -> Result<Option<Trained>> {
        let folder = RunFolder::at(model);
        if !folder.holds_run() {
            return self.refuse_flags(model.display()).map(|()| None);
        }
        let mut trained = Trained::open(folder, self.step)?;
        let mut fixed_keys = vec!["model.tokenizer", "lora."];
        if self.base.is_none() && trained.has_lost_base() && Path::new(&recipe.model.name).exists() {
            // A project that moved took its recipe and its model along. The weights' hash tells if this is it.
            trained.set_base(&recipe.model.name)?;
        } else {
            fixed_keys.push("model.name");
        }
        if let Some(base) = &self.base {
            trained.set_base(base)?;
        }
        for assignment in &overrides.set {
            if fixed_keys.iter().any(|key| assignment.trim_start().starts_with(key)) {
                console::warn(format!("--set {assignment} has no effect: a run's model is as it was trained"));
            }
        }
        Ok(Some(trained))
    }

    /// For a `model` that is no run.
    pub fn refuse_flags(&self, model: impl Display) -> Result<()> {
        let flag = match self {
            Self { step: Some(_), .. } => "--step",
            Self { base: Some(_), .. } => "--base",
            _ => return Ok(()),
        };
        Err(bad_input!("{flag} needs a run, and {model} is not given as one"))
    }
}
