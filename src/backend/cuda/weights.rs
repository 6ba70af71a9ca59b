//! Every copy of the weights that stays on the card. Nothing is held twice, and no address ever changes.

use std::collections::BTreeMap;

use super::matrix::{Adapter, Factor, Matrix, MatrixTraining, Storage, matrix_shape};
use super::ops::{AdamState, MatrixShape, Rotation};
use super::runtime::{Buffer, Carver, Half};
use crate::backend::{Setup, Training};
use crate::model::{AttentionSpec, Joined, Key, LayerSpec, Layout, Param, Role, Rotary, TensorSpec};
use crate::quant::Format;

/// One network's parameters, by key.
pub struct Weights {
    pub matrices: BTreeMap<Key, Matrix>,
    pub vectors: BTreeMap<Key, Vector>,
    /// `Rotary::cos_sin` of every position, once for each `Rotary` among the layers.
    pub cos_sin: Vec<(Rotary, Buffer<f32>)>,
}

#[derive(Clone, Copy)]
pub struct Vector {
    pub values: Buffer<f32>,
    /// Its place in the gradient, unless it is frozen.
    pub trained_at: Option<usize>,
}

/// What training changes, laid out as `Setup::trained_layout`.
#[derive(Clone, Copy)]
pub struct Trained {
    pub adam: AdamState,
    /// With LoRA, all factors in 16 bits.
    pub factors: Option<Buffer<Half>>,
}

/// All that a run keeps outside the arena.
pub struct RunWeights {
    pub trained: Option<Trained>,
    pub policy: Weights,
    pub reference: Option<Weights>,
}

impl RunWeights {
    pub fn carve(carver: &mut Carver, setup: &Setup) -> Self {
        let trained = setup.training.map(|_| Trained::carve(carver, setup));
        let policy = Weights::carve(carver, setup, trained);
        let has_reference = setup.training.is_some_and(|training| training.reference);
        let reference = has_reference.then(|| policy.carve_starting_copy(carver));
        Self { trained, policy, reference }
    }
}

impl Trained {
    fn carve(carver: &mut Carver, setup: &Setup) -> Self {
        let layout = setup.trained_layout();
        let adam = AdamState {
            weights: carver.take(layout.elements()),
            first_moment: carver.take(layout.elements()),
            second_moment: carver.take(layout.elements()),
            decayed: layout.matrix_elements(),
        };
        Self { adam, factors: setup.lora().map(|_| carver.take(layout.elements())) }
    }

    fn master(&self, parameter: Joined<'_>) -> Buffer<f32> {
        self.adam.weights.slice(parameter.range().start, parameter.range().len())
    }

    /// None for a matrix that LoRA does not target, or without LoRA.
    fn adapters(&self, layout: &Layout, matrix: Joined<'_>) -> Vec<Adapter> {
        let Some(factors) = self.factors else { return Vec::new() };
        let factor = |spec: &TensorSpec| Factor {
            offset: spec.offset,
            rows: spec.shape[0],
            columns: spec.shape[1],
            master: self.adam.weights.slice(spec.offset, spec.elements()),
            half: factors.slice(spec.offset, spec.elements()),
        };
        let adapter = |tensor: &TensorSpec| {
            let first_row = (tensor.offset - matrix.range().start) / matrix.columns();
            let [a, b] = layout.factors(tensor)?.each_ref().map(factor);
            Some(Adapter { rows: first_row..first_row + tensor.shape[0], a, b })
        };
        matrix.tensors.iter().filter_map(adapter).collect()
    }
}

impl Weights {
    fn carve(carver: &mut Carver, setup: &Setup, trained: Option<Trained>) -> Self {
        let (config, trained_layout) = (&setup.config, setup.trained_layout());
        let fully_trained = trained.filter(|_| setup.lora().is_none());
        let mut weights = Self { matrices: BTreeMap::new(), vectors: BTreeMap::new(), cos_sin: Vec::new() };
        for parameter in Layout::model(config).parameters() {
            let (key, range) = (parameter.key(), parameter.range());
            let master = fully_trained.map(|trained| trained.master(parameter));
            if parameter.role() == Role::Vector {
                let values = master.unwrap_or_else(|| carver.take(range.len()));
                weights.vectors.insert(key, Vector { values, trained_at: master.map(|_| range.start) });
                continue;
            }
            let adapters = trained.map(|trained| trained.adapters(&trained_layout, parameter)).unwrap_or_default();
            let training = match (master, setup.lora()) {
                (Some(master), _) => MatrixTraining::Full { master },
                (None, Some(lora)) if !adapters.is_empty() => {
                    MatrixTraining::Lora { base: carver.take(range.len()), scale: lora.scale(), adapters }
                }
                (None, _) => MatrixTraining::Frozen,
            };
            let shape = matrix_shape(parameter, setup.format_of(parameter.role()));
            let storage = carve_storage(carver, shape, setup.training);
            weights.matrices.insert(key, Matrix { shape, offset: range.start, storage, training });
        }
        let positions = setup.workload.longest_prompt + setup.workload.max_tokens;
        for &AttentionSpec { heads, rotary } in config.layers.iter().filter_map(LayerSpec::attention) {
            if weights.cos_sin.iter().all(|(known, _)| *known != rotary) {
                weights.cos_sin.push((rotary, carver.take(positions * Rotary::width(heads.dim))));
            }
        }
        weights
    }

    /// A frozen network for the learner, which shares every buffer that never changes.
    fn carve_starting_copy(&self, carver: &mut Carver) -> Self {
        let mut copy = Self { matrices: BTreeMap::new(), vectors: BTreeMap::new(), cos_sin: self.cos_sin.clone() };
        for (&key, matrix) in &self.matrices {
            let storage = Storage::Half(matrix.starting_values().unwrap_or_else(|| carver.take(matrix.elements())));
            let shape = MatrixShape { format: Format::Native, ..matrix.shape };
            copy.matrices
                .insert(key, Matrix { shape, offset: matrix.offset, storage, training: MatrixTraining::Frozen });
        }
        for (&key, vector) in &self.vectors {
            let values = if vector.trained_at.is_some() { carver.take(vector.values.len()) } else { vector.values };
            copy.vectors.insert(key, Vector { values, trained_at: None });
        }
        copy
    }

    pub fn matrix(&self, key: Key) -> &Matrix {
        &self.matrices[&key]
    }

    pub fn vector(&self, key: Key) -> Vector {
        self.vectors[&key]
    }

    /// A layer's q and k norms, or its qkv bias. No family has both.
    pub fn head_vectors(&self, layer: usize) -> Option<Vector> {
        [Param::QkNorm, Param::QkvBias].iter().find_map(|param| self.vectors.get(&param.of_layer(layer))).copied()
    }

    pub fn rotation(&self, layer: usize, spec: &AttentionSpec) -> Rotation {
        let table = self.cos_sin.iter().find(|(rotary, _)| *rotary == spec.rotary);
        Rotation {
            cos_sin: table.expect("every layer's table is carved").1,
            norms_or_bias: self.head_vectors(layer).map(|vector| vector.values).unwrap_or_default(),
        }
    }
}

fn carve_storage(carver: &mut Carver, shape: MatrixShape, training: Option<Training>) -> Storage {
    let elements = shape.rows * shape.columns;
    match (shape.format, training) {
        (Format::Native, _) => Storage::Half(carver.take(elements)),
        (_, None) => Storage::Quantized(carver.take(shape.bytes())),
        (_, Some(Training { matched, .. })) => {
            Storage::Both { quantized: carver.take(shape.bytes()), half: carver.take(elements), matched }
        }
    }
}
