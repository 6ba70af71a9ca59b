//! The formats that an engine can hold its weights in.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Format {
    // The trainer's own 16-bit weights.
    #[default]
    Native,
    Q8K,
    Q6K,
    Q5K,
    Q4K,
    Q3K,
    Q2K,
    // ggml's older formats, with short blocks. They are only ever read, from a GGUF.
    Q8_0,
    Q5_0,
    Q5_1,
    Q4_0,
    Q4_1,
}

impl Format {
    pub const QUANTIZED: [Self; 6] = [Self::Q8K, Self::Q6K, Self::Q5K, Self::Q4K, Self::Q3K, Self::Q2K];
    pub const SHORT: [Self; 5] = [Self::Q8_0, Self::Q5_0, Self::Q5_1, Self::Q4_0, Self::Q4_1];
    /// Weights in one K-quant block. A row is padded with zeros to a whole number of blocks.
    pub const BLOCK: usize = 256;
    pub const SHORT_BLOCK: usize = 32;

    pub fn is_k_quant(self) -> bool {
        Self::QUANTIZED.contains(&self)
    }

    pub fn block_weights(self) -> usize {
        if Self::SHORT.contains(&self) { Self::SHORT_BLOCK } else { Self::BLOCK }
    }

    /// Bits in one weight's code.
    pub fn bits(self) -> usize {
        match self {
            Self::Native => 16,
            Self::Q8K | Self::Q8_0 => 8,
            Self::Q6K => 6,
            Self::Q5K | Self::Q5_0 | Self::Q5_1 => 5,
            Self::Q4K | Self::Q4_0 | Self::Q4_1 => 4,
            Self::Q3K => 3,
            Self::Q2K => 2,
        }
    }

    pub fn block_bytes(self) -> usize {
        match self {
            Self::Native => 512,
            Self::Q8K => 292,
            Self::Q6K => 210,
            Self::Q5K => 176,
            Self::Q4K => 144,
            Self::Q3K => 110,
            Self::Q2K => 84,
            Self::Q8_0 => 34,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
        }
    }

    pub fn row_bytes(self, columns: usize) -> usize {
        columns.div_ceil(self.block_weights()) * self.block_bytes()
    }

    /// Weights that share a scale.
    pub fn group(self) -> usize {
        match self {
            Self::Native | Self::Q8K => Self::BLOCK,
            Self::Q5K | Self::Q4K => 32,
            Self::Q6K | Self::Q3K | Self::Q2K => 16,
            Self::Q8_0 | Self::Q5_0 | Self::Q5_1 | Self::Q4_0 | Self::Q4_1 => Self::SHORT_BLOCK,
        }
    }

    /// A weight is `scale * code - min` if so, and otherwise `scale * (code - zero_code)`.
    pub fn has_min(self) -> bool {
        matches!(self, Self::Q5K | Self::Q4K | Self::Q2K | Self::Q5_1 | Self::Q4_1)
    }

    pub fn zero_code(self) -> i32 {
        if self.has_min() { 0 } else { 1 << (self.bits() - 1) }
    }

    /// The format of the embedding and the head when the layers take this one. docs/quantization.md has the
    /// measurements.
    pub fn for_vocabulary(self) -> Self {
        match self {
            Self::Native => self,
            Self::Q8K | Self::Q6K => Self::Q8K,
            _ => Self::Q6K,
        }
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Native => formatter.write_str("native"),
            _ if self.is_k_quant() => write!(formatter, "q{}_k", self.bits()),
            _ => write!(formatter, "q{}_{}", self.bits(), u8::from(self.has_min())),
        }
    }
}
