//! `grpo train`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Args;

use super::Overrides;
use crate::error::bad_input;
use crate::interrupt::Interrupt;
use crate::recipe::{Baseline, Builtin, Source};
use crate::run::{self, Launch, Record, RunFolder};
use crate::{backend, console};

const EXAMPLES: &str = "\
Examples:
  grpo train
  grpo train --recipe gsm8k --set rollout.weights=q4_k --out runs/q4
  grpo train --recipe mine.toml --resume     (the same line starts a job and continues it)
  grpo train --out runs/q4 --resume --set steps=400";

/// Train a model
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Train {
    /// A recipe file, or the name of a built-in recipe [default: sums on a GPU, sums-cpu without one]
    #[arg(long)]
    recipe: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// The run folder [default: runs/<recipe name>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Continue from the newest sound checkpoint, or start if there is none
    #[arg(long)]
    resume: bool,
    /// Resume even though the recipe, the data or the starting model have changed
    #[arg(long, requires = "resume")]
    allow_changes: bool,
}

impl Train {
    pub fn run(self, launched: Instant, interrupt: Interrupt) -> Result<()> {
        // Open only where the choice of the default recipe needed it.
        let mut device = None;
        let mut reason = "";
        let (mut source, folder) = match (&self.recipe, &self.out) {
            (Some(name), _) => Source::find(name).map(|source| self.with_folder(source))?,
            (None, Some(out)) if self.resume => (Source::Defaults, RunFolder::at(out)),
            (None, _) => {
                let choice = Source::Builtin(Builtin::SUMS).load(&self.overrides.set)?.device;
                let on_gpu = device.insert(backend::open(choice)?).is_gpu();
                reason = if on_gpu { ", the default on a GPU" } else { ", the default without a GPU" };
                self.with_folder(Source::Builtin(if on_gpu { Builtin::SUMS } else { Builtin::SUMS_CPU }))
            }
        };
        if self.resume && self.recipe.is_none() {
            if !folder.holds_run() || !folder.recipe().exists() {
                return Err(bad_input!("{} holds no run to resume: add --recipe to start one", folder.path.display()));
            }
            source = Source::File(folder.recipe());
            reason = ", stored with the run";
            // The stored recipe may name another device.
            device = None;
        }
        let is_resumed = self.resume && folder.holds_run();
        let mut baseline = if is_resumed { Record::read(&folder)?.baseline()? } else { Baseline::default() };
        if matches!(source, Source::Builtin(builtin) if baseline.has_other(builtin)) {
            reason = ", as it was when this run began";
        }
        console::note(format!("Using {source}{reason}"));
        let recipe = source.load_on(&mut baseline, &self.overrides.set)?;
        let Self { resume, allow_changes, .. } = self;
        run::train(&recipe, device, &Launch { folder, resume, allow_changes, baseline, interrupt, at: launched })
    }

    fn with_folder(&self, source: Source) -> (Source, RunFolder) {
        let folder = RunFolder::at(&self.out.clone().unwrap_or_else(|| source.run_folder()));
        (source, folder)
    }
}
