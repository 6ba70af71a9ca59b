//! Work that uses all of an engine's contract, for the self-test and the tests of both back ends.

use anyhow::{Result, ensure};

use super::{Append, BURST_STEPS, Engine, KvCache, PAGE_TOKENS, Packed, Paged, Row, Sampling, SharedPrompt, Workload};
use crate::random;
use crate::sequence::Sequence;

pub const WORKLOAD: Workload =
    Workload { prompts: 1, answers_per_prompt: SEQUENCES, longest_prompt: 21, max_tokens: 96, eval_max_tokens: 0 };
const SEQUENCES: usize = 16;
pub const TEMPERATURE: f32 = 0.8;

pub struct Conversations {
    prompt: Vec<u32>,
    sequences: Vec<Sequence>,
}

fn given_tokens(seed: usize, len: usize) -> Vec<u32> {
    (0..len as u64).map(|index| (random::draw(seed as u64, index) % 100) as u32).collect()
}

/// Sequences of one prompt that sample and are given tokens in turn, with spans that end at every place in a page.
pub fn converse(engine: &mut dyn Engine) -> Result<Conversations> {
    let prompt = given_tokens(99, WORKLOAD.longest_prompt);
    let (last, shared) = (prompt[prompt.len() - 1], &prompt[..prompt.len() - 1]);
    let prefix = Paged { tokens: shared.len(), pages: &[1, 0], slot: SEQUENCES as u32 };
    let own = Paged { tokens: 0, ..prefix };
    engine.append(&[Append { cache: KvCache { own, ..KvCache::default() }, tokens: shared }])?;

    let page = |sequence: usize, index: usize| (2 + index * SEQUENCES + sequence) as u32;
    let pages_of = |sequence| (0..WORKLOAD.max_tokens / PAGE_TOKENS).map(|index| page(sequence, index)).collect();
    let pages: Vec<Vec<u32>> = (0..SEQUENCES).map(pages_of).collect();
    let cache =
        |index: usize, tokens| KvCache { prefix, own: Paged { tokens, pages: &pages[index], slot: index as u32 } };
    let mut sequences = vec![Sequence::default(); SEQUENCES];
    for turn in 0..3 {
        let row = |(index, sequence): (usize, &Sequence)| Row {
            cache: cache(index, sequence.tokens.len()),
            token: *sequence.tokens.last().unwrap_or(&last),
            steps: 1 + (index + 7 * turn) % BURST_STEPS,
            sampling: Sampling::at(TEMPERATURE),
            seed: index as u64,
            sampled: sequence.sampled_tokens(),
            text: None,
            forced: &[],
        };
        let rows: Vec<_> = sequences.iter().enumerate().map(row).collect();
        let burst = engine.decode(&rows, &[])?;
        let mut appends = Vec::new();
        for (index, (sequence, sampled)) in sequences.iter_mut().zip(burst.rows).enumerate() {
            ensure!(sampled.len() == rows[index].steps, "a row took {} steps of {}", sampled.len(), rows[index].steps);
            sampled.iter().for_each(|step| sequence.push_sampled(step.token, step.logprob));
            // The newest token is never cached: the last sampled one goes in now, and the last given one waits.
            let cached = sequence.tokens.len();
            sequence.tokens.extend(given_tokens(index + turn, 1 + (5 * index + turn) % PAGE_TOKENS));
            appends.push(Append {
                cache: cache(index, cached),
                tokens: &sequence.tokens[cached - 1..sequence.tokens.len() - 1],
            });
        }
        engine.append(&appends)?;
    }
    Ok(Conversations { prompt, sequences })
}

impl Conversations {
    /// The engine's, of the sampled tokens.
    pub fn logprobs(&self) -> Vec<f32> {
        self.sequences.iter().flat_map(|sequence| sequence.logprobs.clone()).collect()
    }

    pub fn packed(&self) -> Packed {
        Packed::new(&[SharedPrompt { prompt: &self.prompt, sequences: self.sequences.iter().collect() }])
    }

    /// A learner's log-probs of the sampled tokens.
    #[cfg(test)]
    pub fn score(&self, backend: &mut dyn super::Backend) -> Vec<f32> {
        let mut learner = backend.learner().unwrap();
        let score = |sequence| {
            let batch = Packed::new(&[SharedPrompt { prompt: &self.prompt, sequences: vec![sequence] }]);
            learner.score(super::Scorer::Policy, &batch, TEMPERATURE).unwrap().logprobs
        };
        self.sequences.iter().flat_map(score).collect()
    }
}
