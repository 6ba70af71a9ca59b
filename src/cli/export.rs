//! `grpo export`.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::console;
use crate::error::bad_input;
use crate::files::is_taken;
use crate::gguf;
use crate::model::{Layout, Model, ModelFiles, StoredType, WeightSource};
use crate::open;
use crate::quant::{Format, Quantization};
use crate::run::{Finite, RunFolder, Trained, Which};

const EXAMPLES: &str = "\
Examples:
  grpo export runs/sums --to sums-model
  grpo export runs/sums --to sums.gguf --quant q4_k
  grpo export runs/sums --to best-model --step best --dtype f32
  grpo export runs/lora --to my-adapter --adapter
  grpo export runs/lora --to my-adapter.gguf --adapter
  grpo export some-model --to some-model.gguf --quant q8_k";

/// Write a checkpoint or a model as a Hugging Face folder, or as GGUF
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Export {
    /// The folder of a run, a model or an adapter; or a GGUF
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
    /// The format of a GGUF's matrices: native, q8_k, q6_k to q2_k, q5_k_m, q4_k_m or q3_k_m [default: the run's
    /// rollout.weights; native with --dtype]
    #[arg(long, value_name = "FORMAT")]
    quant: Option<Quantization>,
    /// Write a LoRA run's adapter alone: a folder for peft, or a GGUF for llama.cpp's --lora
    #[arg(long)]
    adapter: bool,
    /// Where a LoRA run's starting model is, if it has moved
    #[arg(long, value_name = "DIR|ID")]
    base: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    Bf16,
    #[value(alias = "fp16")]
    F16,
    F32,
}

impl From<Dtype> for StoredType {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::Bf16 => Self::Bf16,
            Dtype::F16 => Self::F16,
            Dtype::F32 => Self::F32,
        }
    }
}

impl Export {
    pub fn run(self) -> Result<()> {
        let folder = RunFolder::at(&self.run);
        let written = if folder.holds_run() {
            self.export_run(folder)?
        } else if self.run.join("config.json").exists() || open::is_adapter(&self.run) || gguf::is_gguf(&self.run) {
            self.export_model()?
        } else {
            return Err(bad_input!(
                "{} is not a run folder or a model folder: it has no run.json and no config.json",
                self.run.display()
            ));
        };
        console::result(format!("Wrote {written} to {}", self.to.display()))
    }

    /// Returns what it wrote, in words.
    fn export_run(&self, folder: RunFolder) -> Result<String> {
        let mut trained = Trained::open(folder, self.step)?;
        if let Some(base) = &self.base {
            trained.set_base(base)?;
        }
        self.check_destination()?;
        let adapter_type = self.dtype.map_or(StoredType::F32, StoredType::from);
        if self.adapter && self.is_gguf() {
            trained.save_gguf_adapter(&self.to, adapter_type)?;
        } else if self.adapter {
            trained.save_adapter(&self.to, adapter_type)?;
        } else {
            let model = trained.open_model()?;
            let format = self.format_for(&trained, &model);
            self.write(&model, &*trained.weights(&model)?, format, trained.recipe.stored_type())?;
        }
        if self.adapter {
            trained.adapter_warnings(self.is_gguf()).iter().for_each(console::warn);
        }
        Ok(format!("step {}", trained.step))
    }

    /// Warns where the export is not the model that was trained.
    fn format_for(&self, run: &Trained, start: &Model) -> Quantization {
        let recipe = &run.recipe;
        let has_quantized_base = run.quantized_base(start, &start.config).is_some();
        // A quantized base with its adapter merged in lies on no coarser grid.
        let trained = if has_quantized_base { Format::Q8K.into() } else { recipe.rollout.weights };
        let keeps_the_runs_format = self.is_gguf() && self.dtype.is_none();
        let format = self.quant.unwrap_or(if keeps_the_runs_format { trained } else { Quantization::NATIVE });
        if recipe.matched() && !has_quantized_base && format != trained {
            console::warn(format!(
                "this run trained the model as it runs in {trained}, and in {format} it is another model. To deploy \
                 the trained one, export a GGUF with --quant {trained}"
            ));
        } else if has_quantized_base && format.bits() < trained.bits() {
            console::warn(format!(
                "{format} rounds most of the adapter away. To deploy the trained model at this size, export \
                 this run with --adapter, and serve that beside its quantized base"
            ));
        }
        format
    }

    fn export_model(&self) -> Result<String> {
        let shown = self.run.display();
        if self.step.is_some() || self.adapter || self.base.is_some() {
            return Err(bad_input!("--step, --adapter and --base need a run, and {shown} is a model folder"));
        }
        self.check_destination()?;
        let model = open::model(&self.run.to_string_lossy())?.model;
        let stored_type = model.tensor(&Layout::model(&model.config).tensors[0])?.dtype;
        self.write(&model, &model, self.quant.unwrap_or(Quantization::NATIVE), stored_type)?;
        Ok(shown.to_string())
    }

    fn write(
        &self,
        model: &Model,
        weights: &dyn WeightSource,
        format: Quantization,
        default_type: StoredType,
    ) -> Result<()> {
        if self.dtype.is_some() && format != Quantization::NATIVE {
            console::warn(format!("--dtype has no effect with --quant {format}"));
        }
        let dtype = self.dtype.map_or(default_type, StoredType::from);
        let weights = Finite { weights, dtype };
        if self.is_gguf() {
            gguf::write(&self.to, model, &weights, format, dtype)?.iter().for_each(console::note);
            Ok(())
        } else {
            model.save_as(&self.to, dtype, &weights)
        }
    }

    fn check_destination(&self) -> Result<()> {
        if self.is_gguf() { self.check_file() } else { self.check_folder() }
    }

    fn is_gguf(&self) -> bool {
        gguf::has_gguf_ending(&self.to)
    }

    fn check_file(&self) -> Result<()> {
        let to = self.to.display();
        if self.adapter && self.quant.is_some_and(|format| format != Quantization::NATIVE) {
            Err(bad_input!("an adapter is not quantized: leave out --quant, or take --dtype f16"))
        } else if is_taken(&self.to) {
            Err(bad_input!("{to} already exists: remove it, or choose another --to"))
        } else {
            let folder = self.to.parent().map_or(Ok(()), fs::create_dir_all);
            folder.map_err(|cause| bad_input!("cannot create the folder of {to}: {cause}"))
        }
    }

    /// The folder might hold the only copy of another model, or of this run's starting weights.
    fn check_folder(&self) -> Result<()> {
        let to = self.to.display();
        if self.quant.is_some_and(|format| format != Quantization::NATIVE) {
            return Err(bad_input!("--quant needs a --to that ends in .gguf, not {to}"));
        }
        if self.to.is_file() {
            return Err(bad_input!("{to} is a file: give --to a folder"));
        }
        let mut names = fs::read_dir(&self.to).into_iter().flatten().flatten().map(|entry| entry.file_name());
        match names.find(|name| self.is_in_the_way(&name.to_string_lossy())) {
            Some(name) => Err(bad_input!(
                "{to} already holds a model, or part of one ({}): remove it, or choose another --to",
                name.display()
            )),
            None => Ok(()),
        }
    }

    /// Whether the export would overwrite this file, or leave a loader to choose between two models.
    fn is_in_the_way(&self, name: &str) -> bool {
        let is_weights = name.ends_with(".safetensors")
            || name.ends_with(".index.json")
            || (name.ends_with(".bin") && name.contains("model"));
        let is_config = name == "config.json" || name == "adapter_config.json";
        is_weights || is_config || (!self.adapter && ModelFiles::known_names().any(|known| known == name))
    }
}
