//! A Hugging Face model folder, opened and checked.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use super::json::JsonFile;
use super::shards::Shards;
use super::{Config, Stored, TensorSpec, Tokenizer, WeightSource};

pub struct Model {
    pub folder: PathBuf,
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// Every id that the config, the generation config or the tokenizer calls an end, ascending.
    pub stop_ids: Vec<u32>,
    pub(super) shards: Shards,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id, or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl Model {
    pub fn open(folder: &Path) -> Result<Self> {
        let config_file = JsonFile::read(&folder.join("config.json"))?;
        let config = Config::parse(&config_file)?;
        let (shards, tokenizer) =
            rayon::join(|| Shards::open(folder, &config), || Tokenizer::open(folder, config.vocab));
        let (shards, tokenizer) = (shards?, tokenizer?);
        let mut stop_ids = Vec::from_iter(tokenizer.special_id("eos_token"));
        for file in [&config_file, &JsonFile::read_optional(&folder.join("generation_config.json"))?] {
            match file.get("eos_token_id")? {
                Some(Ids::One(id)) => stop_ids.push(id),
                Some(Ids::Many(ids)) => stop_ids.extend(ids),
                None => {}
            }
        }
        stop_ids.retain(|&id| (id as usize) < config.vocab);
        stop_ids.sort_unstable();
        stop_ids.dedup();
        Ok(Self { folder: folder.into(), config, tokenizer, stop_ids, shards })
    }

    /// A hash of every weight. It reads them all, on all cores.
    pub fn fingerprint(&self) -> String {
        format!("{:016x}", self.shards.hash())
    }
}

impl WeightSource for Model {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        self.shards.tensor(&spec.name)
    }
}
