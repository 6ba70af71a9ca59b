//! From a recipe and a folder to a finished run.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::evaluations::Conditions;
use super::final_model::write_final_model;
use super::lock::Lock;
use super::logs::Logs;
use super::origin::Origin;
use super::record::{self, Record};
use super::resume::{Earlier, Found, look_into};
use super::saver::{Saver, check_disk};
use super::session::Session;
use super::store::Store;
use super::summary::Summary;
use super::superseded::Superseded;
use super::tracker::Tracker;
use super::{RunFolder, StartingAdapter, Trained, Which};
use crate::backend::{self, Device, DeviceChoice, MemoryPlan, Setup, StatePart, host};
use crate::console;
use crate::data::RowRules;
use crate::error::bad_input;
use crate::files::replace_file;
use crate::fit;
use crate::inputs::Inputs;
use crate::interrupt::Interrupt;
use crate::model::{Layout, Model, ModelFiles};
use crate::progress::Progress;
use crate::recipe::{Baseline, Recipe};
use crate::train::{State, Trainer, start_adapter};

pub struct Launch {
    pub folder: RunFolder,
    pub resume: bool,
    pub allow_changes: bool,
    /// What the recipe was loaded on.
    pub baseline: Baseline,
    pub interrupt: Interrupt,
    /// When the process started.
    pub at: Instant,
}

/// `device` is the recipe's, if that is already open.
pub fn train(recipe: &Recipe, device: Option<Box<dyn Device>>, launch: &Launch) -> Result<()> {
    let folder = &launch.folder;
    let lock = Arc::new(Lock::take(folder)?);
    let earlier = match look_into(launch, recipe)? {
        Found::Nothing => None,
        Found::Checkpoint(earlier) => Some(*earlier),
        Found::OnlyTheModel => return console::result(Summary::default().describe(folder)?),
    };
    let pinned = earlier.as_ref().map_or(recipe.clone(), |earlier| earlier.record.origin.pin(recipe, &earlier.recipe));
    let row_rules = earlier.as_ref().map_or(RowRules::Current, |earlier| earlier.row_rules(launch));
    let load = || Inputs::load_to_train(&pinned, row_rules).map(|inputs| (Origin::of(&inputs), inputs));
    let (device, (loaded, build)) = backend::open_beside(recipe.device, device, || (load(), record::this_build()));
    let (origin, mut inputs) = loaded?;
    let mut has_changes = false;
    if let Some(earlier) = &earlier {
        has_changes = earlier.guard(recipe, &origin, &mut inputs.model, launch)?;
        earlier.checkpoint.part(StatePart::Weights, &inputs.setup().trained_layout())?;
        if earlier.is_finished(recipe, folder) {
            let step = earlier.record.whole_model_step(folder).unwrap_or(0).max(earlier.step());
            console::note(format!("The run in {} is already finished, at step {step}", folder.path.display()));
            complete_model(&lock, step, &origin, &pinned)?;
            return console::result(Summary::default().describe(folder)?);
        }
    }
    inputs.warnings().iter().for_each(console::warn);

    let device = device?;
    let (trainer, plan) = load_trainer(recipe, &*device, &inputs, earlier.as_ref(), launch)?;
    let step = trainer.state.step;
    let mut record = new_record(recipe, origin, &inputs.model, &*device, plan, build, &launch.baseline)?;
    if let Some(earlier) = earlier {
        earlier.give_notices(&record, recipe);
        carry_over(&lock, &earlier, &mut record, has_changes)?;
    }
    launch.interrupt.defer();
    inputs.rewards.stop_on(&launch.interrupt);
    claim_folder(&lock, &record, recipe, &inputs.model.files, step)?;

    let tracker = Tracker::start(recipe, folder, step > 0);
    let conditions = Conditions::new(recipe, &record.origin, inputs.rewards.names())?;
    let session = Session {
        logs: Logs::open(folder, (step > 0).then_some(step), conditions, tracker)?,
        saver: Saver::new(
            &lock,
            inputs.setup().trained_layout(),
            recipe.checkpoint.keep,
            host::memory_for_saves(plan, &inputs.setup()),
        ),
        progress: Progress::new(step, recipe.steps),
        summary: Summary::default(),
        saved_step: step,
        inputs: &mut inputs,
        lock: &lock,
        trainer,
    };
    console::note(format!("Launch to first rollout: {:.2} s", launch.at.elapsed().as_secs_f64()));
    let summary = session.run()?;
    lock.check()?;
    if step < recipe.steps {
        let last = Trained::open(folder.clone(), Some(Which::Step(recipe.steps)))?;
        write_final_model(&lock, &last, &inputs.model)?;
    } else {
        complete_model(&lock, step, &record.origin, &pinned)?;
    }
    console::result(summary.describe(folder)?)
}

