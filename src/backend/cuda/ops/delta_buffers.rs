//! What DeltaNet's kernels read and write; see delta_net.cuh and delta_chunk.cuh.

use std::ops::Range;

use anyhow::Result;

use crate::backend::cuda::runtime::{Buffer, Carver, Gpu, Half, device_struct};
use crate::backend::cuda::waves::{Wave, Waves};
use crate::model::DeltaNetSpec;

device_struct! {
    pub struct DeltaSegment {
        pub start: u32,
        pub rows: u32,
        pub source: u32,
        pub target: u32,
        pub prefix_end: u32,
        pub prefix_rows: u32,
        pub first_follower: u32,
        pub followers: u32,
        pub gradient_slot: u32,
        pub adds_gradient: u32,
        pub follower_slots: u32,
    }
}

device_struct! {
    pub struct DeltaChunk {
        pub segment: u32,
        pub offset: u32,
    }
}

device_struct! {
    pub struct DeltaGates {
        beta: f32,
        log_decay: f32,
        from_start: f32,
        to_end: f32,
    }
}

impl DeltaSegment {
    /// In place of a slot. It is -1 to the kernels.
    pub const NONE: u32 = u32::MAX;

    /// From a state of zeros, and with nothing after it.
    pub fn alone(rows: &Range<usize>) -> Self {
        Self {
            start: rows.start as u32,
            rows: rows.len() as u32,
            source: Self::NONE,
            target: Self::NONE,
            gradient_slot: Self::NONE,
            ..bytemuck::Zeroable::zeroed()
        }
    }
}

impl DeltaChunk {
    pub const ROWS: usize = 64;
}

/// One slot's, in one layer: an f32 state and a 16-bit window.
pub fn layer_state_bytes(spec: DeltaNetSpec) -> usize {
    spec.state_elements() * size_of::<f32>() + spec.window_elements() * size_of::<Half>()
}

/// One layer's vectors, or what stands for each.
#[derive(Clone, Copy)]
pub struct DeltaVectors<T> {
    /// `[conv_width, taps]`
    pub conv: T,
    /// `[2, value_heads]`: `A_log`, then `dt_bias`.
    pub decay: T,
    /// `[value_dim]`
    pub norm: T,
}

impl<T> DeltaVectors<T> {
    pub fn map<U>(self, change: impl Fn(T) -> U) -> DeltaVectors<U> {
        DeltaVectors { conv: change(self.conv), decay: change(self.decay), norm: change(self.norm) }
    }
}

pub type DeltaWeights = DeltaVectors<Buffer<f32>>;

/// `Waves` on the device, or the room for them.
pub struct Chunked {
    pub(super) rows: usize,
    pub(super) segments: Buffer<DeltaSegment>,
    pub(super) chunks: Buffer<DeltaChunk>,
    pub(super) waves: Vec<Wave>,
}

impl Chunked {
    pub fn carve(carver: &mut Carver, rows: usize) -> Self {
        Self { rows, segments: carver.take(rows), chunks: carver.take(rows), waves: Vec::new() }
    }

    pub fn upload(&self, gpu: &Gpu, Waves { segments, chunks, waves }: Waves) -> Result<Self> {
        Ok(Self {
            rows: segments.iter().map(|segment| segment.rows as usize).sum(),
            segments: gpu.upload(&segments, self.segments)?,
            chunks: gpu.upload(&chunks, self.chunks)?,
            waves,
        })
    }
}

/// What a forward pass over packed rows fills, and the backward pass reads and overwrites.
#[derive(Clone, Copy)]
pub struct DeltaRows {
    /// `[rows, stride]`: the input. The backward pass leaves its gradient there.
    pub projected: Buffer<Half>,
    pub(super) stride: usize,
    /// `[rows, conv_width]`
    pub(super) qkv: Buffer<Half>,
    /// `[rows, value_heads]`
    pub(super) gates: Buffer<DeltaGates>,
    /// `[rows, value_width]`
    pub(super) mixing: Buffer<Half>,
    /// `[rows, value_width]`, before the output norm.
    pub(super) out: Buffer<Half>,
    /// `[rows, value_width]`: the output.
    pub gated: Buffer<Half>,
}

impl DeltaRows {
    pub fn carve(carver: &mut Carver, spec: DeltaNetSpec, rows: usize, stride: usize) -> Self {
        Self {
            projected: carver.take(rows * stride),
            stride,
            qkv: carver.take(rows * spec.conv_width()),
            gates: carver.take(rows * spec.value_heads),
            mixing: carver.take(rows * spec.value_width()),
            out: carver.take(rows * spec.value_width()),
            gated: carver.take(rows * spec.value_width()),
        }
    }

    pub(super) fn first(self, spec: DeltaNetSpec, rows: usize) -> Self {
        Self {
            projected: self.projected.first(rows * self.stride),
            stride: self.stride,
            qkv: self.qkv.first(rows * spec.conv_width()),
            gates: self.gates.first(rows * spec.value_heads),
            mixing: self.mixing.first(rows * spec.value_width()),
            out: self.out.first(rows * spec.value_width()),
            gated: self.gated.first(rows * spec.value_width()),
        }
    }
}

/// The learner's, for whichever layer.
#[derive(Clone, Copy)]
pub struct DeltaScratch {
    pub slots: usize,
    /// `[slots, layer_state_bytes]`
    pub states: Buffer<u8>,
    /// `[slots + rows / DeltaChunk::ROWS + 1, state_elements]` each
    pub(super) boundaries: Buffer<Half>,
    pub(super) d_boundaries: Buffer<Half>,
    /// `[rows, 3, value_width]`
    pub(super) d_heads: Buffer<Half>,
    /// For a vector's gradient.
    pub(super) partials: Buffer<f32>,
}

impl DeltaScratch {
    /// The most blocks that sum parts of the convolution's weights' gradient.
    pub(super) const CONV_PARTS: usize = 128;

    /// `rows` is 0 where no backward pass follows.
    pub fn carve(carver: &mut Carver, spec: DeltaNetSpec, slots: usize, rows: usize) -> Self {
        let boundaries = if rows > 0 { slots + rows / DeltaChunk::ROWS + 1 } else { 0 };
        let conv_partials = rows.min(Self::CONV_PARTS) * spec.conv_width() * spec.conv_taps;
        Self {
            slots,
            states: carver.take(slots * layer_state_bytes(spec)),
            boundaries: carver.take(boundaries * spec.state_elements()),
            d_boundaries: carver.take(boundaries * spec.state_elements()),
            d_heads: carver.take(rows * 3 * spec.value_width()),
            partials: carver.take(conv_partials.max(rows * spec.value_dim.max(2 * spec.value_heads))),
        }
    }
}
