//! How a recipe or a command asks for a model to be quantized.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Quantization {
    /// All the layers' matrices take this format.
    Uniform(Format),
    /// llama.cpp's `_M` mix: most take this format, and the most sensitive ones more bits.
    Mix(Format),
}

impl Quantization {
    pub const NATIVE: Self = Self::Uniform(Format::Native);
    pub const MIXES: [Self; 3] = [Self::Mix(Format::Q5K), Self::Mix(Format::Q4K), Self::Mix(Format::Q3K)];

    /// Of most of the weights.
    pub fn bits(self) -> usize {
        let (Self::Uniform(format) | Self::Mix(format)) = self;
        format.bits()
    }
}

impl From<Format> for Quantization {
    fn from(format: Format) -> Self {
        Self::Uniform(format)
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uniform(format) => format.fmt(formatter),
            Self::Mix(format) => write!(formatter, "{format}_m"),
        }
    }
}

impl FromStr for Quantization {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = || [Self::NATIVE].into_iter().chain(Format::QUANTIZED.map(Self::Uniform)).chain(Self::MIXES);
        all().find(|known| known.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = all().map(|known| known.to_string()).collect();
            format!("unknown format `{name}`, expected one of {}", names.join(", "))
        })
    }
}

impl TryFrom<String> for Quantization {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl From<Quantization> for String {
    fn from(quantization: Quantization) -> Self {
        quantization.to_string()
    }
}
