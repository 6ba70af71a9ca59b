//! Writes a model as a Hugging Face folder.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::shards::SINGLE_FILE;
use super::{Layout, Model, ModelFiles, Naming, StoredType, TensorSpec, WeightSource};
use crate::files::{fill_folder, write_whole};

impl Model {
    /// This model's config, tokenizer and chat template around `weights`. A tied head is stored once.
    pub fn save_as(&self, to: &Path, dtype: StoredType, weights: &dyn WeightSource) -> Result<()> {
        let files = self.files_to_save(dtype)?;
        fill_folder(to, || {
            self.write_weights(&to.join(SINGLE_FILE), dtype, weights)?;
            files.write(to)
        })
    }

    /// What `save_as` writes beside the weights.
    pub fn files_to_save(&self, dtype: StoredType) -> Result<ModelFiles> {
        let type_name = match dtype {
            StoredType::Bf16 => "bfloat16",
            StoredType::F16 => "float16",
            StoredType::F32 => "float32",
        };
        let mut files = self.files.clone();
        let mut config = files.json("config.json").context("config.json is no JSON object")?;
        config.insert("dtype".into(), type_name.into());
        config.entry("torch_dtype").and_modify(|older_spelling| *older_spelling = type_name.into());
        files.set_json("config.json", config);
        super::stops::declare(&mut files, &self.stop_ids)?;
        Ok(files)
    }

    /// Under the names that this model's files use, and with the tensors that they hold beside the text model.
    fn write_weights(&self, to: &Path, dtype: StoredType, weights: &dyn WeightSource) -> Result<()> {
        let specs = Layout::model(&self.config).tensors;
        let shards = self.store.shards();
        let mut entries = Vec::new();
        let naming = shards.map_or(Naming::ALONE, |shards| shards.naming);
        for spec in &specs {
            let dtype = if spec.kind.is_published_in_f32() { StoredType::F32 } else { dtype };
            entries.push(Entry::converted(naming.apply(&spec.name), spec, dtype, weights));
        }
        for (name, info, bytes) in shards.iter().flat_map(|shards| shards.unused()) {
            let (name, shape) = (name.clone(), info.shape.clone());
            entries.push(Entry { name, dtype: info.dtype, shape, bytes: Box::new(move || Ok(bytes.into())) });
        }
        write_entries(to, &entries)
    }
}

/// A tensor whose bytes are made only when it is written, so that one is in memory at a time.
struct Entry<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Box<dyn Fn() -> Result<Cow<'a, [u8]>> + 'a>,
}

impl<'a> Entry<'a> {
    fn converted(name: String, spec: &'a TensorSpec, dtype: StoredType, weights: &'a dyn WeightSource) -> Self {
        let header_type = match dtype {
            StoredType::Bf16 => Dtype::BF16,
            StoredType::F16 => Dtype::F16,
            StoredType::F32 => Dtype::F32,
        };
        let bytes = Box::new(move || Ok(weights.tensor(spec)?.converted(dtype, spec.offset).bytes));
        Self { name, dtype: header_type, shape: spec.shape.clone(), bytes }
    }
}

pub fn write_safetensors(
    to: &Path,
    specs: &[TensorSpec],
    name: impl Fn(&TensorSpec) -> String,
    dtype: StoredType,
    weights: &dyn WeightSource,
) -> Result<()> {
    let entries: Vec<_> = specs.iter().map(|spec| Entry::converted(name(spec), spec, dtype, weights)).collect();
    write_entries(to, &entries)
}

fn write_entries(to: &Path, entries: &[Entry<'_>]) -> Result<()> {
    let mut end = 0;
    let listed = entries.iter().map(|Entry { name, dtype, shape, .. }| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name.clone(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets: (start, end) })
    });
    let notes = HashMap::from([("format".into(), "pt".into())]);
    let mut header = serde_json::to_vec(&Metadata::new(Some(notes), listed.collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    write_whole(to, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        entries.iter().try_for_each(|entry| Ok(file.write_all(&(entry.bytes)()?)?))
    })
}
