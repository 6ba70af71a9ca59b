//! Changes to a model's stored weights, which are made as each tensor is read.

use anyhow::Result;

use super::{Model, Stored, TensorSpec, WeightSource};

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
}

impl WeightSource for Overlaid<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        Self { ..*self }.into_tensor(spec)
    }
}
