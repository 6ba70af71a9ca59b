//! A card for tests of single kernels.

use std::fmt;
use std::rc::Rc;

use bytemuck::Pod;
use half::{bf16, f16};

use super::super::runtime::{Buffer, Card, Compiler, Gpu, Half, Target};
use super::cards;
use crate::backend::Precision;

/// As bytes, a NaN in every float format.
pub const POISON: u8 = 0xff;

pub struct Rig {
    pub gpu: Gpu,
    pub compiler: Rc<Compiler>,
    pub precision: Precision,
}

impl Rig {
    /// One for each kernel path, in bf16.
    pub fn each() -> Vec<Self> {
        cards().iter().map(|card| Self::new(card, card.target, Precision::Bf16)).collect()
    }

    pub fn each_in_both_precisions() -> Vec<Self> {
        let both = |card| [Precision::Bf16, Precision::Fp16].map(|precision| Self::new(card, card.target, precision));
        cards().iter().flat_map(both).collect()
    }

    /// The launchers plan for `target`, which may be a smaller card than the one at hand.
    pub fn new(card: &Card, target: Target, precision: Precision) -> Self {
        Self { gpu: Gpu::new(card).unwrap(), compiler: Rc::new(Compiler::new(target, precision).unwrap()), precision }
    }

    pub fn put<T: Pod>(&self, values: &[T]) -> Buffer<T> {
        self.gpu.upload(values, self.gpu.allocate(values.len()).unwrap()).unwrap()
    }

    pub fn put_half(&self, values: &[f32]) -> Buffer<Half> {
        let to_bits = |&value: &f32| match self.precision {
            Precision::Bf16 => bf16::from_f32(value).to_bits(),
            Precision::Fp16 => f16::from_f32(value).to_bits(),
        };
        self.put(&values.iter().map(to_bits).collect::<Vec<_>>())
    }

    /// Full of NaN, so that an element that is never written shows.
    pub fn poisoned<T>(&self, len: usize) -> Buffer<T> {
        self.put(&vec![POISON; len * size_of::<T>()]).cast()
    }

    pub fn is_poisoned<T>(&self, buffer: Buffer<T>) -> bool {
        self.get(buffer.cast::<u8>()).iter().all(|&byte| byte == POISON)
    }

    pub fn get<T: Pod>(&self, buffer: Buffer<T>) -> Vec<T> {
        self.gpu.download(buffer).unwrap()
    }

    pub fn get_half(&self, buffer: Buffer<Half>) -> Vec<f32> {
        let from_bits = |bits| match self.precision {
            Precision::Bf16 => bf16::from_bits(bits).to_f32(),
            Precision::Fp16 => f16::from_bits(bits).to_f32(),
        };
        self.get(buffer).into_iter().map(from_bits).collect()
    }
}

impl fmt::Display for Rig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target { hopper, multiprocessors, .. } = self.compiler.target;
        let path = if hopper { "Hopper" } else { "baseline" };
        write!(formatter, "{path} on {multiprocessors} SMs in {:?}", self.precision)
    }
}
