//! The report's tables, which the terminal and the page both show. Each run has its own set of columns.

use std::collections::BTreeSet;

use serde::Serialize;

use super::history::{History, Line, column};
use super::numbers::{number, percent, quantile, seconds, thousands};
use crate::console::ending;
use crate::recipe::Recipe;
use crate::trend::{Trend, mean};

/// The parts of a step: what people read, and the metric.
pub const STAGES: [(&str, &str); 6] = [
    ("rollout", "rollout_time_s"),
    ("reward", "reward_time_s"),
    ("log-probs", "log_probs_time_s"),
    ("gradient", "gradient_time_s"),
    ("optimizer", "optimizer_time_s"),
    ("weight update", "update_weights_time_s"),
];
const BETWEEN_STEPS: [(&str, &str); 2] = [("evaluation", "eval_time_s"), ("checkpoint", "checkpoint_time_s")];

pub type Shown = fn(f64) -> String;

#[derive(Serialize)]
pub struct Table {
    pub title: &'static str,
    pub columns: &'static [&'static str],
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub label: String,
    /// For each run, one cell a column.
    pub runs: Vec<Vec<String>>,
}

impl Table {
    fn new(title: &'static str, columns: &'static [&'static str]) -> Self {
        Self { title, columns, rows: Vec::new() }
    }

    /// A row that no run has is left out.
    fn add<const N: usize>(&mut self, label: &str, runs: &[History], cells: impl Fn(&History) -> Option<[String; N]>) {
        let runs: Vec<_> = runs.iter().map(cells).collect();
        if runs.iter().any(Option::is_some) {
            let runs = runs.into_iter().map(|cells| cells.map_or(vec!["-".into(); N], Vec::from)).collect();
            self.rows.push(Row { label: label.into(), runs });
        }
    }
}

pub fn all(runs: &[History]) -> Vec<Table> {
    let tables = [overview(runs), learning(runs), sources(runs), stage_times(runs), times_between_steps(runs)];
    tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

pub fn total(lines: &[Line], key: &str) -> f64 {
    column(lines, key).iter().sum()
}

/// Steps, evaluations and checkpoints together.
pub fn total_time(run: &History) -> f64 {
    total(&run.steps, "step_time_s") + BETWEEN_STEPS.iter().map(|(_, key)| total(&run.steps, key)).sum::<f64>()
}

fn overview(runs: &[History]) -> Table {
    let mut table = Table::new("Run", &[""]);
    table.add("model", runs, |run| Some([short_path(&run.recipe.as_ref()?.model.name)]));
    table.add("rollout", runs, |run| {
        let recipe @ Recipe { rollout, .. } = run.recipe.as_ref().filter(|recipe| recipe.sft.is_none())?;
        let matched = if recipe.matched() { ", matched" } else { "" };
        Some([format!("{} x {}, {}{matched}", rollout.prompts, rollout.answers, recipe.engine_format())])
    });
    table.add("warm start", runs, |run| Some([format!("{} rows a step", run.recipe.as_ref()?.sft.as_ref()?.batch)]));
    table.add("teacher", runs, |run| Some([short_path(&run.recipe.as_ref()?.teacher.as_ref()?.name)]));
    table.add("loss", runs, |run| {
        let recipe = run.recipe.as_ref()?;
        let kind = if run.is_warm_start() { "sft".into() } else { recipe.loss.kind.to_string() };
        Some([format!("{kind}, lr {:e}", recipe.optimizer.lr)])
    });
    add_other_differences(&mut table, runs);
    table.add("steps", runs, |run| {
        let done = thousands(run.steps.last().map_or(0, |line| line.step).into());
        Some([run
            .recipe
            .as_ref()
            .map_or(done.clone(), |recipe| format!("{done} of {}", thousands(recipe.steps as f64)))])
    });
    table.add("time", runs, |run| Some(total_time(run)).filter(|&time| time > 0.0).map(|time| [seconds(time)]));
    table.add("rollout speed", runs, |run| {
        let speed = total(&run.steps, "tokens_generated") / total(&run.steps, "rollout_time_s");
        speed.is_normal().then(|| [format!("{} tokens/s", number(speed))])
    });
    table.add("training speed", runs, |run| {
        let speed = total(&run.steps, "tokens_trained") / total(&run.steps, "step_time_s");
        (run.is_warm_start() && speed.is_normal()).then(|| [format!("{} tokens/s", number(speed))])
    });
    table.add("peak memory", runs, |run| {
        let peak = quantile(&column(&run.steps, "peak_memory_bytes"), 1.0)?;
        Some([format!("{} GiB", number(peak / f64::from(1 << 30)))])
    });
    table.add("best accuracy", runs, |run| {
        run.best_eval().map(|(line, best)| [format!("{} at step {}", percent(best), thousands(line.step.into()))])
    });
    table
}

/// Every other recipe key that tells the runs apart.
fn add_other_differences(table: &mut Table, runs: &[History]) {
    const ALWAYS_SHOWN: [&str; 10] = [
        "model.name",
        "teacher.name",
        "sft.batch",
        "rollout.prompts",
        "rollout.answers",
        "rollout.weights",
        "rollout.matched",
        "loss.kind",
        "optimizer.lr",
        "steps",
    ];
    const LONGEST: usize = 28;
    let values = |run: &History| run.recipe.as_ref()?.effective_values().ok();
    let recipes: Vec<_> = runs.iter().filter_map(values).collect();
    let keys: BTreeSet<_> = recipes.iter().flat_map(|recipe| recipe.keys()).collect();
    let differs = |key: &String| recipes.iter().any(|recipe| recipe.get(key) != recipes[0].get(key));
    for key in keys.into_iter().filter(|key| differs(key) && !ALWAYS_SHOWN.contains(&key.as_str())) {
        table.add(key, runs, |run| Some([ending(&values(run)?.get(key)?.to_string().replace('\n', " "), LONGEST)]));
    }
}

/// A hub id stays whole; a folder keeps its last two parts.
fn short_path(name: &str) -> String {
    name.rmatch_indices('/').nth(1).map_or(name, |(slash, _)| &name[slash + 1..]).to_owned()
}

/// The keys with this prefix in any of the `lines`.
fn keys_under<'a>(prefix: &str, lines: impl Iterator<Item = &'a Line>) -> BTreeSet<&'a String> {
    lines.flat_map(|line| line.fields.keys()).filter(|key| key.starts_with(prefix)).collect()
}

