//! Chooses a block's scales. `kernels/quantize.cu` does the same arithmetic in the same order: change both together.
//!
//! The block's units follow from its widest group alone. Each group then tries 16 grids that the block can store
//! exactly, and keeps the one with the least squared error. As no group's choice moves the units, a small change of
//! the weights changes few codes, which is what training on the quantized weights needs.

use std::array;

use half::f16;

use super::Format;
use super::block::{Block, MINS};

const CANDIDATES: usize = 16;
/// A grid with a min is tried centred on its group, and this share of a step to either side.
const SHIFT: f32 = 0.25;

/// Scales are counted in the block's unit. The plain scale of a group is the one whose grid just spans it.
#[derive(Clone, Copy)]
struct Search {
    /// The largest scale or min that the block can store.
    limit: f32,
    /// The plain scale of the widest group.
    widest: f32,
    /// Candidates spread over `count` scales, from the plain one plus `first`.
    first: i32,
    count: usize,
}

fn search(format: Format) -> Search {
    let (limit, widest, first, count) = match format {
        Format::Q8K => (1024.0, 512.0, -2, 16),
        Format::Q6K => (127.0, 115.0, -2, 16),
        Format::Q5K => (63.0, 62.0, -2, 6),
        Format::Q4K => (63.0, 63.0, -4, 6),
        Format::Q3K => (31.0, 31.0, -6, 12),
        Format::Q2K => (15.0, 17.0, -4, 6),
        _ => panic!("{format} is no K-quant"),
    };
    Search { limit, widest, first, count }
}

/// The range of `code - zero_code`.
#[derive(Clone, Copy)]
struct Levels {
    lowest: f32,
    highest: f32,
}

impl Levels {
    fn of(format: Format) -> Self {
        let zero = format.zero_code();
        // Kernels that read Q8_0 negate codes, so -128 stays unused.
        Self { lowest: -zero.min(127) as f32, highest: ((1 << format.bits()) - 1 - zero) as f32 }
    }

    #[inline(always)]
    fn nearest(self, value: f32) -> f32 {
        nearest(value, self.lowest, self.highest)
    }
}

/// Unlike `f32::clamp`, this turns NaN into `lowest`, as the GPU does.
#[inline(always)]
fn bounded(value: f32, lowest: f32, highest: f32) -> f32 {
    let value = if value > lowest { value } else { lowest };
    if value < highest { value } else { highest }
}

/// Rounds to even by adding, which every CPU can do to a vector.
#[inline(always)]
fn nearest(value: f32, lowest: f32, highest: f32) -> f32 {
    const NO_FRACTION: f32 = (3 << 22) as f32;
    (bounded(value, lowest, highest) + NO_FRACTION) - NO_FRACTION
}

fn as_half(value: f32) -> f32 {
    f16::from_f32(bounded(value, -65504.0, 65504.0)).to_f32()
}

#[inline(always)]
fn inverse(value: f32) -> f32 {
    if value == 0.0 { 0.0 } else { 1.0 / value }
}

/// How far a group reaches to each side of zero.
#[derive(Clone, Copy, Default)]
struct Reach {
    below: f32,
    above: f32,
}

impl Reach {
    fn of(values: &[f32]) -> Self {
        let (low, high) = values.iter().fold((0.0, 0.0), |(low, high), &value| {
            (if value < low { value } else { low }, if value > high { value } else { high })
        });
        Self { below: f32::abs(low), above: high }
    }

    fn plain_scale(self, format: Format) -> f32 {
        let levels = Levels::of(format);
        if format.has_min() {
            (self.below + self.above) / levels.highest
        } else {
            self.below.max(self.above) / -levels.lowest
        }
    }
}

