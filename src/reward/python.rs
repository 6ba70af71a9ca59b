//! A reward computed by a Python function with TRL's signature. `python/grpo_reward.py` is the other side.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::value::RawValue;

use super::pool::Pool;
use super::round::{Attempt, Attempts, Round};
use super::settings::RewardSettings;
use crate::model::Message;
use crate::python::{self, Module};
use crate::recipe::Recipe;

const RUNNER: Module = ("grpo_reward", include_str!("../../python/grpo_reward.py"));

pub struct Function {
    target: String,
    always_messages: bool,
    /// The size of a training group. Smaller groups, as an evaluation has, share a call up to so many answers.
    answers_a_call: usize,
    max_steps: u64,
}

impl Function {
    pub fn new(reward: &RewardSettings, recipe: &Recipe) -> Self {
        let target = reward.function.clone().unwrap_or_default();
        Self {
            target,
            always_messages: reward.messages == Some(true),
            answers_a_call: recipe.rollout.answers,
            max_steps: recipe.steps,
        }
    }

    /// Sends the call that the group at `place` belongs to, if that is complete. Which groups share a call follows from
    /// their places, and the workers take calls in turn, so timing decides nothing. `sent` has each group's first id.
    pub fn send_ready(
        &self,
        pool: &mut Pool,
        workers: usize,
        round: &Round,
        place: usize,
        sent: &mut BTreeMap<usize, usize>,
    ) -> Result<()> {
        let size = round.groups[&place].answers.len();
        let groups_a_call = (self.answers_a_call / size).max(1);
        let first = place - place % groups_a_call;
        let places = first..first + groups_a_call;
        let groups = round.groups.range(places.clone());
        let count = groups.clone().count();
        if sent.contains_key(&place) || (count < groups_a_call && !round.is_complete) {
            return Ok(());
        }
        let worker = sent.len() / groups_a_call % workers;
        let first_id = pool.ask(worker, count * size, |id| Call {
            id,
            function: &self.target,
            data: if round.is_evaluation { "the evaluation data" } else { "the training data" },
            trainer_state: TrainerState { global_step: round.finished_steps(), max_steps: self.max_steps },
            columns: &round.columns,
            groups: groups.map(|(_, group)| self.group(group)).collect(),
        })?;
        sent.extend(places.take(count).zip((first_id..).step_by(size)));
        Ok(())
    }

    fn group<'round>(&self, Attempts { problem, answers }: &'round Attempts) -> Group<'round> {
        let is_episode = answers.iter().any(|answer| !answer.messages.is_empty());
        let as_messages = problem.is_conversation || is_episode || self.always_messages;
        let answer = |Attempt { completion, messages, ids, .. }: &'round Attempt| {
            let completion = match (as_messages, messages.is_empty()) {
                (false, _) => Said::Text(completion),
                (true, true) => Said::Messages(vec![Message::new("assistant", completion)]),
                (true, false) => Said::Messages(messages.clone()),
            };
            Answer { completion, ids }
        };
        let prompt = match &*problem.messages {
            [.., question] if !as_messages => Said::Text(question.text()),
            messages => Said::Messages(messages.to_vec()),
        };
        Group {
            number: problem.number,
            row: problem.row.as_deref(),
            prompt,
            answers: answers.iter().map(answer).collect(),
        }
    }
}

/// The processes for `rewards`, which are the functions of one file: as many, and as patient, as any of them asks.
pub fn start_pool(rewards: &[&RewardSettings], recipe: &Recipe) -> Result<Pool> {
    let targets: Vec<&str> = rewards.iter().filter_map(|reward| reward.function.as_deref()).collect();
    let workers = rewards.iter().map(|reward| reward.workers()).max().unwrap_or(1);
    let timeout = rewards.iter().map(|reward| reward.timeout()).max().unwrap_or_default();
    let label = format!("the Python process of {}", targets.join(" and "));
    let pool = Pool::start(label, &python::program(recipe, &[RUNNER]), workers, timeout)?;
    (0..workers).try_for_each(|worker| pool.tell(worker, &targets))?;
    Ok(pool)
}

#[derive(Serialize)]
struct Call<'round> {
    /// Of the first answer. The others count on from it.
    id: usize,
    function: &'round str,
    data: &'static str,
    trainer_state: TrainerState,
    columns: &'round [String],
    groups: Vec<Group<'round>>,
}

#[derive(Serialize)]
struct TrainerState {
    global_step: u64,
    max_steps: u64,
}

#[derive(Serialize)]
struct Group<'round> {
    number: usize,
    row: Option<&'round RawValue>,
    prompt: Said<'round>,
    answers: Vec<Answer<'round>>,
}

#[derive(Serialize)]
struct Answer<'round> {
    completion: Said<'round>,
    ids: &'round [u32],
}

#[derive(Serialize)]
#[serde(untagged)]
enum Said<'round> {
    Text(&'round str),
    Messages(Vec<Message>),
}
