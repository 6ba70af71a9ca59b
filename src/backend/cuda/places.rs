//! The model's layout as the GPU uses it: q, k and v as one matrix, and gate and up as another.

use std::ops::Range;

use super::ops::{Epilogue, MatrixShape};
use crate::backend::Setup;
use crate::model::{Layout, Role, TensorSpec};

#[derive(Clone, Debug)]
pub struct Matrix {
    pub shape: MatrixShape,
    /// The tensors that it is made of, in order.
    pub tensors: Vec<TensorSpec>,
    /// With LoRA, each tensor's A and B.
    pub factors: Vec<[TensorSpec; 2]>,
}

impl Matrix {
    pub fn elements(&self) -> usize {
        self.shape.rows * self.shape.columns
    }

    pub fn offset(&self) -> usize {
        self.tensors[0].offset
    }
}

/// Matrices are indices into `Places::matrices`; vectors are ranges among the vectors alone.
#[derive(Clone, Debug)]
pub struct LayerPlaces {
    pub qkv: usize,
    pub out: usize,
    pub gate_up: usize,
    pub down: usize,
    pub attention_norm: Range<usize>,
    pub mlp_norm: Range<usize>,
    /// The q and k norms, or the qkv bias, or nothing.
    pub head_vectors: Range<usize>,
    /// The norm that reads this layer's output.
    pub next_norm: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct Places {
    pub layout: Layout,
    /// `layout.matrix_elements()`.
    pub vectors_start: usize,
    pub matrices: Vec<Matrix>,
    pub head: usize,
    pub layers: Vec<LayerPlaces>,
    pub final_norm: Range<usize>,
}

impl Places {
    pub const EMBEDDING: usize = 0;

    pub fn new(setup: &Setup) -> Self {
        let (config, layout, trained) = (&setup.config, Layout::model(&setup.config), setup.trained_layout());
        let mut factors = trained.tensors.as_chunks().0.iter().filter(|[a, _]| a.role == Role::Adapter).cloned();
        let mut tensors = layout.tensors.iter().cloned();
        let mut matrices = Vec::new();
        let mut next_matrix = |parts: usize, epilogue| {
            let tensors: Vec<TensorSpec> = tensors.by_ref().take(parts).collect();
            let (format, factors) = match tensors[0].role {
                Role::Vocabulary => (setup.weights.for_vocabulary(), Vec::new()),
                _ => (setup.weights, factors.by_ref().take(parts).collect()),
            };
            let (rows, columns) = (tensors.iter().map(|tensor| tensor.shape[0]).sum(), tensors[0].shape[1]);
            matrices.push(Matrix { shape: MatrixShape { format, epilogue, rows, columns }, tensors, factors });
            matrices.len() - 1
        };
        let embedding = next_matrix(1, Epilogue::Accumulate);
        let head = if config.tied { embedding } else { next_matrix(1, Epilogue::Accumulate) };

        let (vectors_start, hidden) = (layout.matrix_elements(), config.hidden);
        let per_layer = (layout.elements() - vectors_start - hidden) / config.layers;
        let first_norm = |layer: usize| layer * per_layer..layer * per_layer + hidden;
        let layers = (0..config.layers)
            .map(|layer| LayerPlaces {
                qkv: next_matrix(3, Epilogue::Accumulate),
                out: next_matrix(1, Epilogue::Residual),
                gate_up: next_matrix(2, Epilogue::SwiGlu),
                down: next_matrix(1, Epilogue::Residual),
                attention_norm: first_norm(layer),
                mlp_norm: layer * per_layer + hidden..layer * per_layer + 2 * hidden,
                head_vectors: layer * per_layer + 2 * hidden..(layer + 1) * per_layer,
                next_norm: first_norm(layer + 1),
            })
            .collect();
        Self { layout, vectors_start, matrices, head, layers, final_norm: first_norm(config.layers) }
    }

    pub fn vector_elements(&self) -> usize {
        self.final_norm.end
    }
}
