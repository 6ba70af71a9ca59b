//! Where prompts come from, and how their answers are scored.

use std::fmt;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::batch::{Group, Sample};
use crate::agent::{self, Agent};
use crate::backend::{Engine, Sampling};
use crate::data::{self, Problem};
use crate::model::Model;
use crate::random::{self, Stream};
use crate::recipe::Recipe;
use crate::reward::{Attempt, Attempts, Rewards};
use crate::rollout::{self, Answer, Finished, Options, Request, Rollout, StopStrings};

/// A problem to answer once for each seed.
pub struct Draw {
    pub problem: usize,
    pub seeds: Vec<u64>,
}

impl Draw {
    /// Each answer's seed follows from its group's.
    pub fn new(problem: usize, group_seed: u64, answers: usize) -> Self {
        Self { problem, seeds: (0..answers as u64).map(|answer| random::draw(group_seed, answer)).collect() }
    }
}

pub type Watch<'a> = dyn FnMut(rollout::Progress) -> Result<()> + 'a;

/// The part of a step that differs between training and the benchmark.
pub trait Task {
    /// The problem of a run's prompt number `position`.
    fn problem_at(&self, position: u64) -> usize;

    fn roll_out(&mut self, engine: &mut dyn Engine, draws: &[Draw], watch: &mut Watch<'_>) -> Result<Rollout>;

    fn score(&mut self, draws: &[Draw], answers: Vec<Vec<Answer>>) -> Result<Vec<Group>>;

    fn reward_names(&self) -> Vec<String>;
}

/// Marks an error that leaves the weights sound, so that the run saves them before it ends.
#[derive(Debug)]
pub struct RewardFailed;

impl fmt::Display for RewardFailed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("cannot score the answers")
    }
}

/// A data set's problems, with the recipe's rewards.
pub struct ProblemSet<'a> {
    pub recipe: &'a Recipe,
    pub model: &'a Model,
    pub problems: &'a [Problem],
    pub rewards: &'a mut Rewards,
    pub agent: Option<&'a mut Agent>,
    pub sampling: Sampling,
    pub max_tokens: usize,
}

impl Task for ProblemSet<'_> {
    fn problem_at(&self, position: u64) -> usize {
        let weights = self.recipe.data.weights.as_deref();
        data::problem_at(Stream::Order.seed(self.recipe.seed), self.problems, weights, position)
    }

    fn roll_out(&mut self, engine: &mut dyn Engine, draws: &[Draw], watch: &mut Watch<'_>) -> Result<Rollout> {
        let mut start_scoring = |Finished { request, answers }: &Finished| {
            if !self.rewards.can_start_early() {
                return Ok(());
            }
            let decoded = |answer: &Answer| Ok(attempt(answer, completion(self.model, &answer.sequence.tokens)?));
            let answers = answers.iter().map(decoded).collect::<Result<_>>()?;
            let problem = self.problems[draws[*request].problem].clone();
            self.rewards.start_early(*request, Attempts { problem, answers })
        };
        if let Some(agent) = &mut self.agent {
            let tasks =
                draws.iter().map(|draw| agent::Task { problem: &self.problems[draw.problem], seeds: &draw.seeds });
            let rules = agent.rules(self.model, self.recipe, self.max_tokens)?;
            return agent.play(engine, &tasks.collect::<Vec<_>>(), &rules, self.sampling, watch, &mut start_scoring);
        }
        let request = |draw: &Draw| Request {
            prompt: &self.problems[draw.problem].prompt_ids,
            seeds: draw.seeds.clone(),
            scripts: None,
        };
        let options = Options {
            max_tokens: self.max_tokens,
            sampling: self.sampling,
            stop_ids: &self.model.stop_ids,
            stop_text: StopStrings::new(&self.model.tokenizer, &self.recipe.rollout.stop),
        };
        let requests: Vec<_> = draws.iter().map(request).collect();
        rollout::generate_each(engine, &requests, &options, watch, &mut start_scoring)
    }

    fn score(&mut self, draws: &[Draw], answers: Vec<Vec<Answer>>) -> Result<Vec<Group>> {
        let (model, problems) = (self.model, self.problems);
        let unscored = |(draw, answers): (&Draw, Vec<Answer>)| {
            let samples = answers.into_iter().map(|answer| {
                let text = completion(model, &answer.sequence.tokens)?;
                Ok(Sample::new(answer, text))
            });
            let Problem { source, prompt_ids, .. } = &problems[draw.problem];
            let samples = samples.collect::<Result<_>>()?;
            Ok(Group { problem: draw.problem, source: source.clone(), prompt: prompt_ids.clone(), samples })
        };
        let mut groups: Vec<Group> = draws.par_iter().zip(answers).map(unscored).collect::<Result<_>>()?;

        let attempts = |group: &Group| Attempts {
            problem: problems[group.problem].clone(),
            answers: group.samples.iter().map(|sample| attempt(&sample.answer, sample.text.clone())).collect(),
        };
        let scores = self.rewards.score(groups.iter().map(attempts).collect()).context(RewardFailed)?;
        for (group, scores) in groups.iter_mut().zip(scores) {
            group.samples.iter_mut().zip(scores).for_each(|(sample, scores)| sample.scores = scores);
            group.add_up(self.rewards.weights());
        }
        Ok(groups)
    }

    fn reward_names(&self) -> Vec<String> {
        self.rewards.names().to_vec()
    }
}

