//! DeltaNet layers as llama.cpp has them.
//!
//! transformers keeps a key head's value heads together. llama.cpp has every key head's first value head, and then
//! every second one.

use std::borrow::Cow;

use anyhow::Result;

use super::architecture::Architecture;
use super::header::Header;
use super::refuse;
use crate::model::{Config, DeltaNetSpec, Model, TensorKind, TensorSpec};

pub fn describe(model: &Model, architecture: Architecture, header: &mut Header) -> Result<()> {
    let (layers, Some(spec)) = (&model.config.layers, model.config.delta_net()) else { return Ok(()) };
    if spec.key_dim != spec.value_dim {
        return Err(refuse(model, "linear_value_head_dim", "llama.cpp needs it to equal linear_key_head_dim"));
    }
    let interval = 1 + layers.iter().take_while(|layer| layer.attention().is_none()).count();
    if layers.iter().zip(1..).any(|(layer, number)| layer.attention().is_some() != (number % interval == 0)) {
        return Err(refuse(model, "layer_types", "llama.cpp needs attention at even intervals"));
    }
    for (key, size) in [
        ("full_attention_interval", interval),
        ("ssm.conv_kernel", spec.conv_taps),
        ("ssm.state_size", spec.key_dim),
        ("ssm.group_count", spec.key_heads),
        ("ssm.time_step_rank", spec.value_heads),
        ("ssm.inner_size", spec.value_width()),
    ] {
        architecture.set(header, key, size as u32);
    }
    Ok(())
}

/// Takes a tensor's value heads from one order to the other.
#[derive(Clone, Copy)]
pub struct HeadOrder {
    spec: DeltaNetSpec,
    /// The heads arrive as a table of so many rows, and leave as its transpose.
    table_rows: usize,
}

impl HeadOrder {
    /// `None` where the two orders are the same.
    pub fn into_gguf(config: &Config) -> Option<Self> {
        config.delta_net().filter(|spec| spec.group() > 1).map(|spec| Self { spec, table_rows: spec.key_heads })
    }

    pub fn out_of_gguf(config: &Config) -> Option<Self> {
        Self::into_gguf(config).map(|order| Self { table_rows: order.spec.group(), ..order })
    }

    /// How many of a matrix's columns stay together, if its columns move.
    pub fn column_run(self, tensor: &TensorSpec) -> Option<usize> {
        (tensor.kind == TensorKind::DeltaOut).then_some(self.spec.value_dim)
    }

    pub fn move_rows<'a>(self, tensor: &TensorSpec, bytes: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        use TensorKind::{DeltaA, DeltaALog, DeltaB, DeltaConv, DeltaDtBias, DeltaQkv, DeltaZ};
        let first_row = match tensor.kind {
            DeltaQkv | DeltaConv => 2 * self.spec.key_width(),
            DeltaZ | DeltaB | DeltaA | DeltaALog | DeltaDtBias => 0,
            _ => return bytes,
        };
        let (queries_and_keys, values) = bytes.split_at(bytes.len() / tensor.shape[0] * first_row);
        [queries_and_keys, &self.transposed(values)].concat().into()
    }

    /// No quantized block may span two heads.
    pub fn move_columns<'a>(self, tensor: &TensorSpec, bytes: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        if self.column_run(tensor).is_none() {
            return bytes;
        }
        bytes.chunks(bytes.len() / tensor.shape[0]).map(|row| self.transposed(row)).collect::<Vec<_>>().concat().into()
    }

    fn transposed(self, bytes: &[u8]) -> Vec<u8> {
        let heads: Vec<&[u8]> = bytes.chunks(bytes.len() / self.spec.value_heads).collect();
        let columns = heads.len() / self.table_rows;
        (0..columns).flat_map(|column| heads[column..].iter().step_by(columns)).copied().collect::<Vec<_>>().concat()
    }
}
