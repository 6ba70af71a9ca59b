//! What the engine's sequences have left in the recurrent layers.

use std::collections::HashMap;

use candle_core::{Result, Tensor, bail};
use rayon::prelude::*;

use super::delta_net::{Memory, Recurrence};
use crate::backend::KvCache;

/// Adjacent rows of a pass that continue one sequence.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub cache: KvCache<'a>,
    pub rows: usize,
    /// Its later rows may be rejected, so the sequence can go on from any of them.
    pub has_drafts: bool,
}

/// One layer's part of a slot.
struct Held {
    memory: Memory,
    /// The slot's own tokens that `memory` has seen.
    tokens: usize,
    /// The projected rows of a run with drafts. Those that held are replayed, as a state cannot be rewound.
    pending: Option<Tensor>,
}

/// By layer and slot.
#[derive(Default)]
pub struct Slots(HashMap<(usize, u32), Held>);

impl Slots {
    /// Takes the runs' `projected` rows through a layer's recurrence.
    pub fn mix(
        &mut self,
        layer: usize,
        recurrence: &Recurrence,
        projected: &Tensor,
        runs: &[Run<'_>],
    ) -> Result<Tensor> {
        let (mut rows_of_runs, mut start) = (Vec::new(), 0);
        for run in runs {
            rows_of_runs.push(projected.detach().narrow(0, start, run.rows)?);
            start += run.rows;
        }
        let mix_run = |(run, rows): (&Run<'_>, Tensor)| {
            let (before, tokens) = (self.memory(layer, recurrence, run.cache)?, run.cache.own.tokens);
            let (mixed, after) = recurrence.run(&rows, &before)?;
            let held = if run.has_drafts {
                Held { memory: before, tokens, pending: Some(rows.force_contiguous()?) }
            } else {
                Held { memory: after, tokens: tokens + run.rows, pending: None }
            };
            Ok((mixed, ((layer, run.cache.own.slot), held)))
        };
        let (mixed, held): (Vec<_>, Vec<_>) = runs.par_iter().zip(rows_of_runs).map(mix_run).collect::<Result<_>>()?;
        self.0.extend(held);
        Tensor::cat(&mixed, 0)
    }

    /// After the cache's last token.
    fn memory(&self, layer: usize, recurrence: &Recurrence, cache: KvCache<'_>) -> Result<Memory> {
        let Some(slot) = cache.state_source() else { return recurrence.empty_memory() };
        let wanted = if cache.own.tokens > 0 { cache.own.tokens } else { cache.prefix.tokens };
        match self.0.get(&(layer, slot)) {
            Some(held) if held.tokens == wanted => Ok(held.memory.clone()),
            Some(Held { memory, tokens, pending: Some(rows) }) if *tokens < wanted => {
                Ok(recurrence.run(&rows.narrow(0, 0, wanted - tokens)?, memory)?.1)
            }
            _ => bail!("state slot {slot} does not hold {wanted} tokens"),
        }
    }
}