fn attempt(answer: &Answer, completion: String) -> Attempt {
    let ids: Vec<u32> = answer.sampled_ids().collect();
    let plain = Attempt { completion, ids, truncated: answer.truncated, ..Attempt::default() };
    let Some(episode) = &answer.episode else { return plain };
    Attempt {
        messages: episode.messages[episode.prompt_messages..].to_vec(),
        earlier_ids: plain.ids.len() - answer.sequence.tokens.len(),
        agents_score: episode.score.clone(),
        ..plain
    }
}

/// An answer's text, without its stop token.
fn completion(model: &Model, tokens: &[u32]) -> Result<String> {
    let stopped = tokens.last().is_some_and(|last| model.stop_ids.contains(last));
    model.tokenizer.decode(&tokens[..tokens.len() - usize::from(stopped)])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Append, Burst, Capacity, Row, Sampled};
    use crate::model::{ChatOptions, Message};
    use crate::tiny_model::{TinyModel, add_special_tokens};

    /// Says these tokens, whatever it is asked.
    struct Scripted(Vec<u32>);

    impl Engine for Scripted {
        fn capacity(&self) -> Capacity {
            Capacity { pages: 1000, slots: None, batch: 1, append_tokens: 1000, drafts: false }
        }

        fn append(&mut self, _: &[Append<'_>]) -> Result<()> {
            Ok(())
        }

        fn decode(&mut self, rows: &[Row<'_>], stop_ids: &[u32]) -> Result<Burst> {
            let mut turns = self.0[rows[0].sampled..].split_inclusive(|token| stop_ids.contains(token));
            let tokens = turns.next().unwrap().iter().take(rows[0].steps);
            Ok(Burst {
                rows: vec![tokens.map(|&token| Sampled { token, logprob: -1.0 }).collect()],
                ..Burst::default()
            })
        }
    }

    /// The math reward of `reply`, where 5 is right and the chat template starts the reply with `opening`.
    fn reward_of(opening: &str, reply: &str) -> Option<f64> {
        let folder = tempfile::tempdir().unwrap();
        let turns = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}";
        let chat_template = Some(format!("{turns}{{% if add_generation_prompt %}}{opening}{{% endif %}}"));
        TinyModel { chat_template, ..TinyModel::qwen2().byte_level() }.write(folder.path());
        add_special_tokens(folder.path(), &["<|im_end|>", "<think>", "</think>"]);
        let (model, recipe) = (Model::open(folder.path()).unwrap(), Recipe::default());

        let messages = [Message::new("user", "2+3")];
        let prompt = model.tokenizer.render_chat(&messages, ChatOptions::prompt(&[], None)).unwrap();
        let prompt_ids = model.tokenizer.encode(&prompt, false).unwrap();
        let problems = &[Problem { prompt, prompt_ids, answer: Some("5".into()), ..Problem::default() }];
        let rewards = &mut Rewards::start(&recipe).unwrap();
        let mut set = ProblemSet {
            recipe: &recipe,
            model: &model,
            problems,
            rewards,
            agent: None,
            sampling: Sampling::GREEDY,
            max_tokens: 100,
        };

        let mut engine = Scripted(model.tokenizer.encode(reply, false).unwrap());
        let draws = [Draw { problem: 0, seeds: vec![0] }];
        let rollout = set.roll_out(&mut engine, &draws, &mut |_| Ok(())).unwrap();
        set.score(&draws, rollout.groups).unwrap()[0].samples[0].reward
    }

    #[test]
    fn an_answer_is_scored_up_to_the_end_of_its_turn() {
        assert_eq!(reward_of("", "5<|im_end|>7</s>"), Some(1.0));
        assert_eq!(reward_of("", "7<|im_end|> 5</s>"), Some(0.0));
    }

    #[test]
    fn a_special_token_can_close_the_think_block_that_the_template_opened() {
        assert_eq!(reward_of("<think>", "It may be 7.</think>5<|im_end|>"), Some(1.0));
        assert_eq!(reward_of("<think>", "It may be 5<|im_end|>"), Some(0.0));
    }
}
