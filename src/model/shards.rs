//! A folder's safetensors files, mapped into memory and checked against the config.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::TensorInfo;
use safetensors::{SafeTensorError, SafeTensors};
use xxhash_rust::xxh3::xxh3_64;

use super::json::JsonFile;
use super::naming::Naming;
use super::{Config, Layout, Stored, StoredType, TensorKind, TensorSpec};
use crate::error::bad_input;

pub const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// Bytes that one thread hashes or compares at a time.
const PIECE: usize = 4 << 20;

pub struct Shards {
    files: Vec<File>,
    maps: Vec<Mmap>,
    /// By `TensorSpec::name`.
    tensors: BTreeMap<String, Placed>,
    pub naming: Naming,
    /// What a wrapper holds beside its text model.
    unused: BTreeMap<String, Listed>,
}

/// A tensor that has the shape that the config asks for.
struct Placed {
    shard: usize,
    dtype: StoredType,
    range: Range<usize>,
}

/// A tensor as a file's header lists it.
#[derive(Clone)]
struct Listed {
    shard: usize,
    info: TensorInfo,
    data_start: usize,
}

impl Shards {
    pub fn open(folder: &Path, config: &Config) -> Result<Self> {
        let paths = shard_paths(folder)?;
        let mut shards = Self {
            files: Vec::new(),
            maps: Vec::new(),
            tensors: BTreeMap::new(),
            naming: Naming::ALONE,
            unused: BTreeMap::new(),
        };
        let mut listed = shards.map_files(&paths)?;
        // transformers keeps a wrapper's names even where it saves the text model alone.
        let holds_text = |naming: &Naming| listed.contains_key(&naming.apply(&TensorKind::FinalNorm.hub_name(None)));
        shards.naming = Naming::WRAPPER_FILES.into_iter().find(holds_text).unwrap_or(Naming::ALONE);
        if config.wrapped {
            (listed, shards.unused) = listed.into_iter().partition(|(name, _)| shards.naming.is_text_model(name));
        }
        let embedding = TensorKind::Embedding.hub_name(None);
        let head_name = shards.naming.apply(&TensorKind::Head.hub_name(None));
        // A tied pair may be stored under either name, or both.
        let tied_head = if config.tied { listed.remove(&head_name) } else { None };
        if let Some(head) = &tied_head {
            listed.entry(shards.naming.apply(&embedding)).or_insert_with(|| head.clone());
        }
        for spec in Layout::model(config).tensors {
            let name = shards.naming.apply(&spec.name);
            let tensor = listed.remove(&name).ok_or_else(|| {
                bad_input!("{}: the weights have no `{name}`, which config.json calls for", folder.display())
            })?;
            let placed = tensor.place(&spec, &paths[tensor.shard])?;
            shards.tensors.insert(spec.name, placed);
        }
        if let Some((name, extra)) = listed.iter().find(|(name, _)| !name.ends_with("rotary_emb.inv_freq")) {
            return Err(bad_input!(
                "{} holds {name:?}, for which config.json has no place",
                paths[extra.shard].display()
            ));
        }
        if let Some(head) = tied_head
            && !same_bytes(&shards.maps[head.shard][head.range()], shards.bytes(&shards.tensors[&embedding]))
        {
            return Err(bad_input!(
                "{}: `{head_name}` differs from the embedding, but config.json ties them; \
                 set `tie_word_embeddings` to false",
                paths[head.shard].display()
            ));
        }
        Ok(shards)
    }

    /// Returns the tensors that their headers list, by name.
    fn map_files(&mut self, paths: &[PathBuf]) -> Result<BTreeMap<String, Listed>> {
        let mut listed = BTreeMap::new();
        for (shard, path) in paths.iter().enumerate() {
            let (file, map) = map_file(path)?;
            let (header_bytes, header) = SafeTensors::read_metadata(&map).map_err(|error| damaged(path, &error))?;
            for (name, info) in header.tensors() {
                let tensor = Listed { shard, info: info.clone(), data_start: 8 + header_bytes };
                if let Some(other) = listed.insert(name.clone(), tensor) {
                    return Err(bad_input!(
                        "{} and {} both hold {name:?}",
                        paths[other.shard].display(),
                        path.display()
                    ));
                }
            }
            self.files.push(file);
            self.maps.push(map);
        }
        Ok(listed)
    }

