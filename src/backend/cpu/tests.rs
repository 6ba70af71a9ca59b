use anyhow::Result;
use tempfile::TempDir;

use super::{Cpu, plan};
use crate::backend::DoesNotFit;
use crate::backend::{
    AdamStep, Backend, Device, KvFormat, Lora, MemoryLimits, MemoryPlan, Packed, Precision, Sampling, Scorer, Scores,
    Setup, SharedPrompt, StatePart, Training, Workload, contract,
};
use crate::model::{Config, Model, Prequantized, Stored, StoredType, TensorSpec, WeightSource};
use crate::quant::Format;
use crate::random;
use crate::rollout::{self, Answer, Options, Request};
use crate::sequence::Sequence;
use crate::tiny_model::{EOS, TinyModel};

const LORA: Lora = Lora { rank: 4, alpha: 8.0, merged: true };
/// Leaves the weights as they are, and the gradient in the first moment.
const READ_GRADIENT: AdamStep =
    AdamStep { count: 1, lr: 0.0, betas: [0.0; 2], eps: 1e-8, weight_decay: 0.0, gradient_scale: 1.0 };

struct Fixture {
    model: Model,
    setup: Setup,
    _folder: TempDir,
}

impl Fixture {
    fn new(tiny: &TinyModel) -> Self {
        let folder = TempDir::new().unwrap();
        tiny.write(folder.path());
        let model = Model::open(folder.path()).unwrap();
        let setup = Setup {
            config: model.config.clone(),
            precision: Precision::Bf16,
            weights: Format::Native.into(),
            kv: KvFormat::Native,
            max_graph_batch: 0,
            draft: 0,
            training: Some(Training::default()),
            workload: Workload {
                prompts: 3,
                answers_per_prompt: 2,
                longest_prompt: 70,
                max_tokens: 70,
                eval_max_tokens: 0,
            },
            memory: MemoryLimits::default(),
            teacher: None,
            earlier_plan: None,
        };
        Self { model, setup, _folder: folder }
    }

    fn with(mut self, weights: Format, training: Training) -> Self {
        (self.setup.weights, self.setup.training) = (weights.into(), Some(training));
        self
    }

    fn load(&self) -> Box<dyn Backend> {
        Cpu.load(&self.setup, Cpu.plan(&self.setup).unwrap().plan, &self.model).unwrap()
    }

    fn read(&self, backend: &mut dyn Backend, part: StatePart) -> Vec<f32> {
        let mut values = vec![0.0; self.setup.trained_layout().elements()];
        backend.read_state(part, &mut values).unwrap();
        values
    }

    /// Moves every trained weight at random.
    fn disturb(&self, backend: &mut dyn Backend) -> Vec<f32> {
        let mut weights = self.read(backend, StatePart::Weights);
        weights.iter_mut().zip(random::normal(5, 0.03)).for_each(|(weight, noise)| *weight += noise);
        backend.write_state(StatePart::Weights, 0, &weights).unwrap();
        backend.update_weights().unwrap();
        weights
    }

    /// The gradient of `loss`.
    fn gradient(&self, backend: &mut dyn Backend) -> Vec<f32> {
        let (batch, mut learner) = (fixed_batch(), backend.learner().unwrap());
        assert_eq!(learner.gradient_norm().unwrap(), 0.0);
        let (_, backward) = learner.forward(&batch, 0.8).unwrap();
        backward(&(0..batch.targets.len()).map(d_logprob).collect::<Vec<_>>()).unwrap();
        let norm = learner.gradient_norm().unwrap();
        learner.apply_gradient(READ_GRADIENT).unwrap();
        let gradient = self.read(backend, StatePart::FirstMoment);
        assert!((length(&gradient) / norm - 1.0).abs() < 1e-6);
        gradient
    }
}

fn models() -> impl Iterator<Item = TinyModel> {
    TinyModel::families().into_iter().chain([TinyModel::qwen35()])
}

fn tokens(seed: u64, count: u64) -> Vec<u32> {
    (0..count).map(|index| (random::draw(seed, index) % 128) as u32).collect()
}

