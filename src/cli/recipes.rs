//! `grpo recipes`.

use anyhow::Result;
use clap::Args;

use crate::console;
use crate::error::bad_input;
use crate::recipe::Builtin;

/// List the built-in recipes, or print one to start from
#[derive(Args)]
#[command(after_help = "Examples:\n  grpo recipes\n  grpo recipes gsm8k > mine.toml")]
pub struct Recipes {
    /// The recipe to print
    name: Option<String>,
}

impl Recipes {
    pub fn run(self) -> Result<()> {
        let Some(name) = self.name else {
            return console::result(
                Builtin::ALL.map(|recipe| format!("{:12}{}", recipe.name, recipe.summary())).join("\n"),
            );
        };
        let unknown = || bad_input!("there is no built-in recipe `{name}`; they are {}", Builtin::names());
        console::result(Builtin::find(&name).ok_or_else(unknown)?.text.trim_end())
    }
}
