//! A checkpoint as a model that other programs load.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde_json::json;

use super::checkpoint::{Checkpoint, Tensors};
use super::folder::RunFolder;
use super::record::Record;
use super::store::Store;
use crate::backend::{Lora, StatePart};
use crate::error::bad_input;
use crate::files::{remove_folder, rename_durably, replace_file};
use crate::hub;
use crate::model::{Layout, Model, Role, Stored, StoredType, TensorSpec, WeightSource, merge_lora, write_safetensors};
use crate::recipe::{Recipe, Source};

#[derive(Clone, Copy, Debug)]
pub enum Which {
    Step(u64),
    Best,
}

impl FromStr for Which {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "best" {
            Ok(Self::Best)
        } else {
            text.parse().map(Self::Step).or(Err("expected a number or `best`"))
        }
    }
}

/// One of a run's checkpoints, with the recipe that made it.
pub struct Trained {
    folder: RunFolder,
    pub recipe: Recipe,
    checkpoint: Checkpoint,
}

impl Trained {
    /// By default the newest sound checkpoint. It changes nothing in the folder, so the run may be under way.
    pub fn open(folder: RunFolder, which: Option<Which>) -> Result<Self> {
        let (store, shown) = (Store(&folder), folder.path.display());
        if !folder.holds_run() {
            return Err(bad_input!("{shown} is not a run folder: it has no run.json"));
        }
        let recipe = Source::File(folder.recipe()).load(&[])?;
        let checkpoint = match which {
            None => store.newest_sound()?.ok_or_else(|| bad_input!("{shown} has no checkpoint yet"))?,
            Some(Which::Best) => store.open(store.best()?.ok_or_else(|| {
                bad_input!("{shown} has no evaluated checkpoint, so none is best: that needs `data.eval`")
            })?)?,
            Some(Which::Step(step)) if store.path(step).exists() => store.open(step)?,
            Some(Which::Step(step)) => {
                return Err(bad_input!("{shown} has no checkpoint of step {step}; it has {:?}", store.steps()?));
            }
        };
        Ok(Self { folder, recipe, checkpoint })
    }

    pub fn step(&self) -> u64 {
        self.checkpoint.state.step
    }

    /// The folder or hub id that has the config and tokenizer and, for LoRA, the frozen weights.
    pub fn base_name(&self) -> String {
        let finished = self.folder.model();
        match finished.to_str() {
            Some(name) if self.recipe.lora.is_none() && finished.is_dir() => name.into(),
            _ => self.recipe.model.name.clone(),
        }
    }

    pub fn open_base(&self) -> Result<Model> {
        Model::open(&hub::model_folder(&self.base_name())?.path)
    }

    /// Every tensor of the trained model, with any adapter merged in.
    pub fn weights<'a>(&'a self, base: &'a Model) -> Result<Box<dyn WeightSource + 'a>> {
        if self.recipe.lora.is_some() && base.fingerprint() != Record::read(&self.folder)?.origin.weights_hash {
            let name = &self.recipe.model.name;
            return Err(bad_input!("the weights of {name} are not the ones that this adapter was trained on"));
        }
        weights(&self.checkpoint, self.recipe.lora(), base)
    }

    /// A folder that `peft` loads.
    pub fn save_adapter(&self, base: &Model, to: &Path, dtype: StoredType) -> Result<()> {
        const PREFIX: &str = "base_model.model.";
        struct Renamed<'a>(Tensors<'a>);

        impl WeightSource for Renamed<'_> {
            fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
                self.0.tensor(&TensorSpec { name: spec.name[PREFIX.len()..].into(), ..spec.clone() })
            }
        }

        let lora = self.recipe.lora().ok_or_else(|| bad_input!("--adapter needs a run with `[lora]`"))?;
        let mut layout = Layout::adapter(&base.config, lora.rank);
        let factors = Renamed(self.checkpoint.part(StatePart::Weights, &layout)?);
        layout.tensors.iter_mut().for_each(|spec| spec.name.insert_str(0, PREFIX));
        fs::create_dir_all(to).with_context(|| format!("cannot create {}", to.display()))?;
        write_safetensors(&to.join("adapter_model.safetensors"), &layout.tensors, dtype, &factors)?;
        let mut targets = Vec::new();
        for target in layout.tensors.iter().filter_map(|spec| spec.kind.lora_target()) {
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.recipe.model.name,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": targets,
            "inference_mode": true,
        });
        replace_file(&to.join("adapter_config.json"), format!("{config:#}\n"))
    }
}

fn weights<'a>(checkpoint: &'a Checkpoint, lora: Option<Lora>, base: &'a Model) -> Result<Box<dyn WeightSource + 'a>> {
    let Some(lora) = lora else {
        return Ok(Box::new(checkpoint.part(StatePart::Weights, &Layout::model(&base.config))?));
    };
    let factors = checkpoint.part(StatePart::Weights, &Layout::adapter(&base.config, lora.rank))?;
    Ok(Box::new(Merged { base, factors, lora }))
}

struct Merged<'a> {
    base: &'a Model,
    factors: Tensors<'a>,
    lora: Lora,
}

impl WeightSource for Merged<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let stored = self.base.tensor(spec)?;
        if spec.role != Role::Projection {
            return Ok(stored);
        }
        let factor = |letter: char| {
            let name = spec.name.replace(".weight", &format!(".lora_{letter}.weight"));
            self.factors.tensor(&TensorSpec { name, ..spec.clone() }).map(|factor| factor.to_f32())
        };
        let (mut values, Lora { rank, alpha }) = (stored.to_f32(), self.lora);
        merge_lora(&mut values, &factor('A')?, &factor('B')?, rank, alpha / rank as f32);
        Ok(Stored { dtype: StoredType::F32, bytes: bytemuck::cast_slice(&values).to_vec().into() })
    }
}

/// Writes `model/`, which is never seen half done.
pub fn write_final_model(folder: &RunFolder, recipe: &Recipe, base: &Model, checkpoint: &Checkpoint) -> Result<()> {
    let (to, partial) = (folder.model(), folder.path.join(".model-partial"));
    remove_folder(&partial)?;
    base.save_as(&partial, recipe.stored_type(), &*weights(checkpoint, recipe.lora(), base)?)?;
    remove_folder(&to)?;
    rename_durably(&partial, &to).with_context(|| format!("cannot write {}", to.display()))?;
    Record { model_step: Some(checkpoint.state.step), ..Record::read(folder)? }.write(folder)
}
