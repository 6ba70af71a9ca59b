//! Fits a run into the machine's memory. The sizes are estimates, since candle allocates as it goes.

use anyhow::Result;

use super::has_own_learner;
use super::learner::HEAD_CHUNK_LOGITS;
use crate::backend::{DoesNotFit, MemoryPlan, PAGE_TOKENS, Planned, Setup, Workload};
use crate::model::{DeltaNetSpec, LayerSpec, Layout};

const GIB: f64 = (1 << 30) as f64;
/// More memory than this for KV pages or activations gains a CPU little speed. A fixed amount also gives every
/// machine with room for it the same plan.
const WORKING_BYTES: usize = 2 << 30;
const MICRO_BATCH_TOKENS: usize = 1024;
pub const DECODE_BATCH: usize = 256;
pub const APPEND_TOKENS: usize = 1024;

/// Bytes, by what they grow with.
struct Costs {
    fixed: usize,
    kv_token: usize,
    state_slot: usize,
    kept_row: usize,
    recomputed_row: usize,
}

impl Costs {
    fn new(setup: &Setup) -> Self {
        let config = &setup.config;
        let model = Layout::model(config).elements();
        let head = config.vocab * config.hidden;
        let answers = setup.workload.prompts * setup.workload.answers_per_prompt;
        let fixed = match setup.training {
            None => model + 2 * head + answers.min(DECODE_BATCH) * config.vocab,
            Some(training) => {
                let copies = [true, has_own_learner(setup), training.reference, training.lora.is_some()];
                let networks = copies.into_iter().filter(|&held| held).count();
                let logits = HEAD_CHUNK_LOGITS.min(MICRO_BATCH_TOKENS * config.vocab);
                // Weights, gradient and two moments, and a checkpoint's copy of all but the gradient.
                let state = 7 * setup.trained_layout().elements();
                networks * model + state + 3 * (head + logits)
            }
        };
        let mixer = config.heads().qkv_width().max(config.delta_net().map_or(0, DeltaNetSpec::projected_width));
        let layer = 7 * config.hidden + 3 * mixer + 3 * config.intermediate();
        let recurrent = config.layers.iter().filter_map(LayerSpec::delta_net);
        let row_bytes = |floats: usize| if setup.training.is_some() { 4 * (floats + 3 * layer) } else { 0 };
        Self {
            // The mapped weight files, and what the allocator holds back, come to about one more model.
            fixed: 4 * (fixed + model) + setup.of_teacher().map_or(0, |teacher| Self::new(&teacher).fixed),
            kv_token: 4 * 2 * config.attention_layers() * config.heads().kv_width(),
            state_slot: 4 * recurrent.map(|spec| spec.state_elements() + spec.window_elements()).sum::<usize>(),
            kept_row: row_bytes(config.layers.len() * layer + config.vocab),
            recomputed_row: row_bytes(config.layers.len() * config.hidden),
        }
    }

    fn state_slots(&self, workload: Workload, kv_tokens: usize) -> usize {
        if self.state_slot == 0 { 0 } else { workload.state_slots(kv_tokens) }
    }

    fn caches(&self, kv_tokens: usize, state_slots: usize) -> usize {
        kv_tokens.saturating_mul(self.kv_token).saturating_add(state_slots * self.state_slot)
    }

    /// The engine's caches and the learner's activations take turns.
    fn total(&self, plan: MemoryPlan) -> usize {
        let row = if plan.recompute { self.recomputed_row } else { self.kept_row };
        let working = self.caches(plan.kv_tokens, plan.state_slots).max(plan.micro_batch_tokens.saturating_mul(row));
        self.fixed.saturating_add(working)
    }
}

pub fn plan(setup: &Setup, machine_bytes: Option<u64>) -> Result<Planned> {
    let costs = Costs::new(setup);
    let limit = setup.memory.gib.map(|gib| (gib * GIB) as usize).or(machine_bytes.map(|bytes| bytes as usize));
    let limit = limit.unwrap_or(usize::MAX);
    let Workload { prompts, answers_per_prompt, longest_prompt, max_tokens, .. } = setup.workload;
    let paged = |tokens: usize| tokens.next_multiple_of(PAGE_TOKENS);
    let prefix = longest_prompt.saturating_sub(1);
    let least_rows = prefix + max_tokens;
    let least_kv = paged(prefix) + paged(setup.workload.longest_decode());
    let asked_rows = setup.memory.micro_batch_tokens.map(|rows| rows.max(least_rows));
    let asked_kv = setup.memory.kv_tokens.map(|tokens| paged(tokens).max(least_kv));

    let still_holds = |plan: &MemoryPlan| {
        let agrees = |planned, asked: Option<usize>, least| asked.map_or(planned >= least, |asked| planned == asked);
        agrees(plan.micro_batch_tokens, asked_rows, least_rows)
            && agrees(plan.kv_tokens, asked_kv, least_kv)
            && costs.total(*plan) <= limit
    };
    let plan = setup.earlier_plan.filter(still_holds).unwrap_or_else(|| {
        let working = limit.saturating_sub(costs.fixed).min(WORKING_BYTES);
        let fitting_rows = (working / costs.kept_row.max(1)).min(MICRO_BATCH_TOKENS);
        let micro_batch_tokens = asked_rows.unwrap_or(fitting_rows.max(least_rows));
        let all_answers = prompts * (paged(prefix) + answers_per_prompt * paged(max_tokens));
        let mut fitting_kv = (working / costs.kv_token / PAGE_TOKENS * PAGE_TOKENS).min(all_answers);
        while fitting_kv > least_kv && costs.caches(fitting_kv, costs.state_slots(setup.workload, fitting_kv)) > working
        {
            fitting_kv -= PAGE_TOKENS;
        }
        let kv_tokens = asked_kv.unwrap_or(fitting_kv.max(least_kv));
        MemoryPlan {
            micro_batch_tokens,
            kv_tokens,
            state_slots: costs.state_slots(setup.workload, kv_tokens),
            recompute: micro_batch_tokens.saturating_mul(costs.kept_row) > working,
            ..MemoryPlan::default()
        }
    });

    let bytes = costs.total(plan);
    if bytes > limit {
        let [needed, fixed, limit] = [bytes, costs.fixed, limit].map(|bytes| bytes as f64 / GIB);
        let source = if setup.memory.gib.is_some() { "`memory.gib` allows" } else { "this machine has" };
        let message = format!(
            "the recipe needs about {needed:.2} GiB on the CPU, {fixed:.2} GiB of it for weights and optimizer, and \
             {source} {limit:.2} GiB"
        );
        let sufficient_limit = Some(bytes).filter(|&bytes| machine_bytes.is_none_or(|machine| bytes as u64 <= machine));
        return Err(DoesNotFit { message, sufficient_limit }.into());
    }
    Ok(Planned { plan, bytes: Some(bytes as u64), host_bytes: None })
}
