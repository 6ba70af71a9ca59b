//! One GGUF file, of version 2 or 3: its metadata, and where each tensor's bytes are.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use memmap2::Mmap;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::config::ROPE_DIVISORS;
use crate::console::excerpt;
use crate::error::bad_input;
use crate::gguf::header::ALIGNMENT;
use crate::gguf::tensor_type::TensorType;
use crate::model::map_file;

pub const MAGIC: &[u8; 4] = b"GGUF";
/// Far above any vocabulary. It bounds the memory that a damaged count can ask for.
const LONGEST_LIST: usize = 1 << 23;
/// Likewise, far above a whole `tokenizer.json`.
const LONGEST_TEXT: usize = 1 << 27;
/// A header is read in pieces of this size, each of which may be a request. A vocabulary takes up to a dozen.
const PIECE_BYTES: usize = 1 << 20;
const MOST_DIMENSIONS: usize = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub struct Metadata {
    pub path: PathBuf,
    keys: BTreeMap<String, Value>,
}

impl Metadata {
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.keys.get(key).map(T::deserialize).transpose().map_err(|error| self.refuse(key, &error.to_string()))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| bad_input!("{} has no `{key}`", self.path.display()))
    }

    pub fn refuse(&self, key: &str, reason: &str) -> Error {
        let short = self.keys.get(key).map(Value::to_string).filter(|text| text.len() <= 60);
        let shown = short.map(|text| format!(" is {text}")).unwrap_or_default();
        bad_input!("{}: `{key}`{shown}: {reason}", self.path.display())
    }
}

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    /// From the outermost dimension on, as in PyTorch.
    pub shape: Vec<usize>,
    pub kind: TensorType,
    /// In the file.
    pub range: Range<usize>,
}

pub struct File {
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
    values: Values,
}

enum Values {
    Mapped {
        handle: fs::File,
        bytes: Mmap,
    },
    /// All but the one tensor that belongs to the config.
    Absent {
        rope_divisors: Option<Vec<u8>>,
    },
}

impl File {
    pub fn open(path: &Path) -> Result<Self> {
        let (handle, bytes) = map_file(path)?;
        let (metadata, tensors) = Reader { path, source: &mut &bytes[..], len: bytes.len(), at: 0 }.header()?;
        Ok(Self { metadata, tensors, values: Values::Mapped { handle, bytes } })
    }

    /// Reads little more of `source` than its header. `path` is what messages call it.
    pub fn open_without_weights(path: &Path, mut source: impl Read + Seek) -> Result<Self> {
        let len = source.seek(SeekFrom::End(0)).with_context(|| cannot_read(path))? as usize;
        source.rewind().with_context(|| cannot_read(path))?;
        let pieces = &mut BufReader::with_capacity(PIECE_BYTES, &mut source);
        let (metadata, tensors) = Reader { path, source: pieces, len, at: 0 }.header()?;

        let divisors = tensors.iter().find(|tensor| tensor.name == ROPE_DIVISORS && tensor.range.len() <= PIECE_BYTES);
        let read = |tensor: &Tensor| -> io::Result<Vec<u8>> {
            let mut bytes = vec![0; tensor.range.len()];
            source.seek(SeekFrom::Start(tensor.range.start as u64))?;
            source.read_exact(&mut bytes)?;
            Ok(bytes)
        };
        let rope_divisors = divisors.map(read).transpose().with_context(|| cannot_read(path))?;
        Ok(Self { metadata, tensors, values: Values::Absent { rope_divisors } })
    }

    /// `None` if the file was opened without them.
    pub fn bytes(&self, tensor: &Tensor) -> Option<&[u8]> {
        match &self.values {
            Values::Mapped { bytes, .. } => Some(&bytes[tensor.range.clone()]),
            Values::Absent { rope_divisors } => rope_divisors.as_deref().filter(|_| tensor.name == ROPE_DIVISORS),
        }
    }

    /// Reading the mapping of a file that has since been cut short would end the process with SIGBUS.
    pub fn is_whole(&self) -> bool {
        let Values::Mapped { handle, bytes } = &self.values else { return false };
        handle.metadata().is_ok_and(|now| now.len() == bytes.len() as u64)
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    bad_input!("{} is cut off or damaged, so fetch it again: {cause}", path.display())
}

struct Reader<'a> {
    path: &'a Path,
    source: &'a mut dyn BufRead,
    /// Of the whole file.
    len: usize,
    at: usize,
}