    fn bytes(&self, tensor: &Placed) -> &[u8] {
        &self.maps[tensor.shard][tensor.range.clone()]
    }

    pub fn tensor(&self, name: &str) -> Result<Stored<'_>> {
        let tensor = self.tensors.get(name).with_context(|| format!("the model has no tensor `{name}`"))?;
        Ok(Stored { dtype: tensor.dtype, bytes: self.bytes(tensor).into() })
    }

    /// The tensors that training never reads, such as a vision tower's, as they are stored.
    pub fn unused(&self) -> impl Iterator<Item = (&String, &TensorInfo, &[u8])> {
        self.unused.iter().map(|(name, listed)| (name, &listed.info, &self.maps[listed.shard][listed.range()]))
    }

    /// Reading the mapping of a file that has since been cut short would end the process with SIGBUS.
    pub fn are_whole(&self) -> bool {
        self.files
            .iter()
            .zip(&self.maps)
            .all(|(file, map)| file.metadata().is_ok_and(|now| now.len() == map.len() as u64))
    }

    /// A hash of every weight, whichever way they are split into files.
    pub fn hash(&self) -> u64 {
        hash_of_tensors(self.tensors.values().map(|tensor| self.bytes(tensor)))
    }
}

pub fn hash_of_tensors<'a>(tensors: impl Iterator<Item = &'a [u8]>) -> u64 {
    let pieces: Vec<&[u8]> = tensors.flat_map(|bytes| bytes.chunks(PIECE)).collect();
    let hashes: Vec<[u8; 8]> = pieces.into_par_iter().map(|piece| xxh3_64(piece).to_le_bytes()).collect();
    xxh3_64(hashes.as_flattened())
}

impl Listed {
    fn range(&self) -> Range<usize> {
        self.data_start + self.info.data_offsets.0..self.data_start + self.info.data_offsets.1
    }

    fn place(&self, spec: &TensorSpec, path: &Path) -> Result<Placed> {
        let (path, name, shape) = (path.display(), &spec.name, &self.info.shape);
        let dtype =
            StoredType::from_safetensors(self.info.dtype).map_err(|fault| bad_input!("{path}: `{name}` {fault}"))?;
        if *shape != spec.shape {
            return Err(bad_input!("{path}: `{name}` has shape {shape:?}, but config.json calls for {:?}", spec.shape));
        }
        Ok(Placed { shard: self.shard, dtype, range: self.range() })
    }
}

fn shard_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.is_file() {
        return Ok(vec![folder.into()]);
    }
    if folder.join(SINGLE_FILE).exists() {
        return Ok(vec![folder.join(SINGLE_FILE)]);
    }
    if !folder.join(INDEX_FILE).exists() {
        return Err(bad_input!(
            "{} has neither {SINGLE_FILE} nor {INDEX_FILE}; .bin files are not read, and a GGUF is named by its own path",
            folder.display()
        ));
    }
    let files: BTreeMap<String, String> = JsonFile::read(&folder.join(INDEX_FILE))?.require("weight_map")?;
    Ok(files.values().collect::<BTreeSet<_>>().into_iter().map(|name| folder.join(name)).collect())
}

pub fn map_file(path: &Path) -> Result<(File, Mmap)> {
    // SAFETY: the mapping is only read, and we replace weight files by renaming, never by writing into them.
    File::open(path)
        .and_then(|file| unsafe { Mmap::map(&file) }.map(|map| (file, map)))
        .map_err(|error| bad_input!("cannot read {}: {error}", path.display()))
}

fn damaged(path: &Path, error: &SafeTensorError) -> anyhow::Error {
    let cause = match error {
        SafeTensorError::HeaderTooLarge => "is no safetensors file (a Git LFS pointer needs `git lfs pull`)",
        _ => "is cut off or damaged, so fetch it again",
    };
    bad_input!("{} {cause}: {error}", path.display())
}

fn same_bytes(left: &[u8], right: &[u8]) -> bool {
    left.len() == right.len() && left.par_chunks(PIECE).zip(right.par_chunks(PIECE)).all(|(left, right)| left == right)
}
