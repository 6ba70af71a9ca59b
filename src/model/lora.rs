//! Folds a LoRA adapter into its base matrix.

use rayon::prelude::*;

/// `base += scale * B A`, with `a` as `[rank, columns]` and `b` as `[rows, rank]`. The sum runs over the rank in
/// ascending order with no fused multiply-add, as on the GPU, so that both quantize the same bits.
pub fn merge_lora(base: &mut [f32], a: &[f32], b: &[f32], rank: usize, scale: f32) {
    let columns = a.len() / rank;
    base.par_chunks_mut(columns).zip(b.par_chunks(rank)).for_each(|(row, factors)| {
        let mut sums = vec![0.0; columns];
        for (factor, a_row) in factors.iter().zip(a.chunks(columns)) {
            sums.iter_mut().zip(a_row).for_each(|(sum, value)| *sum += factor * value);
        }
        row.iter_mut().zip(sums).for_each(|(weight, sum)| *weight += scale * sum);
    });
}
