//! The report as one HTML page, with no script and nothing to fetch.

use std::collections::BTreeMap;

use anyhow::Result;
use minijinja::{Environment, Value};
use serde::Serialize;
use serde_json::Value as Json;

use super::advice::{self, Advice};
use super::chart::{self, Chart, Unit};
use super::history::{self, History, Line, Sample};
use super::numbers::{number, thousands};
use super::tables::{self, STAGES, Table};
use crate::console::ending;

/// The stylesheet has this many colours for runs.
const COLOURS: usize = 6;
const PROMPTS_SHOWN: usize = 3;
const ANSWERS_SHOWN: usize = 8;

#[derive(Serialize)]
struct Page<'a> {
    style: &'static str,
    colours: usize,
    stages: [&'static str; 6],
    runs: Vec<Run<'a>>,
    tables: Vec<Table>,
    charts: Vec<Chart>,
}

#[derive(Serialize)]
struct Run<'a> {
    name: &'a str,
    advice: Vec<Advice>,
    times: Option<Chart>,
    sampled_steps: Vec<SampledStep>,
}

#[derive(Serialize)]
struct SampledStep {
    step: String,
    groups: Vec<Group>,
}

#[derive(Serialize)]
struct Group {
    prompt: String,
    reference: Option<String>,
    answers: Vec<Answer>,
}

#[derive(Serialize)]
struct Answer {
    text: String,
    /// The end of the text, where the result usually stands.
    ending: String,
    reward: String,
    rewarded: bool,
    truncated: bool,
}

pub fn render(runs: &[History]) -> Result<String> {
    let steps: fn(&History) -> &[Line] = |run| &run.steps;
    let charts = [
        chart::curves("Reward", runs, steps, "reward", Unit::Plain),
        chart::curves("Accuracy in evaluation", runs, |run| &run.evals, "accuracy", Unit::Share),
        chart::curves("Answer length in tokens", runs, steps, "response_tokens", Unit::Plain),
        chart::curves("Groups with signal", runs, steps, "groups_with_signal", Unit::Share),
        chart::curves("Entropy", runs, steps, "entropy", Unit::Plain),
        chart::curves("Log-prob gap", runs, steps, "logprob_gap", Unit::Plain),
    ];
    let time_limit = chart::time_limit(runs);
    let described = runs.iter().map(|run| {
        Ok(Run {
            name: &run.name,
            advice: advice::for_run(run),
            times: chart::stage_times(if runs.len() > 1 { &run.name } else { "Time by stage" }, run, time_limit),
            sampled_steps: history::first_and_last_samples(&run.folder)?
                .iter()
                .map(|step| sampled_step(step))
                .collect(),
        })
    });
    let page = Page {
        style: include_str!("page.css"),
        colours: COLOURS,
        stages: STAGES.map(|(name, _)| name),
        runs: described.collect::<Result<_>>()?,
        tables: tables::all(runs),
        charts: charts.into_iter().flatten().collect(),
    };
    // The name's ending turns on escaping of every value.
    let values = template_value(serde_json::to_value(page)?);
    Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), values)?)
}

fn template_value(json: Json) -> Value {
    match json {
        Json::Null => Value::UNDEFINED,
        Json::Bool(truth) => truth.into(),
        Json::Number(number) => number.as_u64().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        Json::Array(items) => Vec::from_iter(items.into_iter().map(template_value)).into(),
        Json::Object(fields) => {
            BTreeMap::from_iter(fields.into_iter().map(|(key, field)| (key, template_value(field)))).into()
        }
    }
}

fn sampled_step(samples: &[Sample]) -> SampledStep {
    let groups = samples.chunk_by(|a, b| a.group == b.group).take(PROMPTS_SHOWN).map(|group| Group {
        prompt: group[0].prompt.clone(),
        reference: group[0].answer.clone(),
        answers: group.iter().take(ANSWERS_SHOWN).map(answer).collect(),
    });
    SampledStep { step: thousands(samples[0].step.into()), groups: groups.collect() }
}

fn answer(sample: &Sample) -> Answer {
    Answer {
        text: sample.completion.clone(),
        ending: ending(sample.completion.trim_end(), 50),
        reward: match sample.reward {
            Some(reward) if reward.fract() == 0.0 => thousands(reward),
            Some(reward) => number(reward),
            None => "none".into(),
        },
        rewarded: sample.reward > Some(0.0),
        truncated: sample.truncated,
    }
}