fn length(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

fn d_logprob(token: usize) -> f32 {
    random::normal(token as u64, 1.0).next().unwrap()
}

/// Has a prompt with no prefix, an answer of the stop token alone, and one that is longer than a piece of attention
/// and was not all sampled.
fn fixed_batch() -> Packed {
    let [short, stop] = [&tokens(3, 5)[..], &[EOS]].map(Sequence::of);
    let long = Sequence { tokens: tokens(2, 67), sampled: vec![0..20, 31..67], logprobs: Vec::new() };
    Packed::new(&[
        SharedPrompt { prompt: &tokens(1, 12), sequences: vec![&short, &stop, &long] },
        SharedPrompt { prompt: &[7], sequences: vec![&short] },
    ])
}

fn fixed_scores(backend: &mut dyn Backend, scorer: Scorer) -> Scores {
    backend.learner().unwrap().score(scorer, &fixed_batch(), 0.8).unwrap()
}

fn loss(backend: &mut dyn Backend) -> f64 {
    let logprobs = fixed_scores(backend, Scorer::Policy).logprobs.into_iter().enumerate();
    logprobs.map(|(token, logprob)| f64::from(d_logprob(token)) * f64::from(logprob)).sum()
}

fn prompts() -> [Vec<u32>; 3] {
    [tokens(1, 70), tokens(2, 1), tokens(3, 17)]
}

fn roll_out(backend: &mut dyn Backend, temperature: f32) -> Vec<Vec<Answer>> {
    let prompts = prompts();
    let requests = [0, 1, 2].map(|group| Request {
        prompt: &prompts[group as usize],
        seeds: vec![2 * group, 2 * group + 1],
        scripts: None,
    });
    let options = Options { max_tokens: 35, sampling: Sampling::at(temperature), stop_ids: &[EOS], stop_text: None };
    rollout::generate(&mut *backend.engine(), &requests, &options, &mut |_| Ok(())).unwrap().groups
}

/// The mean distance between the engine's log-probs and the learner's.
fn gap(backend: &mut dyn Backend, temperature: f32) -> f32 {
    let (prompts, groups) = (prompts(), roll_out(backend, temperature));
    let batch = [0, 1, 2].map(|group| SharedPrompt {
        prompt: &prompts[group],
        sequences: groups[group].iter().map(|answer| &answer.sequence).collect(),
    });
    let temperature = if temperature == 0.0 { 1.0 } else { temperature };
    let learner = backend.learner().unwrap().score(Scorer::Policy, &Packed::new(&batch), temperature).unwrap().logprobs;
    let engine = groups.iter().flatten().flat_map(|answer| &answer.sequence.logprobs);
    learner.iter().zip(engine).map(|(learner, engine)| (learner - engine).abs()).sum::<f32>() / learner.len() as f32
}

#[test]
fn engine_and_learner_agree_at_any_temperature_and_after_an_update() {
    for (tiny, temperature) in models().zip([0.6, 1.3, 0.0, 1.0]) {
        let fixture = Fixture::new(&tiny);
        let backend = &mut *fixture.load();
        let before = roll_out(backend, temperature);
        assert!(gap(backend, temperature) < 2e-5);
        fixture.disturb(backend);
        assert!(gap(backend, temperature) < 2e-5);
        assert_ne!(roll_out(backend, temperature), before);
    }
}

#[test]
fn appended_and_sampled_tokens_can_alternate() {
    for tiny in models() {
        let mut fixture = Fixture::new(&tiny);
        fixture.setup.workload = contract::WORKLOAD;
        let backend = &mut *fixture.load();
        let conversations = contract::converse(&mut *backend.engine()).unwrap();
        let (engine, learner) = (conversations.logprobs(), conversations.score(backend));
        assert_eq!(engine.len(), learner.len());
        assert!(engine.iter().zip(learner).all(|(engine, learner)| (engine - learner).abs() < 1e-4));
    }
}

#[test]
fn changing_one_packed_answer_changes_no_other() {
    let backend = &mut *Fixture::new(&TinyModel::qwen35()).load();
    let mut score = |changed: Option<usize>| {
        let answers =
            [0, 1, 2, 3].map(|index| Sequence::of(&tokens(index as u64 + 9 * u64::from(changed == Some(index)), 35)));
        let batch = Packed::new(&[
            SharedPrompt { prompt: &tokens(5, 34), sequences: answers[..3].iter().collect() },
            SharedPrompt { prompt: &tokens(6, 2), sequences: vec![&answers[3]] },
        ]);
        backend.learner().unwrap().score(Scorer::Policy, &batch, 1.0).unwrap().logprobs
    };
    let before = score(None);
    for changed in 0..4 {
        for (index, (before, after)) in before.chunks(35).zip(score(Some(changed)).chunks(35)).enumerate() {
            assert_eq!(before != after, index == changed, "answer {index}, when {changed} changes");
        }
    }
}

#[test]
fn neither_drafts_nor_few_slots_change_what_a_recurrent_model_samples() {
    let mut fixture = Fixture::new(&TinyModel::qwen35());
    let mut run = |draft, state_slots| {
        fixture.setup.draft = draft;
        let plan = MemoryPlan { state_slots, ..Cpu.plan(&fixture.setup).unwrap().plan };
        let backend = &mut *Cpu.load(&fixture.setup, plan, &fixture.model).unwrap();
        let prompt = tokens(1, 6).repeat(4);
        let requests = [Request { prompt: &prompt, seeds: vec![0, 1, 2], scripts: None }];
        let options = Options { max_tokens: 40, sampling: Sampling::at(0.2), stop_ids: &[], stop_text: None };
        rollout::generate(&mut *backend.engine(), &requests, &options, &mut |_| Ok(())).unwrap()
    };
    let (plain, drafted, cramped) = (run(0, 4), run(3, 4), run(0, 2));
    assert!(drafted.decoding.accepted_drafts > 0 && cramped.decoding.queued && !plain.decoding.queued);
    for other in [drafted, cramped] {
        for (plain, other) in plain.groups[0].iter().zip(&other.groups[0]) {
            assert_eq!(plain.sequence.tokens, other.sequence.tokens);
            assert!(plain.sequence.logprobs.iter().zip(&other.sequence.logprobs).all(|(a, b)| (a - b).abs() < 1e-3));
        }
    }
}

#[test]
fn samples_and_entropy_follow_the_distribution() {
    const SAMPLES: u64 = 4000;
    let backend = &mut *Fixture::new(&TinyModel::qwen2()).load();
    let each_token: Vec<_> = (0..128).map(|token| Sequence::of(&[token])).collect();
    let batch = Packed::new(&[SharedPrompt { prompt: &[9], sequences: each_token.iter().collect() }]);
    let Scores { logprobs, entropies } = backend.learner().unwrap().score(Scorer::Policy, &batch, 0.7).unwrap();
    assert!((logprobs.iter().map(|logprob| -logprob * logprob.exp()).sum::<f32>() - entropies[0]).abs() < 1e-4);

    let request = [Request { prompt: &[9], seeds: (0..SAMPLES).collect(), scripts: None }];
    let options = Options { max_tokens: 1, sampling: Sampling::at(0.7), stop_ids: &[], stop_text: None };
    let answers =
        rollout::generate(&mut *backend.engine(), &request, &options, &mut |_| Ok(())).unwrap().groups.remove(0);
    for (token, logprob) in (0..).zip(logprobs) {
        let count = answers.iter().filter(|answer| answer.sequence.tokens == [token]).count() as f32;
        let expected = SAMPLES as f32 * logprob.exp();
        assert!((count - expected).abs() < 4.5 * expected.sqrt() + 1.0, "token {token}: {count} for {expected}");
    }
}

#[test]
fn every_tensors_gradient_matches_finite_differences() {
    let untied = TinyModel::llama().with("num_hidden_layers", 1).with("tie_word_embeddings", false);
    let grouped = TinyModel::qwen2().with("head_dim", 64).with("num_attention_heads", 4).with("num_key_value_heads", 2);
    let qwen3 = TinyModel::qwen3().with("num_hidden_layers", 1);
    let qwen35 = TinyModel::qwen35();
    let full = [&qwen3, &grouped, &untied, &qwen35].map(|tiny| (tiny, None));
    for (tiny, lora) in full.into_iter().chain([(&untied, Some(LORA)), (&qwen35, Some(LORA))]) {
        let fixture = Fixture::new(tiny).with(Format::Native, Training { lora, ..Training::default() });
        let backend = &mut *fixture.load();
        let weights = fixture.disturb(backend);
        let gradient = fixture.gradient(backend);
        for spec in fixture.setup.trained_layout().tensors {
            // Along the gradient, the loss's slope is the gradient's length.
            let (start, direction) = (&weights[spec.range()], &gradient[spec.range()]);
            let claimed = length(direction);
            let mut loss_at = |distance: f64| {
                let moved =
                    start.iter().zip(direction).map(|(weight, slope)| weight + slope * (distance / claimed) as f32);
                backend.write_state(StatePart::Weights, spec.offset, &moved.collect::<Vec<_>>()).unwrap();
                backend.update_weights().unwrap();
                loss(backend)
            };
            let measured = (loss_at(0.01) - loss_at(-0.01)) / 0.02;
            assert!((measured / claimed - 1.0).abs() < 5e-3, "{}: {claimed} against {measured}", spec.name);
            backend.write_state(StatePart::Weights, spec.offset, start).unwrap();
        }
    }
}

#[test]
fn neither_recomputation_nor_the_number_of_threads_changes_a_bit() {
    let fixture = Fixture::new(&TinyModel::qwen3());
    let run = |recompute, threads| {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
            let plan = MemoryPlan { recompute, ..Cpu.plan(&fixture.setup).unwrap().plan };
            let backend = &mut *Cpu.load(&fixture.setup, plan, &fixture.model).unwrap();
            let for_training = backend.learner().unwrap().forward(&fixed_batch(), 0.8).unwrap().0;
            assert_eq!(for_training, fixed_scores(backend, Scorer::Policy));
            (fixture.gradient(backend), roll_out(backend, 1.0))
        })
    };
    assert!(run(false, 1) == run(true, 3));
}

