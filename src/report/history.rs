//! What a run's folder says about it so far. The run may still be writing.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::bad_input;
use crate::model::Message;
use crate::recipe::{Recipe, Source};
use crate::run::{Record, RunFolder, SavedAnswers, are_alike};
use crate::train::Graded;

/// `samples.jsonl` can reach gigabytes, so only this much is read at each end.
const SAMPLE_WINDOW_BYTES: u64 = 16 << 20;

pub struct History {
    /// The folder, as the user named it.
    pub name: String,
    pub folder: RunFolder,
    pub recipe: Option<Recipe>,
    pub on_gpu: Option<bool>,
    pub steps: Vec<Line>,
    pub evals: Vec<Line>,
    /// The last evaluation's, where the run kept them.
    pub answers: Vec<Graded>,
}

/// One line of `metrics.jsonl` or `eval.jsonl`.
#[derive(Deserialize)]
pub struct Line {
    pub step: u32,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Line {
    pub fn get(&self, key: &str) -> Option<f64> {
        self.fields.get(key).and_then(|value| value.as_f64().or(value.as_bool().map(f64::from)))
    }
}

/// The values of `key` in the lines that measured it.
pub fn column(lines: &[Line], key: &str) -> Vec<f64> {
    lines.iter().filter_map(|line| line.get(key)).collect()
}

/// A line of `samples.jsonl`. A warm start's rows have no group, and were not scored.
#[derive(Deserialize)]
pub struct Sample {
    pub step: u32,
    pub group: Option<u64>,
    pub prompt: String,
    pub completion: String,
    pub answer: Option<String>,
    pub reward: Option<f64>,
    #[serde(default)]
    pub truncated: bool,
    #[serde(default)]
    pub messages: Vec<Message>,
}

impl History {
    pub fn read(path: &Path) -> Result<Self> {
        let folder = RunFolder::at(path);
        // The logs alone, copied from another machine, are enough.
        if !folder.holds_run() && !folder.metrics().exists() {
            return Err(bad_input!("{} is not a run folder: it has no metrics.jsonl", path.display()));
        }
        let record = folder.holds_run().then(|| Record::read(&folder)).transpose()?;
        let mut baseline = record.as_ref().map(Record::baseline).transpose()?.unwrap_or_default();
        let recipe = || Source::File(folder.recipe()).load_on(&mut baseline, &[]);
        let evals = read_in_step_order(&folder.evaluations())?;
        let answers = evals.last().map(|line| read_lines(&SavedAnswers(&folder).path(line.step.into()), 0, u64::MAX));
        Ok(Self {
            name: path.components().as_path().display().to_string(),
            recipe: folder.recipe().exists().then(recipe).transpose()?,
            on_gpu: record.map(|record| record.on_gpu),
            steps: read_in_step_order(&folder.metrics())?,
            evals,
            answers: answers.transpose()?.unwrap_or_default(),
            folder,
        })
    }

    /// How many steps stand for the start or the end of the run: a tenth, but ten where the two would not overlap.
    pub fn window(&self) -> usize {
        let steps = self.steps.len();
        (steps / 10).max(10).min(steps.div_ceil(2))
    }

    pub fn early(&self) -> &[Line] {
        &self.steps[..self.window()]
    }

    pub fn late(&self) -> &[Line] {
        &self.steps[self.steps.len() - self.window()..]
    }

    /// The evaluations that were made like the last.
    pub fn comparable_evals(&self) -> impl Iterator<Item = &Line> {
        self.evals.iter().filter(|line| self.evals.last().is_some_and(|last| are_alike(&line.fields, &last.fields)))
    }

    /// The best of those, with its accuracy; the latest among equals.
    pub fn best_eval(&self) -> Option<(&Line, f64)> {
        let scored = self.comparable_evals().filter_map(|line| Some((line, line.get("accuracy")?)));
        scored.max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Whether it learns from the data's own replies, and samples none.
    pub fn is_warm_start(&self) -> bool {
        let samples_nothing = || self.steps.last().is_some_and(|line| !line.fields.contains_key("response_tokens"));
        self.recipe.as_ref().map_or_else(samples_nothing, |recipe| recipe.sft.is_some())
    }

    /// Whether the last steps have this metric.
    pub fn measures(&self, key: &str) -> bool {
        self.late().iter().any(|line| line.get(key).is_some())
    }
}

/// The answers kept from the first step and from the last, where those differ.
pub fn first_and_last_samples(folder: &RunFolder) -> Result<Vec<Vec<Sample>>> {
    let path = folder.samples();
    let length = fs::metadata(&path).map_or(0, |metadata| metadata.len());
    let mut first: Vec<Sample> = read_lines(&path, 0, SAMPLE_WINDOW_BYTES)?;
    let mut last: Vec<Sample> = read_lines(&path, length.saturating_sub(SAMPLE_WINDOW_BYTES), u64::MAX)?;
    let (first_step, last_step) = (first.first().map(|sample| sample.step), last.last().map(|sample| sample.step));
    first.retain(|sample| Some(sample.step) == first_step);
    last.retain(|sample| Some(sample.step) == last_step && last_step != first_step);
    Ok([first, last].into_iter().filter(|samples| !samples.is_empty()).collect())
}

fn read_in_step_order(path: &Path) -> Result<Vec<Line>> {
    let mut lines: Vec<Line> = read_lines(path, 0, u64::MAX)?;
    lines.sort_by_key(|line| line.step);
    Ok(lines)
}

/// The JSON lines that begin between two offsets. A missing file has none.
fn read_lines<T: DeserializeOwned>(path: &Path, start: u64, end: u64) -> Result<Vec<T>> {
    let unreadable = |error| bad_input!("cannot read {}: {error}", path.display());
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        opened => BufReader::new(opened.map_err(unreadable)?),
    };
    let mut offset = file.seek(SeekFrom::Start(start)).map_err(unreadable)?;
    if start > 0 {
        offset += file.skip_until(b'\n').map_err(unreadable)? as u64;
    }
    let (mut items, mut bytes) = (Vec::new(), Vec::new());
    for number in 1.. {
        bytes.clear();
        if offset >= end || file.read_until(b'\n', &mut bytes).map_err(unreadable)? == 0 {
            break;
        }
        let line = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let text = line.trim_ascii();
        match serde_json::from_slice(text) {
            Ok(item) => items.push(item),
            // After a power cut, NULs stand for what had not reached the disk. Whole lines may lie beside them.
            Err(_) if line.contains(&0) => {
                items.extend(line.split(|&byte| byte == 0).filter_map(|piece| serde_json::from_slice(piece).ok()));
            }
            Err(_) if text.is_empty() => {}
            // The run is writing this line, or was killed while it did.
            Err(error) if error.is_eof() && !bytes.ends_with(b"\n") => break,
            Err(error) => {
                let place = if start == 0 { format!("line {number}") } else { format!("byte {offset}") };
                let reason = error.to_string().replace(" at line 1 column ", " at column ");
                return Err(bad_input!("{}, {place}: {reason}", path.display()));
            }
        }
        offset += bytes.len() as u64;
    }
    Ok(items)
}