impl Reader<'_> {
    fn header(mut self) -> Result<(Metadata, Vec<Tensor>)> {
        let path = self.path;
        let start = self.source.fill_buf().with_context(|| cannot_read(path))?;
        if !start.starts_with(MAGIC) {
            let hint = if start.starts_with(b"version https://git-lfs") { ": it needs `git lfs pull`" } else { "" };
            return Err(bad_input!("{} is no GGUF file{hint}", path.display()));
        }
        self.array::<{ MAGIC.len() }>()?;
        let version = self.u32()?;
        if !(2..=3).contains(&version) {
            return Err(bad_input!("{} has GGUF version {version}; little-endian 2 and 3 are read", path.display()));
        }
        let (tensor_count, key_count) = (self.count()?, self.count()?);
        let metadata = Metadata { path: path.into(), keys: self.keys(key_count)? };
        let alignment = metadata.get::<u32>("general.alignment")?.map_or(ALIGNMENT, |bytes| bytes as usize);
        if !alignment.is_power_of_two() {
            return Err(metadata.refuse("general.alignment", "it must be a power of 2"));
        }
        Ok((metadata, self.tensors(tensor_count, alignment)?))
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        damaged(self.path, format_args!("{cause}, at byte {}", self.at))
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        if bytes.len() > self.len - self.at {
            return Err(self.damaged("its header runs past its end"));
        }
        self.at += bytes.len();
        self.source.read_exact(bytes).with_context(|| cannot_read(self.path))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.array()?) as usize)
    }

    fn count(&mut self) -> Result<usize> {
        let count = self.size()?;
        if count <= LONGEST_LIST { Ok(count) } else { Err(self.damaged(format_args!("a list has {count} entries"))) }
    }

    fn string(&mut self) -> Result<String> {
        let len = self.size()?;
        if len > LONGEST_TEXT {
            return Err(self.damaged(format_args!("a text has {len} bytes")));
        }
        let mut bytes = vec![0; len];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|_| self.damaged("a text is not UTF-8"))
    }

    fn keys(&mut self, count: usize) -> Result<BTreeMap<String, Value>> {
        let mut keys = BTreeMap::new();
        for _ in 0..count {
            let (key, kind) = (self.string()?, self.u32()?);
            let value = if kind == ARRAY { self.list()? } else { self.scalar(kind)? };
            if keys.insert(key.clone(), value).is_some() {
                return Err(self.damaged(format_args!("it has the key {} twice", excerpt(&key))));
            }
        }
        Ok(keys)
    }

    fn list(&mut self) -> Result<Value> {
        let (kind, count) = (self.u32()?, self.count()?);
        (0..count).map(|_| self.scalar(kind)).collect()
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            // Through its shortest decimal, which is the number that the original config had.
            6 => f32::from_le_bytes(self.array()?).to_string().parse::<f64>()?.into(),
            7 => (self.array()? != [0]).into(),
            STRING => self.string()?.into(),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => return Err(self.damaged(format_args!("a value has the unknown type {kind}"))),
        })
    }

    /// As in llama.cpp, each tensor's data must follow that of the one before.
    fn tensors(&mut self, count: usize, alignment: usize) -> Result<Vec<Tensor>> {
        let (mut tensors, mut next) = (Vec::new(), 0);
        for _ in 0..count {
            let mut tensor = self.tensor()?;
            if self.size()? != next {
                return Err(
                    self.damaged(format_args!("{} does not follow the tensor before it", excerpt(&tensor.name)))
                );
            }
            tensor.range = next..next + tensor.range.len();
            next = tensor.range.end.next_multiple_of(alignment);
            tensors.push(tensor);
        }
        let start = self.at.next_multiple_of(alignment);
        for Tensor { name, range, .. } in &mut tensors {
            *range = start + range.start..start + range.end;
            if range.end > self.len {
                let (name, end, len) = (excerpt(name), range.end, self.len);
                return Err(damaged(self.path, format_args!("{name} ends at byte {end}, and the file at {len}")));
            }
        }
        Ok(tensors)
    }

    /// Its range has only the right length.
    fn tensor(&mut self) -> Result<Tensor> {
        const MOST_ELEMENTS: usize = 1 << 36;
        let (name, dimensions) = (self.string()?, self.u32()? as usize);
        let shown = excerpt(&name);
        if !(1..=MOST_DIMENSIONS).contains(&dimensions) {
            return Err(self.damaged(format_args!("{shown} has {dimensions} dimensions")));
        }
        let mut shape = (0..dimensions).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let id = self.u32()?;
        let kind = TensorType::of_id(id).ok_or_else(|| {
            bad_input!(
                "{}: {shown} is stored as {}, which is not read. Take a file that has only {}",
                self.path.display(),
                TensorType::name_of_other(id),
                TensorType::all_names()
            )
        })?;
        let elements = shape.iter().try_fold(1_usize, |product, &length| product.checked_mul(length));
        match elements {
            Some(elements @ 1..=MOST_ELEMENTS) if shape[dimensions - 1].is_multiple_of(kind.block_weights()) => {
                Ok(Tensor { name, shape, kind, range: 0..kind.bytes(elements) })
            }
            _ => Err(self.damaged(format_args!("{shown} has shape {shape:?}, in {kind}"))),
        }
    }
}
