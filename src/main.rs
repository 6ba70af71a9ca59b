//! Reinforcement learning for language models on one GPU.

mod backend;
mod error;
mod model;
mod quant;
mod random;
mod rollout;
#[cfg(test)]
#[path = "../tests/common/tiny_model.rs"]
pub mod tiny_model;

fn main() {}
