//! `metrics.jsonl`, `eval.jsonl` and `samples.jsonl`, and the first two again for TensorBoard and the tracker.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::RunFolder;
use super::evaluations::Conditions;
use super::tracker::Tracker;
use crate::agent::LoggedEpisode;
use crate::data::Problem;
use crate::inputs::Inputs;
use crate::model::Tokenizer;
use crate::tensorboard;
use crate::train::{Batch, Evaluation, Metrics};

const TRAIN_SECTION: &str = "train";
const EVAL_SECTION: &str = "eval";

pub struct Logs {
    metrics: Log,
    evaluations: Log,
    samples: Log,
    events: tensorboard::Writer,
    tracker: Tracker,
    /// Of the evaluations that this process makes.
    conditions: Conditions,
}

impl Logs {
    /// Keeps the lines up to `last_step`, or none, so that a resumed run logs each step once.
    pub fn open(folder: &RunFolder, last_step: Option<u64>, conditions: Conditions, tracker: Tracker) -> Result<Self> {
        let mut logs = Self {
            metrics: Log::open(folder.metrics(), last_step)?,
            evaluations: Log::open(folder.evaluations(), last_step)?,
            samples: Log::open(folder.samples(), last_step)?,
            events: tensorboard::Writer::start(&folder.tensorboard())?,
            tracker,
            conditions,
        };
        let mut lines: Vec<(&str, Value)> = Vec::new();
        for (section, path) in [(TRAIN_SECTION, folder.metrics()), (EVAL_SECTION, folder.evaluations())] {
            lines.extend(whole_lines(&path).into_iter().map(|line| (section, line)));
        }
        // wandb drops a step that comes after a later one.
        lines.sort_by_key(|(_, line)| line["step"].as_u64());
        lines.iter().try_for_each(|(section, line)| logs.chart(section, line))?;
        Ok(logs)
    }

    fn chart(&mut self, section: &str, line: &Value) -> Result<()> {
        self.tracker.record(section, line);
        self.events.record(section, line)
    }

    pub fn write_metrics(&mut self, metrics: &Metrics) -> Result<()> {
        self.metrics.append([metrics])?;
        self.chart(TRAIN_SECTION, &serde_json::to_value(metrics)?)
    }

    pub fn write_evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        let line = EvaluationLine { step, evaluation, conditions: &self.conditions };
        self.evaluations.append([&line])?;
        let line = serde_json::to_value(line)?;
        self.chart(EVAL_SECTION, &line)
    }

    /// The step's first `count` answers or, for -1, all of them with what is needed to replay the step.
    pub fn write_samples(&mut self, step: u64, batch: &Batch, inputs: &Inputs<'_>, count: i64) -> Result<()> {
        let names = inputs.rewards.names();
        let keeps_all = count < 0;
        let lines = batch.all_groups().enumerate().flat_map(|(index, group)| {
            let problem = &inputs.train_problems()[group.problem];
            group.samples.iter().map(move |sample| SampleLine {
                step,
                group: index,
                row: problem.number,
                prompt: sample.prompt(problem),
                prefill: &problem.prefill,
                completion: &sample.text,
                answer: problem.answer.as_deref(),
                accepted: &problem.accepted,
                reward: sample.reward,
                rewards: sample.rewards_by_name(names),
                extra: sample.scores.iter().flat_map(|score| score.extra.clone()).collect(),
                advantage: sample.advantage,
                truncated: sample.answer.truncated,
                replaced: index >= batch.groups.len(),
                episode: sample.answer.episode.as_deref().map(|episode| episode.to_log(keeps_all)),
                tokens: (keeps_all && sample.answer.episode.is_none()).then_some(Tokens {
                    prompt_ids: &group.prompt,
                    completion_ids: &sample.answer.sequence.tokens,
                    logprobs: &sample.answer.sequence.logprobs,
                }),
            })
        });
        self.samples.append(lines.take(usize::try_from(count).unwrap_or(usize::MAX)))
    }

    /// As `write_samples`, for a warm start's rows.
    pub fn write_demonstrations(
        &mut self,
        step: u64,
        rows: &[&Problem],
        tokenizer: &Tokenizer,
        count: i64,
    ) -> Result<()> {
        let line = |problem: &&Problem| {
            let replies = problem.replies().map(|reply| tokenizer.decode(reply));
            let completion = replies.collect::<Result<Vec<_>>>()?.join("\n");
            let mut line =
                json!({ "step": step, "row": problem.number, "prompt": problem.prompt, "completion": completion });
            if count < 0 {
                line["sequences"] = serde_json::to_value(&problem.demonstration)?;
            }
            Ok(line)
        };
        let lines = rows.iter().take(usize::try_from(count).unwrap_or(usize::MAX)).map(line);
        self.samples.append(lines.collect::<Result<Vec<_>>>()?)
    }

    /// For the saver to sync: a checkpoint must not outlast the lines of its steps.
    pub fn files(&self) -> io::Result<Vec<File>> {
        [&self.metrics, &self.evaluations, &self.samples].iter().map(|log| log.file.try_clone()).collect()
    }
}

pub fn saves_begun(folder: &RunFolder) -> usize {
    whole_lines::<Value>(&folder.metrics()).iter().filter(|line| line["checkpoint_time_s"].is_number()).count()
}

pub fn whole_lines<T: DeserializeOwned>(path: &Path) -> Vec<T> {
    let text = std::fs::read(path).unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect()
}

#[derive(Serialize)]
struct EvaluationLine<'a> {
    step: u64,
    #[serde(flatten)]
    evaluation: &'a Evaluation,
    #[serde(flatten)]
    conditions: &'a Conditions,
}

#[derive(Serialize)]
struct SampleLine<'a> {
    step: u64,
    group: usize,
    row: usize,
    prompt: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    prefill: &'a str,
    completion: &'a str,
    answer: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    accepted: &'a [String],
    reward: Option<f64>,
    rewards: Map<String, Value>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    extra: Map<String, Value>,
    advantage: f64,
    truncated: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    replaced: bool,
    #[serde(flatten)]
    episode: Option<LoggedEpisode<'a>>,
    #[serde(flatten)]
    tokens: Option<Tokens<'a>>,
}

#[derive(Serialize)]
struct Tokens<'a> {
    prompt_ids: &'a [u32],
    completion_ids: &'a [u32],
    logprobs: &'a [f32],
}

struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    fn open(path: PathBuf, last_step: Option<u64>) -> Result<Self> {
        let open = || -> io::Result<File> {
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            file.set_len(last_step.map_or(Ok(0), |step| length_through(&file, step))?)?;
            Ok(file)
        };
        Ok(Self { file: open().with_context(|| format!("cannot open {}", path.display()))?, path })
    }

    fn append(&mut self, lines: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        let mut bytes = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut bytes, &line)?;
            bytes.push(b'\n');
        }
        self.file.write_all(&bytes).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Where the last whole line of a step up to `last_step` ends.
fn length_through(file: &File, last_step: u64) -> io::Result<u64> {
    #[derive(Deserialize)]
    struct Stamp {
        step: u64,
    }

    let (mut reader, mut line) = (BufReader::new(file), Vec::new());
    let (mut position, mut kept) = (0, 0);
    while reader.read_until(b'\n', &mut line)? > 0 {
        position += line.len() as u64;
        if line.ends_with(b"\n") && serde_json::from_slice(&line).is_ok_and(|Stamp { step }| step <= last_step) {
            kept = position;
        }
        line.clear();
    }
    Ok(kept)
}
