//! The command line: one file a command.

mod bench;
mod bench_kernels;
mod check;
mod eval;
mod export;
mod recipes;
mod report;
mod score;
mod serve;
mod train;
mod weights;

use std::time::Instant;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::console;
use crate::interrupt::Interrupt;
use crate::recipe::{Recipe, Source};

const EXAMPLES: &str = "\
Examples:
  grpo train                          Teach a small model sums, on the GPU if there is one
  grpo recipes gsm8k > mine.toml      Start a recipe of your own
  grpo check --recipe mine.toml       See the data, a prompt and the memory plan
  grpo train --recipe mine.toml       Train into runs/mine
  grpo report runs/mine               See what it learned, and where the time went
  grpo export runs/mine --to my.gguf  Take the result to llama.cpp";

/// Reinforcement learning for language models on one GPU, in one process
#[derive(Parser)]
#[command(name = "grpo", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Train(train::Train),
    Check(check::Check),
    Eval(eval::Eval),
    Report(report::Report),
    Export(export::Export),
    Serve(serve::Serve),
    Score(score::Score),
    Recipes(recipes::Recipes),
    Bench(bench::Bench),
    BenchKernels(bench_kernels::BenchKernels),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(grpo completions bash)")]
    Completions {
        shell: Shell,
    },
}

impl Cli {
    pub fn run(self, launched: Instant, interrupt: Interrupt) -> Result<()> {
        match self.command {
            Command::Train(train) => train.run(launched, interrupt),
            Command::Check(check) => check.run(),
            Command::Eval(eval) => eval.run(&interrupt),
            Command::Report(report) => report.run(),
            Command::Export(export) => export.run(),
            Command::Serve(serve) => serve.run(),
            Command::Score(score) => score.run(),
            Command::Recipes(recipes) => recipes.run(),
            Command::Bench(bench) => bench.run(launched, interrupt),
            Command::BenchKernels(bench) => bench.run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "grpo", &mut script);
                console::result(String::from_utf8(script)?.trim_end())
            }
        }
    }
}

#[derive(Args)]
struct Overrides {
    /// Change one key of the recipe, as in optimizer.lr=1e-5. The value is TOML, or else a plain string
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Overrides {
    /// Says which recipe it loads.
    fn apply_to(&self, source: &Source) -> Result<Recipe> {
        console::note(format!("Using {source}"));
        source.load(&self.set)
    }
}
