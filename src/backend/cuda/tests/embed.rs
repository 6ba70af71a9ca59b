//! The engine's embedding.

use super::super::ops::{Embed, Epilogue, MatrixShape};
use super::matmul::{check_folded_norm, load_matrix, poisoned_stream};
use super::*;

#[test]
#[ignore = "needs a GPU"]
fn every_row_of_an_embedding_starts_the_stream() {
    const VOCAB: usize = 203;
    // Every row of every band, out of order. The wider streams take a block more than one round.
    let ids: Vec<u32> = (0..VOCAB as u32).map(|index| index * 64 % VOCAB as u32).collect();
    let cases = [(Format::Native, 1088, 12.0), (Format::Q8K, 576, 1.0), (Format::Q6K, 1088, 12.0)];
    assert!(FORMATS.iter().all(|format| cases.iter().any(|case| case.0 == format.for_vocabulary())));
    let checks = Checks::default();
    for rig in Rig::each_in_both_precisions() {
        let kernels = cases
            .map(|(format, hidden, multiplier)| Embed::new(&rig.compiler, hidden, format.into(), multiplier, false));
        for ((format, hidden, multiplier), embed) in cases.into_iter().zip(kernels) {
            let shape = MatrixShape { format: format.into(), epilogue: Epilogue::Store, rows: VOCAB, columns: hidden };
            let (embedding, values) = load_matrix(&rig, shape, &noise(1, VOCAB * hidden, 0.05));
            let (norm, stream) = (noise(2, hidden, 1.0), poisoned_stream(&rig, (ids.len() + 1) * hidden));
            embed.run(&rig.gpu, embedding, rig.put(&ids), rig.put(&norm), stream).unwrap();
            let rows = ids.iter().flat_map(|&id| &values[id as usize * hidden..][..hidden]);
            let expected: Vec<f32> = rows.map(|value| value * multiplier).collect();
            let what = format!("{format}, {rig}");
            checks.same_bits(&what, &rig.get(stream.residual.first(expected.len())), &expected);
            check_folded_norm(&rig, &checks, &what, stream, ids.len(), &norm);
        }
    }
}
