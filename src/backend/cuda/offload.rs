//! The optimizer's state in pinned host memory. An update streams it through the card, in chunks.
//!
//! Only the start of each array is on the host, and `Trained::adam` holds the rest. What the passes read in f32 stays
//! on the card: the vectors, which come last, and an adapter's weights.

use std::array;
use std::ops::Range;

use anyhow::{Context, Result};

use super::ops::{AdamState, AdamW};
use super::runtime::{Buffer, Carver, Gpu, HostBuffer};
use crate::backend::{AdamStep, OptimizerPlace, Setup, StatePart};

/// Copies of 8 MiB run at the bus's full rate.
const LARGEST_CHUNK: usize = 2 << 20;
/// Keeps every chunk aligned as the arena's buffers are.
const CHUNK_ALIGNMENT: usize = 64;

/// In the order of `StatePart`. Each is empty where all of its array is on the card.
#[derive(Clone, Copy, Default)]
pub struct HostState([HostBuffer; 3]);

/// In the arena: for each of the `Gpu`'s side streams, one chunk of each array.
#[derive(Clone, Copy)]
pub struct Staging {
    chunk: usize,
    by_stream: [[Buffer<f32>; 3]; Gpu::SIDE_STREAMS],
}

impl Staging {
    pub fn carve(carver: &mut Carver, setup: &Setup) -> Self {
        let [.., streamed] = HostState::elements(setup);
        let chunk = streamed.div_ceil(2 * Gpu::SIDE_STREAMS).next_multiple_of(CHUNK_ALIGNMENT).min(LARGEST_CHUNK);
        Self { chunk, by_stream: array::from_fn(|_| array::from_fn(|_| carver.take(chunk))) }
    }
}

impl HostState {
    /// How much of each array is on the host.
    pub fn elements(setup: &Setup) -> [usize; 3] {
        if setup.training.is_none() || setup.memory.optimizer != OptimizerPlace::Host {
            return [0; 3];
        }
        let matrices = setup.trained_layout().matrix_elements();
        [if setup.lora().is_some() { 0 } else { matrices }, matrices, matrices]
    }

    pub fn pin(gpu: &Gpu, setup: &Setup) -> Result<Self> {
        let [weights, first_moment, second_moment] = Self::elements(setup).map(|len| {
            gpu.pin(len).context("the optimizer's state does not fit in host memory; see `memory.optimizer`")
        });
        Ok(Self([weights?, first_moment?, second_moment?]))
    }

    pub fn part(self, part: StatePart) -> HostBuffer {
        self.0[part as usize]
    }

    /// The whole array, whose end is in `on_card`.
    pub fn read(self, gpu: &Gpu, on_card: AdamState, part: StatePart, into: &mut [f32]) -> Result<()> {
        let (start, end) = into.split_at_mut(self.part(part).len());
        gpu.read_host(self.part(part), start)?;
        gpu.download_into(arrays(on_card)[part as usize], end)
    }

    pub fn write(self, gpu: &Gpu, on_card: AdamState, part: StatePart, offset: usize, values: &[f32]) -> Result<()> {
        let on_host = self.part(part);
        let (start, end) = values.split_at(on_host.len().saturating_sub(offset).min(values.len()));
        if !start.is_empty() {
            gpu.write_host(start, on_host.slice(offset, start.len()))?;
        }
        if !end.is_empty() {
            gpu.upload(end, arrays(on_card)[part as usize].skip(offset.saturating_sub(on_host.len())))?;
        }
        Ok(())
    }

    /// AdamW treats each element alone, so the chunks change no bit.
    pub fn update(
        self,
        gpu: &Gpu,
        adamw: &AdamW,
        on_card: AdamState,
        staging: Staging,
        gradient: Buffer<f32>,
        step: AdamStep,
    ) -> Result<()> {
        let update = |range: Range<usize>, staged: [Buffer<f32>; 3]| {
            let (start, len) = (range.start, range.len());
            let is_on_host = |part: usize| start < self.0[part].len();
            let streamed = || (0..3).filter(|&part| is_on_host(part));
            let [weights, first_moment, second_moment] = array::from_fn(|part| {
                if is_on_host(part) { staged[part] } else { arrays(on_card)[part].skip(start - self.0[part].len()) }
            });
            let decayed = on_card.decayed.saturating_sub(start);
            let state = AdamState { weights, first_moment, second_moment, decayed };
            streamed().try_for_each(|part| gpu.copy_from_host(self.0[part].slice(start, len), staged[part]))?;
            adamw.update(gpu, state, gradient.slice(start, len), step)?;
            streamed().try_for_each(|part| gpu.copy_to_host(staged[part], self.0[part].slice(start, len)))
        };
        let streamed = self.part(StatePart::SecondMoment).len();
        if streamed > 0 {
            let chunks = (0..streamed).step_by(staging.chunk).map(|start| start..streamed.min(start + staging.chunk));
            gpu.overlap(chunks, |chunk, stream| update(chunk, staging.by_stream[stream]))?;
        }
        update(streamed..gradient.len(), Default::default())
    }
}

fn arrays(state: AdamState) -> [Buffer<f32>; 3] {
    [state.weights, state.first_moment, state.second_moment]
}
