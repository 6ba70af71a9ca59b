//! From a recipe's text and the command line's `--set`s to a valid `Recipe`.

use std::fmt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use toml::Table;

use super::{Baseline, Builtin, Recipe, keys};
use crate::data;
use crate::error::bad_input;

#[derive(Clone, Debug)]
pub enum Source {
    File(PathBuf),
    Builtin(Builtin),
    /// Every key at its default.
    Defaults,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(formatter, "the recipe file {}", path.display()),
            Self::Builtin(recipe) => write!(formatter, "the built-in recipe {}", recipe.name),
            Self::Defaults => formatter.write_str("the default recipe"),
        }
    }
}

impl Source {
    /// A file of that name comes before a built-in recipe.
    pub fn find(name: &Path) -> Result<Self> {
        if name.exists() && !name.is_dir() {
            return Ok(Self::File(name.into()));
        }
        name.to_str().and_then(Builtin::find).map(Self::Builtin).ok_or_else(|| {
            bad_input!("there is no recipe file {}; the built-in recipes are {}", name.display(), Builtin::names())
        })
    }

    /// The folder that a run takes by default.
    pub fn run_folder(&self) -> PathBuf {
        Path::new("runs").join(match self {
            Self::File(path) => path.file_stem().unwrap_or_default(),
            Self::Builtin(recipe) => recipe.name.as_ref(),
            Self::Defaults => "default".as_ref(),
        })
    }

    /// With this release's defaults and built-in recipes.
    pub fn load(&self, assignments: &[String]) -> Result<Recipe> {
        self.load_on(&mut Baseline::default(), assignments)
    }

    pub fn load_on(&self, baseline: &mut Baseline, assignments: &[String]) -> Result<Recipe> {
        self.load_adjusted(baseline, assignments, |_| {})
    }

    /// Without the settings that shape only training and rule out `[agent]`, whose `max_context` a server needs.
    pub fn load_to_serve(&self, assignments: &[String]) -> Result<Recipe> {
        self.load_adjusted(&mut Baseline::default(), assignments, |recipe| {
            recipe.sft = None;
            recipe.data.prefill = None;
            recipe.data.chat = true;
        })
    }

    /// `adjust` comes before validation.
    fn load_adjusted(
        &self,
        baseline: &mut Baseline,
        assignments: &[String],
        adjust: fn(&mut Recipe),
    ) -> Result<Recipe> {
        let here = std::env::current_dir().context("cannot find the working directory")?;
        let folder = match self {
            Self::File(file) => path::absolute(file)?.parent().map_or_else(|| here.clone(), Path::to_path_buf),
            _ => here.clone(),
        };
        let mut table = self.parse(baseline, &folder).with_context(|| self.to_string())?;
        for assignment in assignments {
            let applied = keys::set(&mut table, assignment).and_then(|()| tidy(&mut table, &here));
            applied.with_context(|| format!("--set {assignment}"))?;
        }
        let finish = || -> Result<Recipe> {
            // Only tools need the default reward: other agents bring their own.
            if table.get("agent").is_some_and(|agent| agent.get("tools").is_none()) {
                table.entry("reward").or_insert(toml::Value::Array(Vec::new()));
            }
            let mut recipe = baseline.complete(table)?;
            let runs_a_command = recipe.agent.is_some() || recipe.reward.iter().any(|reward| reward.runs_elsewhere());
            recipe.reward_folder = recipe.reward_folder.or(runs_a_command.then_some(folder));
            adjust(&mut recipe);
            recipe.validate()?;
            Ok(recipe)
        };
        finish().with_context(|| format!("{self}{}", if assignments.is_empty() { "" } else { ", with --set" }))
    }

    fn parse(&self, baseline: &mut Baseline, folder: &Path) -> Result<Table> {
        let text = match self {
            Self::File(path) => std::fs::read_to_string(path).map_err(|cause| bad_input!("cannot be read: {cause}"))?,
            Self::Builtin(recipe) => baseline.text_of(*recipe),
            Self::Defaults => String::new(),
        };
        let parsed = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").parse::<Table>();
        let mut table = parsed.map_err(|error| {
            let hint = match error.message() {
                message if message.contains("escape") => BACKSLASH_HINT,
                _ if text.contains(['\u{a0}', '\u{201c}', '\u{2018}']) => PASTE_HINT,
                _ => "",
            };
            bad_input!("{}", format!("{error}{hint}").trim_end())
        })?;
        tidy(&mut table, folder)?;
        Ok(table)
    }
}

const PASTE_HINT: &str = "The file has no-break spaces or curly quotes, as pasted text may: TOML needs plain ones";
const BACKSLASH_HINT: &str = "Put text that has backslashes in single quotes, as in '\\boxed{}' or 'C:\\data'";

/// Checks the keys, spells named choices one way, and makes paths absolute from `folder`.
fn tidy(table: &mut Table, folder: &Path) -> Result<()> {
    keys::check_known(table)?;
    spell_choices(table);
    for (key, text) in keys::strings(table) {
        let is_path = keys::PATHS.contains(&key.as_str()) || (key == "python" && text.contains('/'));
        // In double quotes TOML reads \boxed, \frac and data\train as control characters, without complaint.
        if text.contains(['\x08', '\x0c']) || (is_path && text.contains(char::is_control)) {
            return Err(bad_input!("`{key}` is {text:?}: a backslash became a control character. {BACKSLASH_HINT}"));
        }
        if is_path && let Some(path) = local_path(text, folder, key.ends_with(".name") || key == "model.tokenizer") {
            *text = path.into_os_string().into_string().map_err(|path| bad_input!("{path:?} is not UTF-8"))?;
        }
    }
    Ok(())
}

/// Makes named choices lower-case text. A number or a boolean becomes text too, so that its refusal lists the names.
fn spell_choices(table: &mut Table) {
    for (key, value) in keys::leaves(table) {
        if keys::CHOICES.contains(&keys::without_index(&key).as_str()) {
            *value = value.as_str().map_or_else(|| value.to_string(), str::to_ascii_lowercase).into();
        }
    }
}

/// `None` for what is not on this machine: an address, built-in data, or a hub id.
fn local_path(text: &str, folder: &Path, may_be_hub_id: bool) -> Option<PathBuf> {
    if text.is_empty() || !data::is_local(text) {
        return None;
    }
    if let Some(rest) = text.strip_prefix("~/") {
        return Some(dirs::home_dir()?.join(rest));
    }
    let path: PathBuf = folder.join(text).components().collect();
    (!may_be_hub_id || text.starts_with('.') || path.exists()).then_some(path)
}
