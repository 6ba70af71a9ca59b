//! A GGUF's tensors, checked against the config, as transformers has them.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::config::{ROPE_DIVISORS, prediction_layers};
use super::file::{Metadata, Tensor, damaged};
use super::parts::Parts;
use crate::console::excerpt;
use crate::error::bad_input;
use crate::gguf::tensor_type::TensorType;
use crate::gguf::tensors;
use crate::model::{
    Blocks, Config, Formats, Layout, Role, Stored, StoredType, TensorKind, TensorSpec, hash_of_tensors,
};
use crate::quant::{self, Format};

pub struct Weights {
    parts: Parts,
    config: Config,
}

impl Weights {
    pub fn open(path: &Path, config: &Config) -> Result<Self> {
        Self::of_parts(Parts::open(path)?, config)
    }

    pub(super) fn of_parts(parts: Parts, config: &Config) -> Result<Self> {
        let weights = Self { parts, config: config.clone() };
        let mut unread: BTreeSet<_> = weights.parts.tensors.keys().filter(|&name| name != ROPE_DIVISORS).collect();
        for layer in (config.layers.len()..).take(prediction_layers(weights.parts.metadata())? as usize) {
            unread.retain(|name| !name.starts_with(&format!("blk.{layer}.")));
        }
        for spec in &Layout::model(config).tensors {
            let (file, Tensor { name, shape, kind, .. }) = weights.find(spec)?;
            let path = weights.parts.path_of(*file).display();
            let wanted = tensors::shape(config, spec);
            if *shape != wanted {
                return Err(bad_input!("{path}: `{name}` has shape {shape:?}, but the model calls for {wanted:?}"));
            }
            if spec.role == Role::Vector && matches!(kind, TensorType::Blocks(_)) {
                return Err(bad_input!("{path}: `{name}` is stored as {kind}, and only matrices may be quantized"));
            }
            let has_no_log = |stored: Stored<'_>| !stored.to_f32().into_iter().all(f32::is_finite);
            if spec.kind == TensorKind::DeltaALog && weights.tensor(spec).is_ok_and(has_no_log) {
                return Err(damaged(
                    weights.parts.path_of(*file),
                    format_args!("`{name}` has a value that is not negative"),
                ));
            }
            unread.remove(name);
        }
        if let Some(name) = unread.first() {
            let path = weights.parts.metadata().path.display();
            return Err(bad_input!("{path} holds {}, for which the model has no place", excerpt(name)));
        }
        weights.require_plausible_values()?;
        Ok(weights)
    }

    /// A GGUF has no checksum. But bytes that are not weights soon give a scale that is no number, and a download that
    /// was never filled in leaves zeros, which no norm consists of.
    fn require_plausible_values(&self) -> Result<()> {
        let placed: Vec<_> = self.parts.tensors.values().collect();
        let fault = placed.par_iter().find_map_first(|&placed @ (file, Tensor { name, kind, .. })| {
            let bytes = self.parts.bytes(placed)?;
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

    pub(super) fn metadata(&self) -> &Metadata {
        self.parts.metadata()
    }

    fn find(&self, spec: &TensorSpec) -> Result<&(usize, Tensor)> {
        let name = tensors::names(&self.config, spec).into_iter().next().context("every tensor has a GGUF name")?;
        let path = self.parts.metadata().path.display();
        self.parts.tensors.get(&name).ok_or_else(|| bad_input!("{path} has no `{name}`, which the model calls for"))
    }

    /// With the rows in order.
    fn bytes(&self, spec: &TensorSpec) -> Result<(TensorType, Cow<'_, [u8]>)> {
        let placed = self.find(spec)?;
        let bytes = self.parts.bytes(placed).context("the model was opened without its weights")?;
        Ok((placed.1.kind, tensors::restore_rows(&self.config, spec, bytes.into())))
    }

    pub fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let (dtype, bytes) = match self.bytes(spec)? {
            (TensorType::Plain(dtype), bytes) => (dtype, bytes),
            (TensorType::Blocks(format), bytes) => {
                (StoredType::F32, Stored::of_f32(&quant::dequantize(format, &bytes, spec.shape[1])).bytes)
            }
        };
        let bytes = tensors::restore_columns(&self.config, spec, bytes);
        Ok(tensors::values_out_of_gguf(spec, Stored { dtype, bytes }))
    }

    pub fn blocks(&self, spec: &TensorSpec) -> Result<Option<Blocks<'_>>> {
        let Some(format) = self.block_format(spec) else { return Ok(None) };
        Ok(Some(Blocks { format, bytes: tensors::restore_columns(&self.config, spec, self.bytes(spec)?.1) }))
    }

    /// `None` for floats, and for blocks that do not stay whole when the columns are brought into order.
    fn block_format(&self, spec: &TensorSpec) -> Option<Format> {
        let TensorType::Blocks(format) = self.find(spec).ok()?.1.kind else { return None };
        tensors::column_run(&self.config, spec)
            .is_none_or(|run| run.is_multiple_of(format.block_weights()))
            .then_some(format)
    }

    /// `None` for a file of floats.
    pub fn formats(&self) -> Option<Formats> {
        let format_of = |spec: &TensorSpec| self.block_format(spec).unwrap_or(Format::Native);
        let has_blocks = self.parts.tensors.values().any(|(_, tensor)| matches!(tensor.kind, TensorType::Blocks(_)));
        has_blocks.then(|| Formats::by_tensor(&self.config, format_of))
    }

    /// The same whichever way the tensors are split into files.
    pub fn hash(&self) -> u64 {
        hash_of_tensors(self.parts.tensors.values().filter_map(|placed| self.parts.bytes(placed)))
    }

    /// The names of the tensors that hold two matrices each.
    pub fn fused(&self) -> &[String] {
        &self.parts.fused
    }

    pub fn are_whole(&self) -> bool {
        self.parts.are_whole()
    }
}
