//! The report as one HTML page, with no script and nothing to fetch.

use std::collections::BTreeMap;

use anyhow::Result;
use minijinja::{Environment, Value};
use serde::Serialize;
use serde_json::Value as Json;

use super::advice::{self, Advice};
use super::answers::{self, Section};
use super::chart::{self, Chart, Plot, Unit};
use super::history::{self, History};
use super::tables::{self, STAGES, Table};

/// The stylesheet has this many colours for runs.
const COLOURS: usize = 6;
const WRONG_PROBLEMS_SHOWN: usize = 12;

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
    is_warm_start: bool,
    sampled_steps: Vec<Section>,
    wrong: Option<Section>,
}

pub fn render(runs: &[History]) -> Result<String> {
    let of_steps = |title, key, unit| Plot { title, log: |run| &run.steps, key, error_key: None, unit };
    let plots = [
        of_steps("Reward", "reward", Unit::Plain),
        Plot { log: |run| if run.is_warm_start() { &run.steps } else { &[] }, ..of_steps("Loss", "loss", Unit::Plain) },
        Plot {
            title: "Accuracy in evaluation",
            log: |run| &run.evals,
            key: "accuracy",
            error_key: Some("standard_error"),
            unit: Unit::Share,
        },
        of_steps("Answer length in tokens", "response_tokens", Unit::Plain),
        of_steps("KL to the teacher", "teacher_kl", Unit::Plain),
        of_steps("Turns", "turns", Unit::Plain),
        of_steps("Tool calls", "tool_calls", Unit::Plain),
        of_steps("Tool errors", "tool_errors", Unit::Share),
        of_steps("Groups with signal", "groups_with_signal", Unit::Share),
        of_steps("Entropy", "entropy", Unit::Plain),
        of_steps("Log-prob gap", "logprob_gap", Unit::Plain),
    ];
    let time_limit = chart::time_limit(runs);
    let described = runs.iter().map(|run| {
        Ok(Run {
            name: &run.name,
            advice: advice::for_run(run),
            times: chart::stage_times(if runs.len() > 1 { &run.name } else { "Time by stage" }, run, time_limit),
            sampled_steps: history::first_and_last_samples(&run.folder)?
                .iter()
                .map(|step| answers::sampled(step))
                .collect(),
            is_warm_start: run.is_warm_start(),
            wrong: answers::wrong(run, WRONG_PROBLEMS_SHOWN),
        })
    });
    let page = Page {
        style: include_str!("page.css"),
        colours: COLOURS,
        stages: STAGES.map(|(name, _)| name),
        runs: described.collect::<Result<_>>()?,
        tables: tables::all(runs),
        charts: plots.into_iter().filter_map(|plot| chart::curves(plot, runs)).collect(),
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
