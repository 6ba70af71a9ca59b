//! Rollouts: their log-probs against the CPU's for the same tokens.

use anyhow::Result;

use super::*;
use crate::backend::{Packed, Sampling, Scorer, SharedPrompt, contract};
use crate::model::{Heads, Stored, TensorKind, TensorSpec};
use crate::rollout::{self, Options, Request, Rollout};

/// The longest is split between attention's blocks; the others end inside, at and after a page's edge.
pub fn prompts() -> [Vec<u32>; 4] {
    [600, 1, 17, 42].map(|len| tokens(len as u64, len))
}

fn roll_out(backend: &mut dyn Backend, answers: usize) -> Rollout {
    let prompts = prompts();
    let request =
        |(index, prompt)| Request { prompt, seeds: (100 * index as u64..).take(answers).collect(), scripts: None };
    let requests: Vec<_> = prompts.iter().map(Vec::as_slice).enumerate().map(request).collect();
    let options = Options { max_tokens: 70, sampling: Sampling::at(0.8), stop_ids: &[2, 3, 4, 5], stop_text: None };
    rollout::generate(&mut *backend.engine(), &requests, &options, &mut |_| Ok(())).unwrap()
}

pub fn logprobs(rollout: &Rollout) -> Vec<f32> {
    rollout.groups.iter().flatten().flat_map(|answer| answer.sequence.logprobs.clone()).collect()
}

/// The learner's log-probs of a rollout of `prompts`.
pub fn scores_on(backend: &mut dyn Backend, rollout: &Rollout, temperature: f32) -> Vec<f32> {
    let prompts = prompts();
    let mut groups = Vec::new();
    for (prompt, answers) in prompts.iter().zip(&rollout.groups) {
        groups.push(SharedPrompt { prompt, sequences: answers.iter().map(|answer| &answer.sequence).collect() });
    }
    backend.learner().unwrap().score(Scorer::Policy, &Packed::new(&groups), temperature).unwrap().logprobs
}

/// The largest over the cards of the mean gap to the CPU's f32 log-probs, with the same quantized weights.
fn gap(setup: &Setup, weights: &dyn WeightSource) -> f32 {
    let matched = Training { matched: setup.weights != Formats::NATIVE, lora: setup.lora(), reference: false };
    let on_cpu = on_cpu(&Setup { training: Some(matched), ..setup.clone() }, weights);
    let mut cpu = with_adapter(on_cpu, setup);
    let gap_on = |card: Card| {
        let mut gpu = with_adapter(on_gpu(&card, setup, weights), setup);
        let rollout = roll_out(&mut *gpu, setup.workload.answers_per_prompt);
        let gap = mean_gap(&logprobs(&rollout), &scores_on(&mut *cpu, &rollout, 0.8));
        println!(
            "{:?} {:?} {:?}, hopper {}: gap {gap}",
            setup.config.family, setup.kv, setup.precision, card.target.hopper
        );
        assert!(gap.is_finite());
        gap
    };
    cards().into_iter().map(gap_on).fold(0.0, f32::max)
}

/// Logits here have a deviation near 1.3, and carry some tens of roundings.
pub const BF16_GAP: f32 = 2.0 * BF16_ERROR;

