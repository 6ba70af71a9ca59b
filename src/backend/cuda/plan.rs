//! Fits a run into memory before it starts. The weights stay; the engine, the learner and the weight transfer take
//! turns on one arena. Sizes come from the code that carves the buffers, so the two cannot drift apart.

use std::iter::successors;

use anyhow::{Context, Result};

use super::engine::{self, EngineBuffers};
use super::learner::LearnerBuffers;
use super::offload::HostState;
use super::ops::{DeltaNet, layer_page_bytes};
use super::room::{GIB, HOST_OVERHEAD_BYTES, OVERHEAD_BYTES, Room};
use super::runtime::Carver;
use super::teacher::Teacher;
use super::transfer::TransferBuffers;
use super::weights::{RunWeights, Weights};
use crate::backend::{DoesNotFit, MemoryLimits, MemoryPlan, OptimizerPlace, PAGE_TOKENS, Planned, Setup, Workload};
use crate::error::bad_input;
use crate::model::{Config, DeltaNetSpec, Formats};

/// A plan fills its limit, and the release that resumes it may carve a little more. `OVERHEAD_BYTES` has room for that.
const RESUME_SLACK_BYTES: usize = 32 << 20;
/// Longer micro-batches are hardly faster.
const LARGEST_MICRO_BATCH: usize = 16384;
/// Below this, small products cost more than recomputing does.
const SMALLEST_QUICK_MICRO_BATCH: usize = 2048;

pub fn arena_bytes(setup: &Setup, policy: &Weights, plan: MemoryPlan) -> usize {
    let engine = Carver::measure(|carver| EngineBuffers::carve(carver, setup, plan.kv_tokens));
    let learner = Carver::measure(|carver| setup.training.map(|_| LearnerBuffers::carve(carver, setup, plan)));
    let teacher = setup.of_teacher().map_or(0, |teacher| Teacher::arena_bytes(&teacher, plan));
    engine.max(learner).max(teacher).max(Carver::measure(|carver| TransferBuffers::carve(carver, policy)))
}

/// The plan that a card with this much memory free would get.
pub fn plan_for_size(setup: &Setup, gib: f64) -> Result<Planned> {
    plan(setup, Room::of_size((gib * GIB as f64) as usize))
}

/// `setup`, with what it left to the plan decided.
pub fn as_planned(setup: &Setup, plan: MemoryPlan) -> Setup {
    let optimizer = if plan.host_optimizer { OptimizerPlace::Host } else { OptimizerPlace::Gpu };
    let setup = Setup { memory: MemoryLimits { optimizer, ..setup.memory }, ..setup.clone() };
    if plan.unmerged { setup.with_frozen_weights(Formats::NATIVE) } else { setup }
}

/// One way to hold a run's weights and optimizer state.
struct Placed {
    /// Its sizes are not chosen yet.
    choices: MemoryPlan,
    setup: Setup,
    policy: Weights,
    weight_bytes: usize,
    /// Pinned memory, the one array that a save needs, and the rest of the process.
    host_bytes: Option<usize>,
}

impl Placed {
    fn new(setup: &Setup, choices: MemoryPlan) -> Self {
        let setup = as_planned(setup, choices);
        let (weights, weight_bytes) = Carver::dry_run(|carver| RunWeights::carve(carver, &setup));
        let weight_bytes = weight_bytes + setup.of_teacher().as_ref().map_or(0, Teacher::weight_bytes);
        let elements = HostState::elements(&setup).iter().sum::<usize>() + setup.trained_layout().elements();
        let host_bytes = choices.host_optimizer.then_some(elements * size_of::<f32>() + HOST_OVERHEAD_BYTES);
        Self { choices, setup, policy: weights.policy, weight_bytes, host_bytes }
    }

    /// From the fastest on.
    fn options(setup: &Setup, room: Room) -> Vec<Self> {
        let on_host: &[bool] = match setup.training.map(|_| setup.memory.optimizer) {
            Some(OptimizerPlace::Host) => &[true],
            Some(OptimizerPlace::Auto) if !room.is_integrated => &[false, true],
            _ => &[false],
        };
        // Rounding the merged weights to a K-quant is another model, which needs the merge.
        let may_unmerge = setup.lora().is_some_and(|lora| lora.merged) && setup.weights == Formats::NATIVE;
        let unmerged: &[bool] = if may_unmerge { &[false, true] } else { &[false] };
        let choices = on_host.iter().flat_map(|&host_optimizer| {
            unmerged.iter().map(move |&unmerged| MemoryPlan { host_optimizer, unmerged, ..MemoryPlan::default() })
        });
        choices.map(|choices| Self::new(setup, choices)).collect()
    }

