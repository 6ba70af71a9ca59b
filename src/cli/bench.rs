//! `grpo bench`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use serde_json::{Map, Value};

use super::Overrides;
use crate::backend::{Device, Setup, TeacherSetup};
use crate::error::bad_input;
use crate::interrupt::Interrupt;
use crate::model::{Config, Formats, RandomWeights};
use crate::progress::Progress;
use crate::recipe::{Recipe, Source, TeacherSettings};
use crate::train::{State, Trace, Trainer, start_adapter};
use crate::{backend, console, fit};

const EXAMPLES: &str = "\
Examples:
  grpo bench --config bench/qwen3-0.6b.json --trace bench/gsm8k-step.json
  grpo bench --config bench/qwen3-4b.json --trace bench/gsm8k-step.json --set lora.rank=16 --set memory.gib=24";

/// Time the real training step on random weights, with answer lengths and rewards from a trace
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Bench {
    /// A model's config.json
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// One step's prompt lengths, answer lengths and rewards
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
    /// Steps to run. The first is left out of the medians, unless it is the only one
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

impl Bench {
    pub fn run(self, launched: Instant, interrupt: Interrupt) -> Result<()> {
        let config = Config::read(&self.config)?;
        let trace = Trace::read(&self.trace, config.vocab)?;
        let recipe = &self.recipe(&trace)?;
        recipe.warnings().iter().for_each(console::warn);
        let device = backend::open(recipe.device)?;
        let setup_of = |changed: &Recipe| {
            let teacher = changed.teacher.as_ref().map(|teacher| Formats::new(teacher.weights, &config));
            let teacher = teacher.map(|weights| TeacherSetup { config: config.clone(), weights });
            // No change of the recipe shortens the trace's answers.
            let workload = recipe.setup(&config, trace.longest_prompt()).workload;
            Setup { teacher, workload, ..changed.setup(&config, workload.longest_prompt) }
        };
        let setup = setup_of(recipe);
        let plan = fit::plan_aloud(&*device, recipe, setup_of)?;
        let weights = RandomWeights { seed: recipe.seed, deviation: 0.02 };
        let mut backend = device.load(&setup, plan, &weights)?;
        if recipe.teacher.is_some() {
            backend.load_teacher(&weights)?;
        }
        if recipe.lora.is_some() {
            start_adapter(&mut *backend, &setup.trained_layout(), recipe.seed)?;
        }
        let micro_batch_tokens = plan.micro_batch_tokens;
        let mut trainer = Trainer { recipe, backend, micro_batch_tokens, interrupt, state: State::default() };
        let mut task = trace.replay(recipe, config.vocab);
        console::note(format!("Launch to first rollout: {:.2} s", launched.elapsed().as_secs_f64()));

        let progress = Progress::new(0, recipe.steps);
        let mut steps = Vec::new();
        for _ in 0..recipe.steps {
            let (_, metrics) = trainer.step(&mut task, &progress)?;
            progress.finish_step(&metrics);
            steps.push(serde_json::to_value(metrics)?);
        }
        drop(progress);
        console::result(summary(&*device, &steps))
    }

    fn recipe(&self, trace: &Trace) -> Result<Recipe> {
        let mut assignments = self.overrides.set.clone();
        for (key, value) in trace.settings().into_iter().chain([("steps", self.steps as usize)]) {
            if assignments.iter().any(|assignment| assignment.split('=').next().map(str::trim) == Some(key)) {
                return Err(bad_input!("--set cannot change `{key}` here: the trace and --steps decide the work"));
            }
            assignments.push(format!("{key}={value}"));
        }
        let recipe = Source::Defaults.load(&assignments)?;
        if recipe.sft.is_some() || recipe.teacher.as_ref().is_some_and(|teacher| teacher.name != TeacherSettings::SELF)
        {
            return Err(bad_input!(
                "a benchmark reads no data and no other model: it takes no [sft], and only \"self\" as a teacher"
            ));
        }
        Ok(recipe)
    }
}

/// The card's name, and each metric's median over the `steps` after the first, which warms up.
fn summary(device: &dyn Device, steps: &[Value]) -> Value {
    let measured = if steps.len() > 1 { &steps[1..] } else { steps };
    let mut line = Map::new();
    line.insert("gpu".into(), device.is_gpu().then(|| device.name()).into());
    for key in measured[0].as_object().expect("metrics are an object").keys() {
        if key != "step" && key != "timestamp" {
            line.insert(key.clone(), median(measured, key));
        }
    }
    line.into()
}

/// A value that is missing from any step stays missing, so that a gradient that was not finite shows.
fn median(steps: &[Value], key: &str) -> Value {
    let mut values: Vec<&Value> = steps.iter().map(|step| &step[key]).collect();
    if values.iter().any(|value| value.is_null()) {
        return Value::Null;
    }
    let number = |value: &Value| value.as_f64().unwrap_or_default();
    values.sort_by(|a, b| number(a).total_cmp(&number(b)));
    let (low, high) = (values[(values.len() - 1) / 2], values[values.len() / 2]);
    if low.is_f64() { number(low).midpoint(number(high)).into() } else { high.clone() }
}
