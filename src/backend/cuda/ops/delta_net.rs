//! Gated DeltaNet over packed rows, from its first product's output to its last one's input, forward and backward.

use std::ops::Range;

use anyhow::Result;

use super::delta_buffers::DeltaGates;
use super::{
    Chunked, DeltaChunk, DeltaRows, DeltaScratch, DeltaSegment, DeltaVectors, DeltaWeights, SumRows, VectorGradient,
    layer_state_bytes,
};
use crate::backend::cuda::runtime::{Buffer, Compiler, Gpu, Grid, Half, Kernel, Variant, kernels};
use crate::backend::cuda::waves::Wave;
use crate::model::DeltaNetSpec;

kernels! {
    "delta_conv.cu";
    delta_conv(DeltaConvParams {
        projected: Buffer<Half>,
        weights: Buffer<f32>,
        segments: Buffer<DeltaSegment>,
        chunks: Buffer<DeltaChunk>,
        states: Buffer<u8>,
        qkv: Buffer<Half>,
        stride: usize,
    });
    delta_activation_backward(DeltaActivationBackwardParams {
        projected: Buffer<Half>,
        weights: Buffer<f32>,
        segments: Buffer<DeltaSegment>,
        chunks: Buffer<DeltaChunk>,
        gates: Buffer<DeltaGates>,
        d_heads: Buffer<Half>,
        d_sums: Buffer<Half>,
        d_weight_partials: Buffer<f32>,
        stride: usize,
        chunk_count: usize,
    });
    delta_conv_backward(DeltaConvBackwardParams {
        d_sums: Buffer<Half>,
        weights: Buffer<f32>,
        segments: Buffer<DeltaSegment>,
        chunks: Buffer<DeltaChunk>,
        d_projected: Buffer<Half>,
        stride: usize,
    });
}

kernels! {
    "delta_prepare.cu";
    delta_prepare(DeltaPrepareParams {
        projected: Buffer<Half>,
        qkv: Buffer<Half>,
        decay_weights: Buffer<f32>,
        segments: Buffer<DeltaSegment>,
        chunks: Buffer<DeltaChunk>,
        gates: Buffer<DeltaGates>,
        mixing: Buffer<Half>,
        stride: usize,
    });
}

kernels! {
    "delta_scan.cu";
    delta_scan(DeltaScanParams {
        qkv: Buffer<Half>,
        mixing: Buffer<Half>,
        gates: Buffer<DeltaGates>,
        segments: Buffer<DeltaSegment>,
        states: Buffer<u8>,
        out: Buffer<Half>,
    });
    delta_scan_replay(DeltaScanReplayParams {
        qkv: Buffer<Half>,
        mixing: Buffer<Half>,
        gates: Buffer<DeltaGates>,
        segments: Buffer<DeltaSegment>,
        states: Buffer<u8>,
        updates: Buffer<Half>,
        boundaries: Buffer<Half>,
        slots: usize,
    });
    delta_scan_backward(DeltaScanBackwardParams {
        qkv: Buffer<Half>,
        mixing: Buffer<Half>,
        gates: Buffer<DeltaGates>,
        segments: Buffer<DeltaSegment>,
        d_out: Buffer<Half>,
        states: Buffer<u8>,
        d_heads: Buffer<Half>,
        d_boundaries: Buffer<Half>,
        slots: usize,
    });
}

kernels! {
    "delta_chunk_backward.cu";
    delta_chunk_backward(DeltaChunkBackwardParams {
        qkv: Buffer<Half>,
        gates: Buffer<DeltaGates>,
        updates: Buffer<Half>,
        d_out: Buffer<Half>,
        boundaries: Buffer<Half>,
        d_boundaries: Buffer<Half>,
        decay_weights: Buffer<f32>,
        segments: Buffer<DeltaSegment>,
        chunks: Buffer<DeltaChunk>,
        d_heads: Buffer<Half>,
        projected: Buffer<Half>,
        d_decay_partials: Buffer<f32>,
        stride: usize,
        slots: usize,
    });
}

