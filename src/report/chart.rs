//! Lays out the page's charts. Positions are percentages of the plot, from its top left, so a chart takes any size.

use std::collections::BTreeMap;

use serde::Serialize;

use super::history::{History, Line, column};
use super::numbers::{number, percent, quantile, seconds, thousands};
use super::tables::{STAGES, Shown};
use crate::trend::mean;

/// A longer run is drawn as means over several steps.
const MOST_POINTS: u32 = 200;
/// Up to this many points each get a dot.
const MOST_DOTS: usize = 30;

#[derive(Serialize)]
pub struct Chart {
    title: String,
    note: String,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    curves: Vec<Curve>,
    /// One SVG path for each stage.
    stacks: Vec<String>,
    readouts: Vec<Readout>,
}

#[derive(Serialize)]
struct Tick {
    at: f32,
    label: String,
}

/// SVG paths.
#[derive(Serialize)]
struct Curve {
    run: usize,
    line: String,
    band: String,
    dots: String,
    error_bars: String,
}

/// What the pointer shows between `left` and `left + width`.
#[derive(Serialize)]
struct Readout {
    left: f32,
    width: f32,
    text: String,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Plain,
    Share,
    Seconds,
}

impl Unit {
    fn shown(self) -> Shown {
        match self {
            Self::Plain => number,
            Self::Share => percent,
            Self::Seconds => seconds,
        }
    }

    /// With as many decimals as the ticks' spacing needs.
    fn tick(self, value: f64, spacing: f64) -> String {
        let (factor, suffix) = match self {
            Self::Plain => (1.0, ""),
            Self::Share => (100.0, "%"),
            Self::Seconds => (1.0, " s"),
        };
        match (-(factor * spacing).log10() - 1e-9).ceil() as usize {
            0 => thousands(factor * value) + suffix,
            5.. if value == 0.0 => format!("0{suffix}"),
            5.. => format!("{:.1e}{suffix}", factor * value),
            decimals => format!("{:.decimals$}{suffix}", factor * value),
        }
    }
}

struct Axis {
    low: f64,
    high: f64,
    spacing: f64,
}

impl Axis {
    /// Reaches from zero to round numbers beyond the values.
    fn around(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = values.fold((0.0, 0.0), |(low, high), value| (value.min(low), value.max(high)));
        let high = if high > low { high } else { 1.0 };
        let spacing = round_up((high - low) / 5.0);
        Self { low: (low / spacing).floor() * spacing, high: (high / spacing).ceil() * spacing, spacing }
    }

    fn steps(low: f64, high: f64) -> Self {
        Self { low, high, spacing: round_up(((high - low) / 6.0).max(1.0)) }
    }

    fn x(&self, value: f64) -> f32 {
        (1e4 * (value - self.low) / (self.high - self.low)).round() as f32 / 100.0
    }

    fn y(&self, value: f64) -> f32 {
        self.x(self.low + self.high - value.min(self.high))
    }

    fn ticks(&self, place: fn(&Self, f64) -> f32, unit: Unit) -> Vec<Tick> {
        let first = (self.low / self.spacing - 1e-9).ceil();
        // Adding 0 turns -0 into 0, whose label has no sign.
        let values = (0..10).map(|index| (first + f64::from(index)) * self.spacing + 0.0);
        let values = values.take_while(|&value| value <= self.high + 1e-9 * self.spacing);
        values.map(|value| Tick { at: place(self, value), label: unit.tick(value, self.spacing) }).collect()
    }
}

/// The next of 1, 2, 5, 10, 20 and so on.
fn round_up(value: f64) -> f64 {
    let decade = 10_f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|digit| digit * decade).find(|&round| round >= value).unwrap_or(10.0 * decade)
}

/// Steps that are drawn as one point or bar.
struct Bucket<'a> {
    /// The same for the same steps of any run.
    index: u32,
    lines: &'a [Line],
}

impl<'a> Bucket<'a> {
    fn split(lines: &'a [Line], steps: u32) -> impl Iterator<Item = Self> {
        let buckets = lines.chunk_by(move |a, b| a.step.div_ceil(steps) == b.step.div_ceil(steps));
        buckets.map(move |lines| Self { index: lines[0].step.div_ceil(steps), lines })
    }