#[test]
fn the_reference_keeps_the_starting_weights() {
    for (format, lora) in [(Format::Native, None), (Format::Q4K, None), (Format::Native, Some(LORA))] {
        let fixture = Fixture::new(&TinyModel::qwen2()).with(format, Training { matched: true, reference: true, lora });
        let backend = &mut *fixture.load();
        let start = fixed_scores(backend, Scorer::Policy);
        fixture.disturb(backend);
        assert_eq!(fixed_scores(backend, Scorer::Reference), start);
        assert_ne!(fixed_scores(backend, Scorer::Policy), start);
    }
}

#[test]
fn matching_closes_the_gap_that_quantizing_opens() {
    let mut finer_gap = 1e-3;
    for format in Format::QUANTIZED {
        let unmatched = Fixture::new(&TinyModel::qwen2()).with(format, Training::default());
        let open_gap = gap(&mut *unmatched.load(), 1.0);
        assert!(open_gap > finer_gap, "{format}: {open_gap}");
        finer_gap = open_gap;

        let mut matched = unmatched.with(format, Training { matched: true, lora: Some(LORA), ..Training::default() });
        let backend = &mut *matched.load();
        let start = roll_out(backend, 1.0);
        matched.disturb(backend);
        assert!(gap(backend, 1.0) < 2e-5, "{format}");
        matched.setup.training = None;
        assert_eq!(roll_out(&mut *matched.load(), 1.0), start, "{format}");
    }
}

