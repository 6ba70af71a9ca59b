//! Writes a LoRA adapter as a GGUF, for llama.cpp's `--lora`.

use std::path::Path;

use anyhow::Result;

use super::architecture::Architecture;
use super::header::Header;
use super::tensor_type::TensorType;
use super::{fused, tensors, write_aligned};
use crate::backend::Lora;
use crate::files::write_whole;
use crate::model::{Config, Layout, Stored, StoredType, WeightSource};

/// The adapter of one of the base's tensors.
struct Factors {
    name: String,
    rank: usize,
    /// `[rank, columns]`
    a: Vec<f32>,
    /// `[rows, rank]`
    b: Vec<f32>,
}

/// `factors` has the tensors of `Layout::adapter`. `fused_in_base` names the base's tensors that hold two matrices.
pub fn write_adapter(
    to: &Path,
    config: &Config,
    lora: Lora,
    factors: &dyn WeightSource,
    dtype: StoredType,
    fused_in_base: &[String],
) -> Result<()> {
    let mut header = Header::default();
    header.set("general.architecture", Architecture::of(config.family).name);
    header.set("general.type", "adapter");
    header.set("adapter.type", "lora");
    header.set("adapter.lora.alpha", lora.alpha);

    let mut adapters = in_gguf_order(config, lora.rank, factors, dtype)?;
    for name in fused_in_base {
        fuse(&mut adapters, name);
    }
    let mut contents = Vec::new();
    for Factors { name, rank, a, b } in &adapters {
        for (ending, shape, values) in [("lora_a", [*rank, a.len() / rank], a), ("lora_b", [b.len() / rank, *rank], b)]
        {
            header.list_tensor(&format!("{name}.{ending}"), &shape, TensorType::Plain(dtype));
            contents.push(Stored::of_f32(values).converted(dtype, 0).bytes);
        }
    }
    write_whole(to, |file| {
        write_aligned(file, &header.into_bytes())?;
        Ok(contents.iter().try_for_each(|bytes| write_aligned(file, bytes))?)
    })
}

/// The values are already rounded to `dtype`.
fn in_gguf_order(config: &Config, rank: usize, factors: &dyn WeightSource, dtype: StoredType) -> Result<Vec<Factors>> {
    let mut adapters = Vec::new();
    for [a_spec, b_spec] in Layout::adapter(config, rank).tensors.as_chunks().0 {
        let a = factors.tensor(a_spec)?.converted(dtype, a_spec.offset).bytes;
        let b = factors.tensor(b_spec)?.converted(dtype, b_spec.offset).bytes;
        // A has the columns of the matrix and B its rows, so they are ordered and cut as those are. The parts share A.
        let a = Stored { dtype, bytes: tensors::order_columns(config, a_spec, a) }.to_f32();
        let b = Stored { dtype, bytes: tensors::order_rows(config, b_spec, b) }.to_f32();
        let names = tensors::names(config, b_spec);
        for (share, name) in b.chunks(b.len() / names.len()).zip(names) {
            adapters.push(Factors { name, rank, a: a.clone(), b: share.to_vec() });
        }
    }
    Ok(adapters)
}

/// Replaces the adapters of the two parts of `name` with one of twice the rank: both As, and a block-diagonal B.
fn fuse(adapters: &mut Vec<Factors>, name: &str) {
    let Some((parts, _)) = fused::parts_of(name) else { return };
    let mut take = |part: &String| Some(adapters.remove(adapters.iter().position(|adapter| adapter.name == *part)?));
    // The layers for multi-token prediction have no adapter.
    let (Some(first), Some(second)) = (take(&parts[0]), take(&parts[1])) else { return };
    let rank = first.rank;
    let zeros = vec![0.0; rank];
    let upper = first.b.chunks(rank).flat_map(|row| row.iter().chain(&zeros));
    let lower = second.b.chunks(rank).flat_map(|row| zeros.iter().chain(row));
    // llama.cpp divides alpha by each tensor's own rank.
    let b = upper.chain(lower).map(|value| 2.0 * value).collect();
    adapters.push(Factors { name: name.into(), rank: 2 * rank, a: [first.a, second.a].concat(), b });
}

#[test]
fn a_fused_adapter_changes_each_part_as_its_own_did() {
    // Row by row, at an alpha of 1.
    let change = |Factors { rank, a, b, .. }: &Factors| -> Vec<f32> {
        let entry = |row: &[f32], column| (0..*rank).map(|at| row[at] * a[at * 3 + column]).sum::<f32>() / *rank as f32;
        b.chunks(*rank).flat_map(|row| [0, 1, 2].map(|column| entry(row, column))).collect()
    };
    let factors = |name: &str, rows: usize, first: f32| {
        let counting = |count: usize| (0..count).map(|at| first + at as f32).collect();
        Factors { name: name.into(), rank: 2, a: counting(2 * 3), b: counting(rows * 2) }
    };
    let mut adapters = vec![factors("blk.0.attn_gate.weight", 1, -4.0), factors("blk.0.attn_qkv.weight", 4, 1.0)];
    let expected = [change(&adapters[1]), change(&adapters[0])].concat();
    fuse(&mut adapters, "blk.0.attn_qkv_gate.weight");
    assert_eq!(adapters.iter().map(change).collect::<Vec<_>>(), [expected]);
}
