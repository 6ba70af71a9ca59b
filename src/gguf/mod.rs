//! GGUF, the file format of llama.cpp and the programs built on it. This writes a model as one such file.

mod adapter;
mod architecture;
mod encoding;
#[cfg(test)]
mod family_tests;
mod header;
mod positions;
mod read;
mod tensor_type;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;

pub use self::adapter::write_adapter;
use self::architecture::Architecture;
use self::encoding::Encoding;
use self::header::{ALIGNMENT, Header};
pub use self::read::{Weights, has_gguf_ending, is_gguf, open, part_names};
use self::tensor_type::TensorType;
use crate::files::write_whole;
use crate::model::{Config, Formats, Layout, Model, Role, StoredType, TensorSpec, WeightSource};
use crate::quant::{Format, Quantization};

/// Matrices that `quantization` leaves native take `dtype`. Returns notes for the user.
pub fn write(
    to: &Path,
    model: &Model,
    weights: &dyn WeightSource,
    quantization: Quantization,
    dtype: StoredType,
) -> Result<Vec<String>> {
    let (config, formats) = (&model.config, Formats::new(quantization, &model.config));
    let mut header = Header::default();
    let architecture = Architecture::of(config.family);
    architecture.describe(config, &mut header);
    let rope_divisors = positions::describe(model, architecture, &mut header)?;
    header.set("general.name", &*to.file_stem().unwrap_or_default().to_string_lossy());
    header.set("general.file_type", file_type(quantization, dtype));
    header.set("general.quantization_version", 2_u32);
    let tokenizer_note = vocabulary::describe(model, &mut header)?;

    let specs = Layout::model(config).tensors;
    for spec in &specs {
        let kind = encoding(spec, &formats, dtype).tensor_type();
        let names = spec.kind.gguf_names(spec.layer);
        // A fused tensor is listed as equal shares of its rows.
        let mut shape = spec.shape.clone();
        shape[0] /= names.len();
        for name in &names {
            header.list_tensor(name, &shape, kind);
        }
    }
    if let Some(divisors) = &rope_divisors {
        header.list_tensor("rope_freqs.weight", &[divisors.len()], TensorType::F32);
    }

    write_whole(to, |file| {
        write_aligned(file, &header.into_bytes())?;
        for spec in &specs {
            let bytes = encoding(spec, &formats, dtype).encode(weights.tensor(spec)?, spec.offset, columns(spec));
            let bytes = architecture.order_rows(config, spec, bytes);
            for share in bytes.chunks(bytes.len() / spec.kind.gguf_names(spec.layer).len()) {
                write_aligned(file, share)?;
            }
        }
        Ok(write_aligned(file, bytemuck::cast_slice(&rope_divisors.unwrap_or_default()))?)
    })?;
    let q8_note = "q8_k is no GGUF weight type: it is written as Q8_0, with the same values";
    let q8_note = (quantization == Format::Q8K.into()).then(|| q8_note.to_owned());
    Ok([q8_note, rounding_note(config, quantization), tokenizer_note].into_iter().flatten().collect())
}

/// Says where a GGUF would not hold the very values that the engine runs.
pub fn rounding_note(config: &Config, quantization: Quantization) -> Option<String> {
    let (specs, formats) = (Layout::model(config).tensors, Formats::new(quantization, config));
    let encodings = specs.iter().map(|spec| (columns(spec), encoding(spec, &formats, StoredType::F32)));
    let rounded: Vec<_> = encodings.filter(|(_, encoding)| !encoding.is_exact()).collect();
    let lengths: BTreeSet<_> = rounded.iter().map(|(columns, _)| columns.to_string()).collect();
    let types: BTreeSet<_> = rounded.iter().map(|(_, encoding)| encoding.tensor_type().to_string()).collect();
    let list = |items: BTreeSet<String>| Vec::from_iter(items).join(" or ");
    (!rounded.is_empty()).then(|| {
        format!(
            "rows of {} weights do not divide by 256, so a GGUF holds {} matrices as {}: their {quantization} values, \
             rounded once more",
            list(lengths),
            rounded.len(),
            list(types)
        )
    })
}

fn columns(spec: &TensorSpec) -> usize {
    spec.shape[spec.shape.len() - 1]
}

fn encoding(spec: &TensorSpec, formats: &Formats, dtype: StoredType) -> Encoding {
    match spec.role {
        Role::Vocabulary | Role::Projection => Encoding::of_matrix(formats.of(spec), columns(spec), dtype),
        Role::Vector | Role::Adapter => Encoding::Plain(StoredType::F32),
    }
}

/// The label that llama.cpp shows. Its `_S` mixes are the nearest to one format throughout.
fn file_type(quantization: Quantization, dtype: StoredType) -> u32 {
    let (Quantization::Uniform(format) | Quantization::Mix(format)) = quantization;
    let uniform = match (format, dtype) {
        (Format::Native, StoredType::F32) => 0,
        (Format::Native, StoredType::F16) => 1,
        (Format::Native, StoredType::Bf16) => 32,
        (Format::Q6K, _) => 18,
        (Format::Q5K, _) => 16,
        (Format::Q4K, _) => 14,
        (Format::Q3K, _) => 11,
        (Format::Q2K, _) => 10,
        _ => 7,
    };
    // Each `_M` follows its `_S`.
    uniform + u32::from(matches!(quantization, Quantization::Mix(_)))
}

fn write_aligned(file: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    file.write_all(bytes)?;
    file.write_all(&[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()])
}
