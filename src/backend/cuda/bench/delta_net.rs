//! Times DeltaNet's kernels.

use anyhow::Result;

use super::{GROUP_ROWS, KernelBench, Workbench};
use crate::backend::cuda::ops::{
    Chunked, DecodeBatch, DecodeRow, DeltaDecode, DeltaNet, DeltaPass, DeltaRows, DeltaScratch, DeltaVectors,
    DeltaWeights, Fed, SlotSpan, StatePool, logits_stride,
};
use crate::backend::cuda::runtime::{Buffer, Carver, Half};
use crate::backend::cuda::waves::Waves;
use crate::backend::draft::DraftLimit;
use crate::backend::{BURST_STEPS, KvCache, Packed, Paged, SharedPrompt};
use crate::model::DeltaNetSpec;
use crate::sequence::Sequence;

/// Seconds for one layer.
pub struct DeltaDecodeTiming {
    /// Of the states in 16 bits.
    pub bytes: usize,
    pub step: f64,
    /// Each row feeds `FED_WITH_DRAFTS` tokens.
    pub step_with_drafts: f64,
    /// Once a burst.
    pub fold: f64,
}

const FED_WITH_DRAFTS: usize = 4;

impl Workbench {
    fn carve_noise<T>(&self, carve: impl Fn(&mut Carver) -> T) -> Result<T> {
        let halves = Carver::measure(&carve).div_ceil(size_of::<Half>()).next_multiple_of(8);
        Ok(carve(&mut Carver::new(self.random_half(halves)?.cast())))
    }

    fn delta_weights(&self, spec: DeltaNetSpec) -> Result<DeltaWeights> {
        Ok(DeltaVectors {
            conv: self.random_f32(spec.conv_width() * spec.conv_taps)?,
            decay: self.random_f32(2 * spec.value_heads)?,
            norm: self.random_f32(spec.value_dim)?,
        })
    }
}

impl KernelBench {
    /// In the middle of a burst, where each row has a state of its own.
    pub fn delta_decode(&self, spec: DeltaNetSpec, rows: usize) -> Result<DeltaDecodeTiming> {
        let (bench, draft) = (self.workbench()?, DraftLimit::Auto.tokens());
        let (gpu, layers, slots) = (&bench.gpu, self.config.delta_net_layers(), FED_WITH_DRAFTS * rows);
        let decode = DeltaDecode::new(&self.compiler, spec, self.config.norm_eps, draft);
        let pool = bench.carve_noise(|carver| StatePool::carve(carver, spec, [layers, rows, rows], draft))?;
        let cache = |slot| KvCache { own: Paged { tokens: 1, pages: &[], slot }, ..KvCache::default() };
        pool.start_burst(gpu, (0..rows as u32).map(cache), rows)?;
        let row = DecodeRow { own_tokens: 1 + BURST_STEPS as u32 / 2, steps_left: 1, ..DecodeRow::default() };
        let progress = bench.put(&vec![row; rows])?;
        let span = |first| SlotSpan { first, count: FED_WITH_DRAFTS as u32 };
        let spans = bench.put(&Vec::from_iter((0..slots as u32).step_by(FED_WITH_DRAFTS).map(span)))?;
        let projected = bench.random_f32(slots * logits_stride(spec.projected_width()))?;
        let (weights, gated) = (bench.delta_weights(spec)?, gpu.allocate(slots * spec.value_width())?);
        let time_steps = |fed| {
            let batch = DecodeBatch { rows: progress, tables: Buffer::default(), fed };
            let step = |index| decode.step(gpu, projected, batch, pool.layer(index, weights), gated);
            bench.seconds(|| (0..layers).try_for_each(step))
        };
        Ok(DeltaDecodeTiming {
            bytes: rows * spec.state_elements() * size_of::<Half>(),
            step: time_steps(Fed::Alone)? / layers as f64,
            step_with_drafts: time_steps(Fed::WithDrafts { spans, slots })? / layers as f64,
            fold: bench.seconds(|| decode.fold(gpu, progress, pool))? / layers as f64,
        })
    }

    /// The seconds of the learner's forward and backward pass, without the two products.
    pub fn delta_net(&self, spec: DeltaNetSpec, groups: usize, [prompt, length]: [usize; 2]) -> Result<[f64; 2]> {
        let (bench, kernels) = (self.workbench()?, DeltaNet::new(&self.compiler, spec, self.config.norm_eps));
        let (prompt, mut answer) = (vec![0; prompt], Sequence::default());
        (0..length).for_each(|_| answer.push_sampled(0, 0.0));
        let packed = Packed::new(&vec![SharedPrompt { prompt: &prompt, sequences: vec![&answer; GROUP_ROWS] }; groups]);
        let (gpu, count, slots) = (&bench.gpu, packed.rows(), packed.segments.len());
        let rows = gpu.carve(|carver| DeltaRows::carve(carver, spec, count, spec.projected_width()))?;
        let scratch = gpu.carve(|carver| DeltaScratch::carve(carver, spec, slots, count))?;
        let room = gpu.carve(|carver| Chunked::carve(carver, count))?;
        let chunked = room.upload(gpu, Waves::new(&packed.segments, slots))?;
        let pass = DeltaPass { chunked: &chunked, weights: bench.delta_weights(spec)?, rows };
        let (d_weights, d_gated) = (bench.delta_weights(spec)?.map(Some), gpu.allocate(rows.gated.len())?);
        // The backward pass overwrites its inputs.
        let noise = bench.random_half(rows.projected.len())?;
        let refill = || gpu.copy(noise, rows.projected).and(gpu.copy(noise.first(d_gated.len()), d_gated));
        let forward = || refill().and(kernels.forward(gpu, pass, scratch));
        let backward = || forward().and(kernels.backward(gpu, pass, d_gated, scratch, d_weights));
        let [refill, forward, backward] = [bench.seconds(refill)?, bench.seconds(forward)?, bench.seconds(backward)?];
        Ok([forward - refill, backward - forward])
    }
}