    fn fits_the_host(&self, room: Room) -> bool {
        self.host_bytes.zip(room.host_bytes).is_none_or(|(needed, available)| needed <= available)
    }

    fn bytes(&self, plan: MemoryPlan) -> usize {
        OVERHEAD_BYTES + self.weight_bytes + arena_bytes(&self.setup, &self.policy, plan)
    }

    fn planned(&self, plan: MemoryPlan) -> Planned {
        let MemoryPlan { host_optimizer, unmerged, .. } = self.choices;
        let state_slots = engine::capacity(&self.setup, plan.kv_tokens).slots.unwrap_or(0);
        Planned {
            plan: MemoryPlan { state_slots, host_optimizer, unmerged, ..plan },
            bytes: Some(self.bytes(plan) as u64),
            host_bytes: self.host_bytes.map(|bytes| bytes as u64),
        }
    }

    /// The largest KV pool that `budget` holds, with the state slots that go with it.
    fn kv_tokens(&self, budget: usize) -> usize {
        let engine_bytes = |tokens| Carver::measure(|carver| EngineBuffers::carve(carver, &self.setup, tokens));
        let room = budget - OVERHEAD_BYTES - self.weight_bytes;
        // Each layer's pages may be padded to an aligned start.
        let layers = self.setup.config.attention_layers();
        let page_bytes = layers * layer_page_bytes(self.setup.config.heads(), self.setup.kv);
        // Without state slots the upper bound itself fits.
        let (mut fitting, mut most) = (0, (room - engine_bytes(0)).saturating_sub(256 * layers) / page_bytes);
        while fitting < most {
            let pages = (fitting + most).div_ceil(2);
            if engine_bytes(pages * PAGE_TOKENS) <= room { fitting = pages } else { most = pages - 1 }
        }
        fitting * PAGE_TOKENS
    }
}

pub fn plan(setup: &Setup, room: Room) -> Result<Planned> {
    check_shape(&setup.config)?;
    setup.of_teacher().iter().try_for_each(|teacher| check_shape(&teacher.config).context("the teacher"))?;
    let Workload { longest_prompt, max_tokens, .. } = setup.workload;
    let least_kv = engine::pages_per_row(setup) * PAGE_TOKENS;
    let (least_rows, asked) = (longest_prompt + max_tokens - 1, setup.memory);
    for (key, value, least, max_tokens) in [
        ("micro_batch_tokens", asked.micro_batch_tokens, least_rows, max_tokens),
        ("kv_tokens", asked.kv_tokens, least_kv, setup.workload.longest_decode()),
    ] {
        if let Some(value) = value.filter(|&value| value < least) {
            return Err(bad_input!(
                "memory.{key} = {value} cannot hold the longest prompt ({longest_prompt} tokens) with one answer \
                 ({max_tokens}); set it to {least} or more, or leave it unset"
            ));
        }
    }

    let still_serves = |plan: &MemoryPlan| {
        let serves = |asked: Option<usize>, earlier, least| asked.map_or(earlier >= least, |asked| asked == earlier);
        serves(asked.micro_batch_tokens, plan.micro_batch_tokens, least_rows)
            && serves(asked.kv_tokens, plan.kv_tokens, least_kv)
    };
    let options = Placed::options(setup, room);
    let possible = || options.iter().filter(|placed| placed.fits_the_host(room));
    if let Some(earlier) = setup.earlier_plan.filter(still_serves) {
        let mut alike = possible().filter(|placed| placed.choices.unmerged == earlier.unmerged);
        if let Some(placed) = alike.find(|placed| placed.bytes(earlier) <= room.limit(setup) + RESUME_SLACK_BYTES) {
            return Ok(placed.planned(earlier));
        }
    }

    let (candidates, budget) = (candidates(setup, least_rows, asked.kv_tokens.unwrap_or(least_kv)), room.budget(setup));
    for placed in possible() {
        let Some(mut plan) = candidates.iter().copied().find(|&plan| placed.bytes(plan) <= budget) else { continue };
        if asked.kv_tokens.is_none() {
            plan.kv_tokens = placed.kv_tokens(budget).clamp(least_kv, engine::capacity(setup, 0).batch * least_kv);
        }
        return Ok(placed.planned(plan));
    }
    Err(refusal(setup, room, &options, &candidates).into())
}

