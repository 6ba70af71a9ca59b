//! A short comparison of a device with the CPU, on a small model with random weights.

use anyhow::Result;
use serde_json::json;

use super::contract::{self, Conversations, TEMPERATURE};
use super::cpu::Cpu;
use super::{
    AdamStep, Backend, Device, KvFormat, Lora, MemoryLimits, OptimizerPlace, Precision, Setup, StatePart, Training,
};
use crate::model::{Config, JsonFile, RandomWeights};
use crate::quant::Format;
use crate::random;
use crate::recipe::Recipe;

const WEIGHTS: RandomWeights = RandomWeights { seed: 7, deviation: 0.05 };
const BF16_ROUNDING: f32 = 1.0 / 256.0;
/// Logits here have a deviation near 1, and carry some tens of independent roundings.
const LOGPROB_BOUND: f32 = 4.0 * BF16_ROUNDING;
const GRADIENT_BOUND: f32 = 8.0 * BF16_ROUNDING;
/// A large eps keeps the update smooth in the gradient.
const STEP: AdamStep =
    AdamStep { count: 1, lr: 1e-2, betas: [0.9, 0.98], eps: 1.0, weight_decay: 0.1, gradient_scale: 1.0 };

pub struct Comparison {
    pub what: String,
    /// For log-probs the mean gap, and for arrays the error's norm as a share of theirs.
    pub error: f32,
    pub bound: f32,
}

impl Comparison {
    pub fn passes(&self) -> bool {
        self.error <= self.bound
    }
}

pub fn run(device: &dyn Device) -> Result<Vec<Comparison>> {
    let mut comparisons = Vec::new();
    for (name, setup) in cases()? {
        let load = |device: &dyn Device| device.load(&setup, device.plan(&setup)?.plan, &WEIGHTS);
        let (mut tested, mut reference) = (load(device)?, load(&Cpu)?);
        if setup.lora().is_some() {
            let factors: Vec<f32> = random::normal(9, 0.03).take(setup.trained_layout().elements()).collect();
            for backend in [&mut tested, &mut reference] {
                backend.write_state(StatePart::Weights, 0, &factors)?;
                backend.update_weights()?;
            }
        }
        let conversations = contract::converse(&mut *tested.engine())?;
        let actual = learn(&mut *tested, &setup, &conversations)?;
        let expected = learn(&mut *reference, &setup, &conversations)?;
        let engine_bound = if setup.kv == KvFormat::Int8 { 1.5 * LOGPROB_BOUND } else { LOGPROB_BOUND };
        let errors = [
            ("the engine's log-probs", mean_gap(&conversations.logprobs(), &expected.logprobs), engine_bound),
            ("the learner's log-probs", mean_gap(&actual.logprobs, &expected.logprobs), LOGPROB_BOUND),
            ("the update", relative_error(&actual.change, &expected.change), GRADIENT_BOUND),
        ];
        comparisons.extend(errors.map(|(what, error, bound)| Comparison {
            what: format!("{name}: {what}"),
            error,
            bound,
        }));
    }
    Ok(comparisons)
}

