//! Reads a GGUF as a starting model. Its metadata becomes the files of a Hugging Face folder, so that nothing else
//! needs to know where a config or a tokenizer came from.

mod config;
mod file;
mod parts;
#[cfg(test)]
mod tests;
mod tokenizer;
mod weights;

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

use self::parts::Parts;
pub use self::parts::part_names;
pub use self::weights::Weights;
use crate::model::{Model, ModelFiles};

pub fn has_gguf_ending(name: &Path) -> bool {
    name.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"))
}

/// By its name or, as Ollama's files have no ending, by its first bytes.
pub fn is_gguf(path: &Path) -> bool {
    let mut start = [0; 4];
    let mut has_magic =
        || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *file::MAGIC;
    path.is_file() && (has_gguf_ending(path) || has_magic())
}

/// `tokenizer` is a folder whose tokenizer and chat template replace the file's own.
pub fn open(path: &Path, tokenizer: Option<&Path>) -> Result<Model> {
    model_of(Parts::open(path)?, tokenizer)
}

/// Enough to plan a run: only the headers are read. `files` are those of `part_names`, each with its name.
pub fn open_without_weights(files: Vec<(String, impl Read + Seek)>, tokenizer: Option<&Path>) -> Result<Model> {
    let files = files.into_iter().map(|(name, source)| file::File::open_without_weights(name.as_ref(), source));
    model_of(Parts::join(files.collect::<Result<_>>()?)?, tokenizer)
}

fn model_of(parts: Parts, tokenizer: Option<&Path>) -> Result<Model> {
    let path = parts.metadata().path.clone();
    let (metadata, config) = (parts.metadata(), config::describe(&parts)?);
    let mut files = match tokenizer {
        Some(other) => ModelFiles::read(other)?,
        None => tokenizer::describe(metadata)?,
    };
    files.set_json("config.json", config);
    files.set_json("generation_config.json", tokenizer::generation_config(metadata)?);
    // The folder's name shows in messages about these files.
    let prefix = format!("{:.64}-", path.file_name().unwrap_or_default().to_string_lossy());
    let folder = TempDir::with_prefix(prefix).context("cannot create a temporary folder; set TMPDIR")?;
    files.write(folder.path())?;
    let model = Model::open_gguf(folder.path(), |config| Weights::of_parts(parts, config));
    let model = model.with_context(|| format!("the model {}", path.display()))?;
    if let Some((other, weights)) = tokenizer.zip(model.gguf()) {
        tokenizer::require_same_tokens(weights.metadata(), &model.tokenizer, other)?;
    }
    Ok(model.keeping(folder))
}
