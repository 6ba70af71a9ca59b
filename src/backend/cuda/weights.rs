//! Every copy of the weights that stays on the card. Nothing is held twice, and no address ever changes.

use std::ops::Range;

use super::ops::{AdamState, EngineMatrix, Rotation};
use super::places::{LayerPlaces, Places};
use super::runtime::{Buffer, Carver, Half};
use crate::backend::Setup;
use crate::quant::Format;

/// A model in 16 bits, with its vectors in f32.
#[derive(Clone)]
pub struct View {
    /// As `Places::matrices`.
    pub matrices: Vec<Buffer<Half>>,
    pub vectors: Buffer<f32>,
    /// From `Rope::turns`.
    pub turns: Buffer<f32>,
}

impl View {
    pub fn vector(&self, range: &Range<usize>) -> Buffer<f32> {
        self.vectors.slice(range.start, range.len())
    }

    pub fn rotation(&self, layer: &LayerPlaces) -> Rotation {
        Rotation { turns: self.turns, vectors: self.vector(&layer.head_vectors) }
    }
}

pub struct Weights {
    /// What the learner multiplies by. Without a learner, quantized matrices are empty here.
    pub current: View,
    pub reference: Option<View>,
    /// What the engine multiplies by. A native matrix is the very one in `current`.
    pub engine: Vec<EngineMatrix>,
    /// Laid out as `Setup::trained_layout`.
    pub trained: Option<AdamState>,
    /// With LoRA, the frozen matrices that have factors; else empty.
    pub base: Vec<Buffer<Half>>,
    /// LoRA's factors in 16 bits.
    pub adapter: Buffer<Half>,
}

impl Weights {
    pub fn carve(carver: &mut Carver, setup: &Setup, places: &Places) -> Self {
        let (layout, lora) = (setup.trained_layout(), setup.lora().is_some());
        let trained = setup.training.map(|_| AdamState {
            weights: carver.take(layout.elements()),
            first_moment: carver.take(layout.elements()),
            second_moment: carver.take(layout.elements()),
            decayed: layout.matrix_elements(),
        });
        let vectors = match trained {
            Some(state) if !lora => state.weights.skip(places.vectors_start),
            _ => carver.take(places.vector_elements()),
        };
        let positions = setup.workload.longest_prompt + setup.workload.max_tokens;
        let mut current = View { matrices: Vec::new(), vectors, turns: carver.take(positions * setup.config.head_dim) };
        let (mut engine, mut base) = (Vec::new(), Vec::new());
        for matrix in &places.matrices {
            let native = matrix.shape.format == Format::Native;
            let narrow = carver.take(if native || trained.is_some() { matrix.elements() } else { 0 });
            let bytes = if native { narrow.cast() } else { carver.take(matrix.shape.bytes()) };
            current.matrices.push(narrow);
            engine.push(EngineMatrix { shape: matrix.shape, bytes });
            base.push(carver.take(if matrix.factors.is_empty() { 0 } else { matrix.elements() }));
        }
        let reference = setup.training.filter(|training| training.reference).map(|training| {
            let starting = |index: usize| match (lora, places.matrices[index].factors.is_empty()) {
                (true, true) => current.matrices[index],
                (true, false) if !training.matched => base[index],
                _ => carver.take(places.matrices[index].elements()),
            };
            let matrices = (0..places.matrices.len()).map(starting).collect();
            View { matrices, vectors: carver.take(places.vector_elements()), turns: current.turns }
        });
        let adapter = carver.take(if lora { layout.elements() } else { 0 });
        Self { current, reference, engine, trained, base, adapter }
    }
}
