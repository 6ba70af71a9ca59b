//! `grpo export`.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::console;
use crate::error::bad_input;
use crate::gguf;
use crate::model::StoredType;
use crate::quant::Format;
use crate::run::{RunFolder, Trained, Which};

const EXAMPLES: &str = "\
Examples:
  grpo export runs/sums --to sums-model
  grpo export runs/sums --to sums.gguf --quant q4_k
  grpo export runs/sums --to best-model --step best --dtype f32
  grpo export runs/lora --to my-adapter --adapter";

/// Write a checkpoint as a Hugging Face folder, or as GGUF
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Export {
    /// The run folder
    run: PathBuf,
    /// The folder to write, or a file whose name ends in .gguf
    #[arg(long, value_name = "PATH")]
    to: PathBuf,
    /// The checkpoint to take [default: the newest]
    #[arg(long, value_name = "N|best")]
    step: Option<Which>,
    /// The type of unquantized tensors [default: the run's model.precision; f32 for an adapter]
    #[arg(long, ignore_case = true)]
    dtype: Option<Dtype>,
    /// The format of a GGUF's matrices [default: the run's rollout.weights; native with --dtype]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    quant: Option<Format>,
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
        let rollout = &trained.recipe.rollout;
        let keeps_the_runs_format = self.is_gguf() && self.dtype.is_none();
        let format = self.quant.unwrap_or(if keeps_the_runs_format { rollout.weights } else { Format::Native });
        if self.is_gguf() {
            self.check_file()?
        } else {
            self.check_folder()?
        }
        if rollout.matched() && format != rollout.weights {
            console::warn(format!(
                "this run trained the model as it runs in {0}, and in {format} it is another model. To deploy the \
                 trained one, export a GGUF with --quant {0}",
                rollout.weights
            ));
        }
        if self.dtype.is_some() && format != Format::Native {
            console::warn(format!("--dtype has no effect with --quant {format}"));
        }
        if self.is_gguf() {
            gguf::write(&self.to, &base, &*trained.weights(&base)?, format, dtype)?.iter().for_each(console::note);
        } else if self.adapter {
            trained.save_adapter(&base, &self.to, dtype)?;
        } else {
            base.save_as(&self.to, dtype, &*trained.weights(&base)?)?;
        }
        console::result(format!("Wrote step {} to {}", trained.step(), self.to.display()))
    }

    fn is_gguf(&self) -> bool {
        self.to.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"))
    }

    fn check_file(&self) -> Result<()> {
        let to = self.to.display();
        if self.adapter {
            Err(bad_input!("--adapter writes a folder for peft; without it, {to} gets the merged model"))
        } else if self.to.exists() {
            Err(bad_input!("{to} already exists: remove it, or choose another --to"))
        } else {
            let folder = self.to.parent().map_or(Ok(()), fs::create_dir_all);
            folder.map_err(|cause| bad_input!("cannot create the folder of {to}: {cause}"))
        }
    }

    /// The folder might hold the only copy of another model, or of this run's starting weights.
    fn check_folder(&self) -> Result<()> {
        let holds = |name: &str| self.to.join(name).exists();
        if self.quant.is_some_and(|format| format != Format::Native) {
            Err(bad_input!("--quant needs a --to that ends in .gguf, not {}", self.to.display()))
        } else if self.to.is_file() {
            Err(bad_input!("{} is a file: give --to a folder", self.to.display()))
        } else if holds("config.json") || holds("adapter_config.json") {
            Err(bad_input!("{} already holds a model: remove it, or choose another --to", self.to.display()))
        } else {
            Ok(())
        }
    }
}
