//! `grpo score`: the math reward of answers in a file.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use crate::data::{self, Cell};
use crate::error::bad_input;
use crate::reward::MathGrader;

/// Print the math reward, 0 or 1, of each answer in a file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  echo '{\"completion\": \"So 3/4.\", \"answer\": 0.75}' > answers.jsonl\n  \
                  grpo score answers.jsonl")]
pub struct Score {
    /// JSON Lines of {"completion", "answer"}, optionally with "prompt", "prefill" and "truncated" as in samples.jsonl
    file: PathBuf,
}

impl Score {
    pub fn run(self) -> Result<()> {
        let file = self.file.display();
        let mut rewards = String::new();
        for row in data::read_json(&self.file).map_err(|fault| bad_input!("{file}: {fault}"))? {
            let right = is_right(&row.cells).map_err(|fault| bad_input!("{file}: {}: {fault}", row.place))?;
            rewards += if right { "1\n" } else { "0\n" };
        }
        if rewards.is_empty() {
            return Err(bad_input!("{file} has no answers: it needs one {{\"completion\", \"answer\"}} a line"));
        }
        Ok(std::io::stdout().write_all(rewards.as_bytes())?)
    }
}

fn is_right(row: &Cell) -> Result<bool, String> {
    let text = |name| match row.field(name)? {
        Some(cell) => cell.as_text().ok_or_else(|| format!("`{name}` must be one string or number")),
        None => Err(format!("it has no `{name}`")),
    };
    let completion = &format!("{}{}", text("prefill").unwrap_or_default(), text("completion")?);
    // `samples.jsonl` has a list of accepted answers under a key of its own, since its `answer` is always a string.
    let name =
        if row.field("accepted")?.is_some_and(|cell| matches!(cell, Cell::List(_))) { "accepted" } else { "answer" };
    let references = data::references(name, row.field(name)?.ok_or("it has no `answer`")?)?;
    let grader = MathGrader::new(text("prompt").unwrap_or_default(), &references)?;
    let truncated = match row.field("truncated")? {
        None | Some(Cell::Null) => false,
        Some(Cell::Bool(truncated)) => *truncated,
        Some(_) => return Err("`truncated` must be true or false".to_owned()),
    };
    Ok(grader.accepts(completion, truncated))
}
