//! Changes to a model's stored weights, which are made as each tensor is read.

use anyhow::Result;

use super::{Blocks, Formats, Model, Stored, TensorSpec, WeightSource};
use crate::gguf;

pub trait Overlay: Send + Sync {
    /// The tensor of `spec`, made from those of `base`.
    fn tensor(&self, base: &dyn WeightSource, spec: &TensorSpec) -> Result<Stored<'_>>;

    /// Covers all that it changes.
    fn hash(&self) -> u64;
}

/// A model's stored weights under some of its overlays, the innermost first.
pub(super) struct Overlaid<'a> {
    pub model: &'a Model,
    pub overlays: &'a [Box<dyn Overlay>],
}

impl<'a> Overlaid<'a> {
    pub fn into_tensor(self, spec: &TensorSpec) -> Result<Stored<'a>> {
        match self.overlays.split_last() {
            None => self.model.stored_tensor(spec),
            Some((outermost, overlays)) => outermost.tensor(&Self { overlays, ..self }, spec),
        }
    }

    /// A GGUF's blocks are the weights only as long as nothing lies over them.
    pub fn into_gguf(self) -> Option<&'a gguf::Weights> {
        self.model.store.gguf().filter(|_| self.overlays.is_empty())
    }
}

impl WeightSource for Overlaid<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        Self { ..*self }.into_tensor(spec)
    }

    fn stored_formats(&self) -> Option<Formats> {
        Self { ..*self }.into_gguf()?.formats()
    }

    fn blocks(&self, spec: &TensorSpec) -> Result<Option<Blocks<'_>>> {
        Self { ..*self }.into_gguf().map_or(Ok(None), |weights| weights.blocks(spec))
    }
}
