//! A Hugging Face model folder, opened and checked.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::json::JsonFile;
use super::stops;
use super::store::Store;
use super::{Config, Layout, ModelFiles, Stored, TensorKind, TensorSpec, Tokenizer, WeightSource};

pub struct Model {
    pub folder: PathBuf,
    pub files: ModelFiles,
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// The ids that end an answer, ascending: the `eos_ids`, and the chat template's end of turn.
    pub stop_ids: Vec<u32>,
    /// Every id that the config, the generation config or the tokenizer calls an end, ascending. Runs of format
    /// version 1 stopped at these alone.
    pub eos_ids: Vec<u32>,
    pub(super) store: Store,
}

impl Model {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_parts(folder, folder)
    }

    /// The config and tokenizer in `folder`, with the `weights` of another folder, or of one safetensors file.
    pub fn open_parts(folder: &Path, weights: &Path) -> Result<Self> {
        Self::open_with(folder, |config| Store::open(weights, config))
    }

    /// Enough to plan a run.
    pub fn open_without_weights(folder: &Path) -> Result<Self> {
        Self::open_with(folder, |_| Ok(Store::Absent))
    }

    fn open_with(folder: &Path, open_store: impl FnOnce(&Config) -> Result<Store> + Send) -> Result<Self> {
        let files = ModelFiles::read(folder)?;
        let config_file = JsonFile::read(&folder.join("config.json"))?;
        let config = Config::parse(&config_file)?;
        let (store, tokenizer) = rayon::join(|| open_store(&config), || Tokenizer::open(folder, config.vocab));
        let (store, tokenizer) = (store?, tokenizer?);
        let eos_ids = stops::eos_ids(folder, &tokenizer, config.vocab)?;
        let stop_ids = stops::with_end_of_turn(&eos_ids, &tokenizer);
        Ok(Self { folder: folder.into(), files, config, tokenizer, stop_ids, eos_ids, store })
    }

    /// What the folder holds that its owner may expect to be used, and is not.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.folder.join("adapter_config.json").exists() {
            warnings.push(format!(
                "{} also holds an adapter, which is not applied: only the base weights are read. To use it, merge it \
                 first, as with peft's `merge_and_unload`",
                self.folder.display()
            ));
        }
        warnings
    }

    /// 0 for a model whose keys have none.
    pub fn largest_key_bias(&self) -> f32 {
        let biases = Layout::model(&self.config).tensors.into_iter().filter(|spec| spec.kind == TensorKind::KeyBias);
        let values = biases.filter_map(|spec| self.tensor(&spec).ok()).flat_map(|bias| bias.to_f32());
        values.map(f32::abs).fold(0.0, f32::max)
    }

    /// A hash of every weight. It reads them all, on all cores.
    pub fn fingerprint(&self) -> String {
        format!("{:016x}", self.store.hash())
    }

    /// Whether the mapped weights are those of `fingerprint`, even if their files were written into meanwhile.
    pub fn has_fingerprint(&self, fingerprint: &str) -> bool {
        self.store.is_whole() && self.fingerprint() == fingerprint
    }
}

impl WeightSource for Model {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        self.store.tensor(spec)
    }
}
