//! Saves checkpoints without holding training up: the state is copied to host memory, and a thread writes it.

use std::fs::{self, File};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use indicatif::HumanBytes;

use super::checkpoint::{PARTS, write_manifest, write_part};
use super::lock::Lock;
use super::store::Store;
use super::{Record, RunFolder};
use crate::backend::{Backend, host};
use crate::error::bad_input;
use crate::files::{remove_folder, rename_durably};
use crate::model::Layout;
use crate::recipe::Recipe;
use crate::train::State;

type Buffers = Vec<Vec<f32>>;

pub struct Saver {
    lock: Arc<Lock>,
    layout: Arc<Layout>,
    keep: usize,
    /// The host copy is either here or with the `worker`, which hands it back when it ends.
    buffers: Buffers,
    worker: Option<JoinHandle<Result<Buffers>>>,
}

/// A state that has been copied off the device.
#[must_use]
pub struct Snapshot(State);

impl Saver {
    pub fn new(lock: &Arc<Lock>, layout: Layout, keep: usize, host_memory: Option<u64>) -> Self {
        let elements = layout.elements();
        // A larger state goes through one buffer, and only its last part is written in the background.
        let count = host::arrays_held_by_a_save(elements, host_memory);
        // Zeros would be mapped lazily, and the first save would wait for the page faults.
        let worker = thread::spawn(move || Ok((0..count).map(|_| vec![1.0; elements]).collect()));
        Self { lock: Arc::clone(lock), layout: Arc::new(layout), keep, buffers: Vec::new(), worker: Some(worker) }
    }

    /// Waits for the save before this one.
    pub fn snapshot(&mut self, backend: &mut dyn Backend, state: State) -> Result<Snapshot> {
        self.wait()?;
        self.lock.check()?;
        let copied = self.copy_state(backend);
        clean_up_if_failed(copied, &self.lock, state)?;
        Ok(Snapshot(state))
    }

    /// The last parts stay in the buffers. Those that have no buffer of their own are written at once.
    fn copy_state(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let workspace = Store(&self.lock.folder).workspace();
        fs::create_dir_all(&workspace)?;
        let (written_now, written_later) = PARTS.split_at(PARTS.len() - self.buffers.len());
        for &part in written_now {
            backend.read_state(part, &mut self.buffers[0])?;
            self.lock.check()?;
            write_part(&workspace, part, &self.layout, &self.buffers[0])?;
        }
        for (&part, buffer) in written_later.iter().zip(&mut self.buffers) {
            backend.read_state(part, buffer)?;
        }
        Ok(())
    }

    /// Writes the snapshot in the background, after syncing `logs`. Older checkpoints go only once it is whole.
    pub fn commit(&mut self, Snapshot(state): Snapshot, logs: Vec<File>) {
        let (lock, layout, keep) = (Arc::clone(&self.lock), Arc::clone(&self.layout), self.keep);
        let buffers = std::mem::take(&mut self.buffers);
        self.worker = Some(thread::spawn(move || {
            let store = Store(&lock.folder);
            let write = || -> Result<()> {
                logs.iter().try_for_each(File::sync_data)?;
                for (&part, values) in PARTS[PARTS.len() - buffers.len()..].iter().zip(&buffers) {
                    lock.check()?;
                    write_part(&store.workspace(), part, &layout, values)?;
                }
                lock.check()?;
                write_manifest(&store.workspace(), state)?;
                Ok(rename_durably(&store.workspace(), &store.path(state.step))?)
            };
            clean_up_if_failed(write(), &lock, state)?;
            let record = Record::read(&lock.folder)?;
            if !record.has_saved {
                Record { has_saved: true, ..record }.write(&lock.folder)?;
            }
            // Weights whose last update was skipped may be the cause, so they push no older ones out.
            if state.skipped_in_a_row == 0 {
                store.prune(keep)?;
            }
            Ok(buffers)
        }));
    }

    /// Reports a save that has failed, without waiting for one under way.
    pub fn poll(&mut self) -> Result<()> {
        if self.worker.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }

    pub fn wait(&mut self) -> Result<()> {
        if let Some(worker) = self.worker.take() {
            self.buffers = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(())
    }
}

fn clean_up_if_failed(outcome: Result<()>, lock: &Lock, state: State) -> Result<()> {
    lock.check()?;
    if outcome.is_err() {
        let _ = remove_folder(&Store(&lock.folder).workspace());
    }
    outcome.with_context(|| format!("cannot save the checkpoint of step {}; earlier ones are intact", state.step))
}

/// Refuses a run whose checkpoints and final model would fill the disk, given that `done` steps are behind it.
pub fn check_disk(folder: &RunFolder, recipe: &Recipe, trained: &Layout, model: &Layout, done: u64) -> Result<()> {
    let settings = recipe.checkpoint;
    let present = Store(folder).steps()?.len() as u64;
    let saves = recipe.steps.div_ceil(settings.every).saturating_sub(done / settings.every);
    // The one being written stands beside the newest and the best.
    let most = (settings.keep as u64).saturating_add(1 + u64::from(recipe.data.has_eval()));
    let more = saves.min(most.saturating_sub(present).max(1));
    let each = (PARTS.len() * size_of::<f32>() * trained.elements()) as u64;
    let final_model = (size_of::<u16>() * model.elements()) as u64;
    let needed = more.saturating_mul(each).saturating_add(final_model);
    match fs4::available_space(&folder.path) {
        Ok(free) if free < needed => Err(bad_input!(
            "{} has {} of disk free, and the run needs {}: {more} checkpoints of {} and a final model of {}. Free \
             some space, choose another --out, or lower `checkpoint.keep`",
            folder.path.display(),
            HumanBytes(free),
            HumanBytes(needed),
            HumanBytes(each),
            HumanBytes(final_model),
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Device;
    use crate::backend::cpu::Cpu;
    use crate::model::Model;
    use crate::tiny_model::TinyModel;

    #[test]
    fn a_state_too_large_for_host_memory_gives_the_same_checkpoint() {
        let scratch = tempfile::tempdir().unwrap();
        TinyModel::qwen2().write(scratch.path());
        let model = Model::open(scratch.path()).unwrap();
        let mut recipe = Recipe::default();
        recipe.rollout.max_tokens = 4;
        let setup = recipe.setup(&model.config, 4);
        let mut backend = Cpu.load(&setup, Cpu.plan(&setup).unwrap().plan, &model).unwrap();
        backend.write_state(PARTS[1], 0, &[1.0]).unwrap();

        let manifests = [("roomy", None), ("cramped", Some(1))].map(|(name, host_memory)| {
            let folder = RunFolder::at(&scratch.path().join(name));
            let lock = Arc::new(Lock::take(&folder).unwrap());
            fs::copy("tests/fixtures/version-1/run/run.json", folder.record()).unwrap();
            let mut saver = Saver::new(&lock, setup.trained_layout(), 1, host_memory);
            let snapshot = saver.snapshot(&mut *backend, State::default()).unwrap();
            saver.commit(snapshot, Vec::new());
            saver.wait().unwrap();
            (saver.buffers.len(), fs::read(Store(&folder).open(0).unwrap().path.join("checkpoint.json")).unwrap())
        });
        let [(3, roomy), (1, cramped)] = manifests else { panic!("both took the same path") };
        assert_eq!(roomy, cramped);
    }
}
