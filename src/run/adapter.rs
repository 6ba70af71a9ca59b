//! A LoRA run's adapter, as a folder that `peft` and Ollama load.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::checkpoint::Tensors;
use super::{Finite, Trained};
use crate::backend::StatePart;
use crate::error::bad_input;
use crate::files::{fill_folder, replace_file};
use crate::hub;
use crate::model::{Config, Layout, Naming, Stored, StoredType, TensorSpec, WeightSource, write_safetensors};

const PEFT_PREFIX: &str = "base_model.model.";

impl Trained {
    pub fn save_adapter(&self, to: &Path, dtype: StoredType) -> Result<()> {
        let lora = self.recipe.lora().ok_or_else(|| bad_input!("--adapter needs a run with `[lora]`"))?;
        let checkpoint = self.checkpoint.as_ref().ok_or_else(|| {
            let model = self.folder.model();
            bad_input!("--adapter needs a checkpoint, which --step chooses: {} has it merged in", model.display())
        })?;
        let model = Config::read(&self.config_folder()?.join("config.json"))?;
        let layout = Layout::adapter(&model, lora.rank);
        // Ollama reads `lora_alpha` as a whole number, so B takes up any fraction.
        let alpha = lora.alpha.ceil();
        let factors = ScaledB { factors: checkpoint.part(StatePart::Weights, &layout)?, scale: lora.alpha / alpha };
        let naming = if model.wrapped { Naming::WRAPPER_MODULES } else { Naming::ALONE };
        let peft_name = |spec: &TensorSpec| format!("{PEFT_PREFIX}{}", naming.apply(&spec.name));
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
            "target_modules": target_modules(&layout, naming),
            "inference_mode": true,
        });
        fill_folder(to, || {
            let weights = Finite { weights: &factors, dtype };
            write_safetensors(&to.join("adapter_model.safetensors"), &layout.tensors, peft_name, dtype, &weights)?;
            replace_file(&to.join("adapter_config.json"), format!("{config:#}\n"))
        })
    }
}

/// A vision tower has modules of the same names, so beside one a pattern picks the text model's.
fn target_modules(adapter: &Layout, naming: Naming) -> Value {
    let mut targets = Vec::new();
    for target in adapter.tensors.iter().filter_map(|spec| spec.kind.lora_target()) {
        if !targets.contains(&target) {
            targets.push(target);
        }
    }
    if naming == Naming::ALONE {
        return targets.into();
    }
    format!(r"{}.*\.({})", regex::escape(naming.body), targets.join("|")).into()
}

struct ScaledB<'a> {
    factors: Tensors<'a>,
    scale: f32,
}

impl WeightSource for ScaledB<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let stored = self.factors.tensor(spec)?;
        let scale = if spec.name.ends_with(".lora_B.weight") { self.scale } else { 1.0 };
        let values: Vec<f32> = stored.to_f32().iter().map(|value| value * scale).collect();
        Ok(Stored { dtype: StoredType::F32, bytes: bytemuck::cast_slice(&values).to_vec().into() })
    }
}
