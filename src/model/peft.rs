//! A LoRA adapter that `peft` saved, merged into its base as each tensor is read.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use regex::Regex;
use safetensors::SafeTensors;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::json::JsonFile;
use super::{Config, Layout, Naming, Overlay, Role, Stored, StoredType, TensorSpec, WeightSource, merge_lora};
use crate::error::bad_input;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const PEFT_PREFIX: &str = "base_model.model.";
/// With any of these, the adapted matrix is not `W + scale * B A`.
const OTHER_ARITHMETIC: [&str; 6] =
    ["use_dora", "use_qalora", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "target_parameters"];
/// The other ways to start an adapter, such as PiSSA, also change its base.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
const CURE: &str = "merge this adapter with peft's `merge_and_unload`";

pub struct PeftFolder {
    config: JsonFile,
    weights: PathBuf,
}

/// What an adapter does to each tensor, by `TensorSpec::name`.
pub struct PeftAdapter {
    changes: BTreeMap<String, Change>,
    hash: u64,
}

enum Change {
    Factors {
        a: Vec<f32>,
        b: Vec<f32>,
        rank: usize,
        scale: f32,
    },
    /// As `modules_to_save` gives.
    Whole(Stored<'static>),
}

impl PeftFolder {
    pub fn read(folder: &Path) -> Result<Self> {
        let config = JsonFile::read(&folder.join(ADAPTER_CONFIG))?;
        if config.require::<String>("peft_type")? != "LORA" {
            return Err(config.refuse("peft_type", &format!("only LoRA is read; {CURE}")));
        }
        let is_on = |value: &Value| *value != false && value.as_array().is_none_or(|items| !items.is_empty());
        if let Some(key) = OTHER_ARITHMETIC.into_iter().find(|key| config.value(key).is_some_and(is_on)) {
            return Err(config.refuse(key, &format!("that is not implemented; {CURE}")));
        }
        if config.value("init_lora_weights").and_then(Value::as_str).is_some_and(|way| !PLAIN_STARTS.contains(&way)) {
            return Err(config.refuse("init_lora_weights", &format!("that changes the base too; {CURE}")));
        }
        Ok(Self { config, weights: folder.join(ADAPTER_WEIGHTS) })
    }

    /// The base's name, and its revision on the hub.
    pub fn base(&self) -> Result<(String, Option<String>)> {
        Ok((self.config.require("base_model_name_or_path")?, self.config.get("revision")?))
    }

    pub fn adapter_for(&self, model: &Config) -> Result<PeftAdapter> {
        let path = self.weights.display();
        let bytes = fs::read(&self.weights).map_err(|error| bad_input!("cannot read {path}: {error}"))?;
        let file = SafeTensors::deserialize(&bytes).map_err(|error| bad_input!("{path} is damaged: {error}"))?;
        let mut tensors = Tensors { path: &self.weights, by_name: BTreeMap::new() };
        for (name, view) in file.iter() {
            let dtype =
                StoredType::from_safetensors(view.dtype()).map_err(|fault| bad_input!("{path}: {name:?} {fault}"))?;
            let name = name.strip_prefix(PEFT_PREFIX).unwrap_or(name).replace(".base_layer.", ".");
            tensors.by_name.insert(name, (view.shape().to_vec(), Stored { dtype, bytes: view.data().to_vec().into() }));
        }
        let is_used = |naming: &Naming| tensors.by_name.keys().any(|name| name.starts_with(naming.body));
        let naming = Naming::WRAPPER_FILES.into_iter().find(is_used).unwrap_or(Naming::ALONE);

        let mut changes = BTreeMap::new();
        let mut hash = xxh3_64(&bytes);
        // In peft, a change to a tied embedding would leave the head as it was.
        for spec in Layout::model(model).tensors.iter().filter(|spec| !(model.tied && spec.role == Role::Vocabulary)) {
            let Some(change) = self.take_change(&mut tensors, &naming.apply(&spec.name), spec)? else { continue };
            if let Change::Factors { scale, .. } = change {
                hash = xxh3_64_with_seed(&scale.to_le_bytes(), hash);
            }
            changes.insert(spec.name.clone(), change);
        }
        match tensors.by_name.keys().next() {
            Some(name) => Err(bad_input!(
                "{path} holds {name:?}, which has no place in its base. If that is the right base, {CURE}"
            )),
            None if changes.is_empty() => Err(bad_input!("{path} holds no tensors")),
            None => Ok(PeftAdapter { changes, hash }),
        }
    }

