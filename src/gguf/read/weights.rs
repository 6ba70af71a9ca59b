//! A GGUF's tensors, checked against the config, with their rows in the order that transformers has them in.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::config::ROPE_DIVISORS;
use super::file::{Tensor, damaged};
use super::parts::Parts;
use crate::console::excerpt;
use crate::error::bad_input;
use crate::gguf::architecture::Architecture;
use crate::gguf::tensor_type::TensorType;
use crate::model::{Blocks, Config, Formats, Layout, Role, Stored, TensorSpec, hash_of_tensors};
use crate::quant::{self, Format};

pub struct Weights {
    parts: Parts,
    config: Config,
}

impl Weights {
    pub fn open(path: &Path, config: &Config) -> Result<Self> {
        let weights = Self { parts: Parts::open(path)?, config: config.clone() };
        let mut unread: BTreeSet<_> = weights.parts.tensors.keys().filter(|&name| name != ROPE_DIVISORS).collect();
        for spec in &Layout::model(config).tensors {
            let (file, Tensor { name, shape, kind, .. }) = weights.find(spec)?;
            let path = weights.parts.path_of(*file).display();
            if *shape != spec.shape {
                return Err(bad_input!(
                    "{path}: `{name}` has shape {shape:?}, but the model calls for {:?}",
                    spec.shape
                ));
            }
            if spec.role == Role::Vector && matches!(kind, TensorType::Blocks(_)) {
                return Err(bad_input!("{path}: `{name}` is stored as {kind}, and only matrices may be quantized"));
            }
            unread.remove(name);
        }
        if let Some(name) = unread.first() {
            return Err(bad_input!("{} holds {}, for which the model has no place", path.display(), excerpt(name)));
        }
        weights.require_plausible_values()?;
        Ok(weights)
    }

    /// A GGUF has no checksum. But bytes that are not weights soon give a scale that is no number, and a download that
    /// was never filled in leaves zeros, which no norm consists of.
    fn require_plausible_values(&self) -> Result<()> {
        let placed: Vec<_> = self.parts.tensors.values().collect();
        let fault = placed.par_iter().find_map_first(|&placed @ (file, Tensor { name, kind, .. })| {
            let bytes = self.parts.bytes(placed);
            let fault = if !kind.is_finite(bytes) {
                "has values that are not finite"
            } else if name.ends_with("norm.weight") && bytes.iter().all(|&byte| byte == 0) {
                "is all zeros"
            } else {
                return None;
            };
            Some(damaged(self.parts.path_of(*file), format_args!("`{name}`, in {kind}, {fault}")))
        });
        fault.map_or(Ok(()), Err)
    }

    fn find(&self, spec: &TensorSpec) -> Result<&(usize, Tensor)> {
        let name = spec.kind.gguf_names(spec.layer).into_iter().next().context("every tensor has a GGUF name")?;
        let path = self.parts.metadata().path.display();
        self.parts.tensors.get(&name).ok_or_else(|| bad_input!("{path} has no `{name}`, which the model calls for"))
    }

    fn bytes(&self, spec: &TensorSpec) -> Result<(TensorType, Cow<'_, [u8]>)> {
        let placed = self.find(spec)?;
        Ok((
            placed.1.kind,
            Architecture::of(self.config.family).restore_rows(&self.config, spec, self.parts.bytes(placed)),
        ))
    }

    pub fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        Ok(match self.bytes(spec)? {
            (TensorType::Plain(dtype), bytes) => Stored { dtype, bytes },
            (TensorType::Blocks(format), bytes) => Stored::of_f32(&quant::dequantize(format, &bytes, spec.shape[1])),
        })
    }

    pub fn blocks(&self, spec: &TensorSpec) -> Result<Option<Blocks<'_>>> {
        Ok(match self.bytes(spec)? {
            (TensorType::Plain(_), _) => None,
            (TensorType::Blocks(format), bytes) => Some(Blocks { format, bytes }),
        })
    }

    /// `None` for a file of floats.
    pub fn formats(&self) -> Option<Formats> {
        let format_of = |spec: &TensorSpec| match self.find(spec).map(|(_, tensor)| tensor.kind) {
            Ok(TensorType::Blocks(format)) => format,
            _ => Format::Native,
        };
        let has_blocks = self.parts.tensors.values().any(|(_, tensor)| matches!(tensor.kind, TensorType::Blocks(_)));
        has_blocks.then(|| Formats::by_tensor(&self.config, format_of))
    }

    /// The same whichever way the tensors are split into files.
    pub fn hash(&self) -> u64 {
        hash_of_tensors(self.parts.tensors.values().map(|placed| self.parts.bytes(placed)))
    }

    pub fn are_whole(&self) -> bool {
        self.parts.are_whole()
    }
}
