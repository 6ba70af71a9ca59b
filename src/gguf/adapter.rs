//! Writes a LoRA adapter as a GGUF, for llama.cpp's `--lora`.

use std::path::Path;

use anyhow::Result;

use super::architecture::Architecture;
use super::header::Header;
use super::tensor_type::TensorType;
use super::{tensors, write_aligned};
use crate::backend::Lora;
use crate::files::write_whole;
use crate::model::{Config, Layout, StoredType, WeightSource};

/// `factors` has the tensors of `Layout::adapter`.
pub fn write_adapter(
    to: &Path,
    config: &Config,
    lora: Lora,
    factors: &dyn WeightSource,
    dtype: StoredType,
) -> Result<()> {
    let (architecture, mut header) = (Architecture::of(config.family), Header::default());
    header.set("general.architecture", architecture.name);
    header.set("general.type", "adapter");
    header.set("adapter.type", "lora");
    header.set("adapter.lora.alpha", lora.alpha);

    let mut contents = Vec::new();
    for [a, b] in Layout::adapter(config, lora.rank).tensors.as_chunks().0 {
        let [a_bytes, b_bytes] =
            [a, b].map(|spec| Ok::<_, anyhow::Error>(factors.tensor(spec)?.converted(dtype, spec.offset).bytes));
        // A has the columns of the matrix and B its rows, so they are ordered and cut as those are. The parts share A.
        let (a_bytes, b_bytes) =
            (tensors::order_columns(config, a, a_bytes?), tensors::order_rows(config, b, b_bytes?));
        let names = tensors::names(config, b);
        for (name, share) in names.iter().zip(b_bytes.chunks(b_bytes.len() / names.len())) {
            let share_shape = [b.shape[0] / names.len(), lora.rank];
            for (ending, shape, bytes) in [("lora_a", &a.shape[..], &a_bytes[..]), ("lora_b", &share_shape, share)] {
                header.list_tensor(&format!("{name}.{ending}"), shape, TensorType::Plain(dtype));
                contents.push(bytes.to_vec());
            }
        }
    }
    write_whole(to, |file| {
        write_aligned(file, &header.into_bytes())?;
        Ok(contents.iter().try_for_each(|bytes| write_aligned(file, bytes))?)
    })
}
