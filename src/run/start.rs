//! From a recipe and a folder to a trainer that is ready for its next step.

use std::time::Instant;

use anyhow::Result;

use super::checkpoint::Checkpoint;
use super::export::write_final_model;
use super::folder::RunFolder;
use super::logs::{self, Logs};
use super::record::{Origin, Record};
use super::saver::{Saver, check_disk};
use super::session::Session;
use super::store::Store;
use super::summary::Summary;
use crate::backend::{self, Device, DeviceChoice, StatePart};
use crate::console;
use crate::error::bad_input;
use crate::files::replace_file;
use crate::inputs::{Inputs, Splits};
use crate::interrupt::Interrupt;
use crate::model::Layout;
use crate::progress::Progress;
use crate::recipe::{Recipe, Source};
use crate::train::{State, Trainer, start_adapter};

pub struct Launch {
    pub folder: RunFolder,
    pub resume: bool,
    pub allow_changes: bool,
    pub interrupt: Interrupt,
    /// When the process started.
    pub at: Instant,
}

/// Where a resumed run left off.
struct Earlier {
    checkpoint: Checkpoint,
    record: Record,
}

/// `device` is the recipe's, if that is already open.
pub fn train(recipe: &Recipe, device: Option<Box<dyn Device>>, launch: &Launch) -> Result<()> {
    let folder = &launch.folder;
    let _lock = folder.lock()?;
    let earlier = match look_into(launch, recipe)? {
        Found::Nothing => None,
        Found::Checkpoint(earlier) => Some(*earlier),
        Found::OnlyTheModel => return console::result(Summary::default().describe(folder)?),
    };
    let (device, loaded) = backend::open_beside(recipe.device, device, || {
        Inputs::load(recipe, Splits::Both).map(|inputs| (Origin::of(&inputs), inputs))
    });
    let (origin, mut inputs) = loaded?;
    if let Some(earlier) = &earlier {
        earlier.guard(recipe, &origin, launch)?;
        earlier.checkpoint.part(StatePart::Weights, &inputs.setup().trained_layout())?;
        Store(folder).set_aside_after(earlier.checkpoint.state.step)?;
        Store(folder).prune(recipe.checkpoint.keep)?;
        if earlier.is_finished(recipe, folder) {
            return earlier.complete(recipe, &inputs, folder);
        }
    }
    inputs.warnings().iter().for_each(console::warn);

    let trainer = load_trainer(recipe, &*device?, &inputs, earlier, origin, launch)?;
    inputs.rewards.stop_on(&launch.interrupt);
    let state = trainer.state;
    let session = Session {
        logs: Logs::open(folder, (state.step > 0).then_some(state.step))?,
        saver: Saver::new(folder, inputs.setup().trained_layout(), recipe.checkpoint.keep, backend::cpu::host_memory()),
        progress: Progress::new(state.step, recipe.steps),
        summary: Summary::default(),
        saved_step: state.step,
        inputs: &mut inputs,
        folder,
        trainer,
    };
    console::note(format!("Launch to first rollout: {:.2} s", launch.at.elapsed().as_secs_f64()));
    let summary = session.run()?;
    let last = Store(folder).open(state.step.max(recipe.steps))?;
    write_final_model(folder, recipe, &inputs.model, &last)?;
    console::result(summary.describe(folder)?)
}

enum Found {
    Nothing,
    Checkpoint(Box<Earlier>),
    /// A finished run whose checkpoints were cleared away.
    OnlyTheModel,
}

fn look_into(launch: &Launch, recipe: &Recipe) -> Result<Found> {
    let (folder, shown) = (&launch.folder, launch.folder.path.display());
    if !folder.holds_run() {
        let reason = if launch.resume { "There is no run to resume: starting" } else { "Starting" };
        console::note(format!("{reason} at step 1 in {shown}"));
        return Ok(Found::Nothing);
    }
    if !launch.resume {
        return Err(bad_input!("{shown} already holds a run: continue it with --resume, or choose another --out"));
    }
    let record = Record::read(folder)?;
    match (Store(folder).newest_sound()?, record.model_step) {
        (Some(checkpoint), _) => Ok(Found::Checkpoint(Box::new(Earlier { checkpoint, record }))),
        (None, None) => {
            console::note(format!("The run in {shown} never saved a checkpoint: starting at step 1"));
            Store(folder).set_aside_after(0)?;
            Ok(Found::Nothing)
        }
        (None, Some(step)) if step >= recipe.steps && folder.model().exists() => {
            console::note(format!("The run in {shown} is already finished, at step {step}"));
            Ok(Found::OnlyTheModel)
        }
        (None, Some(step)) => Err(bad_input!(
            "the run in {shown} reached step {step}, but its checkpoints are gone: choose another --out"
        )),
    }
}

