//! Writes a run's `model/`.

use anyhow::{Context, Result};

use super::lock::Lock;
use super::{Finite, Record, Trained};
use crate::files::{is_taken, remove_folder, rename_durably};
use crate::model::Model;

/// `model` is as for `Trained::weights`.
pub fn write_final_model(lock: &Lock, trained: &Trained, model: &Model) -> Result<()> {
    let (folder, dtype) = (&lock.folder, trained.recipe.stored_type());
    let weights = trained.weights(model)?;
    let weights = Finite { weights: &*weights, dtype };
    let record = Record::read(folder)?;
    let (to, files) = (folder.model(), model.files_to_save(dtype)?);
    lock.check()?;
    if is_taken(&to) {
        // It may hold files of the user's by now, so ours are replaced one by one.
        model.save_as(&to, dtype, &weights)?;
        files.remove_stale(&to, |name| record.model_files.iter().any(|ours| ours == name))?;
    } else {
        // Whoever waits for the folder to appear never sees it half done.
        let partial = folder.path.join(".model-partial");
        remove_folder(&partial)?;
        model.save_as(&partial, dtype, &weights)?;
        rename_durably(&partial, &to).with_context(|| format!("cannot write {}", to.display()))?;
    }
    lock.check()?;
    Record { model_step: Some(trained.step), model_files: files.names(), ..record }.write(folder)
}
