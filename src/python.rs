//! Starts the Python code in `python/`, which is embedded here and needs only the standard library.

use std::path::Path;

use anyhow::Result;

use crate::error::bad_input;
use crate::recipe::Recipe;
use crate::workers::Program;

/// A Python module's name and source.
pub type Module = (&'static str, &'static str);

const START: &str = include_str!("../python/grpo_start.py");
const RUNNER: Module = ("grpo_runner", include_str!("../python/grpo_runner.py"));

/// The recipe's interpreter, in the recipe's folder, running `main()` of the last of `modules`. Each may import
/// `grpo_runner` and those before it.
pub fn program(recipe: &Recipe, modules: &[Module]) -> Program {
    let command = [recipe.python.as_deref().unwrap_or("python3"), "-c", START].map(String::from);
    let sources = serde_json::to_string(&[&[RUNNER], modules].concat()).expect("strings have a JSON form");
    Program { environment: vec![("GRPO_MODULES", sources)], ..Program::new("python", &command, recipe.folder()) }
}

/// Something in the user's Python code, as `FILE.py:NAME` or `MODULE:NAME`.
pub struct Target<'text> {
    /// The file or the module.
    pub place: &'text Path,
    pub name: &'text str,
}

impl<'text> Target<'text> {
    /// `key` is the recipe's.
    pub fn parse(key: &str, text: &'text str) -> Result<Self> {
        let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
        let is_dotted = |name: &str| name.split('.').all(is_word);
        match text.rsplit_once(':') {
            Some((place, name)) if is_dotted(name) && (place.ends_with(".py") || is_dotted(place)) => {
                Ok(Self { place: Path::new(place.trim_start_matches("./")), name })
            }
            _ => Err(bad_input!("{key} must be FILE.py:NAME or MODULE:NAME, not {text:?}")),
        }
    }
}
