//! Writes a model as one GGUF file, for llama.cpp and the programs built on it.

mod architecture;
mod encoding;
#[cfg(test)]
mod family_tests;
mod header;
mod positions;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;

use self::architecture::Architecture;
use self::encoding::Encoding;
use self::header::{ALIGNMENT, Header};
use crate::files::write_whole;
use crate::model::{Config, Layout, Model, Role, StoredType, TensorSpec, WeightSource};
use crate::quant::Format;

/// Matrices take `format`, or `dtype` where that is `Native`. Returns notes for the user.
pub fn write(
    to: &Path,
    model: &Model,
    weights: &dyn WeightSource,
    format: Format,
    dtype: StoredType,
) -> Result<Vec<String>> {
    let config = &model.config;
    let mut header = Header::default();
    let architecture = Architecture::of(config.family);
    architecture.describe(config, &mut header);
    let rope_divisors = positions::describe(model, architecture, &mut header)?;
    header.set("general.name", &*to.file_stem().unwrap_or_default().to_string_lossy());
    header.set("general.file_type", file_type(format, dtype));
    header.set("general.quantization_version", 2_u32);
    let tokenizer_note = vocabulary::describe(model, &mut header)?;

    let specs = Layout::model(config).tensors;
    for spec in &specs {
        let ggml_type = encoding(spec, format, dtype).ggml_type();
        let names = spec.kind.gguf_names(spec.layer);
        // A fused tensor is listed as equal shares of its rows.
        let mut shape = spec.shape.clone();
        shape[0] /= names.len();
        for name in &names {
            header.list_tensor(name, &shape, ggml_type.id, ggml_type.bytes(shape.iter().product()));
        }
    }
    if let Some(divisors) = &rope_divisors {
        let ggml_type = Encoding::Plain(StoredType::F32).ggml_type();
        header.list_tensor("rope_freqs.weight", &[divisors.len()], ggml_type.id, ggml_type.bytes(divisors.len()));
    }

    write_whole(to, |file| {
        write_aligned(file, &header.into_bytes())?;
        for spec in &specs {
            let bytes = encoding(spec, format, dtype).encode(weights.tensor(spec)?, spec.offset, columns(spec));
            let bytes = architecture.order_rows(config, spec, bytes);
            for share in bytes.chunks(bytes.len() / spec.kind.gguf_names(spec.layer).len()) {
                write_aligned(file, share)?;
            }
        }
        Ok(write_aligned(file, bytemuck::cast_slice(&rope_divisors.unwrap_or_default()))?)
    })?;
    let q8_note = "q8_k is no GGUF weight type: it is written as Q8_0, with the same values";
    let q8_note = (format == Format::Q8K).then(|| q8_note.to_owned());
    Ok([q8_note, rounding_note(config, format), tokenizer_note].into_iter().flatten().collect())
}

/// Says where a GGUF in `format` would not hold the very values that the engine runs.
pub fn rounding_note(config: &Config, format: Format) -> Option<String> {
    let specs = Layout::model(config).tensors;
    let encodings = specs.iter().map(|spec| (columns(spec), encoding(spec, format, StoredType::F32)));
    let rounded: Vec<_> = encodings.filter(|(_, encoding)| !encoding.is_exact()).collect();
    let lengths: BTreeSet<_> = rounded.iter().map(|(columns, _)| columns.to_string()).collect();
    let types: BTreeSet<_> = rounded.iter().map(|(_, encoding)| encoding.ggml_type().name.to_owned()).collect();
    let list = |items: BTreeSet<String>| Vec::from_iter(items).join(" or ");
    (!rounded.is_empty()).then(|| {
        format!(
            "rows of {} weights do not divide by 256, so a GGUF holds {} matrices as {}: their {format} values, \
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

fn encoding(spec: &TensorSpec, format: Format, dtype: StoredType) -> Encoding {
    match spec.role {
        Role::Vocabulary => Encoding::of_matrix(format.for_vocabulary(), columns(spec), dtype),
        Role::Projection => Encoding::of_matrix(format, columns(spec), dtype),
        Role::Vector | Role::Adapter => Encoding::Plain(StoredType::F32),
    }
}

/// The label that llama.cpp shows. Its `_S` mixes are the nearest to one format throughout.
fn file_type(format: Format, dtype: StoredType) -> u32 {
    match (format, dtype) {
        (Format::Native, StoredType::F32) => 0,
        (Format::Native, StoredType::F16) => 1,
        (Format::Native, StoredType::Bf16) => 32,
        (Format::Q4_0, _) => 2,
        (Format::Q4_1, _) => 3,
        (Format::Q8K | Format::Q8_0, _) => 7,
        (Format::Q5_0, _) => 8,
        (Format::Q5_1, _) => 9,
        (Format::Q6K, _) => 18,
        (Format::Q5K, _) => 16,
        (Format::Q4K, _) => 14,
        (Format::Q3K, _) => 11,
        (Format::Q2K, _) => 10,
    }
}

fn write_aligned(file: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    file.write_all(bytes)?;
    file.write_all(&[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()])
}
