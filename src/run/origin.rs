//! The model and the data that a run started from: their hashes, and their commits on the hub.

use serde::{Deserialize, Serialize};

use crate::data::{OneOrMany, RowRules};
use crate::hub;
use crate::inputs::Inputs;
use crate::model::Model;
use crate::recipe::Recipe;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub model_revision: Option<String>,
    pub weights_hash: String,
    pub teacher_revision: Option<String>,
    pub teacher_hash: Option<String>,
    /// One for each entry.
    #[serde(default)]
    pub train_revision: OneOrMany<Option<String>>,
    pub train_hash: Option<String>,
    #[serde(default)]
    pub eval_revision: OneOrMany<Option<String>>,
    pub eval_hash: Option<String>,
    #[serde(default)]
    pub row_rules: RowRules,
}

impl Origin {
    pub fn of(inputs: &Inputs<'_>) -> Self {
        Self {
            model_revision: inputs.revision.clone(),
            weights_hash: inputs.model.fingerprint(),
            teacher_revision: inputs.teacher.as_ref().and_then(|teacher| teacher.revision.clone()),
            teacher_hash: inputs.teacher_model().map(Model::fingerprint),
            train_revision: inputs.train.as_ref().map(|dataset| dataset.revision.clone()).unwrap_or_default(),
            train_hash: inputs.train.as_ref().map(|dataset| dataset.hash.clone()),
            eval_revision: inputs.eval.as_ref().map(|dataset| dataset.revision.clone()).unwrap_or_default(),
            eval_hash: inputs.eval.as_ref().map(|dataset| dataset.hash.clone()),
            row_rules: inputs.row_rules,
        }
    }

    /// `recipe` with each name from the hub held to its recorded commit, unless it is another name than `as_run` had.
    pub fn pin(&self, recipe: &Recipe, as_run: &Recipe) -> Recipe {
        let pin = |name: &mut String, name_as_run: &str, commit: &Option<String>| {
            if let Some(commit) = commit
                && name == name_as_run
            {
                *name = hub::at_commit(name, commit);
            }
        };
        let mut pinned = recipe.clone();
        pin(&mut pinned.model.name, &as_run.model.name, &self.model_revision);
        if let (Some(teacher), Some(teacher_as_run)) = (&mut pinned.teacher, &as_run.teacher) {
            pin(&mut teacher.name, &teacher_as_run.name, &self.teacher_revision);
        }
        let pin_each = |entries: &mut [String], as_run: &[String], commits: &[Option<String>]| {
            for entry in entries {
                as_run.iter().zip(commits).for_each(|(entry_as_run, commit)| pin(entry, entry_as_run, commit));
            }
        };
        pin_each(&mut pinned.data.train, &as_run.data.train, &self.train_revision);
        if let (Some(eval), Some(eval_as_run)) = (&mut pinned.data.eval, &as_run.data.eval) {
            pin_each(eval, eval_as_run, &self.eval_revision);
        }
        pinned
    }

    /// One line for each difference that needs `--allow-changes`.
    pub fn changes_from(&self, earlier: &Self) -> Vec<String> {
        let show = |value: &Option<String>| value.clone().unwrap_or("none".into());
        let mut changes = Vec::new();
        if self.weights_hash != earlier.weights_hash {
            let describe =
                |origin: &Self| format!("{} (revision {})", origin.weights_hash, show(&origin.model_revision));
            changes.push(format!(
                "model.name: the starting weights' hash was {}, now {}",
                describe(earlier),
                describe(self)
            ));
        }
        if self.teacher_hash != earlier.teacher_hash {
            let (before, now) = (show(&earlier.teacher_hash), show(&self.teacher_hash));
            changes.push(format!("teacher.name: its weights' hash was {before}, now {now}"));
        }
        for (key, before, now) in
            [("data.train", &earlier.train_hash, &self.train_hash), ("data.eval", &earlier.eval_hash, &self.eval_hash)]
        {
            if before != now {
                changes.push(format!("{key}: the data's hash was {}, now {}", show(before), show(now)));
            }
        }
        changes
    }
}
