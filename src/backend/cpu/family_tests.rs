//! Holds each family against what transformers computes for it. `checks/make_fixtures.py` writes the fixtures.

use std::fs;

use safetensors::SafeTensors;

use super::Cpu;
use crate::backend::{
    Backend, Device, KvFormat, MemoryLimits, Packed, Precision, Sampling, Scorer, Setup, SharedPrompt, Training,
    Workload,
};
use crate::model::{Model, fixture};
use crate::quant::Format;
use crate::rollout::{self, Options, Request};
use crate::sequence::Sequence;

/// For each log-prob. Both sides compute in f32 and differ in the order of sums: some hundred roundings of 2^-24, on
/// logits and attention scores of up to 20.
const TOLERANCE: f32 = 2e-4;

/// What transformers computed.
struct Reference {
    /// A random prompt, and then its greedy answer.
    tokens: Vec<u32>,
    prompt_length: usize,
    /// `[tokens - 1, vocab]`.
    logprobs: Vec<f32>,
}

impl Reference {
    fn read(name: &str) -> Self {
        let bytes = fs::read(fixture::path(name).join("reference.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let [prompt, answer, logprobs] = ["prompt", "answer", "logprobs"].map(|name| file.tensor(name).unwrap());
        Self {
            tokens: bytemuck::pod_collect_to_vec(&[prompt.data(), answer.data()].concat()),
            prompt_length: prompt.shape()[0],
            logprobs: bytemuck::pod_collect_to_vec(logprobs.data()),
        }
    }

    fn vocab(&self) -> usize {
        self.logprobs.len() / (self.tokens.len() - 1)
    }

    /// `found` is the log-prob of `token` after the first `position` tokens.
    #[track_caller]
    fn assert_matches(&self, position: usize, token: u32, found: f32) {
        let wanted = self.logprobs[(position - 1) * self.vocab() + token as usize];
        assert!((found - wanted).abs() <= TOLERANCE, "token {token} at position {position}: {found}, not {wanted}");
    }
}

fn load(model: &Model, tokens: usize) -> Box<dyn Backend> {
    let setup = Setup {
        config: model.config.clone(),
        precision: Precision::Bf16,
        weights: Format::Native.into(),
        kv: KvFormat::Native,
        max_graph_batch: 0,
        draft: 0,
        training: Some(Training::default()),
        workload: Workload {
            prompts: 1,
            answers_per_prompt: 2,
            longest_prompt: tokens,
            max_tokens: tokens,
            eval_max_tokens: 0,
        },
        memory: MemoryLimits::default(),
        teacher: None,
        earlier_plan: None,
    };
    Cpu.load(&setup, Cpu.plan(&setup).unwrap().plan, model).unwrap()
}

fn score(backend: &mut dyn Backend, prompt: &[u32], answers: Vec<&[u32]>) -> Vec<f32> {
    let sequences: Vec<_> = answers.into_iter().map(Sequence::of).collect();
    let batch = Packed::new(&[SharedPrompt { prompt, sequences: sequences.iter().collect() }]);
    backend.learner().unwrap().score(Scorer::Policy, &batch, 1.0).unwrap().logprobs
}

fn greedy(backend: &mut dyn Backend, prompt: &[u32], max_tokens: usize) -> Sequence {
    let request = Request { prompt, seeds: vec![0], scripts: None };
    let options = Options { max_tokens, sampling: Sampling::GREEDY, stop_ids: &[], stop_text: None };
    let mut rollout = rollout::generate(&mut *backend.engine(), &[request], &options, &mut |_| Ok(())).unwrap();
    rollout.groups.remove(0).remove(0).sequence
}

fn assert_matches_transformers(name: &str) {
    let (folder, reference) = (fixture::write_model(name), Reference::read(name));
    let tokens = &reference.tokens;
    let backend = &mut *load(&Model::open(folder.path()).unwrap(), tokens.len());

    // After each position: the learner's whole distribution, and the token that the engine draws after a prefill.
    let vocabulary: Vec<u32> = (0..reference.vocab() as u32).collect();
    for position in 1..tokens.len() {
        let distribution = score(backend, &tokens[..position], vocabulary.chunks(1).collect());
        for &token in &vocabulary {
            reference.assert_matches(position, token, distribution[token as usize]);
        }
        let drawn = greedy(backend, &tokens[..position], 1);
        reference.assert_matches(position, drawn.tokens[0], drawn.logprobs[0]);
    }

    // A whole answer: decoded, and scored as the second of its group, where its rows are not its positions.
    let (prompt, answer) = tokens.split_at(reference.prompt_length);
    let decoded = greedy(backend, prompt, answer.len());
    assert_eq!(decoded.tokens, answer);
    let scored = score(backend, prompt, vec![prompt, answer]).split_off(prompt.len());
    for (index, &token) in answer.iter().enumerate() {
        reference.assert_matches(prompt.len() + index, token, decoded.logprobs[index]);
        reference.assert_matches(prompt.len() + index, token, scored[index]);
    }
}

/// A test for each fixture.
macro_rules! families {
    ($($test:ident: $fixture:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_matches_transformers($fixture);
        }
    )*};
}

families! {
    qwen3: "qwen3",
    qwen35: "qwen3_5_text",
    qwen35_beside_a_vision_tower: "qwen3_5",
    qwen2: "qwen2",
    llama_with_llama3_rope: "llama",
    smollm3: "smollm3",
    granite: "granite",
    granite_4: "granitemoehybrid",
    granite_4_without_rope: "granitemoehybrid-nope",
    mistral: "mistral",
    ministral3: "ministral3",
    ministral3_beside_a_vision_tower: "mistral3",
    mistral_beside_a_vision_tower: "mistral3-untied",
    yarn: "qwen3-yarn",
    yarn_untruncated: "qwen2-yarn-untruncated",
    yarn_with_an_attention_factor: "smollm3-yarn-attention-factor",
}
