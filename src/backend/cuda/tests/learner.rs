//! Whole passes and updates.

use super::*;
use crate::backend::{AdamStep, Lora, MemoryPlan, Packed, Scorer, Scores, SharedPrompt, StatePart, TeacherSetup};
use crate::model::{Layout, Stored, TensorKind, TensorSpec};
use crate::sequence::Sequence;

/// A large eps keeps the update smooth in the gradient.
const STEP: AdamStep =
    AdamStep { count: 1, lr: 1e-2, betas: [0.9, 0.98], eps: 1.0, weight_decay: 0.1, gradient_scale: 0.5 };

/// A bias as large as the keys that it is added to would drown their differences in bf16's rounding.
struct SmallBiases;

impl WeightSource for SmallBiases {
    fn tensor(&self, spec: &TensorSpec) -> anyhow::Result<Stored<'_>> {
        let mut values = WEIGHTS.tensor(spec)?.to_f32();
        if spec.name.ends_with(".bias") {
            values = noise(spec.offset as u64, values.len(), 0.2);
        }
        Ok(stored(&values))
    }
}

#[derive(PartialEq)]
struct Outcome {
    before: Scores,
    norm: f64,
    /// The weights' change, then the moments. After one update the first moment is a multiple of the gradient.
    state: [Vec<f32>; 3],
    after: Scores,
    reference: Scores,
}

/// One update from two micro-batches.
fn update(backend: Box<dyn Backend>, setup: &Setup) -> Outcome {
    let (mut backend, elements) = (with_adapter(backend, setup), setup.trained_layout().elements());
    let read = |backend: &mut dyn Backend, part| {
        let mut values = vec![0.0; elements];
        backend.read_state(part, &mut values).unwrap();
        values
    };
    let start = read(&mut *backend, StatePart::Weights);
    let [long, single, short] = [90, 1, 17].map(|len| tokens(len as u64, len));
    let [a, b, c, d] = [150, 64, 1, 33].map(|len| Sequence::of(&tokens(len as u64, len)));
    let partly_sampled = Sequence { sampled: vec![3..40, 41..42, 70..140], ..a.clone() };
    let first = Packed::new(&[
        SharedPrompt { prompt: &long, sequences: vec![&a, &b, &c] },
        SharedPrompt { prompt: &single, sequences: vec![&d] },
    ]);
    let second = Packed::new(&[SharedPrompt { prompt: &short, sequences: vec![&d, &partly_sampled] }]);
    let (mut learner, mut before) = (backend.learner().unwrap(), Scores::default());
    for batch in [&second, &first] {
        let (scores, backward) = learner.forward(batch, 0.8).unwrap();
        backward(&noise(5, scores.logprobs.len(), 0.1)).unwrap();
        before = scores;
    }
    let norm = learner.gradient_norm().unwrap();
    assert!(learner.score(Scorer::Policy, &first, 0.8).unwrap() == before, "scoring and training disagree");
    learner.apply_gradient(STEP).unwrap();
    backend.update_weights().unwrap();
    let mut state =
        [StatePart::Weights, StatePart::FirstMoment, StatePart::SecondMoment].map(|part| read(&mut *backend, part));
    state[0].iter_mut().zip(start).for_each(|(weight, start)| *weight -= start);
    let mut learner = backend.learner().unwrap();
    let [after, reference] = [Scorer::Policy, Scorer::Reference].map(|by| learner.score(by, &first, 0.8).unwrap());
    assert!(after != before, "the update changed nothing");
    Outcome { before, norm, state, after, reference }
}

fn with(config: &Config, training: Training) -> Setup {
    let mut setup = Setup { training: Some(Training { reference: true, ..training }), ..setup(config.clone()) };
    // Short enough for the head to take two chunks.
    setup.memory.micro_batch_tokens = Some(768);
    setup
}

