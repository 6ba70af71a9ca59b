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
    const LONGEST_PROMPT: usize = 1 << 20;

    fn check(&self, answers: usize, max_response_tokens: usize, vocab: usize) -> Result<(), String> {
        if self.response_tokens.len() != answers || self.rewards.len() != answers {
            return Err(format!("`response_tokens` and `rewards` must each list {answers} answers"));
        }
        if !(1..=Self::LONGEST_PROMPT).contains(&self.prompt_tokens) {
            return Err(format!("`prompt_tokens` must be from 1 to {}", Self::LONGEST_PROMPT));
        }
        if self.response_tokens.iter().any(|length| !(1..=max_response_tokens).contains(length)) {
            return Err("`response_tokens` must be from 1 to `max_response_tokens`".into());
        }
        if let Some(ids) = &self.prompt_ids
            && ids.len() != self.prompt_tokens
        {
            return Err("`prompt_ids` must have `prompt_tokens` ids".into());
        }
        if let Some(responses) = &self.response_ids
            && responses.iter().map(Vec::len).collect::<Vec<_>>() != self.response_tokens
        {
            return Err("`response_ids` must have the lengths in `response_tokens`".into());
        }
        let texts = self.prompt_ids.iter().chain(self.response_ids.iter().flatten());
        if let Some(id) = texts.flatten().find(|&&id| id as usize >= vocab) {
            return Err(format!("the id {id} lies past the model's vocabulary of {vocab}"));
        }
        Ok(())
    }

    fn scripts(&self) -> Vec<Script> {
        let script = |(index, &length): (usize, &usize)| {
            let tokens = self.response_ids.as_ref().map_or(Vec::new(), |ids| ids[index].clone());
            Script { length, tokens }
        };
        self.response_tokens.iter().enumerate().map(script).collect()
    }
}

impl Trace {
    pub fn read(path: &Path, vocab: usize) -> Result<Self> {
        let refuse = |cause: String| bad_input!("the trace {}: {cause}", path.display());
        let trace: Self = serde_json::from_str(&read_text(path)?).map_err(|cause| refuse(cause.to_string()))?;
        trace.check(vocab).map_err(refuse)?;
        Ok(trace)
    }

    fn check(&self, vocab: usize) -> Result<(), String> {
        let answers = self.groups.first().ok_or("`groups` is empty")?.response_tokens.len();
        for (number, group) in (1..).zip(&self.groups) {
            let checked = group.check(answers, self.max_response_tokens, vocab);
            checked.map_err(|fault| format!("in group {number}, {fault}"))?;
        }
        Ok(())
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
        let max_tokens = self.trace.max_response_tokens;
        let options = Options { max_tokens, sampling: self.sampling, stop_ids: &[], stop_text: None };
        rollout::generate(engine, &draws.iter().map(request).collect::<Vec<_>>(), &options, watch)
    }

    fn score(&mut self, draws: &[Draw], answers: Vec<Vec<Answer>>) -> Result<Vec<Group>> {
        let sample = |(answer, &reward)| Sample::with_reward(answer, reward);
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
