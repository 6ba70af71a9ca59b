//! Reinforcement learning for language models on one GPU.

mod backend;
mod data;
mod error;
mod gguf;
mod hub;
mod model;
mod quant;
mod random;
mod reward;
mod rollout;
#[cfg(test)]
#[path = "../tests/common/tiny_model.rs"]
pub mod tiny_model;

fn main() {}