/// Gives this launch's `record` what the run has written so far, and keeps the earlier one if this supersedes it.
fn carry_over(lock: &Lock, earlier: &Earlier, record: &mut Record, has_changes: bool) -> Result<()> {
    let step = earlier.step();
    record.has_saved = true;
    // Steps after this checkpoint are trained again, and may come out differently.
    record.model_step = earlier.record.model_step.filter(|&model_step| model_step <= step);
    record.model_files.clone_from(&earlier.record.model_files);
    lock.check()?;
    let superseded = Superseded(&lock.folder);
    superseded.cut_after(step)?;
    if has_changes || record.on_gpu != earlier.record.on_gpu {
        superseded.add(&earlier.record, &earlier.recipe, step)?;
    }
    Ok(())
}

/// Makes `model/` that of `step`, which another launch trained. `origin` and `pinned` are this launch's.
fn complete_model(lock: &Lock, step: u64, origin: &Origin, pinned: &Recipe) -> Result<()> {
    let folder = &lock.folder;
    if Record::read(folder)?.whole_model_step(folder) == Some(step) {
        return Ok(());
    }
    console::note(format!("Completing {}", folder.model().display()));
    let mut trained = Trained::open(folder.clone(), Some(Which::Step(step)))?;
    if trained.record.origin.weights_hash == origin.weights_hash {
        trained.base.clone_from(&pinned.model.name);
    }
    write_final_model(lock, &trained, &trained.open_model()?)
}

/// Plans, loads and restores the back end. A run that is refused here has changed nothing in its folder.
fn load_trainer<'r>(
    recipe: &'r Recipe,
    device: &dyn Device,
    inputs: &Inputs<'_>,
    earlier: Option<&Earlier>,
    launch: &Launch,
) -> Result<(Trainer<'r>, MemoryPlan)> {
    let mut setup = inputs.setup();
    let mut state = State::default();
    if let Some(Earlier { checkpoint, record, .. }) = earlier {
        if record.on_gpu && !device.is_gpu() && recipe.device != DeviceChoice::Cpu {
            let card = &record.device;
            return Err(bad_input!("this run was on {card}, and no GPU is here: --set device=cpu goes on without one"));
        }
        setup.earlier_plan = (record.on_gpu == device.is_gpu()).then_some(record.memory_plan);
        state = checkpoint.state;
        console::note(format!("Resuming after step {} from {}", state.step, checkpoint.path.display()));
    }
    let starting_adapter = if earlier.is_none() { StartingAdapter::open(recipe, &inputs.model)? } else { None };
    let layout = setup.trained_layout();
    check_disk(&launch.folder, recipe, &layout, &Layout::model(&setup.config), state.step)?;
    let plan = fit::plan_aloud(device, recipe, |recipe| Setup {
        earlier_plan: setup.earlier_plan,
        ..inputs.setup_for(recipe)
    })?;
    let mut backend = device.load(&setup, plan, &inputs.model)?;
    if let Some(teacher) = inputs.teacher_model() {
        backend.load_teacher(teacher)?;
    }
    if let Some(earlier) = earlier {
        earlier.checkpoint.restore(&mut *backend, &layout)?;
    } else if let Some(adapter) = starting_adapter {
        adapter.load(&mut *backend, &layout)?;
    } else if recipe.lora.is_some() {
        start_adapter(&mut *backend, &layout, recipe.seed)?;
    }
    let interrupt = launch.interrupt.clone();
    Ok((Trainer { recipe, backend, micro_batch_tokens: plan.micro_batch_tokens, interrupt, state }, plan))
}

/// The record of a run that has saved nothing yet.
fn new_record(
    recipe: &Recipe,
    origin: Origin,
    model: &Model,
    device: &dyn Device,
    memory_plan: MemoryPlan,
    build: Option<String>,
    baseline: &Baseline,
) -> Result<Record> {
    Ok(Record {
        format_version: record::FORMAT_VERSION,
        program_version: env!("CARGO_PKG_VERSION").into(),
        build,
        origin,
        stop_ids: Some(model.stop_ids.clone()),
        device: device.name(),
        device_details: Some(device.details()),
        on_gpu: device.is_gpu(),
        memory_plan,
        has_saved: false,
        starting_files: model.files.names(),
        model_step: None,
        model_files: Vec::new(),
        recipe: Some(toml::to_string(recipe)?),
        baseline: Some(baseline.clone()),
    })
}

/// Makes the folder that of this recipe's run, going on after `step`.
fn claim_folder(lock: &Lock, record: &Record, recipe: &Recipe, files: &ModelFiles, step: u64) -> Result<()> {
    let folder = &lock.folder;
    lock.check()?;
    record.write(folder)?;
    replace_file(&folder.recipe(), toml::to_string(recipe)?)?;
    files.write(&folder.starting_model())?;
    files.remove_stale(&folder.starting_model(), |_| true)?;
    Store(folder).set_aside_after(step)
}
