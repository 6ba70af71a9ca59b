//! A network's weights as candle variables.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, Var};

use crate::model::{Key, Layout, Role, TensorSpec, WeightSource};

/// Adjacent tensors of the layout as one variable.
#[derive(Clone)]
pub struct Parameter {
    pub variable: Tensor,
    pub specs: Vec<TensorSpec>,
}

impl Parameter {
    /// What the model computes with.
    pub fn values(&self) -> candle_core::Result<Tensor> {
        if self.specs[0].zero_centered { &self.variable + 1.0 } else { Ok(self.variable.clone()) }
    }
}

pub struct Loader<'a> {
    pub layout: Layout,
    pub weights: &'a dyn WeightSource,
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

    fn values(&self, spec: &TensorSpec) -> Result<Vec<f32>> {
        Ok(self.weights.tensor(spec)?.to_f32())
    }
}