#[test]
fn a_quantized_base_trains_as_its_dequantized_values_do() {
    let (original, mut fixture) = (Fixture::new(&TinyModel::qwen2()), Fixture::new(&TinyModel::qwen2()));
    let formats = [&Format::SHORT[..], &Format::QUANTIZED, &[Format::Native]].concat();
    let file = Prequantized::new(&original.model, &original.model.config, &formats);
    let outcomes = [(file.formats.clone(), false), (Format::Native.into(), true)].map(|(weights, merged)| {
        let training = Training { lora: Some(Lora { merged, ..LORA }), reference: true, ..Training::default() };
        (fixture.setup.weights, fixture.setup.training) = (weights, Some(training));
        let backend = &mut *Cpu.load(&fixture.setup, Cpu.plan(&fixture.setup).unwrap().plan, &file).unwrap();
        fixture.disturb(backend);
        (fixture.gradient(backend), roll_out(backend, 1.0), fixed_scores(backend, Scorer::Reference))
    });
    assert!(outcomes[0] == outcomes[1]);
}

#[test]
fn matched_gradients_pass_straight_through() {
    let plain = Fixture::new(&TinyModel::qwen2());
    let exact = plain.gradient(&mut *plain.load());
    let matched = plain.with(Format::Q8K, Training { matched: true, ..Training::default() });
    let error: Vec<f32> = matched.gradient(&mut *matched.load()).iter().zip(&exact).map(|(a, b)| a - b).collect();
    assert!((1e-4..0.05).contains(&(length(&error) / length(&exact))));
}

/// The same function, with one pair of key channels 50 times as large and those of the queries as much smaller.
struct KeyOutliers<'a>(&'a Model);

impl WeightSource for KeyOutliers<'_> {
    fn tensor(&self, spec: &TensorSpec) -> Result<Stored<'_>> {
        let mut values = self.0.tensor(spec)?.to_f32();
        for (_, factor) in [("k_norm", 50.0), ("q_norm", 0.02)].iter().filter(|(name, _)| spec.name.contains(name)) {
            let centre = f32::from(spec.zero_centered);
            for channel in [5, 5 + self.0.config.heads().rotary_dim / 2] {
                values[channel] = (values[channel] + centre) * factor - centre;
            }
        }
        Ok(Stored { dtype: StoredType::F32, bytes: bytemuck::pod_collect_to_vec(&values).into() })
    }
}