fn cases() -> Result<[(&'static str, Setup); 5]> {
    let config = Config::parse(&JsonFile::of(json!({
        "model_type": "qwen3", "num_hidden_layers": 2, "vocab_size": 203, "tie_word_embeddings": true,
        "hidden_size": 256, "intermediate_size": 320,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128,
    })))?;
    let memory = MemoryLimits { micro_batch_tokens: Some(2048), kv_tokens: Some(2048), ..MemoryLimits::default() };
    let plain = Setup { workload: contract::WORKLOAD, memory, ..Recipe::default().setup(&config, 1) };
    let quantized = Setup {
        weights: Format::Q4K.into(),
        kv: KvFormat::Int8,
        training: Some(Training { matched: true, ..Training::default() }),
        memory: MemoryLimits { optimizer: OptimizerPlace::Host, ..memory },
        ..plain.clone()
    };
    let adapted = Setup {
        precision: Precision::Fp16,
        training: Some(Training { lora: Some(Lora { rank: 8, alpha: 16.0, merged: true }), ..Training::default() }),
        ..plain.clone()
    };
    let lora = Some(Lora { rank: 8, alpha: 16.0, merged: false });
    let quantized_base = Setup {
        weights: Format::Q4K.into(),
        training: Some(Training { lora, ..Training::default() }),
        ..plain.clone()
    };
    let hybrid = Config::parse(&JsonFile::of(json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 2, "vocab_size": 203, "tie_word_embeddings": true,
        "hidden_size": 256, "intermediate_size": 320, "full_attention_interval": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256,
        "linear_num_key_heads": 2, "linear_num_value_heads": 8,
    })))?;
    let hybrid = Setup { config: hybrid, ..plain.clone() };
    Ok([
        ("bf16", plain),
        ("q4_k, int8 KV, host optimizer", quantized),
        ("fp16, LoRA", adapted),
        ("LoRA on q4_k", quantized_base),
        ("Qwen3.5", hybrid),
    ])
}

struct Learned {
    logprobs: Vec<f32>,
    /// Of the trained weights.
    change: Vec<f32>,
}

/// One update, from a gradient of noise.
fn learn(backend: &mut dyn Backend, setup: &Setup, conversations: &Conversations) -> Result<Learned> {
    let [mut before, mut after] = [(); 2].map(|()| vec![0.0; setup.trained_layout().elements()]);
    backend.read_state(StatePart::Weights, &mut before)?;
    let (batch, mut learner) = (conversations.packed(), backend.learner()?);
    let (scores, backward) = learner.forward(&batch, TEMPERATURE)?;
    backward(&random::normal(5, 0.05).take(batch.targets.len()).collect::<Vec<_>>())?;
    learner.apply_gradient(STEP)?;
    backend.read_state(StatePart::Weights, &mut after)?;
    let change = after.iter().zip(before).map(|(after, before)| after - before).collect();
    Ok(Learned { logprobs: scores.logprobs, change })
}

fn mean_gap(actual: &[f32], expected: &[f32]) -> f32 {
    actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs()).sum::<f32>() / actual.len() as f32
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let errors = actual.iter().zip(expected).map(|(actual, expected)| f64::from(actual - expected).powi(2));
    (errors.sum::<f64>() / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt() as f32
}

#[cfg(test)]
mod tests {
    use super::super::{MemoryPlan, Planned};
    use super::*;
    use crate::model::WeightSource;

    /// The CPU, but with an engine that holds the weights a little too coarsely.
    struct Faulty;

    impl Device for Faulty {
        fn name(&self) -> String {
            "faulty".into()
        }

        fn is_gpu(&self) -> bool {
            false
        }

        fn details(&self) -> Vec<String> {
            Vec::new()
        }

        fn plan(&self, setup: &Setup) -> Result<Planned> {
            Cpu.plan(setup)
        }

        fn load(&self, setup: &Setup, plan: MemoryPlan, weights: &dyn WeightSource) -> Result<Box<dyn Backend>> {
            let weights_format =
                if setup.precision == Precision::Fp16 { Format::Q5K.into() } else { setup.weights.clone() };
            Cpu.load(&Setup { weights: weights_format, ..setup.clone() }, plan, weights)
        }
    }

    #[test]
    fn a_fault_fails_its_own_comparison_and_no_other() {
        let failed = run(&Faulty).unwrap().into_iter().filter(|comparison| !comparison.passes());
        assert_eq!(
            failed.map(|comparison| comparison.what).collect::<Vec<_>>(),
            ["fp16, LoRA: the engine's log-probs"]
        );
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_card_passes_on_cuda() {
        for Comparison { what, error, bound } in
            run(&*super::super::open(super::super::DeviceChoice::Cuda(0)).unwrap()).unwrap()
        {
            assert!(error <= bound, "{what}: {error}");
        }
    }
}
