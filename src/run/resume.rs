//! What a run folder holds, and whether a launch may go on from there.

use anyhow::Result;

use super::checkpoint::Checkpoint;
use super::evaluations::Evaluations;
use super::origin::Origin;
use super::record::Record;
use super::store::Store;
use super::{Launch, RunFolder};
use crate::console;
use crate::data::RowRules;
use crate::error::bad_input;
use crate::model::Model;
use crate::recipe::Recipe;

pub enum Found {
    Nothing,
    Checkpoint(Box<Earlier>),
    /// A finished run whose checkpoints were cleared away.
    OnlyTheModel,
}

/// Where a resumed run left off.
pub struct Earlier {
    pub checkpoint: Checkpoint,
    pub record: Record,
    pub recipe: Recipe,
}

/// Changes nothing in the folder.
pub fn look_into(launch: &Launch, recipe: &Recipe) -> Result<Found> {
    let (folder, shown) = (&launch.folder, launch.folder.path.display());
    if !folder.holds_run() {
        let reason = if launch.resume { "There is no run to resume: starting" } else { "Starting" };
        console::note(format!("{reason} at step 1 in {shown}"));
        return Ok(Found::Nothing);
    }
    if !launch.resume {
        return Err(bad_input!("{shown} already holds a run: continue it with --resume, or choose another --out"));
    }
    let checkpoints = folder.checkpoints();
    if checkpoints.is_symlink() && !checkpoints.exists() {
        return Err(bad_input!("{} is a link that leads nowhere: is its disk mounted?", checkpoints.display()));
    }
    let record = Record::read(folder)?;
    if let Some(checkpoint) = Store(folder).newest_sound()? {
        let recipe = record.recipe(folder)?;
        return Ok(Found::Checkpoint(Box::new(Earlier { checkpoint, record, recipe })));
    }
    if let Some(step) = record.whole_model_step(folder).filter(|&step| step >= recipe.steps) {
        require_permission(&recipe.changes_from(&record.recipe(folder)?)?, launch)?;
        console::note(format!("The run in {shown} is already finished, at step {step}"));
        return Ok(Found::OnlyTheModel);
    }
    if record.has_saved {
        return Err(bad_input!(
            "the run in {shown} has saved before, but its checkpoints are gone: put them back, or choose another --out"
        ));
    }
    console::note(format!("The run in {shown} never saved a checkpoint: starting at step 1"));
    Ok(Found::Nothing)
}

impl Earlier {
    pub fn step(&self) -> u64 {
        self.checkpoint.state.step
    }

    /// The run's own, until `--allow-changes` brings it up to date.
    pub fn row_rules(&self, launch: &Launch) -> RowRules {
        if launch.allow_changes { RowRules::Current } else { self.record.origin.row_rules }
    }

    /// Whether there are changes, which it refuses without `--allow-changes`. Gives `model` the run's stop ids,
    /// unless its files have changed.
    pub fn guard(&self, recipe: &Recipe, origin: &Origin, model: &mut Model, launch: &Launch) -> Result<bool> {
        let mut changes = recipe.changes_from(&self.recipe)?;
        changes.extend(origin.changes_from(&self.record.origin));
        let kept_files = self.record.starting_files(&launch.folder)?;
        let file_changes = kept_files.map_or(Vec::new(), |kept| model.files.changes_from(&kept));
        changes.extend(file_changes.iter().map(|change| format!("the model's {change}")));

        let stop_ids = self.record.stop_ids(model);
        if file_changes.is_empty() {
            model.stop_ids = stop_ids;
        } else if stop_ids != model.stop_ids {
            changes.push(format!("the stop ids were {stop_ids:?}, now {:?}", model.stop_ids));
        }
        require_permission(&changes, launch)?;
        Ok(!changes.is_empty())
    }

    /// Every step is done, and so is the closing evaluation. Or `model/` is further on than this launch would get.
    pub fn is_finished(&self, recipe: &Recipe, folder: &RunFolder) -> bool {
        let is_evaluated = !recipe.data.has_eval() || Evaluations::read(folder).has(self.step());
        let model_is_ahead = self.record.whole_model_step(folder) > Some(self.step().max(recipe.steps));
        (self.step() >= recipe.steps && is_evaluated) || model_is_ahead
    }

    /// Tells of what needs no permission, but may surprise. `now` is the record of this launch.
    pub fn give_notices(&self, now: &Record, recipe: &Recipe) {
        fn both_known_and_differ<T: PartialEq>(before: &Option<T>, now: &Option<T>) -> bool {
            before.is_some() && now.is_some() && before != now
        }

        let before = &self.record;
        if !before.memory_plan.gives_the_bits_of(now.memory_plan) || before.device != now.device {
            console::note("The device or the memory plan has changed, so rounding will differ from an unbroken run's");
        } else if both_known_and_differ(&before.device_details, &now.device_details) {
            console::note(format!(
                "The kernels or their libraries have changed, so rounding may differ from an unbroken run's. They \
                 were: {}",
                before.device_details.as_deref().unwrap_or_default().join("; ")
            ));
        }
        if before.build != now.build {
            console::note("Another build of grpo made this run, so rounding may differ from an unbroken run's");
        }
        if now.origin.row_rules == RowRules::Version1 {
            console::note(
                "This run began before rows could have tools, tool calls or lists of accepted answers, and goes on \
                 without them. --allow-changes takes them in",
            );
        }
        let (kept, keep) = (self.recipe.checkpoint.keep, recipe.checkpoint.keep);
        if keep < kept {
            console::warn(format!("`checkpoint.keep` was {kept}, now {keep}: the next save deletes older checkpoints"));
        }
    }
}

fn require_permission(changes: &[String], launch: &Launch) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let (shown, list) = (launch.folder.path.display(), changes.join("\n  "));
    if !launch.allow_changes {
        return Err(bad_input!("this differs from the run in {shown}:\n  {list}\nAdd --allow-changes to go on"));
    }
    console::note(format!("Going on with these changes:\n  {list}"));
    Ok(())
}