#[test]
#[ignore = "needs a GPU"]
fn log_probs_match_the_cpu() {
    for config in configs() {
        assert!(gap(&setup(config), &WEIGHTS) < BF16_GAP);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn appended_and_sampled_tokens_can_alternate() {
    for config in configs() {
        let setup = Setup { workload: contract::WORKLOAD, ..setup(config) };
        for card in cards() {
            let mut gpu = on_gpu(&card, &setup, &WEIGHTS);
            let conversations = contract::converse(&mut *gpu.engine()).unwrap();
            let expected = conversations.score(&mut *on_cpu(&setup, &WEIGHTS));
            assert!(mean_gap(&conversations.logprobs(), &expected) < BF16_GAP);
            assert!(mean_gap(&conversations.score(&mut *gpu), &expected) < BF16_GAP);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_large_batch_matches_the_cpu() {
    for (kv, config) in [(KvFormat::Native, 0), (KvFormat::Native, 2), (KvFormat::Int8, 2)] {
        let mut setup = Setup { kv, ..setup(configs()[config].clone()) };
        setup.workload.answers_per_prompt = 40;
        setup.memory = MemoryLimits { micro_batch_tokens: Some(16384), ..MemoryLimits::default() };
        assert!(gap(&setup, &WEIGHTS) < BF16_GAP);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn quantized_log_probs_match_the_cpu() {
    for (weights, config) in Format::QUANTIZED.into_iter().zip(configs().into_iter().cycle()) {
        assert!(gap(&Setup { weights: weights.into(), training: None, ..setup(config) }, &WEIGHTS) < BF16_GAP);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_unmerged_adapter_matches_the_cpu() {
    for (config, format, rank) in [(0, Format::Q4K, 16), (2, Format::Native, 3), (4, Format::Q6K, 40)] {
        let setup =
            Setup { weights: format.into(), training: Some(unmerged(rank)), ..setup(configs()[config].clone()) };
        assert!(gap(&setup, &WEIGHTS) < BF16_GAP);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_files_own_blocks_match_the_cpu() {
    let config = configs()[2].clone();
    let file = Prequantized::new(&WEIGHTS, &config, &MIXED);
    assert!(
        gap(&Setup { weights: file.formats.clone(), training: Some(unmerged(8)), ..setup(config) }, &file) < BF16_GAP
    );
}

#[test]
#[ignore = "needs a GPU"]
fn fp16_log_probs_match_the_cpu() {
    for weights in [Format::Native, Format::Q8K, Format::Q5K] {
        assert!(
            gap(
                &Setup { weights: weights.into(), precision: Precision::Fp16, ..setup(configs()[0].clone()) },
                &WEIGHTS
            ) < BF16_GAP / 6.0
        );
    }
}

/// Key channels that are far larger than the rest, with queries that make up for them. They come from the norms'
/// weights where there are any, as in Qwen3, and otherwise from the projections and their biases. The cache balances
/// the first kind away. The second it only spreads over the head, so its error grows with them.
struct Outliers(Heads);

impl WeightSource for Outliers {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let (mut values, Heads { rotary_dim, qk_norm, .. }) = (WEIGHTS.tensor(spec)?.to_f32(), self.0);
        let factor = match (spec.kind, qk_norm) {
            (TensorKind::KeyNorm, _) => 50.0,
            (TensorKind::QueryNorm, _) => 1.0 / 50.0,
            (TensorKind::Key | TensorKind::KeyBias, false) => 20.0,
            (TensorKind::Query | TensorKind::QueryBias, false) => 1.0 / 20.0,
            _ => return Ok(stored(&values)),
        };
        // Two of RoPE's pairs in each head, and as many channels in each run that it does not turn.
        let (half, center) = (rotary_dim / 2, if spec.zero_centered { 1.0 } else { 0.0 });
        for (channel, row) in values.chunks_mut(spec.elements() / spec.shape[0]).enumerate() {
            if [half - 14, half - 3].contains(&(channel % half)) {
                row.iter_mut().for_each(|value| *value = (*value + center) * factor - center);
            }
        }
        Ok(stored(&values))
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_int8_cache_adds_little_even_with_outlier_channels() {
    let checks = Checks::default();
    for config in configs() {
        let heads = config.heads();
        let gap = gap(&Setup { kv: KvFormat::Int8, ..setup(config) }, &Outliers(heads));
        checks.require(format!("{heads:?}: a gap of {gap}"), gap < 1.5 * BF16_GAP);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_and_eager_decoding_give_the_same_bits() {
    let cramped = setup(configs()[0].clone());
    let roomy = Setup { memory: MemoryLimits::default(), ..cramped.clone() };
    // The larger batch has cascades.
    for (card, setup, answers) in cards().into_iter().flat_map(|card| [(card.clone(), &cramped, 3), (card, &roomy, 30)])
    {
        let [replayed, eager] = [256, 0].map(|max_graph_batch| {
            roll_out(&mut *on_gpu(&card, &Setup { max_graph_batch, ..setup.clone() }, &WEIGHTS), answers)
        });
        let (with, without) = (replayed.decoding, eager.decoding);
        assert!(with.eager_steps == 0 && without.graph_replays == 0 && with.graph_replays == without.eager_steps);
        assert_eq!(logprobs(&replayed), logprobs(&eager));
        let answers = || replayed.groups.iter().flatten();
        assert!(answers().zip(eager.groups.iter().flatten()).all(|(a, b)| a == b));
        assert!(answers().any(|answer| !answer.truncated));
        assert!(
            answers().all(|answer| answer.sequence.tokens.iter().rev().skip(1).all(|token| !(2..=5).contains(token)))
        );
    }
}

/// With two DeltaNet layers, and slots for only two answers at a time.
#[test]
#[ignore = "needs a GPU"]
fn delta_net_matches_the_cpu_with_few_slots_and_an_adapter_on_a_files_blocks() {
    let config = hybrid_with(json!({"num_hidden_layers": 3}));
    let file = Prequantized::new(&WEIGHTS, &config, &[Format::Q8_0, Format::Q4K, Format::Q5_0]);
    let mut setup = Setup { weights: file.formats.clone(), training: Some(unmerged(8)), ..setup(config) };
    (setup.workload.max_tokens, setup.memory.kv_tokens) = (512, Some(1200));
    assert!(gap(&setup, &file) < BF16_GAP);
}