/// From the fastest to the smallest.
fn candidates(setup: &Setup, least_rows: usize, kv_tokens: usize) -> Vec<MemoryPlan> {
    let step_rows = setup.workload.prompts * setup.workload.answers_per_prompt * least_rows;
    let (largest, smallest) = match setup.memory.micro_batch_tokens {
        Some(asked) => (asked, asked),
        None => (step_rows.min(LARGEST_MICRO_BATCH).max(least_rows), least_rows),
    };
    let down_to = |smallest: usize, recompute| {
        let sizes =
            successors(Some(largest), move |&rows| (rows > smallest).then(|| (rows * 3 / 4 / 128 * 128).max(smallest)));
        sizes.map(move |micro_batch_tokens| MemoryPlan {
            micro_batch_tokens,
            kv_tokens,
            recompute,
            ..MemoryPlan::default()
        })
    };
    down_to(smallest.max(SMALLEST_QUICK_MICRO_BATCH), false).chain(down_to(smallest, true)).collect()
}

fn refusal(setup: &Setup, room: Room, options: &[Placed], candidates: &[MemoryPlan]) -> DoesNotFit {
    let gib = |bytes: usize| format!("{:.1} GiB", bytes as f64 / GIB as f64);
    let least = |placed: &Placed| candidates.iter().map(|&plan| placed.bytes(plan)).min().unwrap_or(0);
    let host_lack = options.iter().find(|placed| !placed.fits_the_host(room)).map(|placed| {
        let [needed, available] = [placed.host_bytes, room.host_bytes].map(|bytes| gib(bytes.unwrap_or(0)));
        format!("with the optimizer's state on the host it needs {needed} there, and {available} is available")
    });
    let Some(placed) = options.iter().filter(|placed| placed.fits_the_host(room)).min_by_key(|placed| least(placed))
    else {
        let message = format!("this recipe does not fit: {}", host_lack.unwrap_or_default());
        return DoesNotFit { message, sufficient_limit: None };
    };
    let budget = room.budget(setup);
    let limit = if budget < room.limit(setup) {
        format!("the card has free only {} beside its desktop", gib(budget))
    } else if budget < room.gpu_bytes {
        format!("memory.gib allows {}", gib(budget))
    } else {
        format!("the card has free only {}", gib(budget))
    };
    let message = format!(
        "this recipe needs at least {} of GPU memory, {} of it for weights{}, but {limit}{}",
        gib(least(placed)),
        gib(placed.weight_bytes),
        if placed.host_bytes.is_some() { " (the optimizer's state being on the host)" } else { " and optimizer state" },
        host_lack.map_or(String::new(), |lack| format!("; {lack}")),
    );
    DoesNotFit { message, sufficient_limit: Some(least(placed)).filter(|&bytes| bytes <= room.gpu_bytes) }
}

pub fn check_shape(config: &Config) -> Result<()> {
    let intermediates = config.layers.iter().map(|layer| ("intermediate_size", layer.mlp.intermediate, 1 << 20));
    let qkv = ("the width of q, k and v together", config.heads().qkv_width(), 16384);
    for (name, size, most) in [("hidden_size", config.hidden, 8192), qkv].into_iter().chain(intermediates) {
        if !size.is_multiple_of(64) || size > most {
            return Err(bad_input!(
                "{name} is {size} in this model, but the GPU kernels take multiples of 64 up to {most}"
            ));
        }
    }
    config.delta_net().map_or(Ok(()), check_delta_net)
}

fn check_delta_net(spec: DeltaNetSpec) -> Result<()> {
    for (name, size, taken) in [
        ("linear_key_head_dim", spec.key_dim, DeltaNet::HEAD_DIM),
        ("linear_value_head_dim", spec.value_dim, DeltaNet::HEAD_DIM),
        ("linear_conv_kernel_dim", spec.conv_taps, DeltaNet::TAPS),
    ] {
        if size != taken {
            return Err(bad_input!("{name} is {size} in this model, but the GPU kernels take only {taken}"));
        }
    }
    let (heads, multiple) = (spec.value_heads, DeltaNet::HEAD_MULTIPLE);
    if !heads.is_multiple_of(multiple) {
        return Err(bad_input!(
            "linear_num_value_heads is {heads} in this model, but the GPU kernels take multiples of {multiple}"
        ));
    }
    Ok(())
}
