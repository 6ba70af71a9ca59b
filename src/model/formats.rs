//! Which format each of a model's matrices is held in, and the values that it then has.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::mix::format_in_mix;
use super::{Config, Layout, Role, Stored, TensorSpec, WeightSource};
use crate::quant::{self, Format, Quantization};

#[derive(Clone, Debug, PartialEq)]
pub enum Formats {
    /// That of the layers' matrices. The vocabulary's follows from it.
    Uniform(Format),
    /// By `TensorSpec::name`. A tensor that is not listed is native.
    ByTensor(Arc<BTreeMap<String, Format>>),
}

impl Formats {
    pub const NATIVE: Self = Self::Uniform(Format::Native);

    pub fn new(quantization: Quantization, config: &Config) -> Self {
        match quantization {
            Quantization::Uniform(format) => Self::Uniform(format),
            Quantization::Mix(most) => Self::by_tensor(config, |spec| format_in_mix(most, config, spec)),
        }
    }

    pub fn by_tensor(config: &Config, format_of: impl Fn(&TensorSpec) -> Format) -> Self {
        let specs = Layout::model(config).tensors;
        Self::ByTensor(Arc::new(specs.iter().map(|spec| (spec.name.clone(), format_of(spec))).collect()))
    }

    pub fn of(&self, spec: &TensorSpec) -> Format {
        match (self, spec.role) {
            (_, Role::Vector) => Format::Native,
            (Self::Uniform(format), Role::Vocabulary) => format.for_vocabulary(),
            (Self::Uniform(format), _) => *format,
            (Self::ByTensor(formats), _) => formats.get(&spec.name).copied().unwrap_or_default(),
        }
    }
}

impl From<Format> for Formats {
    fn from(format: Format) -> Self {
        Self::Uniform(format)
    }
}

/// A source's weights as they are once held in `formats`.
pub struct Rounded<'a> {
    pub source: &'a dyn WeightSource,
    pub formats: Formats,
}

impl WeightSource for Rounded<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let format = self.formats.of(spec);
        if format == Format::Native {
            return self.source.tensor(spec);
        }
        let columns = spec.shape[1];
        let values = match kept_blocks(self.source, spec, format)? {
            Some(blocks) => quant::dequantize(format, &blocks, columns),
            None => {
                let blocks = quant::quantize(format, &self.source.tensor(spec)?.to_f32(), columns);
                quant::dequantize(format, &blocks, columns)
            }
        };
        Ok(Stored::of_f32(&values))
    }
}

/// The tensor's own blocks, if they are in `format`. Without them it can be quantized to that format.
pub fn kept_blocks<'a>(
    source: &'a dyn WeightSource,
    spec: &TensorSpec,
    format: Format,
) -> Result<Option<Cow<'a, [u8]>>> {
    let blocks = source.blocks(spec)?.filter(|blocks| blocks.format == format).map(|blocks| blocks.bytes);
    ensure!(blocks.is_some() || format.is_k_quant(), "`{}` is not in {format}, which is only ever read", spec.name);
    Ok(blocks)
}

/// A source as a GGUF is one: each matrix in a format of its own, which cycle through `formats`.
#[cfg(test)]
pub struct Prequantized<'a> {
    source: &'a dyn WeightSource,
    pub formats: Formats,
}

#[cfg(test)]
impl<'a> Prequantized<'a> {
    pub fn new(source: &'a dyn WeightSource, config: &Config, formats: &[Format]) -> Self {
        let names = Layout::model(config).tensors.into_iter().map(|tensor| tensor.name);
        Self { source, formats: Formats::ByTensor(Arc::new(names.zip(formats.iter().copied().cycle()).collect())) }
    }
}

#[cfg(test)]
impl WeightSource for Prequantized<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        match self.blocks(spec)? {
            Some(blocks) => Ok(Stored::of_f32(&quant::dequantize(blocks.format, &blocks.bytes, spec.shape[1]))),
            None => self.source.tensor(spec),
        }
    }

    fn blocks(&self, spec: &TensorSpec) -> Result<Option<super::Blocks<'_>>> {
        let (format, values) = (self.formats.of(spec), self.source.tensor(spec)?.to_f32());
        let blocks = || super::Blocks { format, bytes: quant::tests::blocks_of(format, &values, spec.shape[1]).into() };
        Ok((format != Format::Native).then(blocks))
    }
}