    fn span(&self) -> (f64, f64) {
        (self.lines[0].step.into(), self.lines[self.lines.len() - 1].step.into())
    }

    fn middle(&self) -> f64 {
        self.span().0.midpoint(self.span().1)
    }

    fn label(&self) -> String {
        match self.span() {
            (first, last) if first == last => format!("step {}", thousands(first)),
            (first, last) => format!("steps {} to {}", thousands(first), thousands(last)),
        }
    }
}

fn bucket_steps(last_step: u32, points: usize) -> u32 {
    if points <= MOST_POINTS as usize { 1 } else { round_up(last_step.div_ceil(MOST_POINTS).max(1).into()) as u32 }
}

/// Each readout reaches halfway to its neighbours.
fn readouts(points: Vec<(f32, String)>) -> Vec<Readout> {
    let inner_edges = points.windows(2).map(|pair| pair[0].0.midpoint(pair[1].0));
    let edges: Vec<f32> = [0.0].into_iter().chain(inner_edges).chain([100.0]).collect();
    let spans = points.into_iter().zip(edges.windows(2));
    spans.map(|((_, text), edges)| Readout { left: edges[0], width: edges[1] - edges[0], text }).collect()
}

fn path(points: impl Iterator<Item = (f32, f32)>) -> String {
    points.enumerate().map(|(index, (x, y))| format!("{}{x},{y}", if index == 0 { 'M' } else { 'L' })).collect()
}

struct Point<'a> {
    bucket: Bucket<'a>,
    mean: f64,
    /// The 10th and the 90th percentile.
    spread: [f64; 2],
    /// The standard error, where the point is one measurement.
    error: Option<f64>,
}

impl Point<'_> {
    fn error_bar(&self) -> Option<[f64; 2]> {
        self.error.map(|error| [self.mean - error, self.mean + error])
    }
}

/// A metric to draw against the step.
pub struct Plot {
    pub title: &'static str,
    pub log: fn(&History) -> &[Line],
    pub key: &'static str,
    /// The metric that is its standard error.
    pub error_key: Option<&'static str>,
    pub unit: Unit,
}

/// One curve a run. `None` where no run measured it.
pub fn curves(Plot { title, log, key, error_key, unit }: Plot, runs: &[History]) -> Option<Chart> {
    let last_step = runs.iter().flat_map(|run| run.steps.last().into_iter().chain(run.evals.last()));
    let last_step = last_step.map(|line| line.step).max()?;
    let steps = bucket_steps(last_step, runs.iter().map(|run| log(run).len()).max()?);
    let point = |bucket| {
        let Bucket { lines, .. } = bucket;
        let values = column(lines, key);
        let spread = [quantile(&values, 0.1)?, quantile(&values, 0.9)?];
        let error = if steps == 1 { error_key.and_then(|key| lines[0].get(key)) } else { None };
        Some(Point { mean: mean(&values)?, spread, error, bucket })
    };
    let series: Vec<Vec<_>> =
        runs.iter().map(|run| Bucket::split(log(run), steps).filter_map(point).collect()).collect();
    if series.iter().all(Vec::is_empty) {
        return None;
    }
    let across = Axis::steps(0.0, last_step.max(1).into());
    let heights = |point: &Point| [point.spread, point.error_bar().unwrap_or([point.mean; 2])].concat();
    let up = Axis::around(series.iter().flatten().flat_map(heights));

    let mut texts = BTreeMap::new();
    let mut curves = Vec::new();
    for (run, points) in series.iter().enumerate() {
        let place = |point: &Point, value| (across.x(point.bucket.middle()), up.y(value));
        let means = || points.iter().map(|point| place(point, point.mean));
        let lower = points.iter().map(|point| place(point, point.spread[0]));
        let upper = points.iter().rev().map(|point| place(point, point.spread[1]));
        let dots = means().filter(|_| points.len() <= MOST_DOTS).map(|(x, y)| format!("M{x},{y}h0")).collect();
        let band = if steps > 1 { path(lower.chain(upper)) } else { String::new() };
        let error_bar = |point: &Point| {
            let [(x, bottom), (_, top)] = point.error_bar()?.map(|value| place(point, value));
            Some(format!("M{x},{bottom}V{top}m-1,0h2M{x},{bottom}m-1,0h2"))
        };
        let error_bars = points.iter().filter_map(error_bar).collect();
        curves.push(Curve { run, line: path(means()), band, dots, error_bars });
        for Point { bucket, mean, error, .. } in points {
            let name = if runs.len() > 1 { format!("{}: ", runs[run].name) } else { String::new() };
            let (_, text) = texts.entry(bucket.index).or_insert_with(|| (across.x(bucket.middle()), bucket.label()));
            let error = error.map_or(String::new(), |error| format!(" ± {}", unit.shown()(error)));
            *text += &format!("\n{name}{}{error}", unit.shown()(*mean));
        }
    }
    let note = (steps > 1).then(|| format!("means of {steps} steps; 10th to 90th percentile shaded"));
    let has_bars = curves.iter().any(|curve| !curve.error_bars.is_empty());
    Some(Chart {
        title: title.into(),
        note: note.or(has_bars.then(|| "bars reach one standard error each way".into())).unwrap_or_default(),
        x_ticks: across.ticks(Axis::x, Unit::Plain),
        y_ticks: up.ticks(Axis::y, unit),
        curves,
        stacks: Vec::new(),
        readouts: readouts(texts.into_values().collect()),
    })
}

