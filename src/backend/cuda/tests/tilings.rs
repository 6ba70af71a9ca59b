//! Which configurations of the engine's matrix product real models reach, found with the tiling rule itself.

use std::collections::HashSet;

use super::super::engine::bucket;
use super::super::ops::{Epilogue, MatrixShape, Tiling, UnitFormat};
use super::super::runtime::Target;
use super::FORMATS;
use crate::quant::Format;

pub const H100: Target = Target { architecture: 90, hopper: true, multiprocessors: 132, shared_bytes: 227 << 10 };
/// An RTX 3090, 4090 and 5090, and an A100.
pub const BASELINE_CARDS: [Target; 4] =
    [baseline(86, 82, 99), baseline(89, 128, 99), baseline(120, 170, 99), baseline(80, 108, 163)];

const fn baseline(architecture: u32, multiprocessors: usize, shared_kib: usize) -> Target {
    Target { architecture, hopper: false, multiprocessors, shared_bytes: shared_kib << 10 }
}

/// Hidden size, intermediate size, heads, KV heads, head size and vocabulary.
const MODELS: [[usize; 6]; 11] = [
    [1024, 3072, 16, 8, 128, 151_936],   // Qwen3-0.6B
    [2048, 6144, 16, 8, 128, 151_936],   // Qwen3-1.7B
    [2560, 9728, 32, 8, 128, 151_936],   // Qwen3-4B
    [4096, 12_288, 32, 8, 128, 151_936], // Qwen3-8B
    [5120, 17_408, 40, 8, 128, 151_936], // Qwen3-14B
    [5120, 25_600, 64, 8, 128, 151_936], // Qwen3-32B
    [576, 1536, 9, 3, 64, 49_152],       // SmolLM2-135M
    [960, 2560, 15, 5, 64, 49_152],      // SmolLM2-360M
    [2048, 8192, 32, 32, 64, 49_152],    // SmolLM2-1.7B
    [2048, 11_008, 16, 4, 128, 128_256], // SmolLM3-3B
    [1024, 2048, 16, 4, 64, 100_352],    // granite-4.0-350m
];
const LONGEST_PREFILL: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub shape: MatrixShape,
    pub tiling: Tiling,
}

impl Case {
    /// Every block uses some stage of its pipeline twice.
    fn wraps(self) -> bool {
        self.shape.slabs().div_ceil(self.tiling.slabs) / self.tiling.split_k > self.tiling.stages
    }

    /// The last stage reaches past the matrix's edge.
    fn is_ragged(self) -> bool {
        !self.shape.slabs().is_multiple_of(self.tiling.slabs)
    }
}

fn matrices([hidden, intermediate, heads, kv_heads, head_dim, vocab]: [usize; 6], format: Format) -> [MatrixShape; 5] {
    [
        (format, Epilogue::Store, (heads + 2 * kv_heads) * head_dim, hidden),
        (format, Epilogue::Residual, hidden, heads * head_dim),
        (format, Epilogue::SwiGlu, 2 * intermediate, hidden),
        (format, Epilogue::Residual, hidden, intermediate),
        (format.for_vocabulary(), Epilogue::Store, vocab, hidden),
    ]
    .map(|(format, epilogue, rows, columns)| MatrixShape { format: format.into(), epilogue, rows, columns })
}

/// Every real matrix in every format, with the tiling of every bucket.
fn real_cases(target: Target) -> Vec<Case> {
    let buckets = || (1..=LONGEST_PREFILL).filter(|&tokens| tokens == bucket(tokens));
    let shapes = MODELS.into_iter().flat_map(|model| FORMATS.into_iter().flat_map(move |f| matrices(model, f)));
    let cases = |shape| buckets().map(move |tokens| Case { shape, tiling: Tiling::choose(shape, tokens, target) });
    shapes.flat_map(cases).collect()
}

/// One real case for each format, epilogue and tiling that occur together: one whose pipeline wraps, if there is any.
/// Then one for each way in which a tiling's pipeline can end, where only 16-bit and quantized weights differ.
pub fn distinct_cases(targets: &[Target]) -> Vec<Case> {
    let mut cases: Vec<Case> = targets.iter().copied().flat_map(real_cases).collect();
    cases.sort_by_key(|case| !case.wraps());
    let (mut kernels, mut pipelines) = (HashSet::new(), HashSet::new());
    cases.retain(|case| {
        let MatrixShape { format, epilogue, .. } = case.shape;
        let new_kernel = kernels.insert((format, epilogue, case.tiling));
        let new_pipeline =
            pipelines.insert((format == UnitFormat::NATIVE, case.tiling, case.wraps(), case.is_ragged()));
        new_kernel || new_pipeline
    });
    cases
}

#[test]
fn the_cases_have_split_k_with_a_wrapping_pipeline_in_every_format() {
    for target in BASELINE_CARDS.into_iter().chain([H100]) {
        let cases = distinct_cases(&[target]);
        for (format, split_k) in FORMATS.into_iter().flat_map(|format| [(format, 2), (format, 4)]) {
            let covers =
                |case: &Case| case.shape.format == format.into() && case.tiling.split_k == split_k && case.wraps();
            assert!(cases.iter().any(covers), "{format} split {split_k} ways on {target:?}");
        }
    }
}

#[test]
fn every_real_tiling_fits_in_shared_memory() {
    for target in BASELINE_CARDS.into_iter().chain([H100]) {
        for case in real_cases(target) {
            assert!(
                case.tiling.shared_layout(case.shape.format, target.hopper).bytes <= target.shared_bytes,
                "{case:?} on {target:?}"
            );
        }
    }
}
