//! Reinforcement learning for language models on one GPU.

mod agent;
mod backend;
mod cli;
mod console;
mod conversation;
mod data;
mod endpoint;
mod error;
mod files;
mod fit;
mod gguf;
mod hub;
mod inputs;
mod interrupt;
mod model;
mod open;
mod progress;
mod python;
mod quant;
mod random;
mod recipe;
mod report;
mod reward;
mod rollout;
mod run;
mod sequence;
mod teacher;
mod tensorboard;
#[cfg(test)]
#[path = "../tests/common/tiny_model.rs"]
pub mod tiny_model;
mod train;
mod trend;
mod workers;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;

fn main() -> ExitCode {
    let launched = Instant::now();
    // SAFETY: no other thread has been started.
    unsafe { backend::cpu::Cpu::set_thread_counts() };
    let run = |interrupt| cli::Cli::parse().run(launched, interrupt);
    let Err(error) = interrupt::Interrupt::listen().and_then(run) else { return ExitCode::SUCCESS };
    if let Some(interrupted) = error.downcast_ref::<interrupt::Interrupted>() {
        console::note(interrupted);
        return interrupted.exit_code().into();
    }
    console::note(format_args!("error: {error:#}"));
    let is_bad_input = error.is::<error::BadInput>() || error.chain().any(|cause| cause.is::<error::BadInput>());
    ExitCode::from(if is_bad_input { 2 } else { 1 })
}