/// One height for all runs' stage times. It leaves out rare slow steps, such as the first, which would flatten the rest.
pub fn time_limit(runs: &[History]) -> f64 {
    let limit = |run: &History| {
        let times = column(&run.steps, "step_time_s");
        let usual = 2.0 * quantile(&times, 0.8)?;
        times.into_iter().filter(|&time| time <= usual).reduce(f64::max)
    };
    runs.iter().filter_map(limit).fold(0.0, f64::max)
}

/// One run's stage times, stacked.
pub fn stage_times(title: &str, run: &History, limit: f64) -> Option<Chart> {
    let (first_step, last_step) = (run.steps.first()?.step, run.steps.last()?.step);
    let steps = bucket_steps(last_step, run.steps.len());
    let bars = Bucket::split(&run.steps, steps)
        .map(|bucket| (STAGES.map(|(_, key)| mean(&column(bucket.lines, key)).unwrap_or(0.0)), bucket));
    let bars: Vec<_> = bars.collect();
    let totals: Vec<f64> = bars.iter().map(|(times, _)| times.iter().sum()).collect();
    let tallest = quantile(&totals, 1.0)?;
    let up = Axis::around([limit].into_iter());
    let across = Axis::steps(f64::from(first_step) - 0.5, f64::from(last_step) + 0.5);

    let mut stacks = vec![String::new(); STAGES.len()];
    let mut texts = Vec::new();
    for ((times, bucket), total) in bars.iter().zip(totals) {
        let (first, last) = bucket.span();
        let half_width = if bars.len() <= 100 { 0.42 } else { 0.5 } * (last - first + 1.0);
        let (left, right) = (across.x(bucket.middle() - half_width), across.x(bucket.middle() + half_width));
        let (mut base, mut text) = (0.0, format!("{}: {}", bucket.label(), seconds(total)));
        for ((stack, time), (stage, _)) in stacks.iter_mut().zip(times).zip(STAGES) {
            *stack += &format!("M{left},{}V{}H{right}V{0}z", up.y(base), up.y(base + time));
            text += &format!("\n{stage} {}", seconds(*time));
            base += time;
        }
        texts.push((across.x(bucket.middle()), text));
    }
    let mut notes = Vec::new();
    if steps > 1 {
        notes.push(format!("means of {steps} steps"));
    }
    if tallest > up.high {
        notes.push("the tallest bars are cut".into());
    }
    Some(Chart {
        title: title.into(),
        note: notes.join("; "),
        x_ticks: across.ticks(Axis::x, Unit::Plain),
        y_ticks: up.ticks(Axis::y, Unit::Seconds),
        curves: Vec::new(),
        stacks,
        readouts: readouts(texts),
    })
}
