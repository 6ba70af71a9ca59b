//! The benchmark's task: each answer's length and reward, and perhaps its tokens, come from a file.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::batch::{Group, Sample};
use super::task::{Draw, Task, Watch};
use crate::backend::{Engine, Sampling};
use crate::error::bad_input;
use crate::files::read_text;
use crate::random::{self, Stream};
use crate::recipe::Recipe;
use crate::rollout::{self, Answer, Options, Request, Rollout, Script};

#[derive(Deserialize)]
pub struct Trace {
    max_response_tokens: usize,
    groups: Vec<TracedGroup>,
}

#[derive(Deserialize)]
struct TracedGroup {
    prompt_tokens: usize,
    response_tokens: Vec<usize>,
    rewards: Vec<f64>,
    /// With real text, drafts are accepted as the real model would accept them.
    prompt_ids: Option<Vec<u32>>,
    response_ids: Option<Vec<Vec<u32>>>,
}

impl TracedGroup {
    fn scripts(&self) -> Vec<Script> {
        let tokens = |index: usize| self.response_ids.as_ref().map_or(Vec::new(), |ids| ids[index].clone());
        self.response_tokens
            .iter()
            .enumerate()
            .map(|(index, &length)| Script { length, tokens: tokens(index) })
            .collect()
    }
}

impl Trace {
    const LONGEST_PROMPT: usize = 1 << 20;

    pub fn read(path: &Path, vocab: usize) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| bad_input!("the trace {}: {cause}", path.display());
        let trace: Self = serde_json::from_str(&read_text(path)?).map_err(|cause| refuse(&cause))?;
        let answers = trace.groups.first().ok_or_else(|| refuse(&"`groups` is empty"))?.response_tokens.len();
        for (number, group) in (1..).zip(&trace.groups) {
            let fault = if group.response_tokens.len() != answers || group.rewards.len() != answers {
                format!("`response_tokens` and `rewards` must each list {answers} answers")
            } else if !(1..=Self::LONGEST_PROMPT).contains(&group.prompt_tokens) {
                format!("`prompt_tokens` must be from 1 to {}", Self::LONGEST_PROMPT)
            } else if group.response_tokens.iter().any(|length| !(1..=trace.max_response_tokens).contains(length)) {
                "`response_tokens` must be from 1 to `max_response_tokens`".into()
            } else if group.prompt_ids.as_ref().is_some_and(|ids| ids.len() != group.prompt_tokens) {
                "`prompt_ids` must have `prompt_tokens` ids".into()
            } else if (group.response_ids.as_ref())
                .is_some_and(|ids| ids.iter().map(Vec::len).ne(group.response_tokens.clone()))
            {
                "`response_ids` must have the lengths in `response_tokens`".into()
            } else if let Some(id) = group
                .prompt_ids
                .iter()
                .chain(group.response_ids.iter().flatten())
                .flatten()
                .find(|&&id| id as usize >= vocab)
            {
                format!("the id {id} lies past the model's vocabulary of {vocab}")
            } else {
                continue;
            };
            return Err(refuse(&format_args!("in group {number}, {fault}")));
        }
        Ok(trace)
    }

    /// The recipe keys that the trace decides.
    pub fn settings(&self) -> [(&'static str, usize); 3] {
        [
            ("rollout.prompts", self.groups.len()),
            ("rollout.answers", self.groups[0].rewards.len()),
            ("rollout.max_tokens", self.max_response_tokens),
        ]
    }

    pub fn longest_prompt(&self) -> usize {
        self.groups.iter().map(|group| group.prompt_tokens).max().unwrap_or(1)
    }

    pub fn replay(self, recipe: &Recipe, vocab: usize) -> impl Task + use<> {
        let prompt = |(index, group): (u64, &TracedGroup)| {
            let seed = random::draw(Stream::TracePrompts.seed(recipe.seed), index);
            let random = (0..group.prompt_tokens as u64).map(|token| (random::draw(seed, token) % vocab as u64) as u32);
            group.prompt_ids.clone().unwrap_or_else(|| random.collect())
        };
        let prompts = (0..).zip(&self.groups).map(prompt).collect();
        let scripts = self.groups.iter().map(TracedGroup::scripts).collect();
        Replay { trace: self, prompts, scripts, sampling: recipe.rollout.sampling() }
    }
}

struct Replay {
    trace: Trace,
    prompts: Vec<Vec<u32>>,
    scripts: Vec<Vec<Script>>,
    sampling: Sampling,
}

impl Task for Replay {
    fn problem_at(&self, position: u64) -> usize {
        (position % self.prompts.len() as u64) as usize
    }

    fn roll_out(&mut self, engine: &mut dyn Engine, draws: &[Draw], watch: &mut Watch<'_>) -> Result<Rollout> {
        let request = |draw: &Draw| Request {
            prompt: &self.prompts[draw.problem],
            seeds: draw.seeds.clone(),
            scripts: Some(&self.scripts[draw.problem]),
        };
        let (max_tokens, sampling) = (self.trace.max_response_tokens, self.sampling);
        let options = Options { max_tokens, sampling, stop_ids: &[], stop_text: None };
        rollout::generate(engine, &draws.iter().map(request).collect::<Vec<_>>(), &options, watch)
    }

    fn score(&mut self, draws: &[Draw], answers: Vec<Vec<Answer>>) -> Result<Vec<Group>> {
        let sample = |(answer, &reward)| Sample::worth(answer, reward);
        let group = |(draw, answers): (&Draw, Vec<Answer>)| Group {
            problem: draw.problem,
            source: None,
            prompt: self.prompts[draw.problem].clone(),
            samples: answers.into_iter().zip(&self.trace.groups[draw.problem].rewards).map(sample).collect(),
        };
        Ok(draws.iter().zip(answers).map(group).collect())
    }

    fn reward_names(&self) -> Vec<String> {
        Vec::new()
    }
}
