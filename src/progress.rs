//! The progress bar, which shows only on a terminal, and the line that each step prints.

use std::cell::Cell;
use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::interrupt::Interrupt;
use crate::train::{Metrics, Observer};
use crate::{console, rollout};

pub struct Progress {
    bar: ProgressBar,
    stage: Cell<(&'static str, Instant)>,
    /// When this process began its steps, and how many the run had then.
    start: Cell<(Instant, u64)>,
}

impl Progress {
    /// `steps` is 0 where there is only an evaluation to show.
    pub fn new(done: u64, steps: u64) -> Self {
        let template = if steps == 0 { "{wide_msg}" } else { "{bar:20} step {pos}/{len}{prefix} | {wide_msg}" };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::new(steps).with_style(style).with_position(done).with_finish(ProgressFinish::AndClear);
        Self { bar, stage: Cell::new(("", Instant::now())), start: Cell::new((Instant::now(), done)) }
    }

    /// Leaves what came before out of the estimate of the time left.
    pub fn restart_clock(&self) {
        self.start.set((Instant::now(), self.bar.position()));
    }

    /// Begins a stage of decoding, which a signal cancels.
    pub fn watch(&self, stage: &'static str, interrupt: &Interrupt) -> impl FnMut(rollout::Progress) -> Result<()> {
        self.begin(stage);
        |decoded| {
            self.advance(decoded.tokens, decoded.finished, decoded.answers);
            interrupt.check()
        }
    }

    pub fn finish_step(&self, metrics: &Metrics) {
        let (steps, (since, first)) = (self.bar.length().unwrap_or(0), self.start.get());
        let left = since.elapsed().as_secs_f64() * (steps - metrics.step) as f64 / (metrics.step - first) as f64;
        if let Ok(left) = Duration::try_from_secs_f64(left) {
            self.bar.set_prefix(format!(", {} left", HumanDuration(left)));
        }
        self.bar.set_position(metrics.step);
        self.note(step_line(metrics, steps));
    }

    pub fn note(&self, text: impl Display) {
        self.bar.suspend(|| console::note(text));
    }

    pub fn warn(&self, text: impl Display) {
        self.bar.suspend(|| console::warn(text));
    }
}

impl Observer for Progress {
    fn begin(&self, stage: &'static str) {
        self.stage.set((stage, Instant::now()));
        self.bar.set_message(stage);
    }

    fn advance(&self, tokens: usize, done: usize, total: usize) {
        let (stage, since) = self.stage.get();
        let rate = tokens as f64 / since.elapsed().as_secs_f64();
        self.bar.set_message(format!("{stage} {}%, {rate:.0} tokens/s", 100 * done / total.max(1)));
    }
}

fn step_line(metrics: &Metrics, steps: u64) -> String {
    let optional = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.3}"));
    let times = &metrics.times;
    let stages = times.stages().map(|(name, seconds)| format!("{name} {seconds:.2}")).join(", ");
    let extras: String = times.extras().map(|(name, seconds)| format!(" + {name} {seconds:.2} s")).collect();
    let (grad, gap) = (optional(metrics.grad_norm), optional(metrics.logprob_gap));
    let figures = match &metrics.rollout {
        Some(rollout) => {
            let teacher = metrics.teacher_kl.map_or(String::new(), |kl| format!("  teacher KL {kl:.3}"));
            let (reward, length) = (optional(rollout.reward), rollout.response_tokens);
            format!("reward {reward}{teacher}  length {length:.0}  grad {grad}  gap {gap}")
        }
        None => format!("loss {}  tokens {}  grad {grad}", optional(metrics.loss), metrics.tokens_trained),
    };
    format!(
        "step {:>width$}/{steps}  {figures}  {:.2} s ({stages}){extras}",
        metrics.step,
        times.step,
        width = steps.to_string().len(),
    )
}
