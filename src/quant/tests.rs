use candle_core::quantized::{GgmlDType, QStorage, QTensor};
use candle_core::{Device, Tensor};

use super::*;
use crate::random;

fn ggml_type(format: Format) -> GgmlDType {
    match format {
        Format::Native => GgmlDType::BF16,
        Format::Q8K => GgmlDType::Q8K,
        Format::Q6K => GgmlDType::Q6K,
        Format::Q5K => GgmlDType::Q5K,
        Format::Q4K => GgmlDType::Q4K,
        Format::Q3K => GgmlDType::Q3K,
        Format::Q2K => GgmlDType::Q2K,
        Format::Q8_0 => GgmlDType::Q8_0,
        Format::Q5_0 => GgmlDType::Q5_0,
        Format::Q5_1 => GgmlDType::Q5_1,
        Format::Q4_0 => GgmlDType::Q4_0,
        Format::Q4_1 => GgmlDType::Q4_1,
    }
}

/// In any format. candle makes the short blocks, which we only read.
pub fn blocks_of(format: Format, values: &[f32], columns: usize) -> Vec<u8> {
    if format.is_k_quant() {
        quantize(format, values, columns)
    } else {
        by_candle(format, values).data().unwrap().into()
    }
}

fn by_candle(format: Format, values: &[f32]) -> QTensor {
    QTensor::quantize(&Tensor::new(values, &Device::Cpu).unwrap(), ggml_type(format)).unwrap()
}

#[test]
fn short_blocks_read_as_in_candle() {
    let values = weights(3, 4 * 96);
    for format in Format::SHORT {
        let expected: Vec<f32> = by_candle(format, &values).dequantize(&Device::Cpu).unwrap().to_vec1().unwrap();
        assert_eq!(dequantize(format, &blocks_of(format, &values, 96), 96), expected, "{format}");
    }
}

/// Bell-shaped, with an outlier now and then, as trained weights are.
fn weights(seed: u64, count: usize) -> Vec<f32> {
    let weight = |bits: u64| random::normal(bits, if bits.is_multiple_of(97) { 0.15 } else { 0.05 }).next().unwrap();
    (0..count as u64).map(|index| weight(random::draw(seed, index))).collect()
}

fn round_trip(format: Format, values: &[f32], columns: usize) -> Vec<f32> {
    dequantize(format, &quantize(format, values, columns), columns)
}

fn relative_error(found: &[f32], wanted: &[f32]) -> f32 {
    assert_eq!(found.len(), wanted.len());
    let error: f32 = found.iter().zip(wanted).map(|(found, wanted)| (found - wanted).powi(2)).sum();
    (error / wanted.iter().map(|wanted| wanted * wanted).sum::<f32>()).sqrt()
}

fn candle_values(tensor: &QTensor) -> Vec<f32> {
    tensor.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn candle_reads_the_same_values_from_our_blocks() {
    let values = weights(1, 8 * 512);
    for format in Format::QUANTIZED {
        assert_eq!(format.block_bytes(), ggml_type(format).type_size());
        let blocks = quantize(format, &values, 512);
        let storage = QStorage::from_data((&blocks).into(), &Device::Cpu, ggml_type(format)).unwrap();
        let theirs = QTensor::new(storage, (8, 512));
        assert_eq!(candle_values(&theirs.unwrap()), dequantize(format, &blocks, 512), "{format}");
    }
}

#[test]
fn the_error_is_below_that_of_candles_quantizer() {
    let values = weights(2, 64 * 256);
    let tensor = Tensor::from_slice(&values, (64, 256), &Device::Cpu).unwrap();
    for format in Format::QUANTIZED {
        let theirs = relative_error(&candle_values(&QTensor::quantize(&tensor, ggml_type(format)).unwrap()), &values);
        let ours = relative_error(&round_trip(format, &values, 256), &values);
        assert!(ours < theirs, "{format}: {ours} against {theirs}");
    }
}

#[test]
fn rows_of_any_length_are_padded_with_zeros() {
    for format in Format::QUANTIZED {
        for columns in [1, 40, 576] {
            let values = weights(3, 3 * columns);
            let width = columns.next_multiple_of(Format::BLOCK);
            let mut padded = vec![0.0; 3 * width];
            for (padded, row) in padded.chunks_mut(width).zip(values.chunks(columns)) {
                padded[..columns].copy_from_slice(row);
            }
            let blocks = quantize(format, &values, columns);
            assert_eq!(blocks, quantize(format, &padded, width), "{format}");
            let whole = dequantize(format, &blocks, width);
            for (whole, row) in whole.chunks(width).zip(dequantize(format, &blocks, columns).chunks(columns)) {
                assert_eq!(&whole[..columns], row);
                assert!(whole[columns.next_multiple_of(32)..].iter().all(|&value| value == 0.0), "{format}");
            }
        }
    }
}

#[test]
fn unusual_blocks_stay_close_and_finite() {
    let bell = weights(4, 256);
    for format in Format::QUANTIZED {
        assert_eq!(round_trip(format, &[0.0; 256], 256), [0.0; 256]);
        let step = 2.0 / (1 << format.bits()) as f32;
        let positive: Vec<f32> = bell.iter().map(|value| value.abs()).collect();
        let negative: Vec<f32> = positive.iter().map(|value| -value).collect();
        for values in [vec![0.7; 256], vec![-0.7; 256], positive, negative] {
            let error = relative_error(&round_trip(format, &values, 256), &values);
            assert!(error < 1.5 * step, "{format}: {error}");
        }
        for extreme in [1e-30, 1e30, f32::INFINITY] {
            let mut values = bell.clone();
            values[7] = extreme;
            assert!(round_trip(format, &values, 256).iter().all(|value| value.is_finite()), "{format}: {extreme}");
        }
    }
}

#[test]
fn a_nan_spoils_its_own_block_and_no_other() {
    let mut values = weights(1, 512);
    values[300] = f32::NAN;
    for format in Format::QUANTIZED {
        let restored = round_trip(format, &values, 512);
        assert!(restored[..256].iter().all(|value| value.is_finite()), "{format}");
        assert!(restored[256..].iter().all(|value| value.is_nan()), "{format}");
    }
}

#[test]
fn a_small_update_changes_few_codes() {
    let before = weights(5, 256 * 256);
    let after: Vec<f32> = before.iter().zip(weights(6, before.len())).map(|(old, by)| old + 1e-4 * by).collect();
    let codes = |values: &[f32]| -> Vec<u8> {
        quantize(Format::Q4K, values, 256)
            .chunks(144)
            .flat_map(|bytes| Block::unpack(Format::Q4K, bytes).codes)
            .collect()
    };
    let changed = codes(&before).iter().zip(codes(&after)).filter(|&(&old, new)| old != new).count();
    assert!((1..before.len() / 200).contains(&changed), "{changed}");
}
