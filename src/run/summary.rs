//! What a run prints at its end.

use anyhow::Result;

use super::RunFolder;
use super::evaluations::{Evaluated, Evaluations};
use super::store::Store;
use crate::train::Metrics;

/// Where this process's time went.
#[derive(Default)]
pub struct Summary {
    steps: u64,
    seconds: Vec<(&'static str, f64)>,
}

impl Summary {
    pub fn add(&mut self, stage: &'static str, seconds: f64) {
        match self.seconds.iter_mut().find(|(name, _)| *name == stage) {
            Some((_, total)) => *total += seconds,
            None => self.seconds.push((stage, seconds)),
        }
    }

    pub fn add_step(&mut self, metrics: &Metrics) {
        self.steps += 1;
        let stages = metrics.times.stages().into_iter().chain(metrics.times.extras());
        stages.for_each(|(stage, seconds)| self.add(stage, seconds));
    }

    pub fn describe(mut self, folder: &RunFolder) -> Result<String> {
        let mut lines = Vec::new();
        let evaluations = Evaluations::read(folder);
        if let Some(last) = evaluations.newest() {
            let first = evaluations.like(last).next().unwrap_or(last);
            let at = |line: &Evaluated| format!("{:.1}% at step {}", 100.0 * line.accuracy, line.step);
            let better = evaluations.best(&Store(folder).steps()?).filter(|best| best.accuracy > last.accuracy);
            let best = better.map_or(String::new(), |best| format!(" (the best checkpoint has {})", at(best)));
            lines.push(format!("Accuracy  {}, {}{best}", at(first), at(last)));
        }
        if self.steps > 0 {
            let total: f64 = self.seconds.iter().map(|(_, seconds)| seconds).sum();
            self.seconds.retain(|&(_, seconds)| seconds > 0.0);
            self.seconds.sort_by(|a, b| b.1.total_cmp(&a.1));
            let shares = self.seconds.iter().map(|(stage, seconds)| format!("{stage} {:.0}%", 100.0 * seconds / total));
            let steps = if self.steps == 1 { "1 step".into() } else { format!("{} steps", self.steps) };
            lines.push(format!("Time      {total:.1} s for {steps}: {}", shares.collect::<Vec<_>>().join(", ")));
        }
        lines.push(format!("Model     {}", folder.model().display()));
        Ok(lines.join("\n"))
    }
}
