//! `grpo report`.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::console;
use crate::error::bad_input;
use crate::report::{self, History};

const EXAMPLES: &str = "\
Examples:
  grpo report runs/sums
  grpo report runs/native runs/q4 --html compare.html";

/// Show where runs spent their time, what they learned, and what to change
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Report {
    /// Run folders, finished or under way
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Also write one page with curves and sample answers, which works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Report {
    pub fn run(self) -> Result<()> {
        let runs = self.runs.iter().map(|folder| History::read(folder)).collect::<Result<Vec<_>>>()?;
        if let Some(file) = &self.html {
            // A slip such as `--html runs/a/metrics.jsonl` must not cost a log.
            let is_page = file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("html"));
            if file.is_file() && !is_page {
                return Err(bad_input!("{} exists and does not end in .html: choose another --html", file.display()));
            }
            let page = report::page::render(&runs)?;
            fs::write(file, page).map_err(|cause| bad_input!("cannot write {}: {cause}", file.display()))?;
            console::note(format!("Wrote {}", file.display()));
        }
        console::result(console::printable(&report::text::render(&runs)))
    }
}
