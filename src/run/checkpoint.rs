//! One checkpoint on disk: a safetensors file for each part of the state, and a manifest with their checksums.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::Finite;
use crate::backend::{Backend, StatePart};
use crate::error::bad_input;
use crate::files::replace_file;
use crate::model::{Layout, Stored, StoredType, TensorSpec, WeightSource, write_safetensors};
use crate::train::State;

const FORMAT_VERSION: u64 = 1;
const MANIFEST: &str = "checkpoint.json";
pub const PARTS: [StatePart; 3] = [StatePart::Weights, StatePart::FirstMoment, StatePart::SecondMoment];

fn file_name(part: StatePart) -> &'static str {
    match part {
        StatePart::Weights => "weights.safetensors",
        StatePart::FirstMoment => "first_moment.safetensors",
        StatePart::SecondMoment => "second_moment.safetensors",
    }
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    format_version: u64,
    /// A `State`, kept as written so that its checksum holds when later releases add to it.
    state: Value,
    /// XXH3 of each file, and of `state` as compact JSON.
    checksums: BTreeMap<String, String>,
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

fn map(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: a checkpoint's files never change once written, and unlinking one leaves its mapping valid.
    unsafe { Mmap::map(&File::open(path)?) }
}

pub fn write_part(folder: &Path, part: StatePart, layout: &Layout, values: &[f32]) -> Result<()> {
    struct Flat<'a>(&'a [f32]);

    impl WeightSource for Flat<'_> {
        fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
            Ok(Stored { dtype: StoredType::F32, bytes: bytemuck::cast_slice(&self.0[spec.range()]).into() })
        }
    }

    let (values, dtype) = (Flat(values), StoredType::F32);
    let finite = Finite { weights: &values, dtype };
    let source: &dyn WeightSource = if part == StatePart::Weights { &finite } else { &values };
    write_safetensors(&folder.join(file_name(part)), &layout.tensors, |spec| spec.name.clone(), dtype, source)
}

/// Every file of a checkpoint.
pub fn file_names() -> impl Iterator<Item = &'static str> {
    PARTS.map(file_name).into_iter().chain([MANIFEST])
}

/// Comes after every part.
pub fn write_manifest(folder: &Path, state: State) -> Result<()> {
    let state = serde_json::to_value(state)?;
    let mut checksums = BTreeMap::from([("state".into(), checksum(state.to_string().as_bytes()))]);
    for name in PARTS.map(file_name) {
        checksums.insert(name.into(), checksum(&map(&folder.join(name))?));
    }
    let manifest = Manifest { format_version: FORMAT_VERSION, state, checksums };
    replace_file(&folder.join(MANIFEST), serde_json::to_string_pretty(&manifest)? + "\n")
}

/// A checkpoint whose checksums hold.
pub struct Checkpoint {
    pub path: PathBuf,
    pub state: State,
    /// In the order of `PARTS`.
    files: Vec<Mmap>,
}

/// What is wrong with a checkpoint's contents.
pub struct Damage(pub String);

impl Checkpoint {
    /// The outer error is a fault that says nothing against the checkpoint, such as a missing permission.
    pub fn open(path: &Path) -> Result<Result<Self, Damage>> {
        let damaged = |what: String| Ok(Err(Damage(what)));
        let manifest = match fs::read(path.join(MANIFEST)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return damaged(format!("{MANIFEST} is missing")),
            read => read.with_context(|| format!("cannot read {}", path.join(MANIFEST).display()))?,
        };
        let manifest: Value = serde_json::from_slice(&manifest).unwrap_or_default();
        if let Some(version) = manifest["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
            let path = path.display();
            return Err(bad_input!(
                "{path} has format version {version}; this grpo reads {FORMAT_VERSION}: upgrade it"
            ));
        }
        let Ok(Manifest { state, checksums, .. }) = serde_json::from_value(manifest) else {
            return damaged(format!("{MANIFEST} cannot be parsed"));
        };
        let holds = |name: &str, bytes: &[u8]| checksums.get(name) == Some(&checksum(bytes));
        let state = match State::deserialize(&state) {
            Ok(parsed) if holds("state", state.to_string().as_bytes()) => parsed,
            _ => return damaged(format!("{MANIFEST} fails its checksum")),
        };
        let mut files = Vec::new();
        for name in PARTS.map(file_name) {
            match map(&path.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => return damaged(format!("{name} is missing")),
                mapped => files.push(mapped.with_context(|| format!("cannot read {}", path.join(name).display()))?),
            }
        }
        match PARTS.map(file_name).par_iter().zip(&files).find_first(|(name, bytes)| !holds(name, bytes)) {
            Some((name, _)) => damaged(format!("{name} fails its checksum")),
            None => Ok(Ok(Self { path: path.into(), state, files })),
        }
    }

    pub fn file(&self, part: StatePart) -> PathBuf {
        self.path.join(file_name(part))
    }

    pub fn hash(&self, part: StatePart) -> u64 {
        xxh3_64(&self.files[part as usize])
    }

    /// One part's tensors, which must be those of `layout`.
    pub fn part(&self, part: StatePart, layout: &Layout) -> Result<Tensors<'_>> {
        let tensors = SafeTensors::deserialize(&self.files[part as usize])?;
        let fits = |spec: &TensorSpec| {
            tensors.tensor(&spec.name).is_ok_and(|found| found.shape() == spec.shape && found.dtype() == Dtype::F32)
        };
        let fault = match layout.tensors.iter().find(|spec| !fits(spec)) {
            Some(spec) => format!("no {} of shape {:?}", spec.name, spec.shape),
            None if tensors.len() > layout.tensors.len() => "more tensors than the model".into(),
            None => return Ok(Tensors(tensors)),
        };
        Err(bad_input!("{} has {fault}: the model's shape and `[lora]` cannot change in a run", self.path.display()))
    }

    pub fn restore(&self, backend: &mut dyn Backend, layout: &Layout) -> Result<()> {
        for part in PARTS {
            self.restore_part(part, backend, layout)?;
        }
        backend.update_weights()
    }

    pub fn restore_part(&self, part: StatePart, backend: &mut dyn Backend, layout: &Layout) -> Result<()> {
        let tensors = self.part(part, layout)?;
        for spec in &layout.tensors {
            let stored = tensors.tensor(spec)?;
            let values = bytemuck::try_cast_slice(&stored.bytes).ok().context("a tensor is not aligned")?;
            backend.write_state(part, spec.offset, values)?;
        }
        Ok(())
    }
}

pub struct Tensors<'a>(SafeTensors<'a>);

impl WeightSource for Tensors<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        Ok(Stored { dtype: StoredType::F32, bytes: self.0.tensor(&spec.name)?.data().into() })
    }
}
