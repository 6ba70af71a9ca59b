//! A network's weights as candle variables.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, Var};

use crate::model::{Layout, Role, TensorSpec, WeightSource};
use crate::quant::{self, Format};

/// Adjacent tensors of the layout as one variable.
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
                Var::from_vec(values, (specs.iter().map(|spec| spec.shape[0]).sum::<usize>(), inputs), &Device::Cpu)?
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
