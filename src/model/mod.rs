//! A model as the hub stores it: its shape, weights and tokenizer.

mod chat;
mod config;
mod folder;
mod json;
mod layout;
mod lora;
mod rope;
mod save;
mod shards;
#[cfg(test)]
mod tests;
mod tokenizer;
mod weights;

pub use chat::Message;
pub use config::{Config, Family};
pub use folder::Model;
pub use json::JsonFile;
pub use layout::{Layout, Role, TensorSpec};
pub use lora::merge_lora;
pub use rope::Rope;
pub use save::write_safetensors;
pub use tokenizer::Tokenizer;
pub use weights::{RandomWeights, Stored, StoredType, WeightSource};
