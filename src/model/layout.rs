//! Where each tensor stands in the flat arrays that hold weights, gradients and Adam's moments.

use std::ops::Range;

use super::{Config, Key, Role, TensorKind};

#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    /// As in a Hugging Face folder.
    pub name: String,
    /// For one of LoRA's factors, `kind` and `layer` are those of the matrix that it adapts.
    pub kind: TensorKind,
    pub layer: Option<usize>,
    pub role: Role,
    /// See `Config::is_zero_centered`.
    pub zero_centered: bool,
    pub shape: Vec<usize>,
    pub offset: usize,
}

impl TensorSpec {
    pub fn key(&self) -> Key {
        Key { layer: self.layer, param: self.kind.param() }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.elements()
    }
}

/// The adjacent tensors of one key, which are also one taller tensor.
#[derive(Clone, Copy, Debug)]
pub struct Joined<'a> {
    pub tensors: &'a [TensorSpec],
}

impl Joined<'_> {
    pub fn key(self) -> Key {
        self.tensors[0].key()
    }

    pub fn role(self) -> Role {
        self.tensors[0].role
    }

    pub fn rows(self) -> usize {
        self.tensors.iter().map(|tensor| tensor.shape[0]).sum()
    }

    /// 1 for a vector, and a convolution's taps.
    pub fn columns(self) -> usize {
        self.tensors[0].shape[1..].iter().product()
    }

    pub fn range(self) -> Range<usize> {
        self.tensors[0].offset..self.tensors[0].offset + self.rows() * self.columns()
    }
}

/// Matrices come first, then vectors. A tied head is not listed.
///
/// A weight's offset decides how it is rounded to 16 bits, so the order of a released family's tensors never changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub tensors: Vec<TensorSpec>,
}

impl Layout {
    pub fn model(config: &Config) -> Self {
        let mut tensors = vec![(None, TensorKind::Embedding, vec![config.vocab, config.hidden])];
        if !config.tied {
            tensors.push((None, TensorKind::Head, vec![config.vocab, config.hidden]));
        }
        for (index, layer) in config.layers.iter().enumerate() {
            tensors.extend(layer.tensors(config.hidden).into_iter().map(|(kind, shape)| (Some(index), kind, shape)));
        }
        tensors.push((None, TensorKind::FinalNorm, vec![config.hidden]));
        tensors.sort_by_key(|(_, kind, _)| kind.role() == Role::Vector);

        let mut layout = Self::default();
        for (layer, kind, shape) in tensors {
            let (name, offset) = (kind.hub_name(layer), layout.elements());
            let zero_centered = config.is_zero_centered(kind.param());
            layout.tensors.push(TensorSpec { name, kind, layer, role: kind.role(), zero_centered, shape, offset });
        }
        layout
    }

    /// For each projection `[rows, columns]`, in order: `lora_A` `[rank, columns]`, then `lora_B` `[rows, rank]`.
    pub fn adapter(config: &Config, rank: usize) -> Self {
        let mut layout = Self::default();
        for matrix in Self::model(config).tensors.iter().filter(|tensor| tensor.role == Role::Projection) {
            let module = matrix.name.trim_end_matches(".weight");
            for (factor, shape) in [("lora_A", vec![rank, matrix.shape[1]]), ("lora_B", vec![matrix.shape[0], rank])] {
                let (name, offset) = (format!("{module}.{factor}.weight"), layout.elements());
                layout.tensors.push(TensorSpec { name, role: Role::Adapter, shape, offset, ..matrix.clone() });
            }
        }
        layout
    }

    pub fn elements(&self) -> usize {
        self.tensors.last().map_or(0, |tensor| tensor.range().end)
    }

    /// Where the vectors begin.
    pub fn matrix_elements(&self) -> usize {
        self.tensors.iter().find(|tensor| tensor.role == Role::Vector).map_or(self.elements(), |tensor| tensor.offset)
    }

    /// A model's parameters, in order.
    pub fn parameters(&self) -> impl Iterator<Item = Joined<'_>> {
        self.tensors.chunk_by(|left, right| left.key() == right.key()).map(|tensors| Joined { tensors })
    }

    pub fn parameter(&self, key: Key) -> Option<Joined<'_>> {
        self.parameters().find(|parameter| parameter.key() == key)
    }

    /// In an adapter's layout, `lora_A` and `lora_B` of one of the model's tensors.
    pub fn factors(&self, of: &TensorSpec) -> Option<&[TensorSpec; 2]> {
        let adapts = |a: &TensorSpec| a.role == Role::Adapter && a.kind == of.kind && a.layer == of.layer;
        self.tensors.as_chunks().0.iter().find(|[a, _]| adapts(a))
    }
}
