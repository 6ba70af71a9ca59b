use candle_core::{Device as Host, Tensor};

use super::super::ops::{
    EngineMatrix, Epilogue, FoldedStream, Matmul, MatrixShape, Output, Quantize, Spill, logits_stride,
};
use super::*;
use crate::quant;

const BATCHES: [usize; 5] = [1, 13, 40, 256, 700];

/// The matrix on the card, and the values that the CPU reads from the same format.
fn load(rig: &Rig, shape: MatrixShape) -> (EngineMatrix, Vec<f32>) {
    let mut values = noise(1, shape.rows * shape.columns, 0.05);
    if shape.format == Format::Native {
        return (EngineMatrix { shape, bytes: rig.put_narrow(&values).cast() }, values);
    }
    values[..shape.columns].fill(0.0);
    values.iter_mut().step_by(997).for_each(|value| *value *= 8.3);
    let (matrix, blocks) =
        (EngineMatrix { shape, bytes: rig.poisoned(shape.bytes()) }, rig.poisoned(Quantize::block_bytes(shape)));
    let quantizer = Quantize::new(&rig.compiler, shape.format);
    quantizer.run(&rig.gpu, rig.put(&values), blocks, matrix).unwrap();
    let expected = quant::quantize(shape.format, &values, shape.columns);
    assert!(rig.get(blocks) == expected, "{shape:?}: the GPU's blocks differ from the CPU's");
    let (unpacked, expected) = (rig.poisoned(values.len()), quant::dequantize(shape.format, &expected, shape.columns));
    quantizer.dequantize(&rig.gpu, matrix, unpacked).unwrap();
    assert_close(&format!("{shape:?} unpacked"), &rig.get_narrow(unpacked), &expected, BF16_ERROR);
    (matrix, expected)
}

fn check(rig: &Rig, matmul: &Matmul, spill: Spill, shape: MatrixShape) {
    let MatrixShape { rows, columns, epilogue, .. } = shape;
    let (matrix, weights) = load(rig, shape);
    let weights = Tensor::from_vec(weights, (rows, columns), &Host::Cpu).unwrap().t().unwrap();
    let squares =
        |values: &[f32]| values.chunks(64).map(|run| run.iter().map(|value| value * value).sum()).collect::<Vec<f32>>();
    for tokens in BATCHES {
        let what = format!("{shape:?} at {tokens} tokens, {:?}", rig.compiler.target);
        let input = noise(2, tokens * columns, 1.0);
        let products = Tensor::from_slice(&input, (tokens, columns), &Host::Cpu).unwrap().matmul(&weights).unwrap();
        let products: Vec<Vec<f32>> = products.to_vec2().unwrap();
        let run = |stream, output| matmul.run(&rig.gpu, matrix, tokens, stream, output, spill).unwrap();
        if epilogue == Epilogue::Residual {
            let (before, norm, len) = (noise(3, tokens * rows, 1.0), noise(4, rows, 1.0), tokens * rows);
            let stream = FoldedStream {
                residual: rig.put(&before),
                weighted: rig.poisoned(len),
                squares: rig.poisoned(len / 64),
            };
            run(stream, Output::Residual { input: rig.put_narrow(&input), next_norm: rig.put(&norm) });
            let after: Vec<f32> =
                products.iter().flatten().zip(before).map(|(product, before)| product + before).collect();
            let weighted: Vec<f32> =
                after.iter().zip(norm.iter().cycle()).map(|(value, norm)| value * norm / 16.0).collect();
            assert_close(&what, &rig.get(stream.residual), &after, BF16_ERROR);
            assert_close(&what, &rig.get_narrow(stream.weighted), &weighted, BF16_ERROR);
            assert_close(&what, &rig.get(stream.squares), &squares(&after), BF16_ERROR);
            continue;
        }
        let weighted: Vec<f32> = input.iter().map(|value| value / 16.0).collect();
        let stream = FoldedStream {
            residual: rig.put(&input),
            weighted: rig.put_narrow(&weighted),
            squares: rig.put(&squares(&input)),
        };
        let normed = products.iter().zip(input.chunks(columns)).map(|(products, input)| {
            let root = (squares(input).iter().sum::<f32>() / columns as f32).sqrt();
            products.iter().map(|product| product / root).collect::<Vec<f32>>()
        });
        if epilogue == Epilogue::SwiGlu {
            let activated = rig.poisoned(tokens * rows / 2);
            run(stream, Output::SwiGlu(activated));
            let gated =
                |row: Vec<f32>| (0..rows / 2).map(move |at| row[at] / (1.0 + (-row[at]).exp()) * row[rows / 2 + at]);
            assert_close(&what, &rig.get_narrow(activated), &normed.flat_map(gated).collect::<Vec<_>>(), BF16_ERROR);
        } else {
            let sums = rig.poisoned(tokens * logits_stride(rows));
            run(stream, Output::Accumulate(sums));
            let sums: Vec<f32> =
                rig.get(sums).chunks(logits_stride(rows)).flat_map(|row| row[..rows].to_vec()).collect();
            assert_close(&what, &sums, &normed.flatten().collect::<Vec<_>>(), BF16_ERROR);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_format_and_epilogue_matches_dequantize_then_multiply() {
    for rig in Rig::each() {
        let matmul = Matmul::new(&rig.compiler, 1e-6, 1.0);
        let spill = rig.gpu.carve(|carver| Spill::carve(carver, rig.compiler.target)).unwrap();
        let mut shapes = Vec::new();
        for format in [Format::Native].into_iter().chain(Format::QUANTIZED) {
            for (epilogue, rows) in
                [(Epilogue::Accumulate, 2203), (Epilogue::Residual, 576), (Epilogue::SwiGlu, 2 * 1088)]
            {
                shapes.extend([576, 1024].map(|columns| MatrixShape { format, epilogue, rows, columns }));
            }
        }
        shapes.iter().for_each(|&shape| drop(BATCHES.map(|tokens| matmul.prepare(shape, tokens))));
        shapes.into_iter().for_each(|shape| check(&rig, &matmul, spill, shape));
    }
}
