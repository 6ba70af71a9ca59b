//! GGUF, the file format of llama.cpp and the programs built on it. This writes a model as one such file.

mod adapter;
mod architecture;
mod delta_net;
mod encoding;
#[cfg(test)]
mod family_tests;
mod fused;
mod header;
mod positions;
mod read;
mod tensor_type;
mod tensors;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Error, Result};

pub use self::adapter::write_adapter;
use self::architecture::Architecture;
use self::encoding::Encoding;
use self::header::{ALIGNMENT, Header};
pub use self::read::{Weights, has_gguf_ending, is_gguf, open, open_without_weights, part_names};
use self::tensor_type::TensorType;
use crate::error::bad_input;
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
    delta_net::describe(model, architecture, &mut header)?;
    let rope_divisors = positions::describe(model, architecture, &mut header)?;
    header.set("general.name", &*to.file_stem().unwrap_or_default().to_string_lossy());
    header.set("general.file_type", file_type(quantization, dtype));
    header.set("general.quantization_version", 2_u32);
    let tokenizer_note = vocabulary::describe(model, &mut header)?;

    let specs = Layout::model(config).tensors;
    for spec in &specs {
        let kind = encoding(config, spec, &formats, dtype).tensor_type();
        for name in tensors::names(config, spec) {
            header.list_tensor(&name, &tensors::shape(config, spec), kind);
        }
    }
    if let Some(divisors) = &rope_divisors {
        header.list_tensor("rope_freqs.weight", &[divisors.len()], TensorType::F32);
    }

    write_whole(to, |file| {
        write_aligned(file, &header.into_bytes())?;
        for spec in &specs {
            let values = tensors::values_into_gguf(spec, weights.tensor(spec)?);
            let bytes = encoding(config, spec, &formats, dtype).encode(values, spec.offset, columns(spec));
            let bytes = tensors::order_columns(config, spec, tensors::order_rows(config, spec, bytes.into()));
            for share in bytes.chunks(bytes.len() / tensors::names(config, spec).len()) {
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
    let encodings = specs.iter().map(|spec| (spec, encoding(config, spec, &formats, StoredType::F32)));
    let rounded: Vec<_> = encodings.filter(|(_, encoding)| !encoding.is_exact()).collect();
    let cause = |spec: &TensorSpec| match tensors::column_run(config, spec) {
        Some(_) => "llama.cpp has the columns of `out_proj` in another order".to_owned(),
        None => format!("rows of {} weights do not divide by 256", columns(spec)),
    };
    let causes: BTreeSet<_> = rounded.iter().map(|(spec, _)| cause(spec)).collect();
    let types: BTreeSet<_> = rounded.iter().map(|(_, encoding)| encoding.tensor_type().to_string()).collect();
    (!rounded.is_empty()).then(|| {
        format!(
            "{}, so a GGUF holds {} matrices as {}: their {quantization} values, rounded once more",
            Vec::from_iter(causes).join(" and "),
            rounded.len(),
            Vec::from_iter(types).join(" or ")
        )
    })
}

fn refuse(model: &Model, key: &str, reason: &str) -> Error {
    bad_input!("{}: `{key}`: {reason}; export a folder instead", model.folder.join("config.json").display())
}

fn columns(spec: &TensorSpec) -> usize {
    spec.shape[spec.shape.len() - 1]
}

fn encoding(config: &Config, spec: &TensorSpec, formats: &Formats, dtype: StoredType) -> Encoding {
    let run = tensors::column_run(config, spec).unwrap_or(columns(spec));
    match spec.role {
        Role::Vocabulary | Role::Projection => Encoding::of_matrix(formats.of(spec), run, dtype),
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
