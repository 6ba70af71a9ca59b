//! A Hugging Face model folder, opened and checked.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::json::JsonFile;
use super::overlay::{Overlaid, Overlay};
use super::stops;
use super::store::Store;
use super::{Blocks, Config, Formats, Layout, ModelFiles, Stored, TensorKind, TensorSpec, Tokenizer, WeightSource};
use crate::gguf;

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
    overlays: Vec<Box<dyn Overlay>>,
    /// `folder`, if it was made from a GGUF.
    _temporary: Option<TempDir>,
}

impl Model {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_parts(folder, folder)
    }

    /// The config and tokenizer in `folder`, with the `weights` of another folder, or of one safetensors or GGUF file.
    pub fn open_parts(folder: &Path, weights: &Path) -> Result<Self> {
        Self::open_with(folder, |config| Store::open(weights, config))
    }

    /// The config and tokenizer in `folder`, with the weights of a GGUF that is open already.
    pub fn open_gguf(folder: &Path, weights: impl FnOnce(&Config) -> Result<gguf::Weights> + Send) -> Result<Self> {
        Self::open_with(folder, |config| weights(config).map(Store::Gguf))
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
        Ok(Self {
            folder: folder.into(),
            files,
            config,
            tokenizer,
            stop_ids,
            eos_ids,
            store,
            overlays: Vec::new(),
            _temporary: None,
        })
    }

    /// Takes the tokenizer and the chat template in `folder` in place of its own.
    pub fn take_tokenizer(&mut self, folder: &Path) -> Result<()> {
        self.tokenizer = Tokenizer::open(folder, self.config.vocab)?;
        self.eos_ids = stops::eos_ids_among(&self.files, &self.tokenizer, self.config.vocab);
        self.stop_ids = stops::with_end_of_turn(&self.eos_ids, &self.tokenizer);
        self.files.take_tokenizer(ModelFiles::read(folder)?);
        self.folder = folder.into();
        Ok(())
    }

    /// Removes `folder` when it is dropped.
    pub fn keeping(self, folder: TempDir) -> Self {
        Self { _temporary: Some(folder), ..self }
    }

    /// The file that the stored weights are in, if that is a GGUF.
    pub fn gguf(&self) -> Option<&gguf::Weights> {
        self.store.gguf()
    }

    fn overlaid(&self) -> Overlaid<'_> {
        Overlaid { model: self, overlays: &self.overlays }
    }

    pub fn add_overlay(&mut self, overlay: Box<dyn Overlay>) {
        self.overlays.push(overlay);
    }

    pub(super) fn stored_tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        self.store.tensor(spec)
    }

    /// 0 for a model whose keys have none.
    pub fn largest_key_bias(&self) -> f32 {
        let biases = Layout::model(&self.config).tensors.into_iter().filter(|spec| spec.kind == TensorKind::KeyBias);
        let values = biases.filter_map(|spec| self.tensor(&spec).ok()).flat_map(|bias| bias.to_f32());
        values.map(f32::abs).fold(0.0, f32::max)
    }

    /// A hash of every weight. It reads them all, on all cores.
    pub fn fingerprint(&self) -> String {
        let hashes = self.overlays.iter().map(|overlay| overlay.hash().to_le_bytes());
        format!("{:016x}", hashes.fold(self.store.hash(), |below, hash| xxh3_64_with_seed(&hash, below)))
    }

    /// Whether the mapped weights are those of `fingerprint`, even if their files were written into meanwhile.
    pub fn has_fingerprint(&self, fingerprint: &str) -> bool {
        self.store.is_whole() && self.fingerprint() == fingerprint
    }
}

impl WeightSource for Model {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        self.overlaid().into_tensor(spec)
    }

    fn blocks(&self, spec: &TensorSpec) -> Result<Option<Blocks<'_>>> {
        self.overlaid().into_gguf().map_or(Ok(None), |weights| weights.blocks(spec))
    }

    fn stored_formats(&self) -> Option<Formats> {
        self.overlaid().stored_formats()
    }
}
