//! The f32 weights that training changes, Adam's moments, and a gradient.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::graph::{add_into, with_values};
use super::parameters::Parameter;
use crate::backend::{AdamStep, Lora, Setup, StatePart};
use crate::model::{Layout, Stored, StoredType, TensorSpec, WeightSource, merge_lora};

/// Elements that one thread takes at a time. It fixes the order of the norm's sum.
const CHUNK: usize = 1 << 16;

pub struct State {
    layout: Layout,
    weights: Vec<f32>,
    moments: [Vec<f32>; 2],
    /// With LoRA the arrays above hold the adapter, and these are the model's frozen weights.
    base: Option<(Lora, Vec<f32>)>,
}

impl State {
    pub fn new(setup: &Setup, source: &dyn WeightSource) -> Result<Self> {
        let (model, layout) = (Layout::model(&setup.config), setup.trained_layout());
        let mut start = Vec::with_capacity(model.elements());
        for spec in &model.tensors {
            start.append(&mut source.tensor(spec)?.to_f32());
        }
        let zeros = || vec![0.0; layout.elements()];
        let (weights, base) = match setup.lora() {
            Some(lora) => (zeros(), Some((lora, start))),
            None => (start, None),
        };
        Ok(Self { weights, moments: [zeros(), zeros()], base, layout })
    }

    pub fn part(&mut self, part: StatePart) -> &mut [f32] {
        match part {
            StatePart::Weights => &mut self.weights,
            StatePart::FirstMoment => &mut self.moments[0],
            StatePart::SecondMoment => &mut self.moments[1],
        }
    }

    pub fn zero_gradient(&self) -> Gradient {
        Gradient(vec![0.0; self.weights.len()])
    }

    pub fn apply(&mut self, gradient: &Gradient, step: AdamStep) {
        let vectors = self.layout.matrix_elements();
        for (range, decay) in [(0..vectors, step.weight_decay), (vectors..self.weights.len(), 0.0)] {
            let [first, second] = self.moments.each_mut().map(|moment| moment[range.clone()].par_chunks_mut(CHUNK));
            let (weights, gradient) = (&mut self.weights[range.clone()], &gradient.0[range]);
            (weights.par_chunks_mut(CHUNK), gradient.par_chunks(CHUNK), first, second).into_par_iter().for_each(
                |(weights, gradient, first, second)| {
                    adamw(AdamStep { weight_decay: decay, ..step }, weights, gradient, [first, second]);
                },
            );
        }
    }
}

/// Laid out as the state's weights.
pub struct Gradient(Vec<f32>);

impl Gradient {
    /// Adds the gradient by a network's parameter. Where that is quantized, this passes straight through the rounding.
    pub fn add(&mut self, state: &State, parameter: &Parameter, d_parameter: &Tensor) -> Result<()> {
        let Some((lora, _)) = state.base else {
            let sums = self.0[parameter.specs[0].offset..].par_chunks_mut(CHUNK);
            return Ok(with_values(d_parameter, |values| {
                sums.zip(values.par_chunks(CHUNK)).for_each(|(sums, values)| add_into(sums, values))
            })?);
        };
        let mut first_row = 0;
        for spec in &parameter.specs {
            let d_matrix = d_parameter.narrow(0, first_row, spec.shape[0])?;
            first_row += spec.shape[0];
            let Some([a, b]) = state.layout.factors(spec) else { continue };
            let tensor =
                |spec: &TensorSpec| Tensor::from_slice(&state.weights[spec.range()], &spec.shape[..], &Device::Cpu);
            let (d_a, d_b) = (tensor(b)?.t()?.matmul(&d_matrix)?, d_matrix.matmul(&tensor(a)?.t()?)?);
            for (factor, d_factor) in [(a, d_a), (b, d_b)] {
                let scaled = (d_factor * f64::from(lora.scale()))?;
                with_values(&scaled, |values| add_into(&mut self.0[factor.range()], values))?;
            }
        }
        Ok(())
    }

    /// Adds the gradient by each token's row of the embedding, which LoRA leaves frozen.
    pub fn add_rows(&mut self, state: &State, embedding: &Parameter, tokens: &[u32], d_rows: &Tensor) -> Result<()> {
        if state.base.is_none() {
            for (&token, row) in tokens.iter().zip(d_rows.to_vec2()?) {
                add_into(&mut self.0[embedding.specs[0].offset + token as usize * row.len()..], &row);
            }
        }
        Ok(())
    }

    pub fn norm(&self) -> f64 {
        let squares = |chunk: &[f32]| chunk.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>();
        self.0.par_chunks(CHUNK).map(squares).collect::<Vec<_>>().iter().sum::<f64>().sqrt()
    }
}

/// The model's current weights, with any adapter merged in.
impl WeightSource for State {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let bytes = match (&self.base, self.layout.factors(spec)) {
            (Some((lora, base)), Some([a, b])) => {
                let mut merged = base[spec.range()].to_vec();
                merge_lora(&mut merged, &self.weights[a.range()], &self.weights[b.range()], lora.rank, lora.scale());
                bytemuck::cast_slice::<f32, u8>(&merged).to_vec().into()
            }
            (Some((_, base)), None) => bytemuck::cast_slice(&base[spec.range()]).into(),
            (None, _) => bytemuck::cast_slice(&self.weights[spec.range()]).into(),
        };
        Ok(Stored { dtype: StoredType::F32, bytes })
    }
}

fn adamw(step: AdamStep, weights: &mut [f32], gradient: &[f32], [first, second]: [&mut [f32]; 2]) {
    let [first_bias, second_bias] = step.betas.map(|beta| 1.0 - beta.powf(step.count as f64));
    let [first_rate, second_rate] = step.betas.map(|beta| (1.0 - beta) as f32);
    let scale = step.gradient_scale as f32;
    let decay_factor = (1.0 - step.lr * step.weight_decay) as f32;
    let step_size = (step.lr / first_bias) as f32;
    let second_bias_sqrt = second_bias.sqrt() as f32;
    let eps = step.eps as f32;
    for (((weight, gradient), first), second) in weights.iter_mut().zip(gradient).zip(first).zip(second) {
        let gradient = gradient * scale;
        *first += first_rate * (gradient - *first);
        *second += second_rate * (gradient * gradient - *second);
        *weight = *weight * decay_factor - step_size * *first / (second.sqrt() / second_bias_sqrt + eps);
    }
}
