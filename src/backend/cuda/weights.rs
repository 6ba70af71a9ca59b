//! Every copy of the weights that stays on the card. Nothing is held twice, and no address ever changes.

use std::collections::BTreeMap;

use super::matrix::{Adapter, Adapters, Factor, Matrix, MatrixTraining, Storage, matrix_parts, matrix_shape};
use super::offload::HostState;
use super::ops::{AdamState, DeltaVectors, MatrixShape, Rotation, UnitFormat};
use super::runtime::{Buffer, Carver, Half};
use crate::backend::{Lora, Setup};
use crate::model::{AttentionSpec, Joined, Key, LayerSpec, Layout, Param, Role, Rotary, TensorSpec};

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
    /// The arrays, without the starts that `HostState` holds.
    pub adam: AdamState,
    weights_on_host: usize,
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
        let on_host = HostState::elements(setup);
        let [weights, first_moment, second_moment] = on_host.map(|on_host| carver.take(layout.elements() - on_host));
        let adam = AdamState { weights, first_moment, second_moment, decayed: layout.matrix_elements() };
        Self { adam, weights_on_host: on_host[0], factors: setup.lora().map(|_| carver.take(layout.elements())) }
    }

    /// `None` if it is on the host.
    fn master(&self, parameter: Joined<'_>) -> Option<Buffer<f32>> {
        let start = parameter.range().start.checked_sub(self.weights_on_host)?;
        Some(self.adam.weights.slice(start, parameter.range().len()))
    }

    /// `None` for a matrix that LoRA does not target.
    fn adapters(&self, lora: Lora, layout: &Layout, matrix: Joined<'_>) -> Option<Adapters> {
        let factors = self.factors?;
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
        let each: Vec<Adapter> = matrix.tensors.iter().map(adapter).collect::<Option<_>>()?;
        Some(Adapters { scale: lora.scale(), factors: factors.skip(each[0].a.offset), each })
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
                let values = master.flatten().unwrap_or_else(|| carver.take(range.len()));
                weights.vectors.insert(key, Vector { values, trained_at: master.map(|_| range.start) });
                continue;
            }
            let adapters = |(trained, lora): (Trained, Lora)| trained.adapters(lora, &trained_layout, parameter);
            let training = match (master, trained.zip(setup.lora()).and_then(adapters)) {
                (Some(master), _) => MatrixTraining::Full { master },
                (None, Some(adapters)) if setup.holds_weights_once() => MatrixTraining::Unmerged(adapters),
                (None, Some(adapters)) => MatrixTraining::Merged { base: carver.take(range.len()), adapters },
                (None, None) => MatrixTraining::Frozen,
            };
            let (shape, parts) = (matrix_shape(parameter, &setup.weights), matrix_parts(parameter, &setup.weights));
            let storage = carve_storage(carver, shape, setup);
            weights.matrices.insert(key, Matrix { shape, offset: range.start, parts, storage, training });
        }
        let positions = setup.workload.longest_prompt + setup.workload.longest_decode();
        for &AttentionSpec { heads, rotary } in config.layers.iter().filter_map(LayerSpec::attention) {
            if weights.cos_sin.iter().all(|(known, _)| *known != rotary) {
                weights.cos_sin.push((rotary, carver.take(positions * Rotary::width(heads.rotary_dim))));
            }
        }
        weights
    }

    /// A frozen network for the learner, which shares every buffer that never changes.
    fn carve_starting_copy(&self, carver: &mut Carver) -> Self {
        let mut copy = Self { matrices: BTreeMap::new(), vectors: BTreeMap::new(), cos_sin: self.cos_sin.clone() };
        for (&key, matrix) in &self.matrices {
            let storage = matrix.starting_storage().unwrap_or_else(|| Storage::Half(carver.take(matrix.elements())));
            let format = if matches!(storage, Storage::Half(_)) { UnitFormat::NATIVE } else { matrix.shape.format };
            let (shape, parts) = (MatrixShape { format, ..matrix.shape }, matrix.parts.clone());
            copy.matrices.insert(key, Matrix { shape, parts, storage, training: MatrixTraining::Frozen, ..*matrix });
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

    pub fn delta_vectors(&self, layer: usize) -> DeltaVectors<Vector> {
        let params = DeltaVectors { conv: Param::DeltaConv, decay: Param::DeltaDecay, norm: Param::DeltaNorm };
        params.map(|param| self.vector(param.of_layer(layer)))
    }

    pub fn rotation(&self, layer: usize, spec: &AttentionSpec) -> Rotation {
        let table = self.cos_sin.iter().find(|(rotary, _)| *rotary == spec.rotary);
        Rotation {
            cos_sin: table.expect("every layer's table is carved").1,
            norms_or_bias: self.head_vectors(layer).map(|vector| vector.values).unwrap_or_default(),
        }
    }
}

fn carve_storage(carver: &mut Carver, shape: MatrixShape, setup: &Setup) -> Storage {
    let elements = shape.rows * shape.columns;
    if shape.format == UnitFormat::NATIVE {
        Storage::Half(carver.take(elements))
    } else if setup.holds_weights_once() {
        Storage::Quantized(carver.take(shape.bytes()))
    } else {
        let matched = setup.training.is_some_and(|training| training.matched);
        Storage::Both { quantized: carver.take(shape.bytes()), half: carver.take(elements), matched }
    }
}
