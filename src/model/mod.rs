//! A model as the hub stores it: its shape, weights and tokenizer.

#[cfg(test)]
mod answer_tests;
mod chat;
mod config;
mod delta_net;
mod family;
mod files;
#[cfg(test)]
pub mod fixture;
mod folder;
mod formats;
mod json;
mod layer;
mod layout;
mod lora;
mod message;
mod mix;
mod naming;
mod overlay;
mod peft;
mod rope;
mod rotary;
mod save;
mod shards;
mod stops;
mod store;
mod tensors;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;
mod weights;

pub use chat::ChatOptions;
pub use config::{Config, Multipliers};
pub use delta_net::DeltaNetSpec;
pub use family::Family;
pub use files::ModelFiles;
pub use folder::Model;
#[cfg(test)]
pub use formats::Prequantized;
pub use formats::{Formats, Rounded, kept_blocks};
pub use json::JsonFile;
pub use layer::{AttentionSpec, Heads, LayerSpec, Mixer, MlpSpec};
pub use layout::{Joined, Layout, TensorSpec};
pub use lora::merge_lora;
pub use message::{FunctionCall, Message, ToolCall, unsupported_part};
pub use naming::Naming;
pub use overlay::Overlay;
pub use peft::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX, PeftFolder};
pub use rope::{Rope, RopeScaling, Yarn};
pub use rotary::{AttentionTemperature, Rotary};
pub use save::write_safetensors;
pub use shards::{hash_of_tensors, map_file};
pub use tensors::{Key, Param, Role, TensorKind};
pub use tokenizer::Tokenizer;
pub use weights::{Blocks, RandomWeights, Stored, StoredType, WeightSource};
