//! A LoRA run's adapter, as a folder that `peft` and Ollama load, or as a GGUF.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::checkpoint::{Checkpoint, Tensors};
use super::{Finite, RunFolder, Trained};
use crate::backend::{Lora, StatePart};
use crate::error::bad_input;
use crate::files::{fill_folder, replace_file};
use crate::model::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, Config, Layout, Naming, PEFT_PREFIX, Stored, StoredType, TensorSpec, WeightSource,
    write_safetensors,
};
use crate::open::{Request, names_gguf};
use crate::{gguf, hub};

impl Trained {
    /// Its settings, the checkpoint that holds it, and the model that it adapts.
    fn adapter(&self) -> Result<(Lora, &Checkpoint, Config)> {
        let lora = self.recipe.lora().ok_or_else(|| bad_input!("--adapter needs a run with `[lora]`"))?;
        let checkpoint = self.checkpoint.as_ref().ok_or_else(|| {
            let model = self.folder.model();
            bad_input!("--adapter needs a checkpoint, which --step chooses: {} has it merged in", model.display())
        })?;
        Ok((lora, checkpoint, Config::read(&self.config_folder()?.join("config.json"))?))
    }

    pub fn save_gguf_adapter(&self, to: &Path, dtype: StoredType) -> Result<()> {
        let (lora, checkpoint, model) = self.adapter()?;
        let layout = Layout::adapter(&model, lora.rank);
        let factors = checkpoint.part(StatePart::Weights, &layout)?;
        let fused = if model.delta_net().is_some() { self.fused_in_base()? } else { Vec::new() };
        gguf::write_adapter(to, &model, lora, &Finite { weights: &factors, dtype }, dtype, &fused)
    }

    /// llama.cpp takes an adapter only for tensors that its base has.
    fn fused_in_base(&self) -> Result<Vec<String>> {
        if !names_gguf(&self.base) {
            return Ok(Vec::new());
        }
        let config_folder = self.config_folder()?;
        let request = Request { files: Some(&config_folder), ..Request::default() };
        let base = request.open(&self.base).with_context(|| self.needs_base())?.model;
        Ok(base.gguf().map_or(Vec::new(), |weights| weights.fused().to_vec()))
    }

    pub fn save_adapter(&self, to: &Path, dtype: StoredType) -> Result<()> {
        let (lora, checkpoint, model) = self.adapter()?;
        let layout = Layout::adapter(&model, lora.rank);
        // Ollama reads `lora_alpha` as a whole number, so B takes up any fraction.
        let alpha = lora.alpha.ceil();
        let factors = ScaledB { factors: checkpoint.part(StatePart::Weights, &layout)?, scale: lora.alpha / alpha };
        let naming = if model.wrapped { Naming::WRAPPER_MODULES } else { Naming::ALONE };
        let peft_name = |spec: &TensorSpec| format!("{PEFT_PREFIX}{}", naming.apply(&spec.name));
        let (name, revision) = self.base_for_peft();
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
            write_safetensors(&to.join(ADAPTER_WEIGHTS), &layout.tensors, peft_name, dtype, &weights)?;
            replace_file(&to.join(ADAPTER_CONFIG), format!("{config:#}\n"))
        })
    }

    /// What someone must know to get the trained model from the exported adapter.
    pub fn adapter_warnings(&self, is_gguf: bool) -> Vec<String> {
        let base = &self.base;
        let mut warnings = Vec::new();
        if names_gguf(base) {
            if !is_gguf {
                warnings.push(format!(
                    "peft cannot load this adapter's base, {base}. Load the adapter onto the folder that `grpo export \
                     BASE --to FOLDER` writes"
                ));
            }
        } else if let Some(format) = self.recipe.quantized_base() {
            warnings.push(format!(
                "this adapter was trained on {base} in {format}, and fits the unquantized weights less well. Without \
                 --adapter, the export is the trained model"
            ));
        }
        // On a GGUF's own blocks, `rollout.weights` had no effect.
        if self.recipe.matched() && !self.open_model().is_ok_and(|model| model.stored_formats().is_some()) {
            warnings.push(format!(
                "this run trained its adapter merged in and then rounded to {0}. Beside its base it is another model: \
                 to deploy the trained one, export a GGUF with --quant {0}",
                self.recipe.rollout.weights
            ));
        }
        if !is_gguf && self.has_lost_base() {
            warnings.push(format!("the adapter names {base} as its base, which is gone: --base says where it is now"));
        }
        if !is_gguf && self.adapter().is_ok_and(|(_, _, model)| model.wrapped) {
            warnings.push(
                "this base has a vision tower, so load it with AutoModelForImageTextToText: AutoModelForCausalLM \
                 names its layers in another way"
                    .into(),
            );
        }
        warnings
    }

    /// peft takes a hub model's revision as a key of its own, and knows no run folders.
    fn base_for_peft(&self) -> (String, Option<&str>) {
        let folder = RunFolder::at(Path::new(hub::split_commit(&self.base).0));
        if !folder.path.is_absolute() {
            let (name, revision) = hub::split_revision(&self.base);
            return (name.into(), revision);
        }
        let path = if Self::is_finished(&folder).unwrap_or(false) { folder.model() } else { folder.path };
        (path.to_string_lossy().into(), None)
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
        Ok(Stored::of_f32(&values))
    }
}
