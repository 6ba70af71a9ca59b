//! Writes a model as a Hugging Face folder.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::json::JsonFile;
use super::shards::SINGLE_FILE;
use super::{Layout, Model, StoredType, TensorSpec, WeightSource};
use crate::files::{replace_file, write_whole};

/// What transformers and converters read beside the config and the weights.
const COPIED_FILES: [&str; 9] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

impl Model {
    /// This model's config, tokenizer and chat template around `weights`. A tied head is stored once.
    pub fn save_as(&self, to: &Path, dtype: StoredType, weights: &dyn WeightSource) -> Result<()> {
        fs::create_dir_all(to).with_context(|| format!("cannot create {}", to.display()))?;
        write_safetensors(&to.join(SINGLE_FILE), &Layout::model(&self.config).tensors, dtype, weights)?;
        for name in COPIED_FILES.into_iter().filter(|name| self.folder.join(name).exists()) {
            let source = self.folder.join(name);
            let bytes = fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
            replace_file(&to.join(name), bytes)?;
        }
        let mut config = JsonFile::read(&self.folder.join("config.json"))?.keys;
        let type_name = match dtype {
            StoredType::Bf16 => "bfloat16",
            StoredType::F16 => "float16",
            StoredType::F32 => "float32",
        };
        config.insert("dtype".into(), type_name.into());
        config.entry("torch_dtype").and_modify(|older_spelling| *older_spelling = type_name.into());
        // Last, so that a folder with a config is whole.
        replace_file(&to.join("config.json"), serde_json::to_string_pretty(&config)? + "\n")
    }
}

/// Holds one tensor in memory at a time.
pub fn write_safetensors(to: &Path, specs: &[TensorSpec], dtype: StoredType, weights: &dyn WeightSource) -> Result<()> {
    let header_type = match dtype {
        StoredType::Bf16 => Dtype::BF16,
        StoredType::F16 => Dtype::F16,
        StoredType::F32 => Dtype::F32,
    };
    let mut end = 0;
    let listed = specs.iter().map(|spec| {
        let start = end;
        end += spec.elements() * dtype.bytes();
        (spec.name.clone(), TensorInfo { dtype: header_type, shape: spec.shape.clone(), data_offsets: (start, end) })
    });
    let notes = HashMap::from([("format".into(), "pt".into())]);
    let mut header = serde_json::to_vec(&Metadata::new(Some(notes), listed.collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    write_whole(to, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        specs
            .iter()
            .try_for_each(|spec| Ok(file.write_all(&weights.tensor(spec)?.converted(dtype, spec.offset).bytes)?))
    })
}
