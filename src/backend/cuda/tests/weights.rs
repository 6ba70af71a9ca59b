//! The kernels that make and change weights. Conversion, merging and quantization must give the host's very bits.

use super::super::ops::{
    AdamState, AdamW, Convert, EngineMatrix, Epilogue, LoraMerge, MatrixShape, Quantize, Rows, UnitFormat,
};
use super::*;
use crate::backend::{AdamStep, Lora};
use crate::model::merge_lora;
use crate::quant;

fn stored_type(precision: Precision) -> StoredType {
    if precision == Precision::Bf16 { StoredType::Bf16 } else { StoredType::F16 }
}

/// Normal values that use all of f32's bits.
fn fine_noise(seed: u64, len: usize, deviation: f32) -> Vec<f32> {
    random::normal(seed, deviation).take(len).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn rounding_to_16_bits_gives_the_hosts_bits() {
    let mut values = fine_noise(1, 5000, 0.05);
    values[..8].copy_from_slice(&[0.0, -0.0, 1.0, 1e-7, -3e-6, 7e4, f32::INFINITY, f32::NEG_INFINITY]);
    let checks = Checks::default();
    for rig in Rig::each_in_both_precisions() {
        // The last place lies past 2^32, as in a model of 8B weights.
        for place in [0, 12_345, (1 << 32) + 77] {
            let halves = rig.poisoned(values.len() + 8);
            Convert::new(&rig.compiler).to_half(&rig.gpu, rig.put(&values), place, halves).unwrap();
            let expected = stored(&values).converted(stored_type(rig.precision), place).to_f32();
            checks.same_bits(format!("at {place}, {rig}"), &rig.get_half(halves.first(values.len())), &expected);
            checks.require(format!("wrote past the end, {rig}"), rig.is_poisoned(halves.skip(values.len())));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rounding_to_16_bits_keeps_nan() {
    // The card's own NaN, the host's, and ones with only their lowest bit set; each at many places.
    let nans = [0x7fff_ffff, 0xffff_ffff, 0x7fc0_0000, 0x7f80_0001, 0xff80_0001].map(f32::from_bits).repeat(64);
    let checks = Checks::default();
    for rig in Rig::each_in_both_precisions() {
        let halves = rig.gpu.allocate(nans.len()).unwrap();
        Convert::new(&rig.compiler).to_half(&rig.gpu, rig.put(&nans), 0, halves).unwrap();
        checks.require(&rig, rig.get_half(halves).iter().all(|value| value.is_nan()));
        let on_host = stored(&nans).converted(stored_type(rig.precision), 0).to_f32();
        checks.require(format!("the host, in {:?}", rig.precision), on_host.iter().all(|value| value.is_nan()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_16_bit_value_widens_exactly() {
    let (checks, patterns) = (Checks::default(), (0..=u16::MAX).collect::<Vec<Half>>());
    let canonical = |values: Vec<f32>| -> Vec<f32> {
        values.into_iter().map(|value| if value.is_nan() { f32::NAN } else { value }).collect()
    };
    for rig in Rig::each_in_both_precisions() {
        for file_precision in [Precision::Bf16, Precision::Fp16] {
            let values = rig.poisoned(patterns.len());
            Convert::new(&rig.compiler).to_f32(&rig.gpu, rig.put(&patterns), file_precision, values).unwrap();
            let file = Stored { dtype: stored_type(file_precision), bytes: bytemuck::cast_slice(&patterns).into() };
            let what = format!("from {file_precision:?}, {rig}");
            checks.same_bits(what, &canonical(rig.get(values)), &canonical(file.to_f32()));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn merging_an_adapter_gives_the_hosts_bits() {
    let checks = Checks::default();
    for rig in Rig::each_in_both_precisions() {
        for (rows, columns, rank) in [(192, 320, 16), (64, 448, 3), (128, 64, 1)] {
            let (a, b) = (fine_noise(1, rank * columns, 0.3), fine_noise(2, rows * rank, 0.3));
            let (base, merged) = (rig.put_half(&noise(3, rows * columns, 0.05)), rig.poisoned(rows * columns + 64));
            let merge = LoraMerge::new(&rig.compiler, Lora { rank, alpha: 5.0, merged: true });
            merge.run(&rig.gpu, base, rig.put(&a), rig.put(&b), merged).unwrap();
            let (what, mut expected) = (format!("{rows} x {columns} at rank {rank}, {rig}"), rig.get_half(base));
            merge_lora(&mut expected, &a, &b, rank, 5.0 / rank as f32);
            checks.same_bits(&what, &rig.get(merged.first(expected.len())), &expected);
            checks.require(format!("{what}: wrote past the end"), rig.is_poisoned(merged.skip(expected.len())));
        }
    }
}

/// ggml's blocks, and the 16-bit values that the engine then multiplies by.
fn quantize_on_card(rig: &Rig, format: Format, shape: MatrixShape, values: &[f32]) -> (Vec<u8>, Vec<f32>) {
    let (matrix, rows) = (EngineMatrix::new(shape, rig.poisoned(shape.bytes())), Rows { range: 0..shape.rows, format });
    let (blocks, dequantized) = (rig.poisoned(rows.block_bytes(shape.columns)), rig.poisoned(values.len()));
    let quantize = Quantize::new(&rig.compiler, [(format, shape.format)]);
    quantize.run(&rig.gpu, rig.put(values), &rows, blocks, matrix).unwrap();
    quantize.dequantize(&rig.gpu, matrix, dequantized).unwrap();
    (rig.get(blocks), rig.get_half(dequantized))
}

/// A weight is the rounded sum of a code times a rounded scale, and a rounded offset. With an offset, each of the two
/// terms may be as large as the group's largest weight.
fn check_values(
    rig: &Rig,
    checks: &Checks,
    what: &str,
    format: Format,
    columns: usize,
    actual: &[f32],
    expected: &[f32],
) {
    let groups = expected.chunks(columns).flat_map(|row| row.chunks(format.group()));
    let reach: Vec<f32> = groups.flat_map(|group| vec![largest_magnitude(group); group.len()]).collect();
    checks.within(what, actual, expected, |at| {
        let terms = if format.has_min() { 2.0 * reach[at] } else { expected[at] };
        let rounding = |value| half_rounding(rig.precision, value);
        rounding(terms) + rounding(expected[at]) + F32_ARITHMETIC * reach[at]
    });
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_of_any_two_formats_share_a_matrix_unchanged() {
    const HALF: usize = 64;
    const COLUMNS: usize = 320;
    let (checks, rig) = (Checks::default(), &Rig::each()[0]);
    let quantized: Vec<Format> = MIXED.into_iter().filter(|&format| format != Format::Native).collect();
    let pairs = quantized.windows(2).map(|pair| [pair[0], pair[1]]).chain(Format::SHORT.map(|format| [format; 2]));
    let pairs: Vec<_> = pairs.map(|formats| (formats, UnitFormat::holding(formats))).collect();
    let wanted = pairs.iter().flat_map(|&(formats, units)| formats.map(|format| (format, units)));
    let quantize = Quantize::new(&rig.compiler, wanted);
    for (formats, units) in pairs {
        for epilogue in [Epilogue::Store, Epilogue::SwiGlu] {
            let shape = MatrixShape { format: units, epilogue, rows: 2 * HALF, columns: COLUMNS };
            let matrix = EngineMatrix::new(shape, rig.poisoned(shape.bytes()));
            let expected = [0, 1].map(|half| {
                let rows = Rows { range: half * HALF..(half + 1) * HALF, format: formats[half] };
                let blocks =
                    quant::tests::blocks_of(rows.format, &fine_noise(half as u64, HALF * COLUMNS, 0.05), COLUMNS);
                quantize.pack(&rig.gpu, &rows, rig.put(&blocks), matrix).unwrap();
                quant::dequantize(rows.format, &blocks, COLUMNS)
            });
            let dequantized = rig.poisoned(2 * HALF * COLUMNS);
            quantize.dequantize(&rig.gpu, matrix, dequantized).unwrap();
            for (half, actual) in rig.get_half(dequantized).chunks(HALF * COLUMNS).enumerate() {
                let what = format!("half {half} of {formats:?}, {epilogue:?}");
                check_values(rig, &checks, &what, formats[half], COLUMNS, actual, &expected[half]);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn quantizing_gives_the_hosts_blocks_and_their_values() {
    let (checks, rigs) = (Checks::default(), Rig::each_in_both_precisions());
    for rig in &rigs {
        Quantize::new(&rig.compiler, Format::QUANTIZED.map(|format| (format, format.into())));
    }
    for format in Format::QUANTIZED {
        // Rows that end inside a band and columns that end inside a block, then the gated order of rows.
        for (epilogue, rows, columns) in [(Epilogue::Store, 203, 576), (Epilogue::SwiGlu, 128, 1024)] {
            let mut values = fine_noise(1, rows * columns, 0.05);
            values[..columns].fill(0.0);
            values.iter_mut().step_by(997).for_each(|value| *value *= 8.3);
            let expected_blocks = quant::quantize(format, &values, columns);
            let expected = quant::dequantize(format, &expected_blocks, columns);
            for rig in &rigs {
                let shape = MatrixShape { format: format.into(), epilogue, rows, columns };
                let (what, (blocks, actual)) =
                    (format!("{shape:?}, {rig}"), quantize_on_card(rig, format, shape, &values));
                checks.equal(&what, &blocks, &expected_blocks);
                check_values(rig, &checks, &what, format, columns, &actual, &expected);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn quantizing_keeps_nan_as_the_host_does() {
    const COLUMNS: usize = 2 * Format::BLOCK;
    let mut values = fine_noise(1, 16 * COLUMNS, 0.05);
    // In an even and an odd block, as two share a warp, and then in a whole one.
    values[3] = f32::NAN;
    values[2 * COLUMNS - 1] = f32::from_bits(0x7fff_ffff);
    values[5 * COLUMNS..][..Format::BLOCK].fill(f32::NAN);
    let has_nan = |block: &[f32]| [block.iter().any(|value| value.is_nan()); Format::BLOCK];
    let expected: Vec<bool> = values.chunks(Format::BLOCK).flat_map(has_nan).collect();
    let checks = Checks::default();
    for rig in Rig::each() {
        for format in Format::QUANTIZED {
            let shape = MatrixShape { format: format.into(), epilogue: Epilogue::Store, rows: 16, columns: COLUMNS };
            let (what, (blocks, actual)) = (format!("{format}, {rig}"), quantize_on_card(&rig, format, shape, &values));
            checks.equal(&what, &blocks, &quant::quantize(format, &values, COLUMNS));
            checks.equal(&what, &actual.iter().map(|value| value.is_nan()).collect::<Vec<_>>(), &expected);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn adamw_follows_its_definition() {
    const LEN: usize = 10_004;
    const DECAYED: usize = 6_000;
    let step = AdamStep { count: 3, lr: 0.01, betas: [0.9, 0.98], eps: 0.01, weight_decay: 0.5, gradient_scale: 0.7 };
    let [weights, gradient, first_moment] = [1, 2, 3].map(|seed| fine_noise(seed, LEN, 0.1));
    let second_moment: Vec<f32> = fine_noise(4, LEN, 0.1).iter().map(|root| root * root).collect();

    let [beta1, beta2] = step.betas;
    let mut expected = [const { Vec::new() }; 3];
    for at in 0..LEN {
        let gradient = step.gradient_scale * f64::from(gradient[at]);
        let first = beta1 * f64::from(first_moment[at]) + (1.0 - beta1) * gradient;
        let second = beta2 * f64::from(second_moment[at]) + (1.0 - beta2) * gradient * gradient;
        let direction = first / (1.0 - beta1.powi(3)) / ((second / (1.0 - beta2.powi(3))).sqrt() + step.eps);
        let decay = if at < DECAYED { step.weight_decay } else { 0.0 };
        let weight = f64::from(weights[at]) * (1.0 - step.lr * decay) - step.lr * direction;
        expected.iter_mut().zip([weight, first, second]).for_each(|(part, value)| part.push(value as f32));
    }

    let checks = Checks::default();
    for rig in Rig::each() {
        let parts = [&weights, &first_moment, &second_moment].map(|values| rig.put(values));
        let state = AdamState { weights: parts[0], first_moment: parts[1], second_moment: parts[2], decayed: DECAYED };
        AdamW::new(&rig.compiler).update(&rig.gpu, state, rig.put(&gradient), step).unwrap();
        for (index, name) in ["weights", "first moment", "second moment"].into_iter().enumerate() {
            checks.rounded(format!("{name}, {rig}"), &rig.get(parts[index]), &expected[index], F32_ROUNDING);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_gradients_norm_counts_every_element() {
    let checks = Checks::default();
    for rig in Rig::each() {
        // The longest has more elements than the most blocks take in one round.
        for len in [4, 4100, (9 << 20) + 4] {
            // Small integers have exact sums, so a single missing element shows.
            let gradient: Vec<f32> = (0..len).map(|at| [1.0, -2.0, 3.0][at % 3]).collect();
            let squares: f64 = gradient.iter().map(|&value| f64::from(value * value)).sum();
            let norm = AdamW::new(&rig.compiler).norm(&rig.gpu, rig.put(&gradient), rig.poisoned(1 << 12)).unwrap();
            checks.equal(format!("{len} elements, {rig}"), &[norm], &[squares.sqrt()]);
        }
    }
}