kernels! {
    "delta_norm.cu";
    delta_norm(DeltaNormParams {
        out: Buffer<Half>,
        projected: Buffer<Half>,
        weight: Buffer<f32>,
        gated: Buffer<Half>,
        stride: usize,
        eps: f32,
    });
    delta_norm_backward(DeltaNormBackwardParams {
        out: Buffer<Half>,
        projected: Buffer<Half>,
        weight: Buffer<f32>,
        d_gated: Buffer<Half>,
        d_weight_partials: Buffer<f32>,
        stride: usize,
        rows: usize,
        eps: f32,
    });
}

const CONV_WARPS: usize = 4;

pub struct DeltaNet {
    conv: Kernel<DeltaConvParams>,
    prepare: Kernel<DeltaPrepareParams>,
    scan: Kernel<DeltaScanParams>,
    norm: Kernel<DeltaNormParams>,
    norm_backward: Kernel<DeltaNormBackwardParams>,
    replay: Kernel<DeltaScanReplayParams>,
    scan_backward: Kernel<DeltaScanBackwardParams>,
    chunk_backward: Kernel<DeltaChunkBackwardParams>,
    activation_backward: Kernel<DeltaActivationBackwardParams>,
    conv_backward: Kernel<DeltaConvBackwardParams>,
    sum_rows: SumRows,
    spec: DeltaNetSpec,
    eps: f32,
}

/// One layer's rows.
#[derive(Clone, Copy)]
pub struct DeltaPass<'a> {
    pub chunked: &'a Chunked,
    pub weights: DeltaWeights,
    pub rows: DeltaRows,
}

impl DeltaNet {
    pub const HEAD_DIM: usize = 128;
    pub const TAPS: usize = 4;
    /// Of the value heads. The output norm has this many warps, and the rows of `b` and `a` must fill whole bands.
    pub const HEAD_MULTIPLE: usize = 8;

    pub fn new(compiler: &Compiler, spec: DeltaNetSpec, norm_eps: f32) -> Self {
        let variant = |threads, shared_kib: usize| {
            with_delta_net(Variant::new(threads), spec).define("CHUNK", DeltaChunk::ROWS).shared_bytes(shared_kib << 10)
        };
        let (conv, scan, norm) = (variant(32 * CONV_WARPS, 0), variant(256, 69), variant(32 * Self::HEAD_MULTIPLE, 0));
        Self {
            conv: compiler.kernel(&conv),
            prepare: compiler.kernel(&variant(128, 52)),
            scan: compiler.kernel(&scan),
            norm: compiler.kernel(&norm),
            norm_backward: compiler.kernel(&norm),
            replay: compiler.kernel(&scan),
            scan_backward: compiler.kernel(&scan),
            chunk_backward: compiler.kernel(&variant(256, 99)),
            activation_backward: compiler.kernel(&conv),
            conv_backward: compiler.kernel(&conv),
            sum_rows: SumRows::new(compiler),
            spec,
            eps: output_norm_eps(norm_eps),
        }
    }

    /// For the learner. Fills `DeltaRows::gated`.
    pub fn forward(&self, gpu: &Gpu, pass: DeltaPass<'_>, scratch: DeltaScratch) -> Result<()> {
        self.run(gpu, pass, scratch.states, Buffer::default())
    }

    /// For the engine: also takes each segment's state and window from one of a layer's slots to another.
    pub fn append(&self, gpu: &Gpu, pass: DeltaPass<'_>, states: Buffer<u8>) -> Result<()> {
        self.run(gpu, pass, states, states)
    }

