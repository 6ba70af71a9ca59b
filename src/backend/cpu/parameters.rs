//! A network's weights as candle variables.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, Var};

use crate::model::{Key, Layout, Role, TensorSpec, WeightSource};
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
    pub fn load(&self, key: Key) -> Result<Parameter> {
        let joined = self.layout.parameter(key).with_context(|| format!("the model has no {key:?}"))?;
        let mut values = self.values(&joined.tensors[0])?;
        for spec in &joined.tensors[1..] {
            values.append(&mut self.values(spec)?);
        }
        let variable = match joined.role() {
            Role::Vector => Var::new(values, &Device::Cpu)?,
            _ => Var::from_vec(values, (joined.rows(), joined.columns()), &Device::Cpu)?,
        };
        Ok(Parameter { variable: variable.into_inner(), specs: joined.tensors.to_vec() })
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
