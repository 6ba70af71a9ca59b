//! Opens a model by the name that a recipe or a command gives it.

use anyhow::Result;

use crate::hub;
use crate::model::Model;

/// `model`, or `model_without_weights`.
pub type Opener = fn(&str) -> Result<Opened>;

pub struct Opened {
    pub model: Model,
    /// The hub's commit, for a model from there.
    pub revision: Option<String>,
}

/// `name` is a folder, or a hub id with an optional `@REVISION`.
pub fn model(name: &str) -> Result<Opened> {
    let fetched = hub::model_folder(name)?;
    Ok(Opened { model: Model::open(&fetched.path)?, revision: fetched.revision })
}

/// Only its config and tokenizer, which is enough to plan a run.
pub fn model_without_weights(name: &str) -> Result<Opened> {
    let fetched = hub::model_folder_without_weights(name)?;
    Ok(Opened { model: Model::open_without_weights(&fetched.path)?, revision: fetched.revision })
}