    fn run(&self, gpu: &Gpu, pass: DeltaPass<'_>, states: Buffer<u8>, windows: Buffer<u8>) -> Result<()> {
        let DeltaPass { chunked: chunked @ &Chunked { rows, segments, chunks, .. }, weights, .. } = pass;
        let DeltaRows { projected, stride, qkv, gates, mixing, out, gated } = pass.rows.first(self.spec, rows);
        let params =
            DeltaConvParams { projected, weights: weights.conv, segments, chunks, states: windows, qkv, stride };
        self.conv.launch(gpu, self.conv_grid(chunks.len()), params)?;
        let decay_weights = weights.decay;
        let params = DeltaPrepareParams { projected, qkv, decay_weights, segments, chunks, gates, mixing, stride };
        self.prepare.launch(gpu, self.head_grid(chunks.len()), params)?;
        for launch in chunked.waves.iter().flat_map(|wave| [wave.roots.clone(), wave.answers()]) {
            let params = DeltaScanParams { qkv, mixing, gates, segments: part(segments, &launch), states, out };
            self.scan.launch(gpu, self.head_grid(launch.len()), params)?;
        }
        let params = DeltaNormParams { out, projected, weight: weights.norm, gated, stride, eps: self.eps };
        self.norm.launch(gpu, Grid::line(rows), params)
    }

    /// Overwrites `DeltaRows::projected` with its gradient, and spoils the rest of the rows and `d_gated`. Adds to the
    /// gradients of the vectors that have one.
    pub fn backward(
        &self,
        gpu: &Gpu,
        pass: DeltaPass<'_>,
        d_gated: Buffer<Half>,
        scratch: DeltaScratch,
        d_weights: DeltaVectors<Option<Buffer<f32>>>,
    ) -> Result<()> {
        let (spec, rows) = (self.spec, pass.chunked.rows);
        let pass = DeltaPass { rows: pass.rows.first(spec, rows), ..pass };
        let scratch = DeltaScratch { d_heads: scratch.d_heads.first(rows * 3 * spec.value_width()), ..scratch };
        let d_weights = d_weights.map(|total| VectorGradient { partials: scratch.partials, total });
        let d_out = d_gated.first(rows * spec.value_width());
        self.through_norm(gpu, pass, d_out, d_weights.norm)?;
        for wave in &pass.chunked.waves {
            self.through_states(gpu, pass, wave, d_out, scratch)?;
            self.through_chunks(gpu, pass, &wave.chunks, d_out, scratch)?;
        }
        self.sum_rows.run(gpu, pass.chunked.chunks.len(), d_weights.decay)?;
        self.through_convolution(gpu, pass, scratch.d_heads, d_weights.conv)
    }

    fn through_norm(
        &self,
        gpu: &Gpu,
        pass: DeltaPass<'_>,
        d_gated: Buffer<Half>,
        d_weight: VectorGradient,
    ) -> Result<()> {
        let (DeltaRows { projected, stride, out, .. }, rows, weight) =
            (pass.rows, pass.chunked.rows, pass.weights.norm);
        let (blocks, eps) = (rows.min(SumRows::MAX_ROWS), self.eps);
        let d_weight_partials = d_weight.partials.first(blocks * weight.len());
        let params = DeltaNormBackwardParams { out, projected, weight, d_gated, d_weight_partials, stride, rows, eps };
        self.norm_backward.launch(gpu, Grid::line(blocks), params)?;
        self.sum_rows.run(gpu, blocks, d_weight)
    }

    /// Finds the state at each of a wave's boundaries, and the gradient by it. The updates take the place of `out`.
    fn through_states(
        &self,
        gpu: &Gpu,
        pass: DeltaPass<'_>,
        wave: &Wave,
        d_out: Buffer<Half>,
        DeltaScratch { slots, states, boundaries, d_boundaries, d_heads, .. }: DeltaScratch,
    ) -> Result<()> {
        let DeltaRows { qkv, gates, mixing, out: updates, .. } = pass.rows;
        for launch in [&wave.roots, &wave.answers()] {
            let segments = part(pass.chunked.segments, launch);
            let params = DeltaScanReplayParams { qkv, mixing, gates, segments, states, updates, boundaries, slots };
            self.replay.launch(gpu, self.head_grid(launch.len()), params)?;
        }
        wave.rounds.iter().chain([&wave.roots]).try_for_each(|launch| {
            let segments = part(pass.chunked.segments, launch);
            let params =
                DeltaScanBackwardParams { qkv, mixing, gates, segments, d_out, states, d_heads, d_boundaries, slots };
            self.scan_backward.launch(gpu, self.head_grid(launch.len()), params)
        })
    }