/// A share at the last evaluation and at the first like it, and the change in points.
fn evaluated(run: &History, key: &str) -> Option<[String; 3]> {
    let mut shares = run.comparable_evals().filter_map(|line| line.get(key));
    let first = shares.next()?;
    let change = |last: f64| [percent(last), format!("{:+.1}", 100.0 * (last - first))];
    let [end, change] = shares.last().map_or(["-".into(), String::new()], change);
    Some([percent(first), end, change])
}

/// Of the same two evaluations. Either may be older than this figure.
fn standard_errors(run: &History) -> Option<[String; 3]> {
    let mut errors = run.comparable_evals().map(|line| line.get("standard_error"));
    let (first, last) = (errors.next()?, errors.last().flatten());
    let cell = |error: Option<f64>| error.map_or("-".into(), |error| format!("±{}", percent(error)));
    first.or(last).map(|_| [cell(first), cell(last), String::new()])
}

/// A metric's mean at the start and at the end, and its trend.
fn trained(run: &History, key: &str, shown: Shown) -> Option<[String; 3]> {
    let (early, late) = (column(run.early(), key), column(run.late(), key));
    let trend = Trend::between(&early, &late).map_or("", Trend::name);
    let [start, end] = [mean(&early), mean(&late)];
    let cell = |value: Option<f64>| value.map_or("-".into(), shown);
    start.or(end).map(|_| [cell(start), cell(end), trend.into()])
}

fn learning(runs: &[History]) -> Table {
    const METRICS: [(&str, &str, Shown); 13] = [
        ("answer tokens", "response_tokens", number),
        ("truncated", "truncated", percent),
        ("groups with signal", "groups_with_signal", percent),
        ("turns", "turns", number),
        ("tool calls", "tool_calls", number),
        ("tool errors", "tool_errors", percent),
        ("episodes failed", "episodes_failed", number),
        ("waiting for the agent", "agent_wait_s", seconds),
        ("entropy", "entropy", number),
        ("KL", "kl", number),
        ("KL to the teacher", "teacher_kl", number),
        ("gradient norm", "grad_norm", number),
        ("log-prob gap", "logprob_gap", number),
    ];
    let mut table = Table::new("Learning", &["start", "end", "trend"]);
    table.add("accuracy", runs, |run| evaluated(run, "accuracy"));
    table.add("standard error", runs, standard_errors);
    let answers = |run: &History| run.evals.last()?.fields.get("settings")?["answers"].as_u64();
    for k in runs.iter().filter_map(answers).collect::<BTreeSet<_>>() {
        table.add(&format!("pass@{k}"), runs, |run| evaluated(run, "pass_at_k").filter(|_| answers(run) == Some(k)));
    }
    // Any other loss stays near 0, however well the run learns.
    table.add("loss", runs, |run| trained(run, "loss", number).filter(|_| run.is_warm_start()));
    table.add("reward", runs, |run| trained(run, "reward", number));
    let parts = keys_under("reward/", runs.iter().filter_map(|run| run.steps.last()));
    // Beside a teacher, the only reward may have no weight.
    if parts.len() > 1 || runs.iter().any(|run| run.measures("teacher_kl")) {
        parts.into_iter().for_each(|key| table.add(key, runs, |run| trained(run, key, number)));
    }
    for (label, key, shown) in METRICS {
        table.add(label, runs, |run| trained(run, key, shown));
    }
    table
}

fn sources(runs: &[History]) -> Table {
    const PREFIX: &str = "source/";
    let mut table = Table::new("Accuracy by source", &["start", "end", "change"]);
    for key in keys_under(PREFIX, runs.iter().filter_map(|run| run.evals.last())) {
        table.add(&ending(&key[PREFIX.len()..].replace('\n', " "), 40), runs, |run| evaluated(run, key));
    }
    table
}

fn time_cells(run: &History, key: &str, whole: f64) -> Option<[String; 3]> {
    let times = Some(column(&run.steps, key)).filter(|times| times.iter().any(|&time| time > 0.0))?;
    let share = if whole > 0.0 { percent(times.iter().sum::<f64>() / whole) } else { "-".into() };
    Some([seconds(quantile(&times, 0.5)?), seconds(quantile(&times, 0.95)?), share])
}

fn stage_times(runs: &[History]) -> Table {
    let mut table = Table::new("Time in a step", &["median", "p95", "share"]);
    for (label, key) in STAGES.into_iter().chain([("whole step", "step_time_s")]) {
        table.add(label, runs, |run| time_cells(run, key, total(&run.steps, "step_time_s")));
    }
    table
}

fn times_between_steps(runs: &[History]) -> Table {
    let mut table = Table::new("Between steps", &["median", "p95", "of run"]);
    for (label, key) in BETWEEN_STEPS {
        table.add(label, runs, |run| time_cells(run, key, total_time(run)));
    }
    table
}