#[test]
fn an_int8_cache_costs_little_even_with_outlier_keys() {
    for tiny in models() {
        let mut fixture = Fixture::new(&tiny);
        fixture.setup.kv = KvFormat::Int8;
        let plan = Cpu.plan(&fixture.setup).unwrap().plan;
        let gap = gap(&mut *Cpu.load(&fixture.setup, plan, &KeyOutliers(&fixture.model)).unwrap(), 1.0);
        assert!((1e-4..0.01).contains(&gap), "{gap}");
    }
}

#[test]
fn updates_too_small_for_bf16_add_up_and_vectors_do_not_decay() {
    let fixture = Fixture::new(&TinyModel::qwen2());
    let backend = &mut *fixture.load();
    let start = fixture.read(backend, StatePart::Weights);
    for count in 1..=100 {
        let step = AdamStep { count, lr: 1e-6, betas: [0.9, 0.98], weight_decay: 1.0, ..READ_GRADIENT };
        backend.learner().unwrap().apply_gradient(step).unwrap();
    }
    let (end, vectors) = (fixture.read(backend, StatePart::Weights), fixture.setup.trained_layout().matrix_elements());
    assert!((length(&end[..vectors]) / length(&start[..vectors]) - 0.9999).abs() < 5e-6);
    assert_eq!(end[vectors..], start[vectors..]);
}

#[test]
fn a_dropped_gradient_leaves_no_trace() {
    let fixture = Fixture::new(&TinyModel::qwen2());
    let backend = &mut *fixture.load();
    let (batch, mut learner) = (fixed_batch(), backend.learner().unwrap());
    let (_, backward) = learner.forward(&batch, 0.8).unwrap();
    backward(&vec![f32::NAN; batch.targets.len()]).unwrap();
    assert!(learner.gradient_norm().unwrap().is_nan());
    drop(learner);
    assert!(fixture.gradient(backend) == fixture.gradient(&mut *fixture.load()));
}

#[test]
fn the_plan_fits_the_limit_or_says_why_not() {
    let mut setup = Fixture::new(&TinyModel::qwen2()).setup;
    setup.config = Config::read("bench/qwen3-0.6b.json".as_ref()).unwrap();
    setup.workload =
        Workload { prompts: 32, answers_per_prompt: 8, longest_prompt: 200, max_tokens: 1024, eval_max_tokens: 0 };
    let on_machine = |setup: &Setup, gib: u64| plan::plan(setup, Some(gib << 30));
    let roomy = on_machine(&setup, 64).unwrap();
    assert_eq!(roomy.plan, on_machine(&setup, 32).unwrap().plan);
    assert!(roomy.plan.recompute && roomy.plan.micro_batch_tokens == 199 + 1024);
    let refusal = on_machine(&setup, 8).unwrap_err();
    assert!(refusal.is::<DoesNotFit>() && refusal.to_string().ends_with("this machine has 8.00 GiB"));

    setup.training = Some(Training { lora: Some(LORA), ..Training::default() });
    setup.memory.gib = Some(9.5);
    assert!(on_machine(&setup, 64).unwrap().bytes.unwrap() <= 19 << 29);

    let earlier = MemoryPlan { micro_batch_tokens: 1300, kv_tokens: 2048, recompute: true, ..MemoryPlan::default() };
    setup.earlier_plan = Some(earlier);
    assert_eq!(on_machine(&setup, 64).unwrap().plan, earlier);
    setup.memory.kv_tokens = Some(1);
    assert_eq!(on_machine(&setup, 64).unwrap().plan.kv_tokens, 208 + 1024);
}

#[test]
fn the_plan_counts_recurrent_state() {
    let mut setup = Fixture::new(&TinyModel::qwen2()).setup;
    setup.config = Config::read("bench/qwen3.5-0.8b.json".as_ref()).unwrap();
    (setup.workload.prompts, setup.workload.answers_per_prompt, setup.training) = (32, 8, None);
    // At 20 MB a slot, 2 GiB hold a third of the answers.
    let roomy = plan::plan(&setup, None).unwrap();
    assert!((90..107).contains(&roomy.plan.state_slots), "{roomy:?}");
    setup.memory.kv_tokens = Some(1);
    let least = plan::plan(&setup, None).unwrap();
    assert_eq!(least.plan.state_slots, 3);
    assert!(roomy.bytes.unwrap() - least.bytes.unwrap() > 19 << 26);
}