impl Earlier {
    fn guard(&self, recipe: &Recipe, origin: &Origin, launch: &Launch) -> Result<()> {
        let mut changes = recipe.changes_from(&Source::File(launch.folder.recipe()).load(&[])?)?;
        changes.extend(origin.changes_from(&self.record.origin));
        let (shown, list) = (launch.folder.path.display(), changes.join("\n  "));
        if !changes.is_empty() && !launch.allow_changes {
            return Err(bad_input!("this differs from the run in {shown}:\n  {list}\nAdd --allow-changes to go on"));
        } else if !changes.is_empty() {
            console::note(format!("Going on with these changes:\n  {list}"));
        }
        Ok(())
    }

    /// Every step is done, and so is the closing evaluation.
    fn is_finished(&self, recipe: &Recipe, folder: &RunFolder) -> bool {
        let step = self.checkpoint.state.step;
        step >= recipe.steps && (recipe.data.eval.is_none() || logs::accuracies(folder).contains_key(&step))
    }

    fn complete(&self, recipe: &Recipe, inputs: &Inputs<'_>, folder: &RunFolder) -> Result<()> {
        let step = self.checkpoint.state.step;
        console::note(format!("The run in {} is already finished, at step {step}", folder.path.display()));
        Logs::open(folder, Some(step))?;
        if self.record.model_step != Some(step) || !folder.model().join("model.safetensors").exists() {
            console::note(format!("Completing {}", folder.model().display()));
            write_final_model(folder, recipe, &inputs.model, &self.checkpoint)?;
        }
        console::result(Summary::default().describe(folder)?)
    }
}

/// Plans, loads and restores the back end, and only then marks the folder as this recipe's run.
fn load_trainer<'r>(
    recipe: &'r Recipe,
    device: &dyn Device,
    inputs: &Inputs<'_>,
    earlier: Option<Earlier>,
    origin: Origin,
    launch: &Launch,
) -> Result<Trainer<'r>> {
    let folder = &launch.folder;
    let mut setup = inputs.setup();
    let mut state = State::default();
    if let Some(Earlier { checkpoint, record }) = &earlier {
        if record.on_gpu && !device.is_gpu() && recipe.device != DeviceChoice::Cpu {
            let card = &record.device;
            return Err(bad_input!("this run was on {card}, and no GPU is here: --set device=cpu goes on without one"));
        }
        setup.earlier_plan = (record.on_gpu == device.is_gpu()).then_some(record.memory_plan);
        state = checkpoint.state;
        console::note(format!("Resuming after step {} from {}", state.step, checkpoint.path.display()));
    }
    let layout = setup.trained_layout();
    check_disk(folder, recipe, &layout, &Layout::model(&setup.config), state.step)?;
    let plan = backend::plan_aloud(device, &setup)?;
    if earlier
        .as_ref()
        .is_some_and(|Earlier { record, .. }| record.memory_plan != plan || record.device != device.name())
    {
        console::note("The device or the memory plan has changed, so rounding will differ from an unbroken run's");
    }
    let mut backend = device.load(&setup, plan, &inputs.model)?;
    match earlier {
        Some(earlier) => earlier.checkpoint.restore(&mut *backend, &layout)?,
        None if recipe.lora.is_some() => start_adapter(&mut *backend, &layout, recipe.seed)?,
        None => {}
    }

    let interrupt = launch.interrupt.clone();
    interrupt.defer();
    let (program_version, on_gpu) = (env!("CARGO_PKG_VERSION").into(), device.is_gpu());
    Record { program_version, origin, device: device.name(), on_gpu, memory_plan: plan, model_step: None }
        .write(folder)?;
    replace_file(&folder.recipe(), toml::to_string(recipe)?)?;
    Ok(Trainer { recipe, backend, micro_batch_tokens: plan.micro_batch_tokens, interrupt, state })
}
