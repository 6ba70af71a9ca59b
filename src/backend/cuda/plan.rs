//! Fits a run into memory before it starts. The weights stay; the engine, the learner and the weight transfer take
//! turns on one arena. Sizes come from the code that carves the buffers, so the two cannot drift apart.

use std::iter::successors;

use anyhow::{Context, Result};

use super::engine::{self, EngineBuffers};
use super::learner::LearnerBuffers;
use super::ops::layer_page_bytes;
use super::runtime::Carver;
use super::teacher::Teacher;
use super::transfer::TransferBuffers;
use super::weights::{RunWeights, Weights};
use crate::backend::{MemoryPlan, PAGE_TOKENS, Planned, Setup, Workload};
use crate::error::bad_input;
use crate::model::Config;

const GIB: f64 = (1u64 << 30) as f64;
/// For the CUDA context, the kernels, graphs and cuBLASLt. About half is taken before free memory can be read.
const OVERHEAD_BYTES: usize = 1 << 30;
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

pub fn plan(setup: &Setup, free_bytes: usize) -> Result<Planned> {
    check_shape(&setup.config)?;
    let (weights, weight_bytes) = Carver::dry_run(|carver| RunWeights::carve(carver, setup));
    let teacher = setup.of_teacher();
    teacher.iter().try_for_each(|teacher| check_shape(&teacher.config).context("the teacher"))?;
    let weight_bytes = weight_bytes + teacher.as_ref().map_or(0, Teacher::weight_bytes);
    let fixed = OVERHEAD_BYTES + weight_bytes;
    let total = |plan| fixed + arena_bytes(setup, &weights.policy, plan);
    let on_card = free_bytes + OVERHEAD_BYTES / 2;
    let limit = setup.memory.gib.map_or(on_card, |gib| on_card.min((gib * GIB) as usize));

    let Workload { longest_prompt, max_tokens, .. } = setup.workload;
    let least_kv = engine::pages_per_row(setup) * PAGE_TOKENS;
    let (least_rows, asked) = (longest_prompt + max_tokens - 1, setup.memory);
    for (key, value, least) in
        [("micro_batch_tokens", asked.micro_batch_tokens, least_rows), ("kv_tokens", asked.kv_tokens, least_kv)]
    {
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
    let planned = |plan| Planned { plan, bytes: Some(total(plan) as u64) };
    if let Some(earlier) =
        setup.earlier_plan.filter(|plan| still_serves(plan) && total(*plan) <= limit + RESUME_SLACK_BYTES)
    {
        return Ok(planned(earlier));
    }

    let candidates = candidates(setup, least_rows, asked.kv_tokens.unwrap_or(least_kv));
    let Some(mut plan) = candidates.iter().copied().find(|&plan| total(plan) <= limit) else {
        let least = candidates.into_iter().map(total).min().unwrap_or(fixed);
        return Err(refusal(setup, least, weight_bytes, limit, limit == on_card));
    };
    if asked.kv_tokens.is_none() {
        let beside_pages = Carver::measure(|carver| EngineBuffers::carve(carver, setup, 0));
        // Each layer's pages may be padded to an aligned start.
        let layers = setup.config.attention_layers();
        let room = (limit - fixed - beside_pages).saturating_sub(256 * layers);
        let pages = room / (layers * layer_page_bytes(setup.config.heads(), setup.kv));
        plan.kv_tokens = (pages * PAGE_TOKENS).clamp(least_kv, engine::capacity(setup, 0).batch * least_kv);
    }
    Ok(planned(plan))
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
        sizes.map(move |micro_batch_tokens| MemoryPlan { micro_batch_tokens, kv_tokens, recompute })
    };
    down_to(smallest.max(SMALLEST_QUICK_MICRO_BATCH), false).chain(down_to(smallest, true)).collect()
}

fn refusal(setup: &Setup, needed: usize, weights: usize, limit: usize, card_is_limit: bool) -> anyhow::Error {
    let gib = |bytes: usize| format!("{:.1} GiB", bytes as f64 / GIB);
    let cures = [
        (setup.training.is_some() && setup.lora().is_none(), "train an adapter with a [lora] table"),
        (setup.training.is_some_and(|training| training.reference), "set loss.kl = 0"),
        (setup.memory.micro_batch_tokens.or(setup.memory.kv_tokens).is_some(), "unset the token counts in [memory]"),
        (!card_is_limit, "raise memory.gib"),
        (true, "lower rollout.max_tokens or data.max_prompt_tokens"),
    ];
    let cures: Vec<&str> = cures.into_iter().filter_map(|(applies, cure)| applies.then_some(cure)).collect();
    bad_input!(
        "this recipe needs at least {} of GPU memory, {} of it for weights and optimizer state, but {} {}. To fit: {}; or \
         choose a smaller model",
        gib(needed),
        gib(weights),
        if card_is_limit { "the card has free only" } else { "memory.gib allows" },
        gib(limit),
        cures.join("; "),
    )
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
    Ok(())
}
