//! A network's weights as candle variables.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, Var};
use rayon::prelude::*;

use super::graph::with_values;
use crate::model::{Layout, Role, TensorSpec, WeightSource};
use crate::quant::{self, Format};

/// Adjacent tensors of the layout as one variable. A matrix is held transposed, as `[inputs, outputs]`, since candle
/// is slow to sum the gradient of a transposed view.
#[derive(Clone)]
pub struct Parameter {
    pub variable: Tensor,
    pub specs: Vec<TensorSpec>,
}

pub struct Loader<'a> {
    pub layout: Layout,
    pub weights: &'a dyn WeightSource,
    pub format: Format,
}

impl Loader<'_> {
    /// Joins the tensors named `prefix` and one of `names`.
    pub fn load(&self, prefix: &str, names: &[&str]) -> Result<Parameter> {
        let find = |name| self.layout.find(&format!("{prefix}{name}")).cloned().context("the layout lacks a tensor");
        let specs = names.iter().map(find).collect::<Result<Vec<_>>>()?;
        let mut values = self.values(&specs[0])?;
        for spec in &specs[1..] {
            values.append(&mut self.values(spec)?);
        }
        let variable = match specs[0].shape[..] {
            [_, inputs] => {
                let (mut transposed, outputs) = (vec![0.0; values.len()], values.len() / inputs);
                transpose(&mut transposed, &values, outputs, |to, value| *to = value);
                Var::from_vec(transposed, (inputs, outputs), &Device::Cpu)?
            }
            _ => Var::new(values, &Device::Cpu)?,
        };
        Ok(Parameter { variable: variable.into_inner(), specs })
    }

    /// What the tensor's blocks stand for, where the format quantizes it.
    fn values(&self, spec: &TensorSpec) -> Result<Vec<f32>> {
        let values = self.weights.tensor(spec)?.to_f32();
        let format = if spec.role == Role::Vocabulary { self.format.for_vocabulary() } else { self.format };
        if format == Format::Native || spec.role == Role::Vector {
            return Ok(values);
        }
        Ok(quant::dequantize(format, &quant::quantize(format, &values, spec.shape[1]), spec.shape[1]))
    }
}

impl Parameter {
    /// Adds the variable's `gradient` to `sums`, which is laid out as the model.
    pub fn accumulate(&self, gradient: &Tensor, sums: &mut [f32]) -> Result<()> {
        let sums = &mut sums[self.specs[0].offset..][..gradient.elem_count()];
        let inputs = gradient.dim(0)?;
        Ok(with_values(gradient, |values| transpose(sums, values, inputs, |sum, value| *sum += value))?)
    }
}

/// Calls `store` on each element of `to`, which has `width` columns, with that of the transpose of `from`.
fn transpose(to: &mut [f32], from: &[f32], width: usize, store: impl Fn(&mut f32, f32) + Sync) {
    // Each cache line of `from` is read once, whole.
    const BAND: usize = 16;
    let height = to.len() / width;
    to.par_chunks_mut(BAND * width).enumerate().for_each(|(index, band)| {
        let rows = band.len() / width;
        for start in (0..width).step_by(BAND) {
            let tile = &from[start * height + index * BAND..];
            for row in 0..rows {
                let line = &mut band[row * width + start..row * width + width.min(start + BAND)];
                line.iter_mut().zip(tile[row..].iter().step_by(height)).for_each(|(to, &value)| store(to, value));
            }
        }
    });
}
