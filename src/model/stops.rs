//! The ids that end an answer: read from a model's folder, and written to an export's.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::ModelFiles;
use super::json::JsonFile;
use super::tokenizer::Tokenizer;

const GENERATION_CONFIG: &str = "generation_config.json";
const KEY: &str = "eos_token_id";

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id, or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

fn to_list(ids: Option<Ids>) -> Vec<u32> {
    match ids {
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
        None => Vec::new(),
    }
}

/// Every id below `vocab` that the config, the generation config or the tokenizer calls an end, ascending.
pub fn eos_ids(folder: &Path, tokenizer: &Tokenizer, vocab: usize) -> Result<Vec<u32>> {
    let mut ids = BTreeSet::from_iter(tokenizer.special_id("eos_token"));
    for name in ["config.json", GENERATION_CONFIG] {
        let file = JsonFile::read_optional(&folder.join(name))?;
        ids.extend(to_list(file.get(KEY)?));
        ids.extend(to_list(file.get("text_config.eos_token_id")?));
    }
    Ok(ids.into_iter().filter(|&id| (id as usize) < vocab).collect())
}

/// As `eos_ids`, from files that it has already read without fault.
pub fn eos_ids_among(files: &ModelFiles, tokenizer: &Tokenizer, vocab: usize) -> Vec<u32> {
    let mut ids = BTreeSet::from_iter(tokenizer.special_id("eos_token"));
    for file in ["config.json", GENERATION_CONFIG].into_iter().filter_map(|name| files.json(name)).map(Value::Object) {
        for listed in [&file[KEY], &file["text_config"][KEY]] {
            ids.extend(to_list(Ids::deserialize(listed).ok()));
        }
    }
    ids.into_iter().filter(|&id| (id as usize) < vocab).collect()
}

/// A base model often ships its chat model's template, and calls only the end of a document an end.
pub fn with_end_of_turn(eos_ids: &[u32], tokenizer: &Tokenizer) -> Vec<u32> {
    let ids: BTreeSet<u32> = eos_ids.iter().copied().chain(tokenizer.end_of_turn()).collect();
    ids.into_iter().collect()
}

/// Adds the stop ids that transformers would miss to an export's generation config. It reads that file alone, or
/// `config.json` where there is none.
pub fn declare(files: &mut ModelFiles, stop_ids: &[u32]) -> Result<()> {
    let mut generation = files.json(GENERATION_CONFIG).unwrap_or_default();
    let config = files.json("config.json").unwrap_or_default();
    let listed = if generation.is_empty() { config.get(KEY) } else { generation.get(KEY) };
    let mut ids = to_list(Deserialize::deserialize(listed.unwrap_or(&Value::Null))?);
    let missing: Vec<u32> = stop_ids.iter().copied().filter(|id| !ids.contains(id)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ids.extend(missing);
    generation.insert(KEY.into(), ids.into());
    files.set_json(GENERATION_CONFIG, generation);
    Ok(())
}