pub fn fit(format: Format, values: &[f32; Format::BLOCK]) -> Block {
    let (size, levels, search) = (format.group(), Levels::of(format), search(format));
    let mut reaches = [Reach::default(); MINS];
    for (reach, values) in reaches.iter_mut().zip(values.chunks(size)) {
        *reach = Reach::of(values);
    }
    let mut block = Block::zeroed(format);
    let scale_unit = reaches.iter().map(|reach| reach.plain_scale(format)).fold(0.0, f32::max) / search.widest;
    block.scale_unit = if format == Format::Q8K { scale_unit } else { as_half(scale_unit) };
    if format.has_min() {
        block.min_unit = as_half(reaches.iter().map(|reach| reach.below).fold(0.0, f32::max) / search.limit);
    }

    for (group, values) in values.chunks(size).enumerate() {
        let (scale, min) = best_multiples(&block, reaches[group], values);
        if format == Format::Q8K {
            (block.scale_unit, block.multiples[0]) = (stored_scale(&block, scale), 1);
        } else {
            (block.multiples[group], block.multiples[MINS + group]) = ((scale as i8).cast_unsigned(), min as u8);
        }
        let (to_levels, min, zero) = (inverse(block.scale(group)), block.min(group), format.zero_code() as f32);
        for (code, value) in block.codes[group * size..].iter_mut().zip(values) {
            *code = (levels.nearest((value + min) * to_levels) + zero) as u8;
        }
    }
    // The search's clamps turn NaN into a number, which would hide a diverged run.
    if values.iter().any(|value| value.is_nan()) {
        block.scale_unit = f32::NAN;
    }
    block
}

/// A `q8_k` scale is kept to what f16 holds, so that a Q8_0 export loses nothing.
#[inline(always)]
fn stored_scale(block: &Block, multiple: f32) -> f32 {
    let scale = block.scale_unit * multiple;
    if block.format == Format::Q8K { as_half(scale) + 0.0 } else { scale }
}

/// The scale and min of one group, in the block's units.
fn best_multiples(block: &Block, reach: Reach, values: &[f32]) -> (f32, f32) {
    let (format, min_unit) = (block.format, block.min_unit);
    let (levels, Search { limit, first, count, .. }) = (Levels::of(format), search(format));
    let plain = nearest(reach.plain_scale(format) * inverse(block.scale_unit), 0.0, 2.0 * limit);
    // Without a min the grid is longer below zero, so that side goes to the largest weight.
    let sign = if !format.has_min() && reach.above > reach.below { -1.0 } else { 1.0 };
    let multiples: [f32; CANDIDATES] = array::from_fn(|candidate| {
        sign * nearest(plain + (first + (candidate * count / CANDIDATES) as i32) as f32, 0.0, limit)
    });
    let scales = multiples.map(|multiple| stored_scale(block, multiple));
    let to_min_units = inverse(min_unit);
    let mins: [f32; CANDIDATES] = array::from_fn(|candidate| {
        let (scale, shift) = (scales[candidate], SHIFT * ((candidate % 3) as f32 - 1.0));
        let uncovered = reach.below + reach.above - levels.highest * scale;
        min_unit * nearest((reach.below - 0.5 * uncovered + shift * scale) * to_min_units, 0.0, limit)
    });
    let (sums, squares) = residuals(values, &scales, &mins, levels);

    let size = values.len() as f32;
    let (mut least, mut best) = (f32::MAX, (0.0, 0.0));
    for candidate in 0..CANDIDATES {
        // With the codes held, the best min takes up the mean residual.
        let min = nearest((mins[candidate] - sums[candidate] / size) * to_min_units, 0.0, limit);
        let moved = min_unit * min - mins[candidate];
        let error = squares[candidate] + moved * (2.0 * sums[candidate] + size * moved);
        if error < least {
            (least, best) = (error, (multiples[candidate], min));
        }
    }
    best
}

type Lanes = [f32; CANDIDATES];

/// Each candidate's sum of residuals and of their squares. The candidates are the lanes that the compiler vectorises.
fn residuals(values: &[f32], scales: &Lanes, mins: &Lanes, levels: Levels) -> (Lanes, Lanes) {
    let to_levels = scales.map(inverse);
    let (mut sums, mut squares) = ([0.0; CANDIDATES], [0.0; CANDIDATES]);
    for value in values {
        for lane in 0..CANDIDATES {
            let lifted = value + mins[lane];
            let residual = lifted - scales[lane] * levels.nearest(lifted * to_levels[lane]);
            sums[lane] += residual;
            squares[lane] += residual * residual;
        }
    }
    (sums, squares)
}
