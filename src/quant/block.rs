//! Where ggml keeps each field of a block. `kernels/ggml_blocks.cuh` describes the same layouts.

use half::f16;

use super::Format;

/// A K-quant's block with its bit fields spread out.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub format: Format,
    /// A group's scale and min are whole multiples of these.
    pub scale_unit: f32,
    pub min_unit: f32,
    /// The 16 scales, then the 16 mins; formats with fewer groups leave the rest at zero. Scales may be negative.
    pub multiples: [u8; 32],
    pub codes: [u8; Format::BLOCK],
}

/// Where the mins begin in `Block::multiples`.
pub const MINS: usize = 16;

/// Fields of `width` bits. They fill the lowest bits of `run` bytes, then those bytes' next bits, and so on.
#[derive(Clone, Copy)]
struct Plane {
    offset: usize,
    width: usize,
    run: usize,
}

const fn plane(offset: usize, width: usize, run: usize) -> Plane {
    Plane { offset, width, run }
}

/// Planes are listed from a value's lowest bits to its highest.
struct Fields {
    codes: &'static [Plane],
    scale_unit: usize,
}

const Q3_SCALES: &[Plane] = &[plane(96, 4, 8), plane(104, 2, 4)];
const Q3_SCALE_BIAS: u8 = 32;
const Q2_MULTIPLES: &[Plane] = &[plane(0, 4, 16)];
const Q6_SCALES: usize = 192;
const Q8_SUMS: usize = 260;

fn fields(format: Format) -> Fields {
    match format {
        Format::Q8K => Fields { codes: const { &[plane(4, 8, 256)] }, scale_unit: 0 },
        Format::Q6K => Fields { codes: const { &[plane(0, 4, 64), plane(128, 2, 32)] }, scale_unit: 208 },
        Format::Q5K => Fields { codes: const { &[plane(48, 4, 32), plane(16, 1, 32)] }, scale_unit: 0 },
        Format::Q4K => Fields { codes: const { &[plane(16, 4, 32)] }, scale_unit: 0 },
        Format::Q3K => Fields { codes: const { &[plane(32, 2, 32), plane(0, 1, 32)] }, scale_unit: 108 },
        Format::Q2K => Fields { codes: const { &[plane(16, 2, 32)] }, scale_unit: 80 },
        Format::Q8_0 => Fields { codes: const { &[plane(2, 8, 32)] }, scale_unit: 0 },
        Format::Q5_0 => Fields { codes: const { &[plane(6, 4, 16), plane(2, 1, 1)] }, scale_unit: 0 },
        Format::Q5_1 => Fields { codes: const { &[plane(8, 4, 16), plane(4, 1, 1)] }, scale_unit: 0 },
        Format::Q4_0 => Fields { codes: const { &[plane(2, 4, 16)] }, scale_unit: 0 },
        Format::Q4_1 => Fields { codes: const { &[plane(4, 4, 16)] }, scale_unit: 0 },
        Format::Native => panic!("native weights have no blocks"),
    }
}

impl Plane {
    /// The first byte and the bit position of each run of values.
    fn runs(self) -> impl Iterator<Item = (usize, usize)> {
        (0..).map(move |index| (self.offset + index * self.width / 8 * self.run, index * self.width % 8))
    }

    fn mask(self) -> u8 {
        u8::MAX >> (8 - self.width)
    }
}

fn write_planes(planes: &[Plane], values: &[u8], bytes: &mut [u8]) {
    let mut low_bits = 0;
    for plane in planes {
        for (run, (start, position)) in values.chunks(plane.run).zip(plane.runs()) {
            for (byte, value) in bytes[start..].iter_mut().zip(run) {
                *byte |= (value >> low_bits & plane.mask()) << position;
            }
        }
        low_bits += plane.width;
    }
}

fn read_planes(planes: &[Plane], bytes: &[u8], values: &mut [u8]) {
    let mut low_bits = 0;
    for plane in planes {
        for (run, (start, position)) in values.chunks_mut(plane.run).zip(plane.runs()) {
            for (value, byte) in run.iter_mut().zip(&bytes[start..]) {
                *value |= (byte >> position & plane.mask()) << low_bits;
            }
        }
        low_bits += plane.width;
    }
}

fn half_at(bytes: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([bytes[offset], bytes[offset + 1]]).to_f32()
}

/// Whether all of a block's values are, which only its floating-point fields decide.
pub fn is_finite(format: Format, block: &[u8]) -> bool {
    let at = fields(format).scale_unit;
    match format {
        Format::Q8K => block.first_chunk().is_some_and(|&scale| f32::from_le_bytes(scale).is_finite()),
        _ => half_at(block, at).is_finite() && (!format.has_min() || half_at(block, at + 2).is_finite()),
    }
}

