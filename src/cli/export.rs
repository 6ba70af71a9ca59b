//! `grpo export`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::console;
use crate::error::bad_input;
use crate::model::StoredType;
use crate::run::{RunFolder, Trained, Which};

const EXAMPLES: &str = "\
Examples:
  grpo export runs/sums --to sums-model
  grpo export runs/sums --to best-model --step best --dtype f32
  grpo export runs/lora --to my-adapter --adapter";

/// Write a checkpoint as a Hugging Face folder
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Export {
    /// The run folder
    run: PathBuf,
    /// The folder to write
    #[arg(long, value_name = "PATH")]
    to: PathBuf,
    /// The checkpoint to take [default: the newest]
    #[arg(long, value_name = "N|best")]
    step: Option<Which>,
    /// The type of unquantized tensors [default: the run's model.precision; f32 for an adapter]
    #[arg(long, ignore_case = true)]
    dtype: Option<Dtype>,
    /// Write a LoRA run's adapter alone, for peft
    #[arg(long)]
    adapter: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    Bf16,
    #[value(alias = "fp16")]
    F16,
    F32,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let trained = Trained::open(RunFolder::at(&self.run), self.step)?;
        let base = trained.open_base()?;
        let dtype = match self.dtype {
            Some(Dtype::Bf16) => StoredType::Bf16,
            Some(Dtype::F16) => StoredType::F16,
            Some(Dtype::F32) => StoredType::F32,
            None if self.adapter => StoredType::F32,
            None => trained.recipe.stored_type(),
        };
        self.check_folder()?;
        if self.adapter {
            trained.save_adapter(&base, &self.to, dtype)?;
        } else {
            base.save_as(&self.to, dtype, &*trained.weights(&base)?)?;
        }
        console::result(format!("Wrote step {} to {}", trained.step(), self.to.display()))
    }

    /// The folder might hold the only copy of another model, or of this run's starting weights.
    fn check_folder(&self) -> Result<()> {
        let holds = |name: &str| self.to.join(name).exists();
        if self.to.is_file() {
            Err(bad_input!("{} is a file: give --to a folder", self.to.display()))
        } else if holds("config.json") || holds("adapter_config.json") {
            Err(bad_input!("{} already holds a model: remove it, or choose another --to", self.to.display()))
        } else {
            Ok(())
        }
    }
}
