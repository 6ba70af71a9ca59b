//! Holds each family against what transformers computes for it. `checks/make_fixtures.py` writes the fixtures.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tempfile::TempDir;

use super::Cpu;
use crate::backend::{
    Backend, Device, KvFormat, MemoryLimits, PackedGroup, Pass, Precision, Setup, Training, Workload,
};
use crate::model::Model;
use crate::quant::Format;
use crate::random;
use crate::rollout::{self, Answer, Options, Request};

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
    fn read(fixture: &Path) -> Self {
        let bytes = fs::read(fixture.join("reference.safetensors")).unwrap();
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

/// The twin of `weights` in `checks/make_fixtures.py`.
fn weights(seed: u64, name: &str, shape: &[usize]) -> Vec<f32> {
    let elements = shape.iter().product::<usize>() as u64;
    let centred = (0..elements).map(|index| (random::draw(seed, index) >> 56) as f32 - 128.0);
    centred.map(|value| if name.ends_with("norm.weight") { 1.0 + value / 256.0 } else { value / 512.0 }).collect()
}

fn write_model(fixture: &Path, folder: &Path) {
    let shapes: BTreeMap<String, Vec<usize>> =
        serde_json::from_slice(&fs::read(fixture.join("tensors.json")).unwrap()).unwrap();
    let values: Vec<_> = shapes.iter().zip(0..).map(|((name, shape), seed)| weights(seed, name, shape)).collect();
    let tensors = shapes.iter().zip(&values).map(|((name, shape), values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    fs::write(folder.join("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    fs::copy(fixture.join("config.json"), folder.join("config.json")).unwrap();
    let tokenizer = json!({"model": {"type": "WordLevel", "vocab": {"<unk>": 0}, "unk_token": "<unk>"}});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

fn load(model: &Model, tokens: usize) -> Box<dyn Backend> {
    let setup = Setup {
        config: model.config.clone(),
        precision: Precision::Bf16,
        weights: Format::Native,
        kv: KvFormat::Native,
        max_graph_batch: 0,
        training: Some(Training::default()),
        workload: Workload { prompts: 1, answers_per_prompt: 2, longest_prompt: tokens, max_tokens: tokens },
        memory: MemoryLimits::default(),
        earlier_plan: None,
    };
    Cpu.load(&setup, Cpu.plan(&setup).unwrap().plan, model).unwrap()
}

fn score(backend: &mut dyn Backend, prompt: &[u32], answers: Vec<&[u32]>) -> Vec<f32> {
    backend.forward(&[PackedGroup { prompt, answers }], Pass::Score, 1.0).unwrap().logprobs
}

fn greedy(backend: &mut dyn Backend, prompt: &[u32], max_tokens: usize) -> Answer {
    let request = Request { prompt, seeds: vec![0], forced_lengths: None };
    let options = Options { max_tokens, temperature: 0.0, stop_ids: &[], stop_text: None };
    rollout::generate(backend, &[request], &options, &mut |_| Ok(())).unwrap().groups.remove(0).remove(0)
}

fn assert_matches_transformers(name: &str) {
    let fixture = Path::new("tests/fixtures/families").join(name);
    let folder = TempDir::new().unwrap();
    write_model(&fixture, folder.path());
    let reference = Reference::read(&fixture);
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

#[test]
fn qwen3() {
    assert_matches_transformers("qwen3");
}

#[test]
fn qwen2() {
    assert_matches_transformers("qwen2");
}

#[test]
fn llama_with_llama3_rope() {
    assert_matches_transformers("llama");
}
