//! The CPU back end: candle with autograd, in f32. It runs anywhere, and the CUDA back end is tested against it.

mod attention;
mod context;
mod delta_net;
mod engine;
#[cfg(test)]
mod family_tests;
mod graph;
mod kv;
mod learner;
mod mlp;
mod network;
mod parameters;
mod plan;
mod slots;
mod softmax;
mod state;
#[cfg(test)]
mod tests;

use std::{env, thread};

use anyhow::{Context, Result};

use super::{
    Backend, Device, Engine, Learner, MemoryPlan, NO_TEACHER, ONLY_EVALUATES, Packed, Planned, Scores, Setup,
    StatePart, host,
};
use crate::model::{Formats, Rounded, WeightSource};
use engine::CpuEngine;
use learner::CpuLearner;
use network::Network;
#[cfg(test)]
pub use softmax::truncated;
use state::State;

pub struct Cpu;

impl Cpu {
    /// Candle takes its thread counts from the environment. Unset, it reads `/proc/cpuinfo` for every matrix product,
    /// and starts a second pool of threads whose busy waiting starves the first.
    ///
    /// # Safety
    /// No other thread may be running.
    pub unsafe fn set_thread_counts() {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        for (name, threads) in [("RAYON_NUM_THREADS", cores), ("CANDLE_NUM_THREADS", 1)] {
            if env::var_os(name).is_none() {
                // SAFETY: the caller has no other thread that could be reading the environment.
                unsafe { env::set_var(name, threads.to_string()) };
            }
        }
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        "cpu".into()
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn details(&self) -> Vec<String> {
        vec![format!("{} threads, computing in f32", rayon::current_num_threads())]
    }

    fn plan(&self, setup: &Setup) -> Result<Planned> {
        plan::plan(setup, host::total_memory())
    }

    fn load(&self, setup: &Setup, plan: MemoryPlan, weights: &dyn WeightSource) -> Result<Box<dyn Backend>> {
        let base_formats = if setup.holds_weights_once() { setup.weights.clone() } else { Formats::NATIVE };
        let base = Rounded { source: weights, formats: base_formats };
        let state = setup.training.map(|_| State::new(setup, &base)).transpose()?;
        let (engine, learner) = networks(setup, state.as_ref().map_or(&base, |state| state))?;
        let reference = setup.training.is_some_and(|training| training.reference).then(|| learner.clone());
        Ok(Box::new(CpuBackend { setup: setup.clone(), plan, engine, learner, reference, teacher: None, state }))
    }
}

struct CpuBackend {
    setup: Setup,
    plan: MemoryPlan,
    engine: Network,
    learner: Network,
    reference: Option<Network>,
    teacher: Option<Network>,
    /// `None` for an engine alone.
    state: Option<State>,
}

impl Backend for CpuBackend {
    fn engine(&mut self) -> Box<dyn Engine + '_> {
        Box::new(CpuEngine::new(&self.engine, &self.setup, self.plan))
    }

    fn learner(&mut self) -> Result<Box<dyn Learner + '_>> {
        let state = self.state.as_mut().context(ONLY_EVALUATES)?;
        let (policy, reference) = (&self.learner, self.reference.as_ref());
        Ok(Box::new(CpuLearner { policy, reference, plan: self.plan, gradient: state.zero_gradient(), state }))
    }

    fn update_weights(&mut self) -> Result<()> {
        let state = self.state.as_ref().context(ONLY_EVALUATES)?;
        // The old layers go first, so that they are not held beside the new ones.
        self.engine.layers.clear();
        self.learner.layers.clear();
        (self.engine, self.learner) = networks(&self.setup, state)?;
        Ok(())
    }

    fn load_teacher(&mut self, weights: &dyn WeightSource) -> Result<()> {
        let setup = self.setup.of_teacher().context(NO_TEACHER)?;
        self.teacher = Some(Network::new(&setup.config, &Rounded { source: weights, formats: setup.weights })?);
        Ok(())
    }

    fn score_by_teacher(&mut self, batch: &Packed, temperature: f32) -> Result<Scores> {
        learner::score(self.teacher.as_ref().context(NO_TEACHER)?, self.plan, batch, temperature)
    }

    fn read_state(&mut self, part: StatePart, into: &mut [f32]) -> Result<()> {
        into.copy_from_slice(self.state.as_mut().context(ONLY_EVALUATES)?.part(part));
        Ok(())
    }

    fn write_state(&mut self, part: StatePart, offset: usize, values: &[f32]) -> Result<()> {
        self.state.as_mut().context(ONLY_EVALUATES)?.part(part)[offset..][..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn peak_memory_bytes(&self) -> Option<u64> {
        host::proc_bytes("/proc/self/status", "VmHWM:")
    }
}

/// The engine's network and the learner's, which share their memory unless their weights differ.
fn networks(setup: &Setup, weights: &dyn WeightSource) -> Result<(Network, Network)> {
    // A base that is held once has been rounded already, and its adapter never is.
    let formats = if setup.holds_weights_once() { Formats::NATIVE } else { setup.weights.clone() };
    let engine = Network::new(&setup.config, &Rounded { source: weights, formats })?;
    let learner = if has_own_learner(setup) { Network::new(&setup.config, weights)? } else { engine.clone() };
    Ok((engine, learner))
}

fn has_own_learner(setup: &Setup) -> bool {
    let matched = setup.training.is_some_and(|training| training.matched);
    setup.weights != Formats::NATIVE && !matched && !setup.holds_weights_once()
}
