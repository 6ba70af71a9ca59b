//! A model as the hub stores it: its shape, weights and tokenizer.

mod config;
mod layout;
mod weights;

pub use config::{Config, Family};
pub use layout::{Layout, Role, TensorSpec};
pub use weights::{RandomWeights, Stored, StoredType, WeightSource};
