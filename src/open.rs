//! Opens a model by the name that a recipe or a command gives it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::error::bad_input;
use crate::model::{ADAPTER_CONFIG, Model, PeftFolder};
use crate::run::{RunFolder, Trained};
use crate::{console, gguf, hub};

/// Far above real use: it ends a circle.
const MOST_BASES: usize = 16;

pub struct Opened {
    pub model: Model,
    /// The hub's commit, for a model from there, or for an adapter's base.
    pub revision: Option<String>,
}

/// `name` is a model's, a run's or an adapter's folder, a GGUF, or a hub id with an optional `@REVISION`.
pub fn model(name: &str) -> Result<Opened> {
    Request::default().open(name)
}

/// How a model is opened. An adapter or a run passes this on to its base.
#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    /// A folder whose config and tokenizer stand in for the model's own.
    pub files: Option<&'a Path>,
    /// `model.tokenizer`: a folder or a hub id.
    pub tokenizer: Option<&'a str>,
    /// Only the config and the tokenizer, which is enough to plan a run.
    pub without_weights: bool,
    /// How many models build on this one.
    pub depth: usize,
}

impl Request<'_> {
    pub fn open(self, name: &str) -> Result<Opened> {
        if self.depth > MOST_BASES {
            return Err(bad_input!("{name} is its own base, or its base's"));
        }
        let (folder, base_commit) = hub::split_commit(name);
        let folder = Path::new(folder);
        let mut opened = if RunFolder::at(folder).holds_run() {
            self.run(RunFolder::at(folder))?
        } else if is_adapter(folder) {
            self.adapter(folder, base_commit)?
        } else if names_gguf(name) {
            return self.gguf(name);
        } else {
            RunFolder::at(folder).refuse_if_checkpoint()?;
            self.whole_model(name)?
        };
        if let Some(tokenizer) = self.tokenizer_folder()? {
            opened.model.take_tokenizer(&tokenizer)?;
        }
        Ok(opened)
    }

    fn tokenizer_folder(self) -> Result<Option<PathBuf>> {
        let fetched = self.tokenizer.map(hub::model_folder_without_weights).transpose().context("`model.tokenizer`")?;
        Ok(fetched.map(|fetched| fetched.path))
    }

    fn gguf(self, name: &str) -> Result<Opened> {
        if self.without_weights {
            let (files, revision) = hub::model_file_in_place(name, gguf::part_names)?;
            let model = gguf::open_without_weights(files, self.tokenizer_folder()?.as_deref())?;
            return Ok(Opened { model, revision });
        }
        let hub::Fetched { path, revision } = hub::model_file(name, gguf::part_names)?;
        let model = match self.files {
            Some(files) => Model::open_parts(files, &path)?,
            None => gguf::open(&path, self.tokenizer_folder()?.as_deref())?,
        };
        Ok(Opened { model, revision })
    }

    fn whole_model(self, name: &str) -> Result<Opened> {
        if self.without_weights {
            let fetched = hub::model_folder_without_weights(name)?;
            return Ok(Opened { model: Model::open_without_weights(&fetched.path)?, revision: fetched.revision });
        }
        let fetched = hub::model_folder(name)?;
        if self.files.is_none() && fetched.path.join(ADAPTER_CONFIG).exists() {
            // The weights may have it merged in already.
            console::warn(format!(
                "{name} also holds an adapter, which is not applied: only the weights beside it are read. To apply it, \
                 name a folder that holds the adapter without them"
            ));
        }
        let model = Model::open_parts(self.files.unwrap_or(&fetched.path), &fetched.path)?;
        Ok(Opened { model, revision: fetched.revision })
    }

    /// Its `model/`, unless a checkpoint is further on.
    fn run(self, folder: RunFolder) -> Result<Opened> {
        if Trained::is_finished(&folder)? {
            return self.whole_model(&folder.model().to_string_lossy());
        }
        let shown = folder.path.display().to_string();
        let trained = Trained::open(folder, None)?;
        console::note(format!("The run in {shown} is not finished: taking its step {}", trained.step));
        let mut model = trained.into_model(self.depth).with_context(|| format!("the run in {shown}"))?;
        if let Some(files) = self.files {
            model.take_tokenizer(files)?;
        }
        Ok(Opened { model, revision: None })
    }

    fn adapter(self, folder: &Path, base_commit: Option<&str>) -> Result<Opened> {
        let peft = PeftFolder::read(folder)?;
        let (name, revision) = peft.base()?;
        // peft looks for a relative path from the working directory.
        let base = match [Path::new(&name), &folder.join(&name)].into_iter().find(|path| path.exists()) {
            Some(path) if base_commit.is_none() => path.to_string_lossy().into_owned(),
            _ => base_commit.or(revision.as_deref()).map_or(name.clone(), |revision| hub::at_commit(&name, revision)),
        };
        let opened = Self { depth: self.depth + 1, ..self }.open(&base);
        let config = folder.join(ADAPTER_CONFIG);
        let mut opened = match self.depth {
            0 => opened.with_context(|| format!("`base_model_name_or_path` in {}", config.display()))?,
            _ => opened?,
        };
        // Trainers save the tokenizer beside the adapter, with the chat template that it learned.
        if self.files.is_none() && folder.join("tokenizer.json").exists() {
            opened.model.take_tokenizer(folder)?;
        }
        let adapter = peft.adapter_for(&opened.model.config)?;
        opened.model.add_overlay(Box::new(adapter));
        Ok(opened)
    }
}

/// A file here, or one on the hub.
pub fn names_gguf(name: &str) -> bool {
    let path = Path::new(hub::split_commit(name).0);
    gguf::is_gguf(path) || (gguf::has_gguf_ending(path) && !path.is_dir())
}

/// An adapter that lies beside whole weights is not the folder's model.
pub fn is_adapter(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has(ADAPTER_CONFIG) && !has("model.safetensors") && !has("model.safetensors.index.json")
}