/// Moving all keys alike changes no softmax, so the terms of a key bias's gradient nearly cancel, while their roundings
/// do not. The key matrix's gradient has the same terms, times inputs of size 1, and shows how much is lost.
fn cancellation(layout: &Layout, tensor: &TensorSpec, gradient: &[f32]) -> f32 {
    if tensor.kind != TensorKind::KeyBias {
        return 1.0;
    }
    let matrix = layout.tensors.iter().find(|other| other.name == tensor.name.replace(".bias", ".weight")).unwrap();
    let rms = |tensor: &TensorSpec| l2_norm(&gradient[tensor.range()]) / (tensor.elements() as f32).sqrt();
    (rms(matrix) / rms(tensor)).max(1.0)
}

fn matches_the_cpu(setup: &Setup) {
    // Two layers round some tens of times on the way to a gradient; fp16 keeps three more bits.
    let tolerance = if setup.precision == Precision::Fp16 { BF16_ERROR / 2.0 } else { 4.0 * BF16_ERROR };
    let expected = update(on_cpu(setup, &SmallBiases), setup);
    let checks = Checks::default();
    for card in cards() {
        let actual = update(on_gpu(&card, setup, &SmallBiases), setup);
        let close = |what: &str, actual: &[f32], expected: &[f32], tolerance| {
            let what = format!("{what}, {:?}, hopper {}", setup.config.family, card.target.hopper);
            checks.close(what, actual, expected, tolerance);
        };
        close("log-probs", &actual.before.logprobs, &expected.before.logprobs, tolerance / 8.0);
        close("entropies", &actual.before.entropies, &expected.before.entropies, tolerance / 8.0);
        let layout = setup.trained_layout();
        for tensor in &layout.tensors {
            let tolerance = tolerance * cancellation(&layout, tensor, &expected.state[1]);
            for (part, (actual, expected)) in actual.state.iter().zip(&expected.state).enumerate().rev() {
                let (what, range) = (format!("part {part} of {}", tensor.name), tensor.range());
                let tolerance = if part == 2 { 2.0 * tolerance } else { tolerance };
                close(&what, &actual[range.clone()], &expected[range], tolerance);
            }
        }
        close("norm", &[actual.norm as f32], &[expected.norm as f32], tolerance / 4.0);
        close("reference", &actual.reference.logprobs, &expected.reference.logprobs, tolerance / 8.0);
        // A quantizer turns the smallest difference in an update into a whole step of its grid.
        if setup.weights == Formats::NATIVE || setup.holds_weights_once() {
            close("updated", &actual.after.logprobs, &expected.after.logprobs, tolerance / 4.0);
        }
    }
}

const LORA: Training =
    Training { lora: Some(Lora { rank: 8, alpha: 16.0, merged: true }), matched: false, reference: false };

#[test]
#[ignore = "needs a GPU"]
fn gradients_and_updates_match_the_cpu() {
    configs().iter().for_each(|config| matches_the_cpu(&with(config, Training::default())));
}

