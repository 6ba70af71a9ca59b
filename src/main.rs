//! Reinforcement learning for language models on one GPU.

mod backend;
mod error;
mod model;
mod quant;
mod random;

fn main() {}
