//! Opens a model by the name that a recipe or a command gives it.

use anyhow::Result;

use crate::hub;
use crate::model::Model;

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