    fn through_chunks(
        &self,
        gpu: &Gpu,
        pass: DeltaPass<'_>,
        chunks: &Range<usize>,
        d_out: Buffer<Half>,
        scratch: DeltaScratch,
    ) -> Result<()> {
        let (DeltaRows { projected, stride, qkv, gates, out, .. }, width) = (pass.rows, pass.weights.decay.len());
        let params = DeltaChunkBackwardParams {
            qkv,
            gates,
            updates: out,
            d_out,
            boundaries: scratch.boundaries,
            d_boundaries: scratch.d_boundaries,
            decay_weights: pass.weights.decay,
            segments: pass.chunked.segments,
            chunks: part(pass.chunked.chunks, chunks),
            d_heads: scratch.d_heads,
            projected,
            d_decay_partials: scratch.partials.slice(chunks.start * width, chunks.len() * width),
            stride,
            slots: scratch.slots,
        };
        self.chunk_backward.launch(gpu, self.head_grid(chunks.len()), params)
    }

    /// The gradient by the convolution's output takes the place of `qkv`.
    fn through_convolution(
        &self,
        gpu: &Gpu,
        pass: DeltaPass<'_>,
        d_heads: Buffer<Half>,
        d_weights: VectorGradient,
    ) -> Result<()> {
        let DeltaRows { projected, stride, qkv: d_sums, gates, .. } = pass.rows;
        let (&Chunked { segments, chunks, .. }, weights) = (pass.chunked, pass.weights.conv);
        let blocks = chunks.len().min(DeltaScratch::CONV_PARTS);
        let params = DeltaActivationBackwardParams {
            projected,
            weights,
            segments,
            chunks,
            gates,
            d_heads,
            d_sums,
            d_weight_partials: d_weights.partials.first(blocks * weights.len()),
            stride,
            chunk_count: chunks.len(),
        };
        self.activation_backward.launch(gpu, self.conv_grid(blocks), params)?;
        self.sum_rows.run(gpu, blocks, d_weights)?;
        let params = DeltaConvBackwardParams { d_sums, weights, segments, chunks, d_projected: projected, stride };
        self.conv_backward.launch(gpu, self.conv_grid(chunks.len()), params)
    }

    fn head_grid(&self, count: usize) -> Grid {
        Grid::new([self.spec.value_heads, count, 1])
    }

    fn conv_grid(&self, chunks: usize) -> Grid {
        Grid::new([chunks, (self.spec.conv_width() / Self::HEAD_DIM).div_ceil(CONV_WARPS), 1])
    }
}

fn part<T>(buffer: Buffer<T>, range: &Range<usize>) -> Buffer<T> {
    buffer.slice(range.start, range.len())
}

/// The kernels leave out the queries' scale; see delta_net.cuh.
pub(super) fn output_norm_eps(norm_eps: f32) -> f32 {
    norm_eps * DeltaNet::HEAD_DIM as f32
}

/// What delta_net.cuh and delta_state.cuh need to know.
pub(super) fn with_delta_net(variant: Variant, spec: DeltaNetSpec) -> Variant {
    variant
        .define("KEY_HEADS", spec.key_heads)
        .define("VALUE_HEADS", spec.value_heads)
        .define("HEAD_DIM", spec.key_dim)
        .define("TAPS", spec.conv_taps)
        .define_f32("L2_EPS", DeltaNetSpec::L2_EPS)
        .define("LAYER_STATE_BYTES", layer_state_bytes(spec))
}