    /// `name` is what the file calls the tensor of `spec`.
    fn take_change(&self, tensors: &mut Tensors<'_>, name: &str, spec: &TensorSpec) -> Result<Option<Change>> {
        let module = name.trim_end_matches(".weight");
        let [a_name, b_name] = ["A", "B"].map(|factor| format!("{module}.lora_{factor}.weight"));
        let rank = tensors.by_name.get(&a_name).and_then(|(shape, _)| shape.first().copied());
        let (Some(rank @ 1..), &[rows, columns]) = (rank, &spec.shape[..]) else {
            let is_saved = tensors.by_name.contains_key(name);
            return is_saved.then(|| tensors.take(name, &spec.shape).map(Change::Whole)).transpose();
        };
        let a = tensors.take(&a_name, &[rank, columns])?.to_f32();
        let b = tensors.take(&b_name, &[rows, rank])?.to_f32();
        // peft saves an adapted head's own weights too, which are the base's.
        tensors.by_name.remove(name);
        let divisor = if self.config.get("use_rslora")? == Some(true) { (rank as f32).sqrt() } else { rank as f32 };
        Ok(Some(Change::Factors { a, b, rank, scale: self.alpha(module)? / divisor }))
    }

    /// That of the first pattern that matches the end of the module's name, or else the adapter's own.
    fn alpha(&self, module: &str) -> Result<f32> {
        const KEY: &str = "alpha_pattern";
        for (pattern, alpha) in self.config.get::<Map<String, Value>>(KEY)?.unwrap_or_default() {
            let rule = Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok().zip(alpha.as_f64());
            let (ending, alpha) = rule.ok_or_else(|| self.config.refuse(KEY, "expected a number for each pattern"))?;
            if ending.is_match(module) {
                return Ok(alpha as f32);
            }
        }
        self.config.require("lora_alpha")
    }
}

/// Those of a file that have not been given a place yet, with their shapes.
struct Tensors<'a> {
    path: &'a Path,
    by_name: BTreeMap<String, (Vec<usize>, Stored<'static>)>,
}

impl Tensors<'_> {
    fn take(&mut self, name: &str, wanted: &[usize]) -> Result<Stored<'static>> {
        let path = self.path.display();
        match self.by_name.remove(name) {
            Some((shape, stored)) if shape == wanted => Ok(stored),
            Some((shape, _)) => {
                Err(bad_input!("{path}: `{name}` has shape {shape:?}, but its base calls for {wanted:?}"))
            }
            None => Err(bad_input!("{path} has no `{name}`")),
        }
    }
}

impl Overlay for PeftAdapter {
    fn tensor(&self, base: &dyn WeightSource, spec: &TensorSpec) -> Result<Stored<'_>> {
        match self.changes.get(&spec.name) {
            None => base.tensor(spec).map(Stored::into_owned),
            Some(Change::Whole(Stored { dtype, bytes })) => Ok(Stored { dtype: *dtype, bytes: bytes[..].into() }),
            Some(Change::Factors { a, b, rank, scale }) => {
                let mut values = base.tensor(spec)?.to_f32();
                merge_lora(&mut values, a, b, *rank, *scale);
                Ok(Stored::of_f32(&values))
            }
        }
    }

    fn hash(&self) -> u64 {
        self.hash
    }
}
