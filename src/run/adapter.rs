//! A LoRA run's adapter, as a folder that `peft` and Ollama load.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::checkpoint::Tensors;
use super::{Finite, Trained};
use crate::backend::StatePart;
use crate::error::bad_input;
use crate::files::{fill_folder, replace_file};
use crate::hub;
use crate::model::{Config, Layout, Stored, StoredType, TensorSpec, WeightSource, write_safetensors};

const PEFT_PREFIX: &str = "base_model.model.";

impl Trained {
    pub fn save_adapter(&self, to: &Path, dtype: StoredType) -> Result<()> {
        let lora = self.recipe.lora().ok_or_else(|| bad_input!("--adapter needs a run with `[lora]`"))?;
        let checkpoint = self.checkpoint.as_ref().ok_or_else(|| {
            bad_input!("--adapter needs a checkpoint: {} has it merged in", self.folder.model().display())
        })?;
        let mut layout = Layout::adapter(&Config::read(&self.config_folder()?.join("config.json"))?, lora.rank);
        // Ollama reads `lora_alpha` as a whole number, so B takes up any fraction.
        let alpha = lora.alpha.ceil();
        let factors =
            PeftFactors { factors: checkpoint.part(StatePart::Weights, &layout)?, b_scale: lora.alpha / alpha };
        layout.tensors.iter_mut().for_each(|spec| spec.name.insert_str(0, PEFT_PREFIX));

        let mut targets = Vec::new();
        for target in layout.tensors.iter().filter_map(|spec| spec.kind.lora_target()) {
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        // peft takes a hub model's revision as a key of its own.
        let is_folder = Path::new(&self.base).is_absolute();
        let (name, revision) = if is_folder { (self.base.as_str(), None) } else { hub::split_revision(&self.base) };
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": revision,
            "r": lora.rank,
            "lora_alpha": alpha as u64,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": targets,
            "inference_mode": true,
        });
        fill_folder(to, || {
            let weights = Finite { weights: &factors, dtype };
            write_safetensors(&to.join("adapter_model.safetensors"), &layout.tensors, dtype, &weights)?;
            replace_file(&to.join("adapter_config.json"), format!("{config:#}\n"))
        })
    }
}

/// A checkpoint's factors under peft's names.
struct PeftFactors<'a> {
    factors: Tensors<'a>,
    b_scale: f32,
}

impl WeightSource for PeftFactors<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let stored =
            self.factors.tensor(&TensorSpec { name: spec.name[PEFT_PREFIX.len()..].into(), ..spec.clone() })?;
        let scale = if spec.name.ends_with(".lora_B.weight") { self.b_scale } else { 1.0 };
        let values: Vec<f32> = stored.to_f32().iter().map(|value| value * scale).collect();
        Ok(Stored { dtype: StoredType::F32, bytes: bytemuck::cast_slice(&values).to_vec().into() })
    }
}