#[test]
#[ignore = "needs a GPU"]
fn fp16_matches_the_cpu() {
    for config in configs() {
        matches_the_cpu(&Setup { precision: Precision::Fp16, ..with(&config, Training::default()) });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn lora_matches_the_cpu() {
    matches_the_cpu(&with(&configs()[0], LORA));
    matches_the_cpu(&with(&hybrid(), LORA));
    matches_the_cpu(&with(&configs()[1], Training { lora: Some(Lora { rank: 3, alpha: 4.0, merged: true }), ..LORA }));
}

#[test]
#[ignore = "needs a GPU"]
fn a_base_that_is_held_once_matches_the_cpu() {
    for (config, format, rank) in
        [(0, Format::Q4K, 16), (2, Format::Native, 3), (4, Format::Q8K, 8), (6, Format::Q4K, 8)]
    {
        matches_the_cpu(&Setup { weights: format.into(), ..with(&configs()[config], unmerged(rank)) });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn matched_training_matches_the_cpu() {
    for training in [Training::default(), LORA] {
        matches_the_cpu(&Setup {
            weights: Format::Q4K.into(),
            ..with(&configs()[2], Training { matched: true, ..training })
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn recomputation_changes_no_bit() {
    for (card, config) in cards().into_iter().flat_map(|card| [(card.clone(), configs()[0].clone()), (card, hybrid())])
    {
        let setup = with(&config, Training::default());
        let [kept, recomputed] = [false, true].map(|recompute| {
            let plan = MemoryPlan { micro_batch_tokens: 768, kv_tokens: 1024, recompute, ..MemoryPlan::default() };
            update(Box::new(CudaBackend::load(&card, &setup, plan, &SmallBiases).unwrap()), &setup)
        });
        assert!(kept == recomputed);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_plan_that_leaves_the_adapter_unmerged_trains_the_same_model() {
    let (setup, checks) = (with(&configs()[0], LORA), Checks::default());
    let expected = update(on_cpu(&setup, &SmallBiases), &setup);
    let plan = MemoryPlan { micro_batch_tokens: 768, kv_tokens: 1024, unmerged: true, ..MemoryPlan::default() };
    let actual = update(Box::new(CudaBackend::load(&cards()[0], &setup, plan, &SmallBiases).unwrap()), &setup);
    checks.close("gradient", &actual.state[1], &expected.state[1], 4.0 * BF16_ERROR);
    checks.close("updated", &actual.after.logprobs, &expected.after.logprobs, BF16_ERROR);
}

#[test]
#[ignore = "needs a GPU"]
fn the_host_optimizer_changes_no_bit() {
    let card = &cards()[0];
    let full = with(&configs()[1], Training::default());
    let matched =
        Setup { weights: Format::Q4K.into(), ..with(&configs()[0], Training { matched: true, ..Training::default() }) };
    for setup in [full, matched, with(&configs()[0], LORA)] {
        let [on_card, on_host] = [false, true].map(|host_optimizer| {
            let plan = MemoryPlan { micro_batch_tokens: 768, kv_tokens: 1024, host_optimizer, ..MemoryPlan::default() };
            let mut backend = CudaBackend::load(card, &setup, plan, &SmallBiases).unwrap();
            // As after a resume. These writes cross from the host's part of each array into the card's.
            let elements = setup.trained_layout().elements();
            let moments: Vec<f32> = noise(3, elements - 64, 0.1).iter().map(|value| value.abs()).collect();
            backend.write_state(StatePart::FirstMoment, 64, &moments).unwrap();
            backend.write_state(StatePart::SecondMoment, 0, &moments).unwrap();
            update(Box::new(backend), &setup)
        });
        assert!(on_card == on_host);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_teacher_of_another_shape_matches_the_cpu_and_leaves_the_student_alone() {
    let (prompt, answers) = (tokens(1, 90), [150, 33].map(|len| Sequence::of(&tokens(len as u64, len))));
    let batch = Packed::new(&[SharedPrompt { prompt: &prompt, sequences: answers.iter().collect() }]);
    let (alone, checks) = (with(&configs()[1], Training::default()), Checks::default());
    for (config, weights) in [(0, Format::Native), (2, Format::Q4K), (4, Format::Q8K), (6, Format::Q6K)] {
        let teacher = Some(TeacherSetup { config: configs()[config].clone(), weights: weights.into() });
        let setup = Setup { teacher, ..alone.clone() };
        let score = |backend: &mut dyn Backend| {
            backend.load_teacher(&WEIGHTS).unwrap();
            backend.score_by_teacher(&batch, 0.8).unwrap().logprobs
        };
        let expected = score(&mut *on_cpu(&setup, &SmallBiases));
        for card in cards() {
            let (mut gpu, what) =
                (on_gpu(&card, &setup, &SmallBiases), format!("{weights}, hopper {}", card.target.hopper));
            checks.close(&what, &score(&mut *gpu), &expected, BF16_ERROR / 2.0);
            checks.require(what, update(gpu, &setup) == update(on_gpu(&card, &alone, &SmallBiases), &alone));
        }
    }
}
