//! A model's tensors under llama.cpp's conventions: their names and shapes, the order of their rows and columns, and
//! the values that it stores in another form.

use std::borrow::Cow;

use super::architecture::Architecture;
use super::delta_net::HeadOrder;
use crate::model::{Config, Stored, TensorKind, TensorSpec};

/// More than one where a GGUF cuts the tensor's rows into equal shares.
pub fn names(config: &Config, spec: &TensorSpec) -> Vec<String> {
    let mlp_norm = Architecture::of(config.family).mlp_norm;
    spec.kind.gguf_names(spec.layer).iter().map(|name| name.replace("ffn_norm", mlp_norm)).collect()
}

/// Of each of those shares.
pub fn shape(config: &Config, spec: &TensorSpec) -> Vec<usize> {
    let rows = spec.shape[0] / names(config, spec).len();
    // A convolution loses its middle axis, which has length 1.
    [rows].into_iter().chain(spec.shape[1..].last().copied()).collect()
}

/// A GGUF holds what its graph multiplies by: a norm's `1 + w`, and `-exp(A_log)`.
pub fn values_into_gguf<'a>(spec: &TensorSpec, stored: Stored<'a>) -> Stored<'a> {
    match spec.kind {
        TensorKind::DeltaALog => mapped(&stored, |a_log| -a_log.exp()),
        _ if spec.zero_centered => mapped(&stored, |weight| weight + 1.0),
        _ => stored,
    }
}

pub fn values_out_of_gguf<'a>(spec: &TensorSpec, stored: Stored<'a>) -> Stored<'a> {
    match spec.kind {
        TensorKind::DeltaALog => mapped(&stored, |a| (-a).ln()),
        _ if spec.zero_centered => mapped(&stored, |factor| factor - 1.0),
        _ => stored,
    }
}

fn mapped(stored: &Stored<'_>, function: fn(f32) -> f32) -> Stored<'static> {
    Stored::of_f32(&stored.to_f32().into_iter().map(function).collect::<Vec<_>>())
}

/// Brings whole rows into the order that llama.cpp's RoPE pairs them in, or that it has value heads in.
pub fn order_rows<'a>(config: &Config, spec: &TensorSpec, bytes: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
    if let Some(order) = HeadOrder::into_gguf(config) {
        return order.move_rows(spec, bytes);
    }
    if !pairs_neighbours(config, spec) {
        return bytes;
    }
    let rows: Vec<&[u8]> = bytes.chunks(bytes.len() / spec.shape[0]).collect();
    let half = config.heads().dim / 2;
    let pairs = rows.chunks(2 * half).flat_map(|head| head[..half].iter().zip(&head[half..]));
    pairs.flat_map(|(&first, &second)| [first, second]).collect::<Vec<_>>().concat().into()
}

pub fn restore_rows<'a>(config: &Config, spec: &TensorSpec, bytes: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
    if let Some(order) = HeadOrder::out_of_gguf(config) {
        return order.move_rows(spec, bytes);
    }
    if !pairs_neighbours(config, spec) {
        return bytes;
    }
    let rows: Vec<&[u8]> = bytes.chunks(bytes.len() / spec.shape[0]).collect();
    let halves =
        rows.chunks(config.heads().dim).flat_map(|head| head.iter().step_by(2).chain(head[1..].iter().step_by(2)));
    halves.copied().collect::<Vec<_>>().concat().into()
}

fn pairs_neighbours(config: &Config, spec: &TensorSpec) -> bool {
    Architecture::of(config.family).rotates_neighbours && matches!(spec.kind, TensorKind::Query | TensorKind::Key)
}

/// How many adjacent columns of a matrix stay adjacent, where its columns move. A block must not span two such runs.
pub fn column_run(config: &Config, spec: &TensorSpec) -> Option<usize> {
    HeadOrder::into_gguf(config)?.column_run(spec)
}

pub fn order_columns<'a>(config: &Config, spec: &TensorSpec, bytes: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
    let Some(order) = HeadOrder::into_gguf(config) else { return bytes };
    order.move_columns(spec, bytes)
}

pub fn restore_columns<'a>(config: &Config, spec: &TensorSpec, bytes: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
    let Some(order) = HeadOrder::out_of_gguf(config) else { return bytes };
    order.move_columns(spec, bytes)
}