/// A short block is one group: an f16 scale, an f16 offset if the format has mins, and the codes.
pub fn short_block_values(format: Format, bytes: &[u8]) -> [f32; Format::SHORT_BLOCK] {
    let mut codes = [0; Format::SHORT_BLOCK];
    read_planes(fields(format).codes, bytes, &mut codes);
    let (scale, offset) = (half_at(bytes, 0), if format.has_min() { half_at(bytes, 2) } else { 0.0 });
    let sign_bit = if format == Format::Q8_0 { 0x80 } else { 0 };
    codes.map(|code| scale * (i32::from(code ^ sign_bit) - format.zero_code()) as f32 + offset)
}

impl Block {
    pub fn zeroed(format: Format) -> Self {
        Self { format, scale_unit: 0.0, min_unit: 0.0, multiples: [0; 32], codes: [0; Format::BLOCK] }
    }

    pub fn scale(&self, group: usize) -> f32 {
        self.scale_unit * f32::from(self.multiples[group].cast_signed())
    }

    pub fn min(&self, group: usize) -> f32 {
        self.min_unit * f32::from(self.multiples[MINS + group])
    }

    pub fn values(&self) -> [f32; Format::BLOCK] {
        let (size, zero) = (self.format.group(), self.format.zero_code() as f32);
        let mut values = [0.0; Format::BLOCK];
        for (group, (values, codes)) in values.chunks_mut(size).zip(self.codes.chunks(size)).enumerate() {
            let (scale, min) = (self.scale(group), self.min(group));
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = scale * (f32::from(code) - zero) - min;
            }
        }
        values
    }

    /// `bytes` must be zeros.
    pub fn pack(&self, bytes: &mut [u8]) {
        let Fields { codes, scale_unit } = fields(self.format);
        if self.format == Format::Q8K {
            let signed = self.codes.map(|code| code ^ 0x80);
            bytes[..4].copy_from_slice(&self.scale(0).to_le_bytes());
            write_planes(codes, &signed, bytes);
            for (sum, codes) in bytes[Q8_SUMS..].as_chunks_mut().0.iter_mut().zip(signed.chunks(16)) {
                *sum = codes.iter().map(|code| i16::from(code.cast_signed())).sum::<i16>().to_le_bytes();
            }
            return;
        }
        write_planes(codes, &self.codes, bytes);
        bytes[scale_unit..][..2].copy_from_slice(&f16::from_f32(self.scale_unit).to_le_bytes());
        if self.format.has_min() {
            bytes[scale_unit + 2..][..2].copy_from_slice(&f16::from_f32(self.min_unit).to_le_bytes());
        }
        match self.format {
            Format::Q6K => bytes[Q6_SCALES..][..MINS].copy_from_slice(&self.multiples[..MINS]),
            Format::Q3K => {
                write_planes(Q3_SCALES, &self.multiples.map(|scale| scale.wrapping_add(Q3_SCALE_BIAS))[..MINS], bytes);
            }
            Format::Q2K => write_planes(Q2_MULTIPLES, &self.multiples, bytes),
            // Six bits each: groups 0 to 3 lie whole, under the top two bits of groups 4 to 7.
            _ => {
                for (kind, multiples) in self.multiples.chunks(MINS).enumerate() {
                    for group in 0..4 {
                        bytes[4 + 4 * kind + group] = multiples[group] | multiples[group + 4] >> 4 << 6;
                        bytes[12 + group] |= (multiples[group + 4] & 15) << (4 * kind);
                    }
                }
            }
        }
    }

    pub fn unpack(format: Format, bytes: &[u8]) -> Self {
        let Fields { codes, scale_unit } = fields(format);
        let mut block = Self::zeroed(format);
        read_planes(codes, bytes, &mut block.codes);
        if format == Format::Q8K {
            block.codes = block.codes.map(|code| code ^ 0x80);
            block.scale_unit = f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
            block.multiples[0] = 1;
            return block;
        }
        block.scale_unit = half_at(bytes, scale_unit);
        if format.has_min() {
            block.min_unit = half_at(bytes, scale_unit + 2);
        }
        match format {
            Format::Q6K => block.multiples[..MINS].copy_from_slice(&bytes[Q6_SCALES..][..MINS]),
            Format::Q3K => {
                read_planes(Q3_SCALES, bytes, &mut block.multiples[..MINS]);
                block.multiples[..MINS].iter_mut().for_each(|scale| *scale = scale.wrapping_sub(Q3_SCALE_BIAS));
            }
            Format::Q2K => read_planes(Q2_MULTIPLES, bytes, &mut block.multiples),
            _ => {
                for (kind, multiples) in block.multiples.chunks_mut(MINS).enumerate() {
                    for group in 0..4 {
                        let shared = bytes[4 + 4 * kind + group];
                        multiples[group] = shared & 63;
                        multiples[group + 4] = bytes[12 + group] >> (4 * kind) & 15 | shared >> 6 << 4;
                    }
                }
            }
        }
        block
    }
}
